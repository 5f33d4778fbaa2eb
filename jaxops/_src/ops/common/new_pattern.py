"""What the operators whose result is a new pattern share: its types, and its reference."""

from typing import NamedTuple

import jax
import jax.numpy as jnp

from jaxops._src.library.placement import broadcast_varying_axes
from jaxops._src.library.signature import ArrayType
from jaxops._src.ops.common.batching import broadcast_batch_shapes
from jaxops._src.ops.common.compressed_index import CompressedIndex, poison_if_invalid
from jaxops._src.ops.common.dtypes import check_index_dtypes


def make_vector_types(
    name: str, operands: object, *lengths: int
) -> tuple[jax.ShapeDtypeStruct, ...]:
    """Returns index vectors of these lengths, with the batch shape and dtype of `operands`."""
    batch_shape = broadcast_batch_shapes(name, (operands, 1))
    nodes = jax.tree.leaves(operands, is_leaf=lambda node: isinstance(node, CompressedIndex))
    arrays: list[ArrayType] = jax.tree.leaves(
        [node.arrays if isinstance(node, CompressedIndex) else node for node in nodes]
    )
    check_index_dtypes(name, **{f"operands[{i}]": array for i, array in enumerate(arrays)})
    return tuple(jax.ShapeDtypeStruct((*batch_shape, n), arrays[0].dtype) for n in lengths)


class DistinctCoordinates(NamedTuple):
    """Sorted coordinates without duplicates. Padding comes last, at `(row_count, 0)`."""

    row: jax.Array
    col: jax.Array
    is_valid: jax.Array
    """False if an operand was invalid, or if some coordinates did not fit."""

    @classmethod
    def make_empty(cls, row_count: int, capacity: int, operand: jax.Array) -> DistinctCoordinates:
        """Takes the dtype and the varying axes of `operand`, so that it can be a loop's carry."""
        row, col = (jnp.full(capacity, value, operand.dtype) for value in (row_count, 0))
        return cls(*broadcast_varying_axes([row, col, jnp.array(True), operand])[:3])

    def compress(self, row_count: int, *others: jax.Array) -> tuple[jax.Array, ...]:
        """Returns `indptr`, `indices` and `others`, poisoned unless the coordinates are valid."""
        dtype = self.row.dtype
        indptr = jnp.searchsorted(self.row, jnp.arange(row_count + 1, dtype=dtype)).astype(dtype)
        return tuple(poison_if_invalid(self.is_valid, x) for x in (indptr, self.col, *others))


def find_distinct(
    row: jax.Array, col: jax.Array, is_valid: jax.Array, row_count: int, capacity: int
) -> tuple[DistinctCoordinates, jax.Array]:
    """Returns the distinct coordinates, and the slot of each input among them.

    Padding has the row `row_count`, and gets the slot `capacity`.
    """
    positions = jnp.arange(row.size, dtype=row.dtype)
    row, col, positions = jax.lax.sort((row, col, positions), num_keys=2)
    is_entry = row < row_count
    is_new = (row != jnp.roll(row, 1)) | (col != jnp.roll(col, 1))
    is_first = is_entry & (is_new | (jnp.arange(row.size) == 0))
    slots = jnp.cumsum(is_first, dtype=row.dtype) - 1
    slots = jnp.where(is_entry, jnp.minimum(slots, capacity), capacity)
    distinct_row, distinct_col = (
        jnp.full(capacity + 1, padding, row.dtype).at[slots].set(array)[:capacity]
        for array, padding in ((row, row_count), (col, 0))
    )
    is_valid &= is_first.sum(dtype=row.dtype) <= capacity
    inverse = jax.lax.sort((positions, slots))[1]
    return DistinctCoordinates(distinct_row, distinct_col, is_valid), inverse
