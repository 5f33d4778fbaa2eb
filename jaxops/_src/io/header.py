"""Parses the banner and the size line of a Matrix Market file."""

import dataclasses
import decimal
import re
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from jaxops._src.io.line_grammar import Token


class Field(NamedTuple):
    """The type of a file's values, and the numbers that one value consists of."""

    dtype: np.dtype
    tokens: tuple[Token, ...]


FIELDS = {
    "real": Field(np.dtype(np.float64), (Token.REAL,)),
    "double": Field(np.dtype(np.float64), (Token.REAL,)),
    "complex": Field(np.dtype(np.complex128), (Token.REAL, Token.REAL)),
    "integer": Field(np.dtype(np.int64), (Token.INTEGER,)),
    "unsigned-integer": Field(np.dtype(np.uint64), (Token.UNSIGNED,)),
    "pattern": Field(np.dtype(np.float64), ()),
}
_BANNER = re.compile(
    r"\s*%%?MatrixMarket\s+matrix\s+(coordinate|array(?!\s+pattern))"
    rf"\s+({'|'.join(FIELDS)})\s+(general|symmetric|skew-symmetric|hermitian)(\s|$)",
    re.IGNORECASE | re.ASCII,
)


@dataclasses.dataclass(frozen=True)
class Header:
    is_dense: bool
    field: str
    symmetry: str
    shape: tuple[int, int]
    entry_count: int  # Of listed entries, without those that `symmetry` implies.
    line_count: int

    @property
    def tokens(self) -> tuple[Token, ...]:
        """The numbers on the line of one entry."""
        indices = () if self.is_dense else (Token.UNSIGNED, Token.UNSIGNED)
        return indices + FIELDS[self.field].tokens


def read_header(lines: Iterator[str]) -> Header:
    first_line = next(lines, "")
    if not (banner := _BANNER.match(first_line)):
        raise ValueError(
            "line 1: expected a banner such as '%%MatrixMarket matrix coordinate real general' "
            f"in ASCII or UTF-8, got {first_line[:60]!r}"
        )
    layout, field, symmetry = (word.lower() for word in banner.group(1, 2, 3))
    is_dense = layout == "array"
    line_count, sizes = _read_size_line(lines)
    if len(sizes) != (2 if is_dense else 3) or not all(map(_is_size, sizes)):
        expected = "rows and columns" if is_dense else "rows, columns and entries"
        raise ValueError(
            f"line {line_count}: expected the numbers of {expected}, got {' '.join(sizes)[:60]!r}"
        )
    row_count, column_count, *entry_counts = (int(decimal.Decimal(size)) for size in sizes)
    shape = row_count, column_count
    if symmetry != "general" and row_count != column_count:
        raise ValueError(f"line {line_count}: a {symmetry} matrix must be square, got {shape}")
    if (field, symmetry) == ("unsigned-integer", "skew-symmetric"):
        raise ValueError("line 1: a skew-symmetric matrix cannot be unsigned")
    entry_count = _count_dense_entries(shape, symmetry) if is_dense else entry_counts[0]
    return Header(is_dense, field, symmetry, shape, entry_count, line_count)


def _read_size_line(lines: Iterator[str]) -> tuple[int, list[str]]:
    """Returns the number and the words of the first line that is neither blank nor a comment."""
    line_number = 1
    for line_number, line in enumerate(lines, 2):
        if words := line.partition("%")[0].split():
            return line_number, words
    return line_number + 1, []


def _is_size(word: str) -> bool:
    """R writes 100000 as 1e+05. A point requires an exponent, since 1.000 may mean 1000."""
    is_number = re.fullmatch(r"(?ai)\d{1,99}((\.\d+)?e\+?\d\d?)?", word)
    return bool(is_number) and decimal.Decimal(word) == int(decimal.Decimal(word))


def _count_dense_entries(shape: tuple[int, int], symmetry: str) -> int:
    row_count, column_count = shape
    if symmetry == "general":
        return row_count * column_count
    return row_count * (row_count - 1 if symmetry == "skew-symmetric" else row_count + 1) // 2
