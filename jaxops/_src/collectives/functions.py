"""The public collectives. Each takes a pytree, and matches its counterpart in `jax.lax`."""

from collections.abc import Callable

import jax
import jax.numpy as jnp

from jaxops._src.collectives.operator import collective_op, mark_varying, mask_other_ranks
from jaxops._src.collectives.plans import AxisName, CollImplDetails, check_axes, get_axis_names
from jaxops._src.library.signature import format_array_type
from jaxops._src.ops.common.sharding import is_sharded

type ArrayFunction = Callable[[jax.Array], jax.Array]


def all_reduce[Tree](
    x: Tree, axis_name: AxisName, *, details: CollImplDetails | None = None
) -> Tree:
    """Sums over a mesh axis inside `shard_map`, as `jax.lax.psum` does.

    Args:
        x: A pytree of arrays.
        axis_name: A mesh axis, or a tuple of axes in the mesh's order.
        details: A plan of kind `"all_reduce"`. By default, XLA's collective runs.

    Returns:
        The sum of each leaf, which is the same on every device.

    Raises:
        ValueError: If `details` is for another kind or another number of devices.

    Examples:
        >>> from jaxops import collectives
        >>> mesh = jax.make_mesh((2,), ("x",), (jax.sharding.AxisType.Auto,))
        >>> details = collectives.plan("all_reduce", mesh=mesh, communication_hint="ring")
        >>> @jax.shard_map(mesh=mesh, in_specs=jax.P("x"), out_specs=jax.P())
        ... def run(x):
        ...     return collectives.all_reduce(x, "x", details=details)
        >>> print(run(jnp.array([1, 2, 30, 40])))
        [31 42]
    """
    if run := _get_planned_collective("all_reduce", x, axis_name, details):
        return _map_arrays(lambda x: run(x.astype(jnp.int32) if x.dtype == bool else x), x)
    return jax.lax.psum(x, axis_name)


def all_gather[Tree](
    x: Tree,
    axis_name: AxisName,
    *,
    details: CollImplDetails | None = None,
    axis: int = 0,
    tiled: bool = False,
) -> Tree:
    """Gathers every device's array inside `shard_map`, as `jax.lax.all_gather` does.

    Args:
        x: A pytree of arrays.
        axis_name: A mesh axis, or a tuple of axes in the mesh's order.
        details: A plan of kind `"all_gather"`. By default, XLA's collective runs.
        axis: The array axis along which the devices' arrays are stacked.
        tiled: Whether to concatenate along `axis` instead of stacking.

    Returns:
        For each leaf, the arrays of all devices in order of rank.

    Raises:
        ValueError: If `details` is for another kind or another number of devices, or if `axis`
            is out of range.

    Examples:
        >>> from jaxops import collectives
        >>> mesh = jax.make_mesh((2,), ("x",), (jax.sharding.AxisType.Auto,))
        >>> details = collectives.plan("all_gather", mesh=mesh, communication_hint="ring")
        >>> @jax.shard_map(mesh=mesh, in_specs=jax.P("x"), out_specs=jax.P("x"))
        ... def run(x):
        ...     return collectives.all_gather(x, "x", details=details, tiled=True)
        >>> print(run(jnp.array([1, 2])))
        [1 2 1 2]
    """
    if not (run := _get_planned_collective("all_gather", x, axis_name, details)):
        return jax.lax.all_gather(x, axis_name, axis=axis, tiled=tiled)

    def gather_array(x: jax.Array) -> jax.Array:
        index = _normalize_axis("all_gather", "axis", axis, x.ndim + (not tiled))
        stacked = jnp.moveaxis(run(x), 0, index)
        return jax.lax.collapse(stacked, index, index + 2) if tiled else stacked

    return _map_arrays(gather_array, x)


