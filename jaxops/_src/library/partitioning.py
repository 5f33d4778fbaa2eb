"""Lets XLA partition a handler's batch over an automatic mesh.

XLA's batch partitioner needs every buffer to have the same leading dimension, but operands
broadcast, and their sharding is unknown until compilation. So the first batch axis is reshaped into
one group for each device, and an operand that lacks this axis is repeated once for each group. If
the batch is sharded over all devices, each has one group and one copy of that operand.
"""

import dataclasses
import functools
import math
from collections.abc import Mapping, Sequence
from typing import Any

import jax
import jax.numpy as jnp

from jaxops._src.library.signature import Arguments

type CoreNdims = Mapping[str, int]
"""For each tensor argument, the number of trailing dimensions that are not batch dimensions."""


@dataclasses.dataclass(frozen=True)
class BatchGroups:
    """A division of the batch axis `axis` into `count` groups, which become a leading dimension."""

    count: int
    axis: int
    batch_ndim: int
    may_be_padded: bool
    """Whether a sharding that does not divide `count` could propagate to the groups."""

    def split_shape(self, shape: Sequence[int]) -> tuple[int, ...]:
        """Returns the grouped shape of an array whose batch has `batch_ndim` dimensions."""
        group_size = max(shape[self.axis] // self.count, 1)
        return (self.count, *shape[: self.axis], group_size, *shape[self.axis + 1 :])

    def split_array(self, array: jax.Array, core_ndim: int) -> jax.Array:
        array = jax.lax.broadcast_to_rank(array, self.batch_ndim + core_ndim)
        shape = self.split_shape(array.shape)
        if array.shape[self.axis] == 1:
            return jnp.broadcast_to(array, shape)
        return self.reshape_array(array, shape)

    def reshape_array(self, array: jax.Array, shape: Sequence[int]) -> jax.Array:
        """Splits or merges the groups of `array`."""
        if self.may_be_padded:
            # A handler would read padding as indices. Only a sharding that divides a dimension
            # propagates through flattening it, and the barrier keeps both reshapes.
            array = jax.lax.optimization_barrier(array.ravel())
        return array.reshape(shape)

    def split_arguments(self, arguments: Arguments, core_ndims: CoreNdims) -> Arguments:
        return arguments | {
            name: jax.tree.map(functools.partial(self.split_array, core_ndim=ndim), arguments[name])
            for name, ndim in core_ndims.items()
        }


def get_batch_shape(arguments: Arguments, core_ndims: CoreNdims) -> tuple[int, ...]:
    return jnp.broadcast_shapes(
        *(
            array.shape[: max(array.ndim - ndim, 0)]
            for name, ndim in core_ndims.items()
            for array in jax.tree.leaves(arguments[name])
        )
    )


def find_batch_groups(
    batch_shape: Sequence[int], operands: Any, default_device_count: int = 1
) -> BatchGroups | None:
    """Returns the groups that an automatic mesh may shard the batch by, if there are several.

    Args:
        batch_shape: The broadcast batch shape of `operands`.
        operands: A pytree of arrays, whose types give the mesh.
        default_device_count: The size of the mesh if no type and no context gives one.
    """
    arrays = jax.tree.leaves(operands)
    if not all(isinstance(size, int) for array in arrays for size in array.shape):
        return None
    axis = next((axis for axis, size in enumerate(batch_shape) if size != 1), None)
    if axis is None or 0 in batch_shape:
        return None
    device_count = _count_automatic_devices(arrays, default_device_count)
    count = math.gcd(batch_shape[axis], device_count)
    may_be_padded = count == batch_shape[axis] < device_count
    return BatchGroups(count, axis, len(batch_shape), may_be_padded) if count > 1 else None


def _count_automatic_devices(arrays: Sequence[jax.Array], default_count: int) -> int:
    shardings = [jax.typeof(array).sharding for array in arrays]
    meshes = [jax.sharding.get_abstract_mesh(), *(sharding.mesh for sharding in shardings)]
    mesh = next((mesh for mesh in meshes if not mesh.empty), None)
    if mesh is None:
        return default_count
    if mesh.manual_axes or any(any(sharding.spec) for sharding in shardings):
        return 1
    return math.prod(mesh.shape[name] for name in mesh.auto_axes)
