"""Softmax over each row's entries, for every column of `scores`, of shape `(capacity, width)`."""

import functools
from collections.abc import Callable, Sequence

import jax
import jax.numpy as jnp

from jaxops._src.library.operator import define
from jaxops._src.library.signature import Arguments, ArrayType
from jaxops._src.ops.common import features
from jaxops._src.ops.common.batching import broadcast_batch_shapes, make_batching_rule
from jaxops._src.ops.common.compressed_index import CompressedIndex, check_indices_match
from jaxops._src.ops.common.matrix import Matrix, OptionalIndex
from jaxops._src.ops.common.native import register_cpu
from jaxops._src.ops.common.schedule import Plan, make_plan, register_scheduled
from jaxops._src.ops.common.sharding import register_sharded
from jaxops._src.ops.declarations import gsddmm_op
from jaxops._src.ops.gspmm import gspmm_op
from jaxops._src.ops.gspmm_minmax import gspmm_minmax_op
from jaxops._src.ops.softmax import compose_softmax

edge_softmax_op = define(
    "jaxops::edge_softmax(Tensor? matrix, Tensor scores, Tensor?[] csr_index=[],"
    " Tensor?[] csc_index=[]) -> Tensor"
)
_CORE_NDIMS = {"scores": 2, "csr_index": 1, "csc_index": 1}


def _infer_result_type(
    matrix: None, scores: ArrayType, csr_index: CompressedIndex, csc_index: CompressedIndex
) -> jax.ShapeDtypeStruct:
    name = "jaxops.edge_softmax"
    check_indices_match(name, csr_index, csc_index)
    batch_shape = broadcast_batch_shapes(name, ((csr_index, csc_index), 1), (scores, 2))
    if scores.shape[-2] != csr_index.capacity:
        raise ValueError(
            f"{name}: expected scores.shape[-2] == capacity == {csr_index.capacity}, got "
            f"{scores.shape}"
        )
    if scores.dtype not in (jnp.float32, jnp.float64):
        raise TypeError(f"{name}: expected float32 or float64 scores, got {scores.dtype}")
    return jax.ShapeDtypeStruct((*batch_shape, *scores.shape[-2:]), scores.dtype)


def compose_edge_softmax(
    matrix: Matrix | None,
    scores: jax.Array,
    csr_index: OptionalIndex = (),
    csc_index: OptionalIndex = (),
) -> jax.Array:
    """Computes the operator from `gspmm` and `gsddmm`. The derivatives need finite padding."""
    reduce_rows = functools.partial(_reduce_rows, matrix, csr_index, csc_index)
    return compose_softmax(reduce_rows, scores)


def _compute_reference(
    matrix: None, scores: jax.Array, csr_index: CompressedIndex, csc_index: CompressedIndex
) -> jax.Array:
    shape = _infer_result_type(None, scores, csr_index, csc_index).shape
    return compose_edge_softmax(None, jnp.broadcast_to(scores, shape), csr_index, csc_index)


def _reduce_rows(
    matrix: Matrix | None,
    csr_index: OptionalIndex,
    csc_index: OptionalIndex,
    values: jax.Array,
    is_max: bool = False,
) -> jax.Array:
    """Returns, for each slot, the sum or the maximum of `values` over the slot's row."""
    edge = features.add_feature_axes(values)
    statics = {"feature_shape": features.get_feature_shape(edge), "dtype": edge.dtype}
    if is_max:
        # The shift by the maximum cancels, and so does its derivative.
        edge = jax.lax.stop_gradient(edge)
        totals, _ = gspmm_minmax_op(matrix, None, edge, csr_index, csc_index, is_max=True)
    else:
        totals = gspmm_op(matrix, None, edge, None, csr_index, csc_index, **statics)
    result = gsddmm_op(matrix, totals, None, None, csr_index, csc_index, **statics)
    return features.remove_feature_axes(result)


def _compute_jvp(
    tangents: Arguments,
    weights: jax.Array,
    matrix: None,
    scores: jax.Array,
    csr_index: CompressedIndex,
    csc_index: CompressedIndex,
) -> jax.Array:
    # Padding has weight 0. Masking on both sides drops its NaN in forward and in reverse mode.
    is_removed = weights == 0
    tangent = jnp.where(is_removed, 0, jnp.broadcast_to(tangents["scores"], weights.shape))
    row_sums = _reduce_rows(None, csr_index, csc_index, weights * tangent)
    return jnp.where(is_removed, 0, weights * (tangent - row_sums))


def _call_native(
    call_handler: Callable[..., jax.Array],
    matrix: None,
    scores: jax.Array,
    csr_index: CompressedIndex,
    csc_index: CompressedIndex,
) -> jax.Array:
    return call_handler(*csr_index.arrays, scores, column_count=csc_index.row_count)


def _make_cuda_plan(
    result_types: Sequence[ArrayType],
    indptr: ArrayType,
    indices: ArrayType,
    *other_buffers: ArrayType | None,
) -> Plan:
    *batch_shape, _, width = result_types[0].shape
    empty_operand = jax.ShapeDtypeStruct((0, width), result_types[0].dtype)
    return make_plan("softmax", batch_shape, indptr, indices, empty_operand)


edge_softmax_op.register_abstract_eval(_infer_result_type)
edge_softmax_op.register_kernel("Reference", _compute_reference)
edge_softmax_op.register_jvp(_compute_jvp)
edge_softmax_op.register_batching(make_batching_rule(edge_softmax_op, _CORE_NDIMS))
register_sharded(edge_softmax_op, _CORE_NDIMS)
register_cpu(edge_softmax_op, _call_native)
register_scheduled(edge_softmax_op, _call_native, _make_cuda_plan)
