"""Checks a .keras archive, without Keras: a description in JSON, and weights in HDF5 or .npz."""

from firstfault._tools.files import archives, embedded, hdf5, npy
from firstfault._tools.files.archives import Archive
from firstfault._tools.files.job import Job, parsed_json
from firstfault._tools.files.results import Unreadable

MAX_CONFIG_BYTES = 100_000_000


def check(job: Job) -> None:
    """Check the archive's weights, naming the optimizer's variables from its description."""
    for inner, archive in archives.each_in(job):
        _check_archive(inner, archive)


def _check_archive(job: Job, archive: Archive) -> None:
    optimizer = None
    with job.part("config.json"):
        optimizer = _optimizer(archive)
    name = "model.weights.npz" if "model.weights.npz" in archive.names else "model.weights.h5"
    with archive.region(name) as weights:
        if name.endswith(".npz"):
            npy.check_members(job, Archive(weights))
        else:
            hdf5.check_region(job, weights, optimizer)
    embedded.check_members(job, archive, [other for other in archive.names if other not in (name, "config.json")])


def _optimizer(archive: Archive) -> object:
    with archive.stream("config.json") as stream:
        text = stream.read(MAX_CONFIG_BYTES + 1)
    if len(text) > MAX_CONFIG_BYTES:
        raise Unreadable(f"it is larger than the limit of {MAX_CONFIG_BYTES:,} bytes")
    match parsed_json(text, "damaged: it"):
        case {"compile_config": {"optimizer": optimizer}}:
            return optimizer
    return None
