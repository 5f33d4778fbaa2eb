"""One device's part of a sharded product, inside `shard_map`.

The three products are partial applications of the sum over entries of
`values[slot] * (u[row] · v[col])`. The operator computes whichever of the three arguments is None,
so each product is the transpose of the others. A gradient therefore transfers the operand rows
again, instead of keeping them as residuals.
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
from jaxops._src.ops.common.folding import fold_into_width
from jaxops._src.ops.common.guard import is_guard_valid
from jaxops._src.ops.common.multilinear import check_linear_in_one, make_multilinear_jvp
from jaxops._src.ops.declarations import compute_sddmm
from jaxops._src.ops.spmm import compute_spmm

# `index_leaves` are those of a `ShardIndex`.
exchange_op = define(
    "jaxops::exchange(Tensor? values, Tensor? u, Tensor? v, Tensor guard, Tensor[] index_leaves, *,"
    " Any partition, Any axis, ScalarType dtype) -> Tensor"
)
_NAME = "jaxops.exchange"
_CORE_NDIMS = {"values": 1, "u": 2, "v": 2}


class _ShardProducts:
    """The three products on one device. Each computes in, and returns, `dtype`."""

    def __init__(self, exchange: BlockExchange, dtype: DType) -> None:
        self._exchange, self._dtype = exchange, dtype

    def compute_spmm(self, values: jax.Array, v: jax.Array) -> jax.Array:
        exchange = self._exchange

        def add_block(total: jax.Array | None, block_index: int, dense: jax.Array) -> jax.Array:
            csr_index, csc_index, _ = exchange.blocks[block_index]
            block_values = exchange.slice_slots(values, block_index, -1)
            term = compute_spmm(None, dense, block_values, csr_index, csc_index, dtype=self._dtype)
            return exchange.merge_block_rows(total, term, block_index)

        return exchange.fold_over_blocks(v, add_block)

    def compute_sddmm(self, u: jax.Array, v: jax.Array) -> jax.Array:
        exchange = self._exchange

        def write_block(values: jax.Array | None, block_index: int, dense: jax.Array) -> jax.Array:
            csr_index, csc_index, _ = exchange.blocks[block_index]
            rows = exchange.take_block_rows(u, block_index)
            block_values = compute_sddmm(None, rows, dense, csr_index, csc_index, dtype=self._dtype)
            return exchange.write_slots(values, block_values, block_index, -1)

        return exchange.fold_over_blocks(v, write_block)

    def compute_transposed_spmm(self, values: jax.Array, u: jax.Array) -> jax.Array:
        exchange = self._exchange

        def multiply_block(block_index: int, dependency: jax.Array | None) -> jax.Array:
            csr_index, csc_index, _ = exchange.blocks[block_index]
            block_values = add_dependency(exchange.slice_slots(values, block_index, -1), dependency)
            rows = exchange.take_block_rows(u, block_index)
            return compute_spmm(None, rows, block_values, csc_index, csr_index, dtype=self._dtype)

        return exchange.reduce_over_blocks(multiply_block)


@exchange_op.register_abstract_eval
def _infer_result_type(
    values: ArrayType | None,
    u: ArrayType | None,
    v: ArrayType | None,
    *index: object,
    partition: Partition,
    axis: AxisName,
    dtype: DType,
) -> jax.ShapeDtypeStruct:
    batch_shape = broadcast_batch_shapes(_NAME, (values, 1), ((u, v), 2))
    row_count, column_count = partition.shard_shape
    if u is None and v is not None:
        return jax.ShapeDtypeStruct((*batch_shape, row_count, v.shape[-1]), dtype)
    if v is None and u is not None:
        return jax.ShapeDtypeStruct((*batch_shape, column_count, u.shape[-1]), dtype)
    return jax.ShapeDtypeStruct((*batch_shape, partition.slot_count), dtype)


def _compute_product(
    values: jax.Array | None,
    u: jax.Array | None,
    v: jax.Array | None,
    guard: jax.Array,
    index_leaves: Sequence[jax.Array],
    *,
    partition: Partition,
    axis: AxisName,
    dtype: DType,
) -> jax.Array:
    result_type = _infer_result_type(values, u, v, partition=partition, axis=axis, dtype=dtype)
    index = ShardIndex.from_leaves(partition, guard, index_leaves)
    compute_dtype = dtype if values is None else get_accumulation_dtype(dtype)
    products = _ShardProducts(BlockExchange(index, partition, axis, -2), compute_dtype)
    first, second = (x for x in (values, u, v) if x is not None)
    if 0 in (*first.shape, *second.shape, *result_type.shape):
        # XLA cannot gather an empty array.
        return poison_if_invalid(is_guard_valid(guard), jnp.zeros(result_type.shape, dtype))
    if values is None:
        return products.compute_sddmm(first, second)
    compute = products.compute_spmm if u is None else products.compute_transposed_spmm
    result = compute(first, second).astype(dtype)
    # A sum over blocks keeps NaN, but wraps the integer that marks a poisoned result.
    is_inexact = jnp.issubdtype(dtype, jnp.inexact)
    return result if is_inexact else poison_if_invalid(is_guard_valid(guard), result)


@exchange_op.register_transpose
def _transpose_product(
    cotangent: jax.Array, linear_names: frozenset[str], *args: Any, **kwargs: Any
) -> Arguments:
    check_linear_in_one(_NAME, linear_names, *_CORE_NDIMS)
    (name,) = linear_names
    arguments = exchange_op.signature.bind(args, kwargs)
    primal_type = arguments[name]
    factors = {key: cotangent if arguments[key] is None else arguments[key] for key in _CORE_NDIMS}
    batch_shape = cotangent.shape[: -1 if arguments["values"] is None else -2]
    summed_axes = get_broadcast_axes(primal_type.shape[: -_CORE_NDIMS[name]], batch_shape)
    if name == "values" and summed_axes:
        # Folded into the width, a batch needs no array of values for each batch element.
        for key in "uv":
            dense = jnp.broadcast_to(factors[key], batch_shape + factors[key].shape[-2:])
            factors[key] = fold_into_width(dense, summed_axes)
    dtype = get_accumulation_dtype(primal_type.dtype) if summed_axes else primal_type.dtype
    result = exchange_op(**arguments | factors | {name: None, "dtype": dtype})
    return {name: unbroadcast(result, primal_type)}


exchange_op.register_jvp(make_multilinear_jvp(exchange_op))
exchange_op.register_batching(make_batching_rule(exchange_op, _CORE_NDIMS))
exchange_op.register_kernel("Reference", _compute_product)
