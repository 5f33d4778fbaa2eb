"""The maximum or minimum over the rows of a sharded matrix, from those of its blocks."""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax.sharding import PartitionSpec

from jaxops._src.collectives.ordering import add_dependency
from jaxops._src.distributed.blocks import BlockExchange
from jaxops._src.distributed.matrix import ShardedMatrix
from jaxops._src.distributed.shard_index import ShardIndex
from jaxops._src.ops.common.compressed_index import CompressedIndex, take_rows

type Extrema = tuple[jax.Array, jax.Array]
"""The values, and a 1-based index of the entry that attains each, or 0 for an empty row."""


def compute_extrema(
    a: ShardedMatrix,
    reduce_block: Callable[..., Extrema],
    nodes: tuple[jax.Array | None, PartitionSpec],
    edge: tuple[jax.Array | None, PartitionSpec],
    *,
    out_spec: PartitionSpec,
    row_axis: int,
    slot_axis: int,
    is_max: bool,
) -> Extrema:
    """Returns the extrema with indices in input order. Ties go to the lowest of those.

    `reduce_block(nodes, edge, csr_index, csc_index)` returns a block's extrema, with indices into
    `csr_index`.
    """
    layout = a._layout
    combine = functools.partial(_combine_extrema, is_max)

    def reduce_shard(
        nodes: jax.Array | None,
        edge: jax.Array | None,
        input_indices: jax.Array,
        guard: jax.Array,
        index_leaves: Sequence[jax.Array],
    ) -> Extrema:
        index = ShardIndex.from_leaves(layout.partition, guard, index_leaves)
        exchange = BlockExchange(index, layout.partition, a.axis, row_axis)

        def compute_block(block_index: int, nodes: Any, dependency: object = None) -> Extrema:
            indices: Sequence[CompressedIndex] = exchange.blocks[block_index][:2]
            indices = indices[::-1] if layout.is_transposed else indices
            slots = None if edge is None else exchange.slice_slots(edge, block_index, slot_axis)
            values, arg_indices = reduce_block(nodes, add_dependency(slots, dependency), *indices)
            entry_numbers = exchange.slice_slots(input_indices + 1, block_index, -1)
            if indices[0].value_indices is not None:
                entry_numbers = take_rows(entry_numbers, indices[0].value_indices)
            numbers = _take_numbers(entry_numbers, arg_indices - 1).astype(arg_indices.dtype)
            return values, jnp.where(arg_indices > 0, numbers, arg_indices)

        def merge_block(total: Extrema | None, block_index: int, received: Any) -> Extrema:
            result = compute_block(block_index, received)
            return exchange.merge_block_rows(total, result, block_index, combine)

        def compute_transposed_block(block_index: int, dependency: object) -> Extrema:
            return compute_block(
                block_index, exchange.take_block_rows(nodes, block_index), dependency
            )

        if layout.is_transposed:
            return exchange.reduce_over_blocks(compute_transposed_block, combine)
        return exchange.fold_over_blocks(nodes, merge_block)

    index_arrays = a._input_indices, a._get_guard(), a._shard_index_leaves
    arguments = nodes, edge, *((arrays, layout.spec) for arrays in index_arrays)
    return layout.map_shards(reduce_shard, *arguments, out_spec=out_spec)


def _take_numbers(numbers: jax.Array, indices: jax.Array) -> jax.Array:
    """`take_rows` for `indices` that an enclosing `vmap` may shard over an explicit mesh axis."""
    if numbers.shape[0] == 0:
        return jnp.zeros_like(indices)
    return numbers.at[indices].get(mode="clip", out_sharding=jax.typeof(indices).sharding)


def _combine_extrema(is_max: bool, first: Extrema, second: Extrema) -> Extrema:
    """NaN takes precedence over every number, as in the kernels."""

    def is_better(x: jax.Array, y: jax.Array) -> jax.Array:
        return (y == y) & ~(x <= y if is_max else x >= y)

    (first_value, first_index), (second_value, second_index) = first, second
    wins_tie = ~is_better(first_value, second_value) & (second_index < first_index)
    is_preferred = (first_index == 0) | is_better(second_value, first_value) | wins_tie
    takes_second = (second_index != 0) & is_preferred
    return (
        jnp.where(takes_second, second_value, first_value),
        jnp.where(takes_second, second_index, first_index),
    )
