"""Sums, diagonals and conversions, built on the two products.

That makes them fast and differentiable, and an invalid traced index fails as it does in a product.
"""

import jax
import jax.numpy as jnp
from jax.typing import DTypeLike

from jaxops._src.ops.common.compressed_index import (
    CompressedIndex,
    has_valid_indices,
    poison_if_invalid,
)
from jaxops._src.ops.common.dtypes import get_accumulation_dtype, get_native_dtype
from jaxops._src.ops.common.sharding import replicate
from jaxops._src.sparse.entry import entry_point
from jaxops._src.sparse.local_pytree import LocalPytree
from jaxops._src.sparse.products import multiply_dense, sample_product
from jaxops._src.sparse.pytree import MatrixPytree


def sum_rows(a: MatrixPytree, dtype: DTypeLike) -> jax.Array:
    if jnp.iscomplexobj(a.data):
        # A product with 1 + 0j would turn an infinite part into NaN.
        parts = a.data.real, a.data.imag
        return jax.lax.complex(*(sum_rows(a._replace_data(part), part.dtype) for part in parts))
    return multiply_dense(a, jnp.ones((a.shape[1], 1), a.dtype), dtype).squeeze(1)


@entry_point()
def compute_coordinates(a: MatrixPytree) -> tuple[jax.Array, jax.Array, jax.Array]:
    """Returns each slot's row and column, and whether it is an entry. Padding is at (0, 0)."""
    # Counting from 1 distinguishes entries from padding, which samples as 0.
    row, col = (_gather_by_row(b, jnp.arange(1, b.shape[0] + 1, dtype="int32")) for b in (a, a.T))
    return jnp.where(row > 0, row - 1, row), jnp.where(col > 0, col - 1, col), row != 0


def add_value_indices(index: CompressedIndex) -> CompressedIndex:
    """Makes `value_indices` explicit where it is the identity."""
    if index.value_indices is not None:
        return index
    return index._replace(value_indices=_enumerate_slots(index.indices))


@entry_point()
def compute_jax_coordinates(a: MatrixPytree) -> tuple[jax.Array, jax.Array, jax.Array]:
    """Returns values, rows and columns with the padding of JAX's formats: zero, out of range."""
    row, col, entry_mask = compute_coordinates(a)
    data = poison_if_invalid(jnp.all(row >= 0), a._mask_values(entry_mask, a.data))
    return data, jnp.where(entry_mask, row, a.shape[0]), jnp.where(entry_mask, col, a.shape[1])


@entry_point()
def compute_dense(a: LocalPytree) -> jax.Array:
    row, col, entry_mask = compute_coordinates(a)
    is_valid = jnp.all(row >= 0) & has_valid_indices(a._csr_index, a._csc_index)
    accumulation_dtype = get_accumulation_dtype(get_native_dtype(a.dtype))
    data = a._mask_values(entry_mask, a.data).astype(accumulation_dtype)
    data = poison_if_invalid(is_valid, data)
    dense = jnp.zeros(a.shape, data.dtype)
    if dense.size:
        # Padding adds zeros. Poisoned entries are kept, so that they get poisoned gradients.
        dense = dense.at[jnp.maximum(row, 0), jnp.maximum(col, 0)].add(data)
    return poison_if_invalid(is_valid, dense.astype(a.dtype))


@entry_point(1)
def compute_sum(a: MatrixPytree, axis: int | None) -> jax.Array:
    dtype = jax.eval_shape(jnp.sum, a.data).dtype
    if axis is None:
        return a._propagate_poison(sum_rows(a, get_accumulation_dtype(dtype)).sum().astype(dtype))
    return sum_rows(a if axis % 2 else a.T, dtype)


@entry_point(1)
def compute_diagonal(a: MatrixPytree, offset: int) -> jax.Array:
    """`offset` is in [-row_count, column_count]."""
    row, col, _ = compute_coordinates(a)
    a = a._replace_data(a._mask_values(col - row == offset, a.data))
    starts = max(-offset, 0), max(offset, 0)
    axis = 0 if a.shape[0] - starts[0] <= a.shape[1] - starts[1] else 1
    sums = sum_rows(a.T if axis else a, a.dtype)
    return replicate(sums)[starts[axis] :] if starts[axis] else sums


@entry_point()
def scale_data(a: MatrixPytree, row_factors: jax.Array, column_factors: jax.Array) -> jax.Array:
    with jax.numpy_dtype_promotion("standard"):
        dtype = jnp.result_type(a.data, row_factors, column_factors)
    accumulation_dtype = get_accumulation_dtype(get_native_dtype(dtype))
    u, v = (factors.astype(dtype)[:, None] for factors in (row_factors, column_factors))
    data = a._reshard_values(a.data).astype(accumulation_dtype)
    return a._propagate_poison((data * sample_product(a, u, v, accumulation_dtype)).astype(dtype))


def _gather_by_row(a: MatrixPytree, row_values: jax.Array) -> jax.Array:
    """Returns `row_values[row]` for each entry, and 0 for padding."""
    ones = jnp.ones((a.shape[1], 1), row_values.dtype)
    return sample_product(a, row_values[:, None], ones, row_values.dtype)


@entry_point()
def _enumerate_slots(indices: jax.Array) -> jax.Array:
    # Using `indices` puts the result on their device.
    return 0 * indices + jnp.arange(indices.size, dtype=indices.dtype)
