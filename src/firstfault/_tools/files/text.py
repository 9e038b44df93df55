"""Reads the text of a file in pieces, whatever its encoding and whether or not it is gzipped."""

import codecs
import gzip
import io
import itertools
import zlib
from collections.abc import Iterator

from firstfault._base import encoding
from firstfault._tools.files.job import Job
from firstfault._tools.files.results import Unreadable

GZIP_MAGIC = b"\x1f\x8b"
PIECE_BYTES = 1 << 16
SAMPLE_BYTES = 1 << 20
ZEROS = "\0" * 16


def pieces(job: Job) -> Iterator[str]:
    """Yield the text with "\\n" for every line ending. Damage is reported, and ends the text."""
    blocks, start = _blocks(job), bytearray()
    while len(start) < SAMPLE_BYTES and (block := next(blocks, b"")):
        start += block
    # Digits and separators are the same in every code page, so one stands for all.
    codec = encoding.detect(bytes(start), ["utf_16_le", "utf_16_be"] if 0 in start[:4] else ["cp1252"])
    decoder = io.IncrementalNewlineDecoder(codecs.getincrementaldecoder(codec)("replace"), translate=True)
    first = (bytes(start[at : at + PIECE_BYTES]) for at in range(0, len(start), PIECE_BYTES))
    for data in itertools.chain(first, blocks, [b""]):
        before, zeros, _ = decoder.decode(data, final=not data).partition(ZEROS)
        yield before.replace("\0", "\ufffd")
        if zeros:
            job.error("damaged or not text: it has a run of zero bytes, as a crash or a full disk leaves")
            return


def _blocks(job: Job) -> Iterator[bytes]:
    is_gzipped = job.file.head(2) == GZIP_MAGIC
    try:
        read = gzip.GzipFile(fileobj=job.file).read1 if is_gzipped else job.file.read
        yield from iter(lambda: read(PIECE_BYTES), b"")
    except EOFError:
        job.error("truncated: its gzip stream stops before its end")
    except (gzip.BadGzipFile, zlib.error) as error:
        job.error(f"damaged: its gzip stream is not valid ({error})")
    except Unreadable as error:
        job.error(str(error))
