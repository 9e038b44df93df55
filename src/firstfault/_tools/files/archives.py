"""Reads zip archives, which .npz, .keras and PyTorch checkpoints all are."""

import shutil
import struct
import tempfile
import zipfile
import zlib
from collections.abc import Iterator
from contextlib import contextmanager

from firstfault._tools.files.job import Job
from firstfault._tools.files.region import Region
from firstfault._tools.files.results import Unreadable

LOCAL_HEADER = struct.Struct("<4s22xHH")
END_RECORD_BYTES = 22
BLOCK_BYTES = 1 << 19
DAMAGE = (zipfile.BadZipFile, zlib.error, EOFError)
BAD_CHECKSUM = "damaged: its bytes do not match their checksum"


class Archive:
    """Opens the members of a zip archive, and verifies their checksums."""

    def __init__(self, file: Region) -> None:
        self._file = file
        try:
            self._zip = zipfile.ZipFile(file)
        except (*DAMAGE, OSError) as error:
            raise Unreadable("truncated or damaged: the zip directory that should end the file is not there") from error
        self.names = [name for name in self._zip.namelist() if not name.endswith("/")]
        self.start = min((info.header_offset for info in self._zip.infolist()), default=0)
        self._verified: set[str] = set()

    @property
    def ends_the_file(self) -> bool:
        """Return whether no other bytes follow the archive. `zipfile` passes over up to 64 KiB of them."""
        end = self._file.part(max(self._file.size - END_RECORD_BYTES - len(self._zip.comment), 0))
        return end.head(4) == b"PK\x05\x06"

    def _info(self, name: str) -> zipfile.ZipInfo:
        try:
            return self._zip.getinfo(name)
        except KeyError:
            raise Unreadable(f"damaged: the archive has no {name}") from None

    @contextmanager
    def stream(self, name: str) -> Iterator[zipfile.ZipExtFile]:
        """Open a member for reading in order. The checksum is tested at its end."""
        try:
            with self._zip.open(self._info(name)) as member:
                assert isinstance(member, zipfile.ZipExtFile)
                yield member
        except DAMAGE as error:
            raise Unreadable(BAD_CHECKSUM if "CRC" in str(error) else f"damaged: {error}") from error

    @contextmanager
    def region(self, name: str) -> Iterator[Region]:
        """Open a member for reading in any order. A compressed one is first unpacked to a temporary file."""
        info = self._info(name)
        if info.compress_type == zipfile.ZIP_STORED:
            yield self._in_place(info)
            return
        with tempfile.TemporaryFile() as copy:
            with self.stream(name) as member:
                shutil.copyfileobj(member, copy, BLOCK_BYTES)
            copy.flush()
            yield Region(copy.fileno(), 0, copy.tell(), lambda count: None)

    def _in_place(self, info: zipfile.ZipInfo) -> Region:
        header = self._file.part(max(info.header_offset, 0), LOCAL_HEADER.size).head(LOCAL_HEADER.size)
        magic, name_size, extra_size = LOCAL_HEADER.unpack(header)
        if magic != b"PK\x03\x04" or info.header_offset < 0:
            raise Unreadable("damaged: it is not where the zip directory says")
        member = self._file.part(info.header_offset + LOCAL_HEADER.size + name_size + extra_size, info.file_size)
        # PyTorch writes 0 when it is told to leave checksums out.
        if info.CRC and info.filename not in self._verified:
            if _checksum(member) != info.CRC:
                raise Unreadable(BAD_CHECKSUM)
            self._verified.add(info.filename)
        return member


def each_in(job: Job) -> Iterator[tuple[Job, Archive]]:
    """Yield every archive of a file, with the job for it: saving again to an open file adds one after the other."""
    found = [Archive(job.file)]
    if not found[0].ends_the_file:
        job.error("not checked: more bytes follow its zip archive")
    while (size := found[-1].start) > 0:
        try:
            found.append(Archive(job.file.part(0, size)))
        except Unreadable:
            job.error(f"not checked: {size:,} bytes before its zip archive are truncated or of another format")
            break
        if not found[-1].ends_the_file:
            job.error("not checked: other bytes lie between its zip archives")
    for number, archive in enumerate(reversed(found), 1):
        yield job.inside(f"(save {number})", job.file) if len(found) > 1 else job, archive


def _checksum(member: Region) -> int:
    source = member.observed(lambda count: None)  # the progress bar does not count this extra pass
    crc, buffer = 0, memoryview(bytearray(min(BLOCK_BYTES, member.size)))
    while count := source.readinto(buffer):
        crc = zlib.crc32(buffer[:count], crc)
    return crc
