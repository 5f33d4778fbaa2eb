"""Gives arrays the sharding types that JAX expects of an operator's operands and results."""

from collections.abc import Sequence

import jax
from jax.sharding import NamedSharding, PartitionSpec

from jaxops._src.jax_compat import ShapedArray


def reshard_like(array: jax.Array, aval: ShapedArray) -> jax.Array:
    if jax.typeof(array).sharding.spec == aval.sharding.spec:
        return array
    mesh = jax.typeof(array).sharding.mesh if aval.sharding.mesh.empty else aval.sharding.mesh
    return jax.sharding.reshard(array, NamedSharding(mesh, aval.sharding.spec))


def reshard_axis(array: jax.Array, axis: int, mesh_axes: str | tuple[str, ...] | None) -> jax.Array:
    """Shards `axis` over `mesh_axes` of an explicit mesh, or replicates it for None."""
    sharding = jax.typeof(array).sharding
    spec = list(sharding.spec)
    spec[axis] = mesh_axes
    if sharding.mesh.empty or PartitionSpec(*spec) == sharding.spec:
        return array
    return jax.sharding.reshard(array, sharding.update(spec=PartitionSpec(*spec)))


def broadcast_varying_axes(arrays: Sequence[jax.Array]) -> list[jax.Array]:
    """Under `shard_map`, marks all arrays as varying over each axis that one of them varies over.

    The transpose of this cast sums the gradient of a replicated operand.
    """
    varying_axes = [jax.typeof(array).manual_axis_type.varying for array in arrays]
    all_axes = frozenset().union(*varying_axes)
    return [
        jax.lax.pcast(array, tuple(all_axes - axes), to="varying") if axes != all_axes else array
        for array, axes in zip(arrays, varying_axes, strict=True)
    ]
