"""Parses a batch of entry lines from a Matrix Market file.

`scipy.io.mmread` is fast, but it reads 1,5 as 1, ignores extra fields, and crashes on a NUL or on
some unterminated last lines. So it receives only lines that `line_grammar` has matched, under a
header that is generated here. Every other batch goes to `np.loadtxt`, which is strict and slower.
"""

import decimal
import io
import re

import numpy as np
import scipy.io

from jaxops._src.io.header import FIELDS, Header
from jaxops._src.io.line_grammar import count_matching_lines
from jaxops._src.io.line_reader import decode_text

# Below this length, `np.loadtxt` takes less time than starting the threads of `mmread`.
_MIN_MMREAD_BYTES = 1 << 14
# D is Fortran's exponent, and \x1a is the end-of-file character of DOS.
_NORMALIZATION = str.maketrans("dD\x1a", "ee ")


def parse_entries(text: bytes, header: Header) -> tuple[list[np.ndarray], int]:
    """Parses complete lines.

    Returns:
        The values, then zero-based rows and columns unless the file is dense; and the line count.

    Raises:
        ValueError: If a line is invalid. The message does not identify the line.
    """
    if len(text) >= _MIN_MMREAD_BYTES and (arrays := _parse_with_mmread(text, header)):
        return arrays, len(arrays[0])
    return _parse_with_loadtxt(decode_text(text), header), text.count(b"\n")


def _parse_with_mmread(text: bytes, header: Header) -> list[np.ndarray] | None:
    """Returns None for text that has an uncommon syntax or a number out of range."""
    if (entry_count := count_matching_lines(text, header.tokens)) is None:
        return None
    row_count, column_count = header.shape
    layout = "array" if header.is_dense else "coordinate"
    sizes = f"{entry_count} 1" if header.is_dense else f"{row_count} {column_count} {entry_count}"
    field = "real" if header.field == "double" else header.field
    preamble = f"%%MatrixMarket matrix {layout} {field} general\n{sizes}\n"
    try:
        matrix = scipy.io.mmread(io.BytesIO(preamble.encode() + text), spmatrix=False)
    except OverflowError, ValueError:
        return None
    arrays = [matrix.ravel()] if header.is_dense else [matrix.data, *matrix.coords]
    # The grammar has no "inf", so an infinity is an overflow.
    return arrays if np.isfinite(arrays[0]).all() else None


def _parse_with_loadtxt(text: str, header: Header) -> list[np.ndarray]:
    dtype, value_tokens = FIELDS[header.field]
    bounds = () if header.is_dense else header.shape
    token_count = len(header.tokens)
    text = re.sub("%.*", "", text).translate(_NORMALIZATION)
    table = _read_table(text, token_count)
    if (infinity_count := np.isinf(table).sum()) and infinity_count > text.lower().count("inf"):
        raise ValueError("a number does not fit float64")
    coordinates = table.T[: len(bounds)]
    for name, indices, bound in zip(("row", "column"), coordinates, bounds, strict=False):
        if not np.array_equal(indices, indices.round().clip(1, bound)):
            raise ValueError(f"the {name} must be an integer from 1 to {bound}")
    if not value_tokens:
        data = np.ones(len(table))
    elif np.issubdtype(dtype, np.integer):
        data = _parse_integers(text.split()[token_count - 1 :: token_count], dtype)
    else:
        data = table[:, len(bounds) :].copy().view(dtype).ravel()
    return [data, *(coordinates - 1).astype(np.int32)]


def _read_table(text: str, column_count: int) -> np.ndarray:
    """Returns one row of `column_count` float64 numbers for each line that is not blank."""
    if not text or text.isspace():
        return np.empty((0, column_count))
    try:
        table = np.loadtxt(text.split("\n"), comments=None, ndmin=2)
    except ValueError:
        table = None
    # A non-ASCII space may be a thousands separator.
    if table is None or table.shape[1] != column_count or not text.isascii():
        numbers = "one number" if column_count == 1 else f"{column_count} numbers"
        raise ValueError(f"expected {numbers} in a form such as 15, 1.5 or 1.5e-3")
    return table


def _parse_integers(words: list[str], dtype: np.dtype) -> np.ndarray:
    """Accepts forms such as 3.0 and 1e3, and is exact where float64 would round."""
    low, high = np.iinfo(dtype).min, np.iinfo(dtype).max
    with decimal.localcontext(decimal.Context(traps=[])):
        numbers = [decimal.Decimal(word) for word in words]
        if not all(low <= number <= high and number == int(number) for number in numbers):
            raise ValueError(f"the value must be an integer that fits {dtype}")
    return np.array([int(number) for number in numbers], dtype)
