"""A product of two dense matrices, sampled at a pattern: `out[slot] = u[row] · v[col]`."""

from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp

from jaxops._src.library.signature import Arguments, ArrayType
from jaxops._src.ops.common.batching import (
    broadcast_batch_shapes,
    make_batching_rule,
    map_over_batch,
)
from jaxops._src.ops.common.compressed_index import (
    CompressedIndex,
    check_indices_match,
    decompress_index,
    poison_if_invalid,
    take_rows,
)
from jaxops._src.ops.common.dtypes import DType, check_kernel_dtypes, get_accumulation_dtype
from jaxops._src.ops.common.multilinear import check_linear_in_one, make_multilinear_jvp
from jaxops._src.ops.common.native import register_cpu
from jaxops._src.ops.common.schedule import make_plan, register_scheduled
from jaxops._src.ops.common.sharding import register_sharded
from jaxops._src.ops.declarations import sddmm_op
from jaxops._src.ops.spmm import compute_dense_cotangent

_CORE_NDIMS = {"u": 2, "v": 2, "csr_index": 1, "csc_index": 1}


def _infer_result_type(
    matrix: None,
    u: ArrayType,
    v: ArrayType,
    csr_index: CompressedIndex,
    csc_index: CompressedIndex,
    *,
    dtype: DType | None,
) -> jax.ShapeDtypeStruct:
    name = "jaxops.sddmm"
    check_indices_match(name, csr_index, csc_index)
    batch_shape = broadcast_batch_shapes(name, ((csr_index, csc_index), 1), ((u, v), 2))
    if u.shape[-2] != csr_index.row_count:
        raise ValueError(
            f"{name}: expected u.shape[-2] == row_count == {csr_index.row_count}, "
            f"got u.shape == {u.shape}"
        )
    if v.shape[-2:] != (expected_shape := (csc_index.row_count, u.shape[-1])):
        raise ValueError(
            f"{name}: expected v.shape[-2:] == (column_count, u.shape[-1]) == {expected_shape}, "
            f"got v.shape == {v.shape}"
        )
    dtype = check_kernel_dtypes(name, {"u": u, "v": v}, dtype)
    return jax.ShapeDtypeStruct((*batch_shape, csr_index.capacity), dtype)


def _compute_reference(
    matrix: None,
    u: jax.Array,
    v: jax.Array,
    csr_index: CompressedIndex,
    csc_index: CompressedIndex,
    *,
    dtype: DType | None,
) -> jax.Array:
    def compute_unbatched(
        u: jax.Array, v: jax.Array, csr_index: CompressedIndex, csc_index: CompressedIndex
    ) -> jax.Array:
        row, col, entry_mask, is_valid = decompress_index(csr_index, csc_index.row_count)
        accumulation_dtype = get_accumulation_dtype(u.dtype)
        u_rows = take_rows(u, row).astype(accumulation_dtype)
        v_rows = take_rows(v, col).astype(accumulation_dtype)
        values = jnp.where(entry_mask, (u_rows * v_rows).sum(-1, dtype=accumulation_dtype), 0)
        if csr_index.value_indices is not None:
            values = jnp.zeros_like(values).at[csr_index.value_indices].set(values)
        return poison_if_invalid(is_valid, values)

    result = map_over_batch(compute_unbatched, (u, 2), (v, 2), (csr_index, 1), (csc_index, 1))
    return result.astype(dtype or u.dtype)


def _compute_transpose(
    cotangent: jax.Array,
    linear_names: frozenset[str],
    matrix: None,
    u: jax.Array,
    v: jax.Array,
    csr_index: CompressedIndex,
    csc_index: CompressedIndex,
    *,
    dtype: DType | None,
) -> Arguments:
    check_linear_in_one("jaxops.sddmm", linear_names, "u", "v")
    if "u" in linear_names:
        return {"u": compute_dense_cotangent(u, v, cotangent, csr_index, csc_index)}
    return {"v": compute_dense_cotangent(v, u, cotangent, csc_index, csr_index)}


def _call_native(
    call_handler: Callable[..., jax.Array],
    matrix: None,
    u: jax.Array,
    v: jax.Array,
    csr_index: CompressedIndex,
    csc_index: CompressedIndex,
    *,
    dtype: DType | None,
) -> jax.Array:
    # Either index gives the same result, and one without `value_indices` writes it sequentially.
    if csc_index.value_indices is None:
        return call_handler(*csc_index.arrays, v, u)
    return call_handler(*csr_index.arrays, u, v)


def _make_cuda_plan(
    result_types: Sequence[ArrayType],
    indptr: ArrayType,
    indices: ArrayType,
    value_indices: ArrayType | None,
    u: ArrayType,
    v: ArrayType,
) -> Any:
    return make_plan("sddmm", result_types[0].shape[:-1], indptr, indices, v)


sddmm_op.register_abstract_eval(_infer_result_type)
sddmm_op.register_kernel("Reference", _compute_reference)
sddmm_op.register_jvp(make_multilinear_jvp(sddmm_op))
sddmm_op.register_transpose(_compute_transpose)
sddmm_op.register_batching(make_batching_rule(sddmm_op, _CORE_NDIMS))
register_sharded(sddmm_op, _CORE_NDIMS)
register_cpu(sddmm_op, _call_native)
register_scheduled(sddmm_op, _call_native, _make_cuda_plan)
