"""The text of a file, in pieces, whatever its encoding and whether or not it is gzipped."""

import codecs
import gzip
import io
import zlib
from collections.abc import Iterator

from firstfault._tools.files.job import Job
from firstfault._tools.files.results import Unreadable

GZIP_MAGIC = b"\x1f\x8b"
PIECE_BYTES = 1 << 20
MARKS = (
    ((codecs.BOM_UTF32_LE, codecs.BOM_UTF32_BE), "utf-32"),
    ((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE), "utf-16"),
)
ZEROS = "\0" * 16


def pieces(job: Job) -> Iterator[str]:
    """Damage ends the text, and is reported, so that what came before it is still judged."""
    try:
        for piece in _decoded(_bytes(job)):
            before, zeros, _ = piece.partition(ZEROS)
            yield before
            if zeros:
                raise Unreadable("damaged or not text: it has a run of zero bytes, as a crash or a full disk leaves")
    except Unreadable as error:
        job.error(str(error))


def _bytes(job: Job) -> Iterator[bytes]:
    if job.file.head(2) != GZIP_MAGIC:
        yield from iter(lambda: job.file.read(PIECE_BYTES), b"")
        return
    gathered = bytearray()
    try:
        with gzip.open(io.BufferedReader(job.file)) as stream:
            while data := stream.read1(PIECE_BYTES):
                gathered += data
                if len(gathered) >= PIECE_BYTES:
                    yield bytes(gathered)
                    gathered.clear()
    except EOFError:
        job.error("truncated: its gzip stream stops before its end")
    except (gzip.BadGzipFile, zlib.error) as error:
        job.error(f"damaged: its gzip stream is not valid ({error})")
    yield bytes(gathered)


def _encoding(start: bytes) -> str:
    for marks, encoding in MARKS:
        if start.startswith(marks):
            return encoding
    sample = start[:4096]
    even, odd = sample[::2].count(0), sample[1::2].count(0)
    if max(even, odd) > len(sample) / 5 and max(even, odd) > 4 * min(even, odd):
        return "utf-16-le" if odd > even else "utf-16-be"
    return "utf-8-sig"


def _decoded(blocks: Iterator[bytes]) -> Iterator[str]:
    decoder = None
    for block in blocks:
        if decoder is None:
            encoding = _encoding(block)
            decoder = codecs.getincrementaldecoder(encoding)("strict" if encoding == "utf-8-sig" else "replace")
        try:
            yield decoder.decode(block)
        except UnicodeDecodeError:
            # Digits and separators are the same in every code page, so a wrong guess can only misspell a name.
            decoder = codecs.getincrementaldecoder("cp1252")("replace")
            yield decoder.decode(block.removeprefix(codecs.BOM_UTF8))