def reduce_scatter[Tree](
    x: Tree,
    axis_name: AxisName,
    *,
    details: CollImplDetails | None = None,
    scatter_dimension: int = 0,
    tiled: bool = False,
) -> Tree:
    """Sums over a mesh axis and shards the sum, as `jax.lax.psum_scatter` does.

    Args:
        x: A pytree of arrays, inside `shard_map`.
        axis_name: A mesh axis, or a tuple of axes in the mesh's order.
        details: A plan of kind `"reduce_scatter"`. By default, XLA's collective runs.
        scatter_dimension: The array axis that is sharded over the devices.
        tiled: If false, the size of `scatter_dimension` must equal the number of devices, and the
            result lacks that axis. If true, it must be a multiple of that number.

    Returns:
        For each leaf, this device's shard of the sum.

    Raises:
        ValueError: If `details` is for another kind or another number of devices, or if
            `scatter_dimension` is out of range or has the wrong size.

    Examples:
        >>> from jaxops import collectives
        >>> mesh = jax.make_mesh((2,), ("x",), (jax.sharding.AxisType.Auto,))
        >>> details = collectives.plan("reduce_scatter", mesh=mesh, communication_hint="ring")
        >>> @jax.shard_map(mesh=mesh, in_specs=jax.P("x"), out_specs=jax.P("x"))
        ... def run(x):
        ...     return collectives.reduce_scatter(x, "x", details=details, tiled=True)
        >>> print(run(jnp.array([1, 2, 30, 40])))
        [31 42]
    """
    if not (run := _get_planned_collective("reduce_scatter", x, axis_name, details)):
        return jax.lax.psum_scatter(x, axis_name, scatter_dimension=scatter_dimension, tiled=tiled)
    device_count = jax.lax.axis_size(axis_name)

    def scatter_array(x: jax.Array) -> jax.Array:
        axis = _normalize_axis("reduce_scatter", "scatter_dimension", scatter_dimension, x.ndim)
        size = x.shape[axis]
        if size % device_count if tiled else size != device_count:
            raise ValueError(
                f"jaxops.collectives.reduce_scatter: with tiled={tiled}, expected x.shape[{axis}] "
                f"to be {'a multiple of ' * tiled}the device count {device_count}, got "
                f"{format_array_type(x)}"
            )
        if tiled:
            x = x.reshape(*x.shape[:axis], device_count, size // device_count, *x.shape[axis + 1 :])
        return run(jnp.moveaxis(x, axis, 0))

    return _map_arrays(scatter_array, x)


def broadcast[Tree](
    x: Tree, axis_name: AxisName, *, details: CollImplDetails | None = None
) -> Tree:
    """Copies one device's array to every device along a mesh axis, inside `shard_map`.

    Args:
        x: A pytree of arrays or random keys.
        axis_name: A mesh axis, or a tuple of axes in the mesh's order.
        details: A plan of kind `"broadcast"`, whose `source_rank` selects the source device. By
            default, the source is rank 0 and XLA's collective runs.

    Returns:
        The source device's `x`.

    Raises:
        ValueError: If `details` is for another kind or another number of devices.

    Examples:
        >>> from jaxops import collectives
        >>> mesh = jax.make_mesh((2,), ("x",), (jax.sharding.AxisType.Auto,))
        >>> details = collectives.plan("broadcast", mesh=mesh, source_rank=1)
        >>> @jax.shard_map(mesh=mesh, in_specs=jax.P("x"), out_specs=jax.P())
        ... def run(x):
        ...     return collectives.broadcast(x, "x", details=details)
        >>> print(run(jnp.array([1, 2, 30, 40])))
        [30 40]
    """
    source_rank = details.source_rank if details else 0

    def broadcast_by_psum(x: jax.Array) -> jax.Array:
        return jax.lax.psum(mask_other_ranks(source_rank, x, axis_name), axis_name).astype(x.dtype)

    def broadcast_array(x: jax.Array) -> jax.Array:
        if _is_prng_key(x):
            key_data = broadcast_array(jax.random.key_data(x))
            return jax.random.wrap_key_data(key_data, impl=jax.random.key_impl(x))
        return (_get_planned_collective("broadcast", x, axis_name, details) or broadcast_by_psum)(x)

    return _map_arrays(broadcast_array, x)


def _is_prng_key(x: jax.typing.ArrayLike) -> bool:
    return bool(jnp.issubdtype(jax.typeof(x).dtype, jax.dtypes.prng_key))


def _map_arrays[Tree](function: ArrayFunction, tree: Tree) -> Tree:
    return jax.tree.map(lambda leaf: function(jnp.asarray(leaf)), tree)


def _normalize_axis(kind: str, parameter: str, axis: int, ndim: int) -> int:
    if not -ndim <= axis < ndim:
        raise ValueError(
            f"jaxops.collectives.{kind}: expected {parameter} in [{-ndim}, {ndim}), got {axis}"
        )
    return axis % ndim


def _get_planned_collective(
    kind: str, x: object, axis_name: AxisName, details: CollImplDetails | None
) -> ArrayFunction | None:
    """Returns a function that runs `details` on one array, or None to use XLA's collective."""
    if details is None:
        return None
    name = f"jaxops.collectives.{kind}"
    device_count = jax.lax.axis_size(axis_name)
    if (details.kind, details.device_count) != (kind, device_count):
        raise ValueError(
            f"{name}: expected details for {kind!r} over the {device_count} devices of "
            f"{axis_name!r}, got details for {details.kind!r} over {details.device_count}"
        )
    # A `vmap` axis is local to one device, so it needs no transfers.
    mesh = jax.sharding.get_abstract_mesh()
    is_mesh_axis = set(get_axis_names(axis_name)) <= set(mesh.manual_axes)
    if details.communication_hint != "ring" or not is_mesh_axis:
        return None
    # Neither random keys nor arrays that are sharded over other axes can be reshaped into chunks.
    if any(_is_prng_key(leaf) or is_sharded(leaf) for leaf in jax.tree.leaves(x)):
        return None
    check_axes(name, "axis_name", axis_name, mesh)
    return lambda x: collective_op(
        mark_varying(x, axis_name), kind=kind, axis_name=axis_name, details=details
    )
