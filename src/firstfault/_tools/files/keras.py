"""Checks a .keras archive, without Keras: a description in JSON, and weights in HDF5 or .npz."""

from firstfault._tools.files import hdf5, npy
from firstfault._tools.files.archives import Archive
from firstfault._tools.files.job import Job, parsed_json
from firstfault._tools.files.results import Unreadable

MAX_CONFIG_BYTES = 100_000_000


def check(job: Job) -> None:
    """Check the archive's weights, naming the optimizer's variables from its description."""
    archive = Archive(job.file)
    optimizer = None
    with job.part("config.json"):
        optimizer = _optimizer(archive)
    if "model.weights.npz" in archive.names:
        with archive.region("model.weights.npz") as weights:
            npy.check_members(job, Archive(weights))
    else:
        with archive.region("model.weights.h5") as weights:
            hdf5.check_region(job, weights, optimizer)


def _optimizer(archive: Archive) -> object:
    with archive.stream("config.json") as stream:
        text = stream.read(MAX_CONFIG_BYTES + 1)
    if len(text) > MAX_CONFIG_BYTES:
        raise Unreadable(f"it is larger than the limit of {MAX_CONFIG_BYTES:,} bytes")
    match parsed_json(text, "damaged: it"):
        case {"compile_config": {"optimizer": optimizer}}:
            return optimizer
    return None
