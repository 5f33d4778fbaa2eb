"""Combines the features of each entry's two nodes: `out[slot] = u[row] * v[col]`, or their sum.

Padding gets 0. The other arguments are as for `gspmm`.
"""

import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp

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
from jaxops._src.ops.declarations import gsddmm_op
from jaxops._src.ops.gspmm import gspmm_op

_NAME = "jaxops.gsddmm"
_CORE_NDIMS = features.make_core_ndims("u", "v", "selection")

compute_gsddmm = functools.partial(features.call_with_kernel_dtypes, gsddmm_op)


def _infer_result_type(
    matrix: None,
    u: ArrayType | None,
    v: ArrayType | None,
    selection: ArrayType | None,
    csr_index: CompressedIndex,
    csc_index: CompressedIndex,
    *,
    feature_shape: FeatureShape,
    dtype: DType,
    is_add: bool,
    selects_by_column: bool,
) -> jax.ShapeDtypeStruct:
    check_indices_match(_NAME, csr_index, csc_index)
    operands = {
        "u": (u, csr_index.row_count),
        "v": (v, csc_index.row_count),
        "selection": (selection, (csc_index if selects_by_column else csr_index).row_count),
    }
    core_shape = (csr_index.capacity, *feature_shape)
    result = features.infer_message_type(_NAME, (csr_index, csc_index), operands, core_shape, dtype)
    if is_add and (full_shape := features.get_feature_shape(u, v, result)) != feature_shape:
        raise ValueError(
            f"{_NAME}: with is_add, expected feature_shape == {full_shape}, got {feature_shape}"
        )
    return result


def _compute_reference(
    matrix: None,
    u: jax.Array | None,
    v: jax.Array | None,
    selection: jax.Array | None,
    csr_index: CompressedIndex,
    csc_index: CompressedIndex,
    *,
    feature_shape: FeatureShape,
    dtype: DType,
    is_add: bool,
    selects_by_column: bool,
) -> jax.Array:
    def compute_unbatched(arrays: list[Any], indices: list[CompressedIndex]) -> jax.Array:
        (u, v, selection), (csr_index, csc_index) = arrays, indices
        entries = decompress_index(csr_index, csc_index.row_count)
        slots = features.get_entry_slots(csr_index)
        messages = features.compute_messages([(u, entries.row), (v, entries.col)], entries, is_add)
        nodes = entries.col if selects_by_column else entries.row
        messages = features.select_messages(messages, selection, nodes, slots)
        result = features.sum_features(messages, feature_shape)
        if csr_index.value_indices is not None:
            result = jnp.zeros_like(result).at[slots].set(result)
        return poison_if_invalid(entries.is_valid, result)

    operands = ([u, v, selection], CORE_NDIM), ([csr_index, csc_index], 1)
    return map_over_batch(compute_unbatched, *operands).astype(dtype)


_compute_product_jvp = make_multilinear_jvp(gsddmm_op)


def _compute_jvp(tangents: Arguments, result: jax.Array, *args: Any, **kwargs: Any) -> jax.Array:
    arguments = gsddmm_op.signature.bind(args, kwargs)
    if not arguments["is_add"]:
        return _compute_product_jvp(tangents, result, *args, **kwargs)
    tangent = gsddmm_op(**arguments | {"u": None, "v": None} | tangents)
    return jnp.broadcast_to(tangent, result.shape)


def _compute_transpose(
    cotangent: jax.Array,
    linear_names: frozenset[str],
    matrix: None,
    u: jax.Array,
    v: jax.Array,
    selection: jax.Array | None,
    csr_index: CompressedIndex,
    csc_index: CompressedIndex,
    *,
    feature_shape: FeatureShape,
    dtype: DType,
    is_add: bool,
    selects_by_column: bool,
) -> Arguments:
    if not is_add:
        check_linear_in_one(_NAME, linear_names, "u", "v")
    cotangents = {}
    if "u" in linear_names:
        operands = None if is_add else v, cotangent, selection, csr_index, csc_index
        cotangents["u"] = features.compute_cotangent(
            u, gspmm_op, *operands, selects_by_column=selects_by_column
        )
    if "v" in linear_names:
        operands = None if is_add else u, cotangent, selection, csc_index, csr_index
        cotangents["v"] = features.compute_cotangent(
            v, gspmm_op, *operands, selects_by_column=not selects_by_column
        )
    return cotangents


def _call_native(
    call_handler: Callable[..., jax.Array],
    matrix: None,
    u: jax.Array | None,
    v: jax.Array | None,
    selection: jax.Array | None,
    csr_index: CompressedIndex,
    csc_index: CompressedIndex,
    *,
    feature_shape: FeatureShape,
    dtype: DType,
    is_add: bool,
    selects_by_column: bool,
) -> jax.Array:
    # Either index gives the same result, and one without `value_indices` writes it sequentially.
    if csc_index.value_indices is None:
        u, v, csr_index, csc_index = v, u, csc_index, csr_index
        selects_by_column = not selects_by_column
    attributes = {"is_add": is_add, "selects_by_column": selects_by_column}
    buffers = *csr_index.arrays, u, v, selection
    return call_handler(*buffers, column_count=csc_index.row_count, **attributes)


gsddmm_op.register_abstract_eval(_infer_result_type)
gsddmm_op.register_kernel("Reference", _compute_reference)
gsddmm_op.register_jvp(_compute_jvp)
gsddmm_op.register_transpose(_compute_transpose)
gsddmm_op.register_batching(make_batching_rule(gsddmm_op, _CORE_NDIMS))
register_sharded(gsddmm_op, _CORE_NDIMS)
features.register_native(gsddmm_op, _call_native)
