"""Moves rows between one device's shard and its blocks, inside `shard_map`."""

import itertools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp

from jaxops._src.collectives.ordering import add_dependency
from jaxops._src.collectives.plans import AxisName, RankPairs
from jaxops._src.distributed.partition import Partition
from jaxops._src.distributed.shard_index import ShardIndex
from jaxops._src.ops.common.compressed_index import poison_if_invalid
from jaxops._src.ops.common.guard import is_guard_valid

type Combine[Tree] = Callable[[Tree, Tree], Tree] | None
"""A commutative and associative function whose identity is all zeros. None means addition."""


class BlockExchange:
    """The transfers of a partition's strategy. Each method is differentiable.

    `row_axis` is the negative axis of every array along which its nodes or slots lie.
    """

    def __init__(
        self, index: ShardIndex, partition: Partition, axis: AxisName, row_axis: int
    ) -> None:
        self._index, self._partition, self._axis, self._row_axis = index, partition, axis, row_axis
        self.blocks = index.blocks
        block_nnz = (block.csr_index.indptr[-1] for block in self.blocks[:-1])
        self._slot_offsets: list[jax.Array | int] = [0, *itertools.accumulate(block_nnz)]

    def fold_over_blocks[Tree, State](
        self, columns: Tree, step: Callable[[State | None, int, Tree], State]
    ) -> State:
        """Calls `state = step(state, block_index, received)` for each block, starting from None.

        `columns` is a pytree of arrays with a row for each column of this shard, and `received` has
        the rows of all shards that the block's column indices select from.
        """
        partition = self._partition
        if partition.strategy == "gather":
            return step(None, 0, jax.tree.map(self._gather_all, columns))
        # The local block depends on no transfer, so it overlaps with them.
        state = step(None, 0, columns)
        if partition.strategy == "ring":
            for block_index, transfer in enumerate(partition.transfers, 1):
                # The dependency stops XLA from receiving every shard before it uses any.
                columns = add_dependency(self._send(columns, transfer.pairs), state)
                state = step(state, block_index, columns)
        elif self._index.send_indices is not None:
            state = step(state, 1, jax.tree.map(self._receive_halo, columns))
        return state

    def reduce_over_blocks[Tree](
        self, compute_block: Callable[[int, Tree | None], Tree], combine: Combine[Tree] = None
    ) -> Tree:
        """Sends partial results along the transfers of `fold_over_blocks`, in reverse.

        `compute_block(block_index, dependency)` returns a row for each column of the block. It
        should pass an operand through `add_dependency`, so that XLA holds one block at a time.
        """
        partition = self._partition
        if partition.strategy == "gather":
            return self._reduce_scatter(compute_block(0, None), combine)
        if partition.strategy == "ring":
            total = compute_block(len(partition.transfers), None)
            for block_index, transfer in reversed(list(enumerate(partition.transfers))):
                received = self._send(total, _reverse_pairs(transfer.pairs))
                total = self._merge_rows(received, compute_block(block_index, total), None, combine)
            return total
        total = compute_block(0, None)
        if (send_indices := self._index.send_indices) is not None:
            halo = compute_block(1, None)
            for transfer, rows in zip(partition.transfers, partition.halo_slices, strict=True):
                part = jax.tree.map(lambda x, rows=rows: x[self._make_indexer(rows)], halo)
                received = self._send(part, _reverse_pairs(transfer.pairs))
                total = self._merge_rows(total, received, send_indices[rows], combine)
        return total

    def take_block_rows[Tree](self, rows: Tree, block_index: int) -> Tree:
        """Selects the rows of a block from arrays with a row for each row of this shard."""
        return self._take_rows(rows, self.blocks[block_index].nonempty_rows)

    def merge_block_rows[Tree](
        self, total: Tree | None, result: Tree, block_index: int, combine: Combine[Tree] = None
    ) -> Tree:
        """Combines the `result` of a block with the `total` of the previous ones."""
        if total is None:
            return result
        return self._merge_rows(total, result, self.blocks[block_index].nonempty_rows, combine)

    def slice_slots(self, edge: jax.Array, block_index: int, axis: int | None = None) -> jax.Array:
        """Returns a block's slots. The entries of later blocks in them are padding to this one."""
        axis = edge.ndim + (axis or self._row_axis)
        slot_count = self._partition.blocks[block_index].slot_count
        if block_index == 0:
            return jax.lax.slice_in_dim(edge, 0, slot_count, axis=axis)
        return jax.lax.dynamic_slice_in_dim(edge, self._slot_offsets[block_index], slot_count, axis)

    def write_slots(
        self, total: jax.Array | None, edge: jax.Array, block_index: int, axis: int | None = None
    ) -> jax.Array:
        """Inverts `slice_slots`, for the blocks in order. Slots of no block get 0."""
        axis = edge.ndim + (axis or self._row_axis)
        if total is not None:
            # This overwrites the padding of the previous block.
            offset = self._slot_offsets[block_index]
            return jax.lax.dynamic_update_slice_in_dim(total, edge, offset, axis)
        if not (padding := self._partition.slot_count - edge.shape[axis]):
            return edge
        zero = poison_if_invalid(is_guard_valid(self._index.guard), jnp.zeros((), edge.dtype))
        return jax.lax.pad(edge, zero, [(0, padding * (i == axis), 0) for i in range(edge.ndim)])

    def _gather_all(self, array: jax.Array) -> jax.Array:
        axis = array.ndim + self._row_axis
        # XLA cannot gather an empty array.
        if array.size == 0:
            return jnp.repeat(array, self._partition.device_count, axis)
        return jax.lax.all_gather(array, self._axis, axis=axis, tiled=True)

    def _receive_halo(self, array: jax.Array) -> jax.Array:
        partition = self._partition
        send_indices: Any = self._index.send_indices
        parts = [
            self._send(self._take_rows(array, send_indices[rows]), transfer.pairs)
            for transfer, rows in zip(partition.transfers, partition.halo_slices, strict=True)
        ]
        return jnp.concatenate(parts, self._row_axis)

    def _reduce_scatter[Tree](self, partial: Tree, combine: Combine[Tree]) -> Tree:
        def scatter_sums(array: jax.Array) -> jax.Array:
            axis = array.ndim + self._row_axis
            return jax.lax.psum_scatter(array, self._axis, scatter_dimension=axis, tiled=True)

        def stack_by_sender(array: jax.Array) -> jax.Array:
            stacked = jnp.stack(jnp.split(array, self._partition.device_count, self._row_axis))
            return (
                jax.lax.all_to_all(stacked, self._axis, 0, 0, tiled=True) if array.size else stacked
            )

        if combine is None:
            return jax.tree.map(scatter_sums, partial)
        prefixes = jax.lax.associative_scan(combine, jax.tree.map(stack_by_sender, partial))
        return jax.tree.map(lambda array: array[-1], prefixes)

    def _send[Tree](self, tree: Tree, pairs: RankPairs) -> Tree:
        return jax.tree.map(lambda array: jax.lax.ppermute(array, self._axis, pairs), tree)

    def _take_rows[Tree](self, tree: Tree, rows: jax.Array | None) -> Tree:
        """Padding in `rows` selects the last row, which no entry then reads. None selects all."""
        if rows is None:
            return tree
        return jax.tree.map(lambda x: jnp.take(x, rows, axis=self._row_axis, mode="clip"), tree)

    def _merge_rows[Tree](
        self, total: Tree, term: Tree, rows: jax.Array | None, combine: Combine[Tree]
    ) -> Tree:
        """Combines `term` with the `rows` of `total`, or with all rows for None."""
        if rows is None:
            return combine(total, term) if combine else jax.tree.map(jnp.add, total, term)
        indexer = self._make_indexer(rows)
        if combine is None:
            return jax.tree.map(lambda x, y: x.at[indexer].add(y, mode="drop"), total, term)
        combined = combine(self._take_rows(total, rows), term)
        return jax.tree.map(lambda x, y: x.at[indexer].set(y, mode="drop"), total, combined)

    def _make_indexer(self, rows: jax.Array | slice) -> tuple[Any, ...]:
        return ..., rows, *[slice(None)] * (-1 - self._row_axis)


def _reverse_pairs(pairs: RankPairs) -> RankPairs:
    return tuple((receiver, sender) for sender, receiver in pairs)
