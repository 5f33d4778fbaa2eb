"""The index arrays that one device multiplies with, and their order as pytree leaves."""

from collections.abc import Sequence
from typing import NamedTuple, Self

import jax

from jaxops._src.distributed.partition import Partition
from jaxops._src.ops.common.compressed_index import CompressedIndex

# The names and their order are part of the stored format.
_CSR_NAMES = ("csr_indptr", "csr_indices")
_CSC_NAMES = ("csc_indptr", "csc_indices", "csc_value_indices")


class BlockIndex(NamedTuple):
    csr_index: CompressedIndex
    csc_index: CompressedIndex
    nonempty_rows: jax.Array | None
    """For each row of the block, its row in the shard, or None if the block has every row."""


class ShardIndex(NamedTuple):
    guard: jax.Array
    blocks: list[BlockIndex]
    send_indices: jax.Array | None
    """The rows of the operand's local shard that fill the halos of the peers."""

    @classmethod
    def from_leaves(
        cls, partition: Partition, guard: jax.Array, leaves: Sequence[jax.Array]
    ) -> Self:
        """`leaves` are in the order of `get_leaf_names`."""
        arrays = dict(zip(get_leaf_names(partition), leaves, strict=True))

        def make_block(prefix: str) -> BlockIndex:
            csr_index, csc_index = (
                CompressedIndex(*(arrays[prefix + name] for name in names))._replace(guard=guard)
                for names in (_CSR_NAMES, _CSC_NAMES)
            )
            return BlockIndex(csr_index, csc_index, arrays.get(prefix + "nonempty_rows"))

        blocks = [make_block(f"block{index}_") for index in range(len(partition.blocks))]
        return cls(guard, blocks, arrays.get("send_indices"))


def get_leaf_names(partition: Partition) -> list[str]:
    """Names the arrays of a `ShardIndex`, apart from the guard, in the order of its fields."""
    names = []
    for index, block in enumerate(partition.blocks):
        optional_names = [] if block.nonempty_row_count is None else ["nonempty_rows"]
        names += [f"block{index}_{name}" for name in (*_CSR_NAMES, *_CSC_NAMES, *optional_names)]
    return [*names, "send_indices"] if partition.has_halo else names
