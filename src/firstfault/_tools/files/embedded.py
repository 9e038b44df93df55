"""Checks bytes that lie inside another file, such as a member of an archive or a blob in a pickle."""

from collections.abc import Iterable

from firstfault._tools.files import formats
from firstfault._tools.files.archives import Archive
from firstfault._tools.files.job import Job
from firstfault._tools.files.region import Region
from firstfault._tools.files.results import Unreadable


def check(job: Job, name: str, data: Region) -> None:
    """Read the bytes if they are in a format of tensors, let text pass, and report anything else as not checked."""
    with job.part(name):
        start = data.head(formats.START_BYTES)
        if (found := formats.by_content(start)) in formats.OF_TENSORS:
            formats.reader(found)(job.inside(name, data))
        elif not formats.is_prose(start):
            raise Unreadable(f"not checked: it holds {data.size:,} bytes in no format that scan reads")


def check_members(job: Job, archive: Archive, names: Iterable[str]) -> None:
    """Check the members of an archive that its format's own reader has no use for."""
    for name in names:
        with job.part(name), archive.region(name) as member:
            check(job, name, member)
