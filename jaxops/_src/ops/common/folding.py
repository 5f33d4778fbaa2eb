"""Folds batch axes into columns, so that narrow operands of one matrix fill SIMD vectors."""

from collections.abc import Sequence

import jax
import jax.numpy as jnp

from jaxops._src.library.partitioning import find_batch_groups
from jaxops._src.library.signature import ArrayType
from jaxops._src.ops.common.batching import broadcast_batch_shapes, get_broadcast_axes
from jaxops._src.ops.common.compressed_index import CompressedIndex
from jaxops._src.ops.common.sizes import is_statically_less
from jaxops._src.ops.swap_axes import swap_axes

# The size of the widest SIMD vector.
VECTOR_BYTES = 64


def is_narrow(dense: ArrayType, limit_bytes: int = VECTOR_BYTES) -> bool:
    """Returns whether a row of `dense` has fewer than `limit_bytes` bytes."""
    return is_statically_less(dense.shape[-1] * dense.dtype.itemsize, limit_bytes)


def get_shared_axes(
    batch_shape: Sequence[int],
    values: ArrayType,
    csr_index: CompressedIndex,
    csc_index: CompressedIndex,
) -> tuple[int, ...]:
    """Returns the axes of `batch_shape` whose batch elements share one sparse matrix."""
    matrix_batch_shape = broadcast_batch_shapes("jaxops.spmm", ((values, csr_index, csc_index), 1))
    return get_broadcast_axes(matrix_batch_shape, batch_shape)


def fold_shared_axes(
    values: ArrayType, csr_index: CompressedIndex, csc_index: CompressedIndex, *operands: jax.Array
) -> Sequence[jax.Array]:
    """Folds the batch axes that a cotangent of `values` is summed over into the dense `operands`.

    Folding copies `operands`. It is skipped if they are wide, and also larger than the unfolded
    cotangent, which has `capacity` elements for each batch element.
    """
    batch_shape = broadcast_batch_shapes("jaxops.spmm", (operands, 2))
    shared_axes = get_shared_axes(batch_shape, values, csr_index, csc_index)
    operand_size = (csr_index.row_count + csc_index.row_count) * operands[0].shape[-1]
    is_copy_smaller = is_statically_less(operand_size, csr_index.capacity)
    if not shared_axes or not (is_copy_smaller or is_narrow(operands[0])):
        return operands
    broadcast = [jnp.broadcast_to(dense, batch_shape + dense.shape[-2:]) for dense in operands]
    # Columns that an automatic mesh shards would be gathered, so fold each device's group alone.
    if (groups := find_batch_groups(batch_shape, operands)) and groups.axis in shared_axes:
        broadcast = [groups.split_array(dense, 2) for dense in broadcast]
        shared_axes = tuple(axis + 1 for axis in shared_axes)
    return [fold_into_width(dense, shared_axes) for dense in broadcast]


def fold_into_width(dense: jax.Array, axes: Sequence[int]) -> jax.Array:
    """Merges the batch `axes` of `dense` into its last axis, and leaves each with size 1."""
    first_axis = dense.ndim - 2 - len(axes)
    moved = jnp.moveaxis(dense, axes, range(first_axis, dense.ndim - 2))
    collapsed = jax.lax.collapse(moved, first_axis, -2)
    if dense.shape[-1] == 1:
        folded = swap_axes(collapsed.squeeze(-1))
    else:
        folded = jax.lax.collapse(collapsed.swapaxes(-3, -2), first_axis + 1)
    return jnp.expand_dims(folded, tuple(axes))


def unfold_from_width(
    dense: jax.Array, axes: Sequence[int], original_shape: Sequence[int]
) -> jax.Array:
    """Inverts `fold_into_width` of an array of `original_shape`. The row count may differ."""
    squeezed = dense.squeeze(tuple(axes))
    folded_sizes = (original_shape[axis] for axis in axes)
    unfolded = squeezed.reshape(*squeezed.shape[:-1], *folded_sizes, original_shape[-1])
    return jnp.moveaxis(unfolded, range(-1 - len(axes), -1), axes)
