"""The maximum or minimum of `values[slot] * b[col]` over each row, for every column of `b`."""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp

from jaxops._src.library.operator import define
from jaxops._src.library.signature import Arguments, ArrayType
from jaxops._src.ops import spmm
from jaxops._src.ops.common.batching import make_batching_rule, map_over_batch
from jaxops._src.ops.common.compressed_index import (
    CompressedIndex,
    Entries,
    decompress_index,
    poison_if_invalid,
    take_rows,
)
from jaxops._src.ops.common.dtypes import DType
from jaxops._src.ops.common.multilinear import apply_product_rule, zero_infinities
from jaxops._src.ops.common.native import register_cpu
from jaxops._src.ops.common.schedule import make_plan, register_scheduled
from jaxops._src.ops.common.sharding import register_sharded
from jaxops._src.ops.common.sizes import is_statically_less
from jaxops._src.ops.gather_arg_terms import gather_arg_terms

# `arg_indices` has the 1-based index in `csr_index` of the first entry that attains each element,
# or 0 for an empty row. It has no rows unless `return_arg_indices` is set. With `is_partial` the
# result may lose to another block's, so its derivative takes an infinite factor as 0, since that
# would turn the loser's zero cotangent into NaN.
spmm_minmax_op = define(
    "jaxops::spmm_minmax(Tensor? matrix, Tensor b, Tensor? values=None, Tensor?[] csr_index=[],"
    " Tensor?[] csc_index=[], *, bool is_max, bool is_partial=False, ScalarType? dtype=None,"
    " bool return_arg_indices=False) -> (Tensor, Tensor arg_indices)"
)

type _Results = tuple[jax.Array, jax.Array]


def _infer_result_types(
    matrix: None,
    b: ArrayType,
    values: ArrayType,
    csr_index: CompressedIndex,
    csc_index: CompressedIndex,
    *,
    is_max: bool,
    is_partial: bool,
    dtype: DType | None,
    return_arg_indices: bool,
) -> tuple[jax.ShapeDtypeStruct, jax.ShapeDtypeStruct]:
    name = "jaxops.spmm with max or min"
    result = spmm.infer_spmm_type(name, None, b, values, csr_index, csc_index, dtype=dtype)
    if jnp.issubdtype(values.dtype, jnp.complexfloating):
        raise TypeError(f"{name}: expected real values and b, but cannot order {values.dtype}")
    check_arg_capacity(name, csr_index)
    arg_shape = (*result.shape[:-2], csr_index.row_count * return_arg_indices, b.shape[-1])
    return result, jax.ShapeDtypeStruct(arg_shape, jnp.int32)


def check_arg_capacity(name: str, csr_index: CompressedIndex) -> None:
    """Raises ValueError unless int32 can hold every arg index."""
    if is_statically_less(jnp.iinfo(jnp.int32).max, csr_index.capacity):
        raise ValueError(f"{name}: expected capacity < 2**31, got {csr_index.capacity}")


def find_row_extrema(
    terms: jax.Array, csr_index: CompressedIndex, entries: Entries, is_max: bool
) -> _Results:
    """Returns each row's extremum of the unbatched `terms`, and its arg index."""
    row, row_count, capacity = entries.row, csr_index.row_count, csr_index.capacity
    feature_axes = range(1, terms.ndim)
    extrema = (jax.ops.segment_max if is_max else jax.ops.segment_min)(terms, row, row_count)
    is_extremum = (terms == take_rows(extrema, row)) | (terms != terms)
    ordinals = jnp.expand_dims(jnp.arange(1, capacity + 1, dtype=jnp.int32), feature_axes)
    arg_indices = jax.ops.segment_min(jnp.where(is_extremum, ordinals, capacity), row, row_count)
    is_empty = jnp.expand_dims(jnp.diff(csr_index.indptr) == 0, feature_axes)
    extrema, arg_indices = (
        poison_if_invalid(entries.is_valid, jnp.where(is_empty, 0, array))
        for array in (extrema, arg_indices)
    )
    return extrema, arg_indices


def _compute_reference(
    matrix: None,
    b: jax.Array,
    values: jax.Array,
    csr_index: CompressedIndex,
    csc_index: CompressedIndex,
    *,
    is_max: bool,
    is_partial: bool,
    dtype: DType | None,
    return_arg_indices: bool,
) -> _Results:
    def compute_unbatched(
        values: jax.Array, b: jax.Array, csr_index: CompressedIndex, csc_index: CompressedIndex
    ) -> _Results:
        entries = decompress_index(csr_index, csc_index.row_count)
        terms = spmm.compute_entry_terms(values, b, csr_index, entries)
        extrema, arg_indices = find_row_extrema(terms, csr_index, entries, is_max)
        arg_row_count = csr_index.row_count * return_arg_indices
        return extrema.astype(dtype or values.dtype), arg_indices[:arg_row_count]

    return map_over_batch(compute_unbatched, (values, 1), (b, 2), (csr_index, 1), (csc_index, 1))


def _compute_forward(
    *args: Any, return_arg_indices: bool, **statics: Any
) -> tuple[_Results, jax.Array]:
    """Returns the results, and `arg_indices` as the JVP's residual, from one pass."""
    result, arg_indices = spmm_minmax_op(*args, **statics, return_arg_indices=True)
    return (result, arg_indices if return_arg_indices else arg_indices[..., :0, :]), arg_indices


def _compute_jvp(
    tangents: Arguments,
    arg_indices: jax.Array,
    matrix: None,
    b: jax.Array,
    values: jax.Array,
    csr_index: CompressedIndex,
    csc_index: CompressedIndex,
    *,
    is_max: bool,
    is_partial: bool,
    dtype: DType | None,
    return_arg_indices: bool,
) -> tuple[jax.Array, None]:
    gather_terms = functools.partial(
        gather_arg_terms, arg_indices=arg_indices, csr_index=csr_index, csc_index=csc_index
    )
    if is_partial:
        values, b = zero_infinities((values, b))
    first_term, *other_terms = apply_product_rule(gather_terms, tangents, values=values, b=b)
    return sum(other_terms, first_term).astype(dtype or values.dtype), None


def _call_native(
    call_handler: Callable[..., _Results],
    matrix: None,
    b: jax.Array,
    values: jax.Array,
    csr_index: CompressedIndex,
    csc_index: CompressedIndex,
    *,
    is_max: bool,
    is_partial: bool,
    dtype: DType | None,
    return_arg_indices: bool,
) -> _Results:
    # The handler infers `dtype` and `return_arg_indices` from the types of its result buffers.
    return call_handler(*csr_index.arrays, values, b, is_max=is_max)


def _make_cuda_plan(
    result_types: Sequence[ArrayType],
    indptr: ArrayType,
    indices: ArrayType,
    value_indices: ArrayType | None,
    values: ArrayType,
    b: ArrayType,
) -> Any:
    return make_plan("minmax", result_types[0].shape[:-2], indptr, indices, b)


spmm_minmax_op.register_abstract_eval(_infer_result_types)
spmm_minmax_op.register_kernel("Reference", _compute_reference)
spmm_minmax_op.register_jvp(_compute_jvp, forward=_compute_forward)
spmm_minmax_op.register_batching(make_batching_rule(spmm_minmax_op, spmm.CORE_NDIMS))
register_sharded(spmm_minmax_op, spmm.CORE_NDIMS)
register_cpu(spmm_minmax_op, _call_native)
register_scheduled(spmm_minmax_op, _call_native, _make_cuda_plan)
