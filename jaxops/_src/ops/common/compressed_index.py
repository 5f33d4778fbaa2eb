"""A sparsity pattern grouped by row, its validation, and poisoning results if it is invalid."""

from typing import NamedTuple

import jax
import jax.numpy as jnp

from jaxops._src.library.signature import ArrayType, format_array_type
from jaxops._src.ops.common.dtypes import INDEX_DTYPES
from jaxops._src.ops.common.guard import (
    CORRUPTION_MESSAGE,
    GUARD_LENGTH,
    has_guard_type,
    is_guard_valid,
)


class CompressedIndex(NamedTuple):
    """Row `r` has the entries from `indptr[r]` to `indptr[r + 1]`, and the rest are padding.

    Entry `e` is in column `indices[e]`. Its value is in slot `value_indices[e]` of the matrix's
    values, or in slot `e` if `value_indices` is None. An index holds no copy of the values, so a
    matrix has a single leaf to differentiate.
    """

    indptr: jax.Array
    indices: jax.Array
    value_indices: jax.Array | None = None
    guard: jax.Array | None = None
    """The matrix's guard, which each kernel checks."""

    @property
    def arrays(self) -> tuple[jax.Array, jax.Array, jax.Array | None]:
        """The buffers that a handler takes, apart from the guard."""
        return self.indptr, self.indices, self.value_indices

    @property
    def row_count(self) -> int:
        return self.indptr.shape[-1] - 1

    @property
    def capacity(self) -> int:
        return self.indices.shape[-1]


def check_indices_match(
    name: str, csr_index: object, csc_index: object, **slot_arrays: ArrayType | None
) -> None:
    """Raises unless the types are those of one pattern, grouped by row and by column.

    Each of `slot_arrays` must have one element for each slot. Errors start with `name`.
    """
    if not isinstance(csr_index, CompressedIndex) or not isinstance(csc_index, CompressedIndex):
        raise TypeError(
            f"{name}: expected a sparse matrix, or a CompressedIndex for both csr_index and "
            f"csc_index, got {type(csr_index).__name__} and {type(csc_index).__name__}"
        )
    if mismatch := _find_type_mismatch(csr_index, csc_index):
        raise TypeError(f"{name}: {CORRUPTION_MESSAGE}. Expected {mismatch}")
    for array_name, array in slot_arrays.items():
        if array is None or array.shape[-1:] != (csr_index.capacity,):
            raise ValueError(
                f"{name}: expected {array_name}.shape[-1] == capacity == {csr_index.capacity}, "
                f"got {None if array is None else format_array_type(array)}"
            )


def _find_type_mismatch(csr_index: CompressedIndex, csc_index: CompressedIndex) -> str | None:
    """Returns the expected and the actual type of the first array that has a wrong type."""
    indices = csr_index.indices
    if indices.ndim == 0 or indices.dtype not in INDEX_DTYPES:
        return f"csr_index.indices to be an int32 or int64 vector, got {format_array_type(indices)}"
    for index_name, index in (("csr_index", csr_index), ("csc_index", csc_index)):
        for field, array in zip(index._fields, index.arrays, strict=False):
            if array is None:
                continue
            if array.ndim == 0 or array.dtype != indices.dtype:
                expected = f"a vector of {indices.dtype}"
            elif field != "indptr" and array.shape[-1] != csr_index.capacity:
                expected = f"of length capacity == {csr_index.capacity}"
            else:
                continue
            return f"{index_name}.{field} to be {expected}, got {format_array_type(array)}"
    if csr_index.guard is not None and not has_guard_type(csr_index.guard):
        return f"guard to be {GUARD_LENGTH} integers, got {format_array_type(csr_index.guard)}"
    return None


class Entries(NamedTuple):
    """An unbatched `CompressedIndex` as coordinates. The `row` of padding is `row_count`."""

    row: jax.Array
    col: jax.Array
    entry_mask: jax.Array
    is_valid: jax.Array


def decompress_index(index: CompressedIndex, column_count: int) -> Entries:
    indptr, indices, value_indices, guard = index
    entry_indices = jnp.arange(index.capacity, dtype=indptr.dtype)
    row = jnp.searchsorted(indptr[1:], entry_indices, side="right").astype(indptr.dtype)
    entry_mask = entry_indices < indptr[-1]
    is_valid = (indptr[0] == 0) & jnp.all(indptr[:-1] <= indptr[1:])
    is_valid &= indptr[-1] <= index.capacity
    is_valid &= jnp.all(is_in_range(indices, column_count) | ~entry_mask)
    if value_indices is not None:
        is_valid &= jnp.all(is_in_range(value_indices, index.capacity))
    if guard is not None:
        is_valid &= is_guard_valid(guard)
    return Entries(row, indices, entry_mask, is_valid)


def is_in_range(indices: jax.Array, bound: int) -> jax.Array:
    return (indices >= 0) & (indices < bound)


def take_rows(dense: jax.Array, indices: jax.Array) -> jax.Array:
    """Returns `dense[indices]`, with unspecified rows for indices that are out of range."""
    if dense.shape[0] == 0:
        return jnp.zeros((*indices.shape, *dense.shape[1:]), dense.dtype)
    return jnp.take(dense, indices, axis=0, mode="clip")


def poison_if_invalid(is_valid: jax.Array, result: jax.Array) -> jax.Array:
    """Returns `result` if `is_valid`, else NaN with NaN gradients, an extreme integer or True."""
    if result.dtype == bool:
        return result | ~is_valid
    if not jnp.issubdtype(result.dtype, jnp.inexact):
        limits = jnp.iinfo(result.dtype)
        return jnp.where(is_valid, result, jnp.array(limits.min or limits.max, result.dtype))
    # A constant NaN would trigger `jax.debug_nans` for a valid result too.
    flag = is_valid.astype(result.dtype)
    return jnp.where(is_valid, result, jnp.where(is_valid, 0, result) * (flag / flag))


def has_valid_indices(csr_index: CompressedIndex, csc_index: CompressedIndex) -> jax.Array:
    """Checks the guard, and that no invalid index poisoned either index when it was built."""
    is_valid = jnp.all(csr_index.indptr[..., 0] == 0) & jnp.all(csc_index.indptr[..., 0] == 0)
    return is_valid if csr_index.guard is None else is_valid & is_guard_valid(csr_index.guard)


def propagate_poison(
    result: jax.Array, csr_index: CompressedIndex, csc_index: CompressedIndex
) -> jax.Array:
    """Poisons an integer `result` again after arithmetic, which preserves only NaN as poison."""
    if jnp.issubdtype(result.dtype, jnp.inexact):
        return result
    return poison_if_invalid(has_valid_indices(csr_index, csc_index), result)
