"""One device's part of sharded message passing, inside `shard_map`.

This is `exchange` for the trilinear form of `gspmm` and `gsddmm`. The operator computes the
derivative of that form in `target`, which is `"u"`, `"edge"` or `"v"`, and takes None for it. Any
other factor that is None is 1. With `is_add`, `"edge"` is the sum of `u` and `v`.
"""

from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp

from jaxops._src.collectives.ordering import add_dependency
from jaxops._src.collectives.plans import AxisName
from jaxops._src.distributed.blocks import BlockExchange
from jaxops._src.distributed.partition import Partition
from jaxops._src.distributed.shard_index import ShardIndex
from jaxops._src.library.operator import define
from jaxops._src.library.signature import Arguments, ArrayType
from jaxops._src.ops.common.batching import (
    broadcast_batch_shapes,
    get_broadcast_axes,
    make_batching_rule,
    unbroadcast,
)
from jaxops._src.ops.common.compressed_index import poison_if_invalid
from jaxops._src.ops.common.dtypes import DType, get_accumulation_dtype
from jaxops._src.ops.common.features import CORE_NDIM, FeatureShape, get_feature_shape
from jaxops._src.ops.common.guard import is_guard_valid
from jaxops._src.ops.common.multilinear import check_linear_in_one, make_multilinear_jvp
from jaxops._src.ops.gsddmm import compute_gsddmm
from jaxops._src.ops.gspmm import compute_gspmm

message_exchange_op = define(
    "jaxops::message_exchange(Tensor? u, Tensor? edge, Tensor? v, Tensor guard,"
    " Tensor[] index_leaves, *, str target, Any feature_shape, ScalarType dtype, bool is_add,"
    " Any partition, Any axis) -> Tensor"
)
_NAME = "jaxops.message_exchange"
_CORE_NDIMS = dict.fromkeys(("u", "edge", "v"), CORE_NDIM)


def _infer_result_type(
    u: ArrayType | None,
    edge: ArrayType | None,
    v: ArrayType | None,
    *index: object,
    target: str,
    feature_shape: FeatureShape,
    dtype: DType,
    partition: Partition,
    **other_statics: object,
) -> jax.ShapeDtypeStruct:
    batch_shape = broadcast_batch_shapes(_NAME, ((u, edge, v), CORE_NDIM))
    row_count, column_count = partition.shard_shape
    length = {"u": row_count, "edge": partition.slot_count, "v": column_count}[target]
    return jax.ShapeDtypeStruct((*batch_shape, length, *feature_shape), dtype)


def _compute_reference(
    u: jax.Array | None,
    edge: jax.Array | None,
    v: jax.Array | None,
    guard: jax.Array,
    index_leaves: Sequence[jax.Array],
    *,
    target: str,
    feature_shape: FeatureShape,
    dtype: DType,
    is_add: bool,
    partition: Partition,
    axis: AxisName,
) -> jax.Array:
    result_type = _infer_result_type(
        u, edge, v, target=target, feature_shape=feature_shape, dtype=dtype, partition=partition
    )
    if result_type.size == 0:
        # XLA cannot scatter an empty array.
        return poison_if_invalid(is_guard_valid(guard), jnp.zeros(result_type.shape, dtype))
    index = ShardIndex.from_leaves(partition, guard, index_leaves)
    exchange = BlockExchange(index, partition, axis, -CORE_NDIM)

    def sum_messages(nodes: Any, block_index: int, dependency: object = None) -> jax.Array:
        indices = exchange.blocks[block_index][:2]
        slots = None if edge is None else exchange.slice_slots(edge, block_index)
        return compute_gspmm(
            None,
            *add_dependency((nodes, slots), dependency),
            None,
            *(indices if target == "u" else indices[::-1]),
            feature_shape=feature_shape,
            dtype=get_accumulation_dtype(dtype),
        )

    def add_block(total: jax.Array | None, block_index: int, received: Any) -> jax.Array:
        return exchange.merge_block_rows(total, sum_messages(received, block_index), block_index)

    def sum_by_column(block_index: int, dependency: object) -> jax.Array:
        return sum_messages(exchange.take_block_rows(u, block_index), block_index, dependency)

    def write_block(total: jax.Array | None, block_index: int, received: Any) -> jax.Array:
        rows, indices = exchange.take_block_rows(u, block_index), exchange.blocks[block_index][:2]
        statics: Arguments = {"feature_shape": feature_shape, "dtype": dtype, "is_add": is_add}
        messages = compute_gsddmm(None, rows, received, None, *indices, **statics)
        return exchange.write_slots(total, messages, block_index)

    if target == "v":
        return exchange.reduce_over_blocks(sum_by_column).astype(dtype)
    return exchange.fold_over_blocks(v, add_block if target == "u" else write_block).astype(dtype)


_compute_product_jvp = make_multilinear_jvp(message_exchange_op)


def _compute_jvp(tangents: Arguments, result: jax.Array, *args: Any, **kwargs: Any) -> jax.Array:
    arguments = message_exchange_op.signature.bind(args, kwargs)
    if not arguments["is_add"]:
        return _compute_product_jvp(tangents, result, *args, **kwargs)
    tangent = message_exchange_op(**arguments | {"u": None, "v": None} | tangents)
    return jnp.broadcast_to(tangent, result.shape)


def _compute_transpose(
    cotangent: jax.Array, linear_names: frozenset[str], *args: Any, **kwargs: Any
) -> Arguments:
    arguments = message_exchange_op.signature.bind(args, kwargs)
    factors: Arguments = {arguments["target"]: cotangent}
    if arguments["is_add"]:
        factors = {"u": None, "v": None, "is_add": False} | factors
    else:
        check_linear_in_one(_NAME, linear_names, *_CORE_NDIMS)

    def compute_cotangent(name: str) -> jax.Array:
        primal_type = arguments[name]
        is_summed = get_broadcast_axes(primal_type.shape[:-CORE_NDIM], cotangent.shape[:-CORE_NDIM])
        dtype = get_accumulation_dtype(primal_type.dtype) if is_summed else primal_type.dtype
        statics = {"target": name, "feature_shape": get_feature_shape(primal_type), "dtype": dtype}
        result = message_exchange_op(**arguments | factors | {name: None} | statics)
        return unbroadcast(result, primal_type)

    return {name: compute_cotangent(name) for name in sorted(linear_names)}


message_exchange_op.register_abstract_eval(_infer_result_type)
message_exchange_op.register_kernel("Reference", _compute_reference)
message_exchange_op.register_jvp(_compute_jvp)
message_exchange_op.register_transpose(_compute_transpose)
message_exchange_op.register_batching(make_batching_rule(message_exchange_op, _CORE_NDIMS))
