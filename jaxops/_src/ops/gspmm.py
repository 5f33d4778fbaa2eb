"""Sums messages over each row's entries: `out[row] += x[col] * edge[slot]`.

`gspmm` and `gsddmm` are partial applications of one trilinear form, the sum over entries and
features of `u[row] * edge[slot] * v[col]`. So derivatives of every order use these two operators.

In both, a factor that is None is 1, and the result is summed over the feature axes where
`feature_shape` has size 1. A `selection` keeps only the terms with `selection[row] == slot + 1`, or
`selection[col]` if `selects_by_column`. That gives the derivatives of a maximum.
"""

import functools
from collections.abc import Callable
from typing import Any

import jax

from jaxops._src.library.operator import define
from jaxops._src.library.signature import Arguments, ArrayType
from jaxops._src.ops.common import features
from jaxops._src.ops.common.batching import make_batching_rule, map_over_batch
from jaxops._src.ops.common.compressed_index import (
    CompressedIndex,
    check_indices_match,
    decompress_index,
    poison_if_invalid,
)
from jaxops._src.ops.common.dtypes import DType
from jaxops._src.ops.common.features import CORE_NDIM, FeatureShape
from jaxops._src.ops.common.multilinear import check_linear_in_one, make_multilinear_jvp
from jaxops._src.ops.common.sharding import register_sharded
from jaxops._src.ops.declarations import gsddmm_op, gspmm_pushforward_op

gspmm_op = define(
    "jaxops::gspmm(Tensor? matrix, Tensor? x, Tensor? edge, Tensor? selection=None,"
    " Tensor?[] csr_index=[], Tensor?[] csc_index=[], *, Any feature_shape,"
    " ScalarType dtype, bool selects_by_column=False) -> Tensor"
)
_NAME = "jaxops.gspmm"
_CORE_NDIMS = features.make_core_ndims("x", "edge", "selection")

compute_gspmm = functools.partial(features.call_with_kernel_dtypes, gspmm_op)


def infer_gspmm_type(
    matrix: None,
    x: ArrayType | None,
    edge: ArrayType | None,
    selection: ArrayType | None,
    csr_index: CompressedIndex,
    csc_index: CompressedIndex,
    *,
    feature_shape: FeatureShape,
    dtype: DType | None,
    selects_by_column: bool = False,
) -> jax.ShapeDtypeStruct:
    check_indices_match(_NAME, csr_index, csc_index)
    operands = {
        "x": (x, csc_index.row_count),
        "edge": (edge, csr_index.capacity),
        "selection": (selection, (csc_index if selects_by_column else csr_index).row_count),
    }
    core_shape = (csr_index.row_count, *feature_shape)
    return features.infer_message_type(_NAME, (csr_index, csc_index), operands, core_shape, dtype)


def _compute_reference(
    matrix: None,
    x: jax.Array | None,
    edge: jax.Array | None,
    selection: jax.Array | None,
    csr_index: CompressedIndex,
    csc_index: CompressedIndex,
    *,
    feature_shape: FeatureShape,
    dtype: DType,
    selects_by_column: bool,
) -> jax.Array:
    def compute_unbatched(arrays: list[Any], indices: list[CompressedIndex]) -> jax.Array:
        (x, edge, selection), (csr_index, csc_index) = arrays, indices
        entries = decompress_index(csr_index, csc_index.row_count)
        slots = features.get_entry_slots(csr_index)
        messages = features.compute_messages([(x, entries.col), (edge, slots)], entries)
        nodes = entries.col if selects_by_column else entries.row
        messages = features.select_messages(messages, selection, nodes, slots)
        sums = jax.ops.segment_sum(messages, entries.row, csr_index.row_count)
        return poison_if_invalid(entries.is_valid, features.sum_features(sums, feature_shape))

    operands = ([x, edge, selection], CORE_NDIM), ([csr_index, csc_index], 1)
    return map_over_batch(compute_unbatched, *operands).astype(dtype)


_compute_unfused_jvp = make_multilinear_jvp(gspmm_op)


def _compute_jvp(tangents: Arguments, result: jax.Array, *args: Any, **kwargs: Any) -> jax.Array:
    arguments = gspmm_op.signature.bind(args, kwargs)
    x, edge = arguments["x"], arguments["edge"]
    if (
        len(tangents) == 2
        and arguments["selection"] is None
        and x.shape[:-CORE_NDIM] == edge.shape[:-CORE_NDIM] == result.shape[:-CORE_NDIM]
        and features.get_feature_shape(x, edge) == features.get_feature_shape(result)
        and x.dtype == result.dtype
    ):
        indices = arguments["csr_index"], arguments["csc_index"]
        return gspmm_pushforward_op(tangents["x"], tangents["edge"], x, edge, *indices)
    return _compute_unfused_jvp(tangents, result, *args, **kwargs)


def _compute_transpose(
    cotangent: jax.Array,
    linear_names: frozenset[str],
    matrix: None,
    x: jax.Array,
    edge: jax.Array,
    selection: jax.Array | None,
    csr_index: CompressedIndex,
    csc_index: CompressedIndex,
    *,
    feature_shape: FeatureShape,
    dtype: DType,
    selects_by_column: bool,
) -> Arguments:
    check_linear_in_one(_NAME, linear_names, "x", "edge")
    if "edge" in linear_names:
        operands = cotangent, x, selection, csr_index, csc_index
        return {
            "edge": features.compute_cotangent(
                edge, gsddmm_op, *operands, selects_by_column=selects_by_column
            )
        }
    operands = cotangent, edge, selection, csc_index, csr_index
    return {
        "x": features.compute_cotangent(
            x, gspmm_op, *operands, selects_by_column=not selects_by_column
        )
    }


def _call_native(
    call_handler: Callable[..., jax.Array],
    matrix: None,
    x: jax.Array | None,
    edge: jax.Array | None,
    selection: jax.Array | None,
    csr_index: CompressedIndex,
    csc_index: CompressedIndex,
    *,
    feature_shape: FeatureShape,
    dtype: DType,
    selects_by_column: bool,
) -> jax.Array:
    buffers = *csr_index.arrays, x, edge, selection
    return call_handler(
        *buffers, column_count=csc_index.row_count, selects_by_column=selects_by_column
    )


gspmm_op.register_abstract_eval(infer_gspmm_type)
gspmm_op.register_kernel("Reference", _compute_reference)
gspmm_op.register_jvp(_compute_jvp)
gspmm_op.register_transpose(_compute_transpose)
gspmm_op.register_batching(make_batching_rule(gspmm_op, _CORE_NDIMS))
register_sharded(gspmm_op, _CORE_NDIMS)
features.register_native(gspmm_op, _call_native)
