"""Finds the encoding of a text file that a user saved."""

from collections.abc import Sequence


def detect(start: bytes, unmarked: Sequence[str] = ()) -> str:
    """Return the codec for a file that starts with these bytes.

    A file with no byte order mark is taken for UTF-8, unless one of the `unmarked` codecs fits it better.
    """
    import charset_normalizer

    end = len(start) // 4 * 4
    while end and start[end - 1] >= 0x80:  # a sample that ends inside a character would fit no codec
        end -= 4
    candidates = ["utf_8", "utf_16", "utf_32", *unmarked]
    # Tables and paths look like noise to the library, so its limit on noise is lifted.
    matches = charset_normalizer.from_bytes(start[:end], threshold=99, cp_isolation=candidates)
    # Nearly any bytes are valid Windows-1252, so it comes last.
    best = min((match.encoding for match in matches), key=lambda codec: codec == "cp1252", default="utf_8")
    return "utf-8-sig" if best == "utf_8" else best
