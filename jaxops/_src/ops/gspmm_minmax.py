"""The maximum or minimum of `x[col] * edge[slot]`, or of their sum, over each row's entries."""

import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp

from jaxops._src.library.operator import define
from jaxops._src.library.signature import Arguments, ArrayType
from jaxops._src.ops.common import features
from jaxops._src.ops.common.batching import make_batching_rule, map_over_batch
from jaxops._src.ops.common.compressed_index import CompressedIndex, decompress_index, take_rows
from jaxops._src.ops.common.features import CORE_NDIM
from jaxops._src.ops.common.multilinear import zero_infinities
from jaxops._src.ops.common.sharding import register_sharded
from jaxops._src.ops.gspmm import gspmm_op, infer_gspmm_type
from jaxops._src.ops.spmm_minmax import check_arg_capacity, find_row_extrema

# `arg_indices` is as for `spmm_minmax`.
gspmm_minmax_op = define(
    "jaxops::gspmm_minmax(Tensor? matrix, Tensor? x, Tensor? edge, Tensor?[] csr_index=[],"
    " Tensor?[] csc_index=[], *, bool is_max, bool is_partial=False, bool is_add=False)"
    " -> (Tensor, Tensor arg_indices)"
)
_CORE_NDIMS = features.make_core_ndims("x", "edge")

type _Results = tuple[jax.Array, jax.Array]


def _infer_result_types(
    matrix: None,
    x: ArrayType | None,
    edge: ArrayType | None,
    csr_index: CompressedIndex,
    csc_index: CompressedIndex,
    *,
    is_max: bool,
    is_partial: bool,
    is_add: bool,
) -> tuple[jax.ShapeDtypeStruct, jax.ShapeDtypeStruct]:
    feature_shape = features.get_feature_shape(x, edge)
    result = infer_gspmm_type(
        None, x, edge, None, csr_index, csc_index, feature_shape=feature_shape, dtype=None
    )
    check_arg_capacity("jaxops.gspmm with max or min", csr_index)
    return result, jax.ShapeDtypeStruct(result.shape, jnp.int32)


def _compute_reference(
    matrix: None,
    x: jax.Array | None,
    edge: jax.Array | None,
    csr_index: CompressedIndex,
    csc_index: CompressedIndex,
    *,
    is_max: bool,
    is_partial: bool,
    is_add: bool,
) -> _Results:
    def compute_unbatched(arrays: list[Any], indices: list[CompressedIndex]) -> _Results:
        (x, edge), (csr_index, csc_index) = arrays, indices
        entries = decompress_index(csr_index, csc_index.row_count)
        factors = [(x, entries.col), (edge, features.get_entry_slots(csr_index))]
        messages = features.compute_messages(factors, entries, is_add)
        extrema, arg_indices = find_row_extrema(messages, csr_index, entries, is_max)
        return extrema.astype((edge if x is None else x).dtype), arg_indices

    return map_over_batch(compute_unbatched, ([x, edge], CORE_NDIM), ([csr_index, csc_index], 1))


def _compute_jvp(
    tangents: Arguments,
    results: _Results,
    matrix: None,
    x: jax.Array | None,
    edge: jax.Array | None,
    csr_index: CompressedIndex,
    csc_index: CompressedIndex,
    *,
    is_max: bool,
    is_partial: bool,
    is_add: bool,
) -> tuple[jax.Array, None]:
    extrema, arg_indices = results
    sum_selected = functools.partial(
        gspmm_op,
        None,
        selection=_convert_to_slots(arg_indices, csr_index),
        csr_index=csr_index,
        csc_index=csc_index,
        feature_shape=features.get_feature_shape(extrema),
        dtype=extrema.dtype,
    )
    factors = {"x": None, "edge": None} if is_add else {"x": x, "edge": edge}
    if is_partial:
        factors = zero_infinities(factors)
    first, *others = (sum_selected(**factors | {name: tangents[name]}) for name in tangents)
    return sum(others, first), None


def _convert_to_slots(arg_indices: jax.Array, csr_index: CompressedIndex) -> jax.Array:
    """Converts 1-based entry indices to 1-based slots. The 0 of an empty row stays 0."""

    def convert_unbatched(arg_indices: jax.Array, value_indices: jax.Array) -> jax.Array:
        slots = take_rows(value_indices, arg_indices - 1).astype(arg_indices.dtype)
        return jnp.where(arg_indices > 0, slots + 1, arg_indices)

    if csr_index.value_indices is None:
        return arg_indices
    return map_over_batch(convert_unbatched, (arg_indices, CORE_NDIM), (csr_index.value_indices, 1))


def _call_native(
    call_handler: Callable[..., _Results],
    matrix: None,
    x: jax.Array | None,
    edge: jax.Array | None,
    csr_index: CompressedIndex,
    csc_index: CompressedIndex,
    **statics: bool,
) -> _Results:
    return call_handler(*csr_index.arrays, x, edge, column_count=csc_index.row_count, **statics)


gspmm_minmax_op.register_abstract_eval(_infer_result_types)
gspmm_minmax_op.register_kernel("Reference", _compute_reference)
gspmm_minmax_op.register_jvp(_compute_jvp)
gspmm_minmax_op.register_batching(make_batching_rule(gspmm_minmax_op, _CORE_NDIMS))
register_sharded(gspmm_minmax_op, _CORE_NDIMS)
features.register_native(gspmm_minmax_op, _call_native, "minmax")
