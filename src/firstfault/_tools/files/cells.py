"""Decides whether a table's cell is a number, empty, missing, not finite or text."""

import functools
import math
import re

LONGEST_NUMBER = 512  # room for the largest float64, written out in full
_LONGEST_MARK = len("infinity")
_MISSING = {"na", "n/a", "n.a.", "#n/a", "#na", "#nv", "<na>", "null", "none", "\\n", "?", "-", "--", "."}
_NON_FINITE = re.compile(
    r"[-+]?(nan|inf|infinity|∞|nan\(ind\)|1\.#(inf|ind|qnan))|err:502|#name\?"
    r"|#(¡?div/0|¡?num|value|ref|null|spill|calc|error|zahl|wert|bezug|nombre|valeur|¡valor)!"
)
_NUMBER = re.compile(
    r"""(\()? [-+]? (\$-?)? \s*
    ( (?P<plain> [-+]? (\d+ ([.,]\d*)? | [.,]\d+) (e[-+]?\d+)? )
      # 1,234.5 and 1.234,5 and 1 234 and India's 12,34,567, but not the date 01.02.2024
    | [1-9]\d{0,2} (?=(?P<mark>[,. '])) ((?P=mark)\d{3} | (?=(?P=mark)),\d\d(?=,))+ ((?!(?P=mark))[.,]\d*)?
    ) \s* -? [%$]? (?(1)\))""",
    re.VERBOSE | re.ASCII,
)
# The typographic and full-width forms of what numbers are written with.
_TO_ASCII = str.maketrans("\u00a0\u202f\u2009\u3000\u2212\u2013\u2014\u2019€£¥₹", "    ---'$$$$")
_TO_ASCII |= {wide: wide - 0xFEE0 for wide in range(0xFF01, 0xFF5F)}
_DIGITS_TO_ONE = bytes.maketrans(b"0123456789", b"1111111111")
_FINITE_SHAPE = re.compile(rb"-?1{1,99}([.,]1{0,99})?([eE][-+]?11?)?")
_ERROR_SHAPE = re.compile(rb"(?i)err:111|div/1!")
LIST = re.compile(r"(tensor\(|array\(|[\[({]).*[\])}]\s*", re.DOTALL)
_LIST_MARKS = str.maketrans("[]){},;", "       ")


def kind_of(cell: str) -> str:
    """Return "number", "empty", "missing", "non_finite" or "text". A number may have any country's spelling."""
    is_words = len(cell) > _LONGEST_MARK and cell[0].isalpha() and not cell[-1].isspace()
    return "text" if is_words or len(cell) > LONGEST_NUMBER else _kind_of(cell)


@functools.lru_cache(maxsize=4096)
def _kind_of(cell: str) -> str:
    word = (cell if cell.isascii() else cell.translate(_TO_ASCII)).strip().lower()
    if not word or word in _MISSING:
        return "missing" if word else "empty"
    if number := _NUMBER.fullmatch(word):
        return "non_finite" if math.isinf(float((number["plain"] or "0").replace(",", "."))) else "number"
    return "non_finite" if _NON_FINITE.fullmatch(word) else "text"


def kinds_of(cells: list[str]) -> list[str]:
    """Return the kind of every cell.

    With their digits set to 1, numbers, dates and identifiers have few shapes, and each shape is matched only once.
    """
    shapes = "\0".join(cells).encode(errors="backslashreplace").translate(_DIGITS_TO_ONE).split(b"\0")
    if len(shapes) != len(cells):  # one holds a NUL
        return list(map(kind_of, cells))
    known = {shape: _kind_of_shape(shape) for shape in set(shapes)}
    kinds = list(map(known.__getitem__, shapes))
    return kinds if all(known.values()) else [kind or kind_of(cell) for kind, cell in zip(kinds, cells, strict=True)]


def _kind_of_shape(shape: bytes) -> str:
    """Return the kind of all cells of this shape, or "" if that depends on their digits."""
    if _FINITE_SHAPE.fullmatch(shape):
        return "number"
    kind = kind_of(shape.decode())
    return kind if b"1" not in shape or (kind == "text" and not _ERROR_SHAPE.search(shape)) else ""


def as_list(cell: str) -> tuple[int, list[str], list[str]] | None:
    """Read a cell such as "[1, nan]" or "tensor([[1. 2.]])". Return None if it is not a list of numbers.

    Otherwise return the count of its numbers, its non-finite items and its missing items.
    """
    if not LIST.fullmatch(cell):
        return None
    words = cell.translate(_LIST_MARKS).replace("(", "( ").split()
    kinds = kinds_of(words)
    non_finite, missing = [], []
    for word, kind in [pair for pair in zip(words, kinds, strict=True) if pair[1] != "number"]:
        if kind == "non_finite":
            non_finite.append(word)
        elif word in ("None", "null", "NULL", "NA"):
            missing.append(word)
        elif not (word.endswith(("(", ":")) or word == "..." or "=" in word):  # "np.float32(", "dtype=float16"
            return None
    return kinds.count("number"), non_finite, missing
