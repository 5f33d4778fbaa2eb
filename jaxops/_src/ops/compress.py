"""Builds a compressed index from coordinates, keeping their order within each row or column."""

import jax
import jax.numpy as jnp

from jaxops._src.library.operator import define
from jaxops._src.library.signature import ArrayType
from jaxops._src.ops.common.batching import (
    broadcast_batch_shapes,
    make_batching_rule,
    map_over_batch,
)
from jaxops._src.ops.common.compressed_index import is_in_range, poison_if_invalid
from jaxops._src.ops.common.dtypes import check_index_dtypes
from jaxops._src.ops.common.native import get_sort_scratch_bytes, register_cpu, register_cuda

compress_op = define(
    "jaxops::compress(Tensor row, Tensor col, Tensor mask, *, int[] shape, bool by_column=False)"
    " -> (Tensor indptr, Tensor indices, Tensor value_indices)"
)
_CORE_NDIMS = {"row": 1, "col": 1, "mask": 1}


def _infer_result_types(
    row: ArrayType, col: ArrayType, mask: ArrayType, *, shape: tuple[int, int], by_column: bool
) -> tuple[jax.ShapeDtypeStruct, ...]:
    name = "jaxops.compress"
    batch_shape = broadcast_batch_shapes(name, ((row, col, mask), 1))
    check_index_dtypes(name, row=row, col=col)
    if mask.dtype != bool:
        raise TypeError(f"{name}: expected mask.dtype == bool, got {mask.dtype}")
    if not row.shape[-1] == col.shape[-1] == mask.shape[-1]:
        raise ValueError(
            f"{name}: expected row, col and mask of one length, "
            f"got the shapes {row.shape}, {col.shape} and {mask.shape}"
        )
    return make_index_types(batch_shape, shape[by_column], row)


def make_index_types(
    batch_shape: tuple[int, ...], row_count: int, indices: ArrayType
) -> tuple[jax.ShapeDtypeStruct, ...]:
    """Returns the types of a new index's arrays, with the capacity and dtype of `indices`."""
    lengths = (row_count + 1, indices.shape[-1], indices.shape[-1])
    return tuple(jax.ShapeDtypeStruct((*batch_shape, length), indices.dtype) for length in lengths)


def _compute_reference(
    row: jax.Array, col: jax.Array, mask: jax.Array, *, shape: tuple[int, int], by_column: bool
) -> tuple[jax.Array, ...]:
    def compute_unbatched(row: jax.Array, col: jax.Array, mask: jax.Array) -> tuple[jax.Array, ...]:
        is_valid = jnp.all(is_in_range(row, shape[0]) & is_in_range(col, shape[1]) | ~mask)
        major, minor = (col, row) if by_column else (row, col)
        return sort_by_row(major, minor, mask, is_valid, shape[by_column])

    return map_over_batch(compute_unbatched, (row, 1), (col, 1), (mask, 1))


def sort_by_row(
    row: jax.Array, col: jax.Array, entry_mask: jax.Array, is_valid: jax.Array, row_count: int
) -> tuple[jax.Array, ...]:
    """Returns `indptr`, `indices` and `value_indices` for unbatched coordinates, in plain JAX."""
    keys = jnp.where(entry_mask, row, row_count)
    slots = jnp.arange(keys.size, dtype=keys.dtype)
    keys, indices, value_indices = jax.lax.sort(
        (keys, jnp.where(entry_mask, col, 0), slots), is_stable=True
    )
    indptr = jnp.searchsorted(keys, jnp.arange(row_count + 1, dtype=keys.dtype)).astype(keys.dtype)
    return tuple(poison_if_invalid(is_valid, array) for array in (indptr, indices, value_indices))


compress_op.register_abstract_eval(_infer_result_types)
compress_op.register_kernel("Reference", _compute_reference)
compress_op.register_batching(make_batching_rule(compress_op, _CORE_NDIMS))
compress_op.register_core_ndims(_CORE_NDIMS)
register_cpu(compress_op)
register_cuda(compress_op, scratch=get_sort_scratch_bytes)
