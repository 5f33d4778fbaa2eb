"""Reads the entries of a Matrix Market file, and checks them against its header."""

from collections.abc import Iterable, Iterator
from typing import NamedTuple

import numpy as np
import scipy.sparse

from jaxops._src.io.entry_lines import parse_entries
from jaxops._src.io.header import Header
from jaxops._src.io.line_reader import decode_text

_SYMMETRIC_VALUE_FUNCTIONS: dict[str, np.ufunc] = {
    "symmetric": np.positive,
    "skew-symmetric": np.negative,
    "hermitian": np.conjugate,
}


class Entries(NamedTuple):
    data: np.ndarray
    row: np.ndarray
    col: np.ndarray


def read_entries(texts: Iterable[bytes], header: Header) -> Entries:
    """Returns the entries in the file's order, followed by those that its symmetry implies.

    A dense file gives its nonzeros in row-major order.
    """
    batches, entry_count = [], 0
    for arrays in _parse_batches(texts, header):
        offset, entry_count = entry_count, entry_count + len(arrays[0])
        if entry_count > header.entry_count:
            raise ValueError(
                f"the file has more entries than the {header.entry_count:,} that line "
                f"{header.line_count} declares"
            )
        batch = _locate_nonzeros(arrays[0], offset, header) if header.is_dense else Entries(*arrays)
        batches.append(batch)
    if entry_count < header.entry_count:
        raise ValueError(
            f"the file is truncated, with {entry_count:,} of its {header.entry_count:,} entries"
        )
    if header.is_dense:
        for batch in batches:
            _check_values_against_symmetry(batch, header.symmetry)
    if header.symmetry != "general":
        _check_no_symmetric_pairs(batches, header.symmetry)
        batches += [_make_symmetric_entries(batch, header.symmetry) for batch in batches]
    entries = _concatenate_entries(batches)
    return _sort_by_row(entries, header.shape) if header.is_dense else entries


def _concatenate_entries(batches: list[Entries]) -> Entries:
    return Entries(*map(np.concatenate, zip(*batches, strict=True)))


def _parse_batches(texts: Iterable[bytes], header: Header) -> Iterator[list[np.ndarray]]:
    line_number = header.line_count + 1
    for text in texts:
        try:
            arrays, line_count = _parse_batch(text, header)
        except ValueError:
            _raise_for_first_invalid_line(text.split(b"\n"), line_number, header)
            raise
        line_number += line_count
        yield arrays


def _parse_batch(text: bytes, header: Header) -> tuple[list[np.ndarray], int]:
    arrays, line_count = parse_entries(text, header)
    if not header.is_dense:
        _check_values_against_symmetry(Entries(*arrays), header.symmetry)
    return arrays, line_count


def _raise_for_first_invalid_line(
    lines: list[bytes], first_line_number: int, header: Header
) -> None:
    """Finds the line by bisection."""
    start, count = 0, len(lines)
    while count:
        half = (count + 1) // 2
        try:
            _parse_batch(b"\n".join(lines[start : start + half]) + b"\n", header)
            start, count = start + half, count - half
        except ValueError as error:
            if half == 1:
                location = f"line {first_line_number + start}, {decode_text(lines[start])[:80]!r}"
                raise ValueError(f"{location}: {error}") from None
            count = half


def _locate_nonzeros(values: np.ndarray, offset: int, header: Header) -> Entries:
    """A dense file is column-major, and lists only the lower triangle if it has a symmetry."""
    is_nonzero = values != 0
    row_count, file_indices = header.shape[0], offset + np.flatnonzero(is_nonzero)
    if header.symmetry == "general":
        col = file_indices // row_count  # NumPy vectorizes this, but not `divmod`.
        row = file_indices - col * row_count
    else:
        column_ends = np.arange(row_count - (header.symmetry == "skew-symmetric"), 0, -1).cumsum()
        col = np.searchsorted(column_ends, file_indices, side="right")
        row = row_count - (column_ends[col] - file_indices)
    return Entries(values[is_nonzero], row.astype(np.int32), col.astype(np.int32))


def _sort_by_row(entries: Entries, shape: tuple[int, int]) -> Entries:
    data, row, col = entries
    matrix = scipy.sparse.coo_array((data, (row, col)), shape=shape).tocsr().tocoo()
    return Entries(matrix.data, *matrix.coords)


def _check_values_against_symmetry(entries: Entries, symmetry: str) -> None:
    if symmetry not in ("skew-symmetric", "hermitian"):
        return
    data, row, col = entries
    is_skew = symmetry == "skew-symmetric"
    if is_skew and data.dtype == np.int64 and (minimum := np.iinfo(np.int64).min) in data:
        raise ValueError(f"the symmetric entry of {minimum} does not fit int64")
    if (invalid := np.flatnonzero((row == col) & ((data if is_skew else data.imag) != 0))).size:
        value, index = data[invalid[0]], int(row[invalid[0]]) + 1
        raise ValueError(
            f"the diagonal of a {symmetry} matrix must be {'zero' if is_skew else 'real'}, "
            f"got {value} at {(index, index)}"
        )


def _check_no_symmetric_pairs(batches: list[Entries], symmetry: str) -> None:
    has_lower = any((row > col).any() for _, row, col in batches)
    if not (has_lower and any((row < col).any() for _, row, col in batches)):
        return
    _, row, col = _concatenate_entries(batches)
    is_lower, is_upper = row > col, row < col
    keys = np.maximum(row, col).astype(np.int64) << 32 | np.minimum(row, col)
    if (repeated_keys := np.intersect1d(keys[is_lower], keys[is_upper])).size:
        i, j = (index + 1 for index in divmod(int(repeated_keys[0]), 1 << 32))
        raise ValueError(
            f"the file lists both {(i, j)} and {(j, i)}, but in a {symmetry} file one implies the "
            "other. If it lists every entry, change the symmetry in line 1 to 'general'."
        )


def _make_symmetric_entries(entries: Entries, symmetry: str) -> Entries:
    is_off_diagonal = entries.row != entries.col
    data, row, col = (array[is_off_diagonal] for array in entries)
    return Entries(_SYMMETRIC_VALUE_FUNCTIONS[symmetry](data, out=data), col, row)
