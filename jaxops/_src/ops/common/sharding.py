"""The `Sharded` kernel, for dense operands that are sharded over an explicit mesh.

XLA replicates every operand of a handler. But batch elements and columns are independent, so under
`shard_map` each device can compute its own shard with no communication.
"""

import functools
from collections.abc import Sequence
from typing import Any

import jax
from jax.sharding import NamedSharding, PartitionSpec

from jaxops._src.library.extractor import get_argument_keys
from jaxops._src.library.operator import Operator
from jaxops._src.library.signature import Arguments, ArrayType
from jaxops._src.ops.common.batching import CoreNdims

type _Label = int | None
"""Identifies a dimension across operands. Batch dimensions count from -1 at the last one, the
columns are 0, and a dimension that cannot stay sharded is None."""

type _MeshAxes = dict[_Label, str | tuple[str, ...]]


def is_sharded(array: object) -> bool:
    return "Sharded" in get_argument_keys(array)


def replicate(array: jax.Array) -> jax.Array:
    """Returns `array`, replicated on each device of its explicit mesh."""
    if not is_sharded(array):
        return array
    return jax.sharding.reshard(array, jax.typeof(array).sharding.update(spec=PartitionSpec()))


def replicate_inner_axes(array: jax.Array) -> jax.Array:
    """Replicates the axes from the third on, so that a reshape can merge them with the second."""
    sharding = jax.typeof(array).sharding
    if not any(sharding.spec[2:]):
        return array
    return jax.sharding.reshard(array, sharding.update(spec=PartitionSpec(*sharding.spec[:2])))


def shard_features_like(result: jax.Array, operand: jax.Array) -> jax.Array:
    """Shards the axes of `result` after the first as those of `operand`, where the mesh allows."""
    sharding = jax.typeof(operand).sharding
    spec = jax.typeof(result).sharding.spec[0], *sharding.spec[1:]
    axis_names = jax.tree.leaves(spec)
    if not any(spec[1:]) or len(set(axis_names)) < len(axis_names):
        return result
    return jax.sharding.reshard(result, sharding.update(spec=PartitionSpec(*spec)))


def register_sharded(op: Operator, core_ndims: CoreNdims, shards_columns: bool = True) -> None:
    """Registers a kernel that keeps batch dimensions and result columns sharded.

    It replicates the operands along every other dimension. On an automatic mesh that kernel does
    not run, and XLA partitions the handlers by `core_ndims`. An operator whose columns are not
    independent must clear `shards_columns`.
    """

    def run_on_each_shard(*args: Any, **kwargs: Any) -> Any:
        return _run_sharded(op, core_ndims, op.signature.bind(args, kwargs), shards_columns)

    op.register_kernel("Sharded", run_on_each_shard)
    op.register_core_ndims(core_ndims)


def _run_sharded(
    op: Operator, core_ndims: CoreNdims, arguments: Arguments, shards_columns: bool
) -> Any:
    # The layout kernel unpacks `matrix` later, and `shard_map` cannot close over its leaves.
    core_ndims = {"matrix": 1, **core_ndims} if "matrix" in arguments else core_ndims
    tensors = {name: arguments[name] for name in core_ndims}
    leaves = [(x, core_ndims[name]) for name in tensors for x in jax.tree.leaves(tensors[name])]
    sharded_leaves = [(x, core_ndim) for x, core_ndim in leaves if is_sharded(x)]
    if not sharded_leaves:
        return op.redispatch(**arguments)

    def run_locally(local_tensors: Arguments) -> Any:
        return op.redispatch(**arguments | local_tensors)

    result_types = jax.eval_shape(run_locally, tensors)
    batch_ndim = max(0, *(x.ndim - core_ndim for x, core_ndim in leaves))
    result_core_ndim = jax.tree.leaves(result_types)[0].ndim - batch_ndim
    mesh_axes = _assign_mesh_axes(sharded_leaves, result_core_ndim if shards_columns else 0)

    def make_spec(core_ndim: int, array: ArrayType) -> PartitionSpec:
        labels = _label_dimensions(array, core_ndim, result_core_ndim)
        pairs = zip(labels, array.shape, strict=True)
        return PartitionSpec(
            *(mesh_axes.get(label) if size != 1 else None for label, size in pairs)
        )

    in_specs = {
        name: jax.tree.map(functools.partial(make_spec, core_ndims[name]), tensor)
        for name, tensor in tensors.items()
    }
    out_specs = jax.tree.map(functools.partial(make_spec, result_core_ndim), result_types)
    mesh = jax.typeof(sharded_leaves[0][0]).sharding.mesh
    make_sharding = functools.partial(NamedSharding, mesh)
    if not mesh_axes or mesh.manual_axes:
        # JAX cannot lower the gradient of one `shard_map` inside another.
        replicated_results = run_locally(jax.tree.map(replicate, tensors))
        return jax.sharding.reshard(replicated_results, jax.tree.map(make_sharding, out_specs))
    # The other mesh axes stay explicit, since an enclosing `vmap` may be sharded over them.
    axis_names = set(jax.tree.leaves(mesh_axes))
    return jax.shard_map(
        run_locally, mesh=mesh, in_specs=(in_specs,), out_specs=out_specs, axis_names=axis_names
    )(jax.tree.map(_reshard_operand, tensors, jax.tree.map(make_sharding, in_specs)))


def _label_dimensions(array: ArrayType, core_ndim: int, result_core_ndim: int) -> list[_Label]:
    core_ndim = min(core_ndim, array.ndim)
    core_labels: list[_Label] = [None] * core_ndim
    if core_ndim == result_core_ndim == 2:
        core_labels[-1] = 0
    return [*range(core_ndim - array.ndim, 0), *core_labels]


def _assign_mesh_axes(leaves: Sequence[tuple[jax.Array, int]], result_core_ndim: int) -> _MeshAxes:
    """Gives each label the mesh axes of the first array sharded along it, using each axis once."""
    mesh_axes: _MeshAxes = {}
    for array, core_ndim in leaves:
        labels = _label_dimensions(array, core_ndim, result_core_ndim)
        for label, axes in zip(labels, jax.typeof(array).sharding.spec, strict=True):
            is_unused = set(jax.tree.leaves(axes)).isdisjoint(jax.tree.leaves(mesh_axes))
            if axes and label is not None and label not in mesh_axes and is_unused:
                mesh_axes[label] = axes
    return mesh_axes


def _reshard_operand(array: jax.Array, sharding: NamedSharding) -> jax.Array:
    """Skips a replicated array: under `vmap`, JAX cannot transpose its transfer to the mesh."""
    stays_replicated = not is_sharded(array) and not any(sharding.spec)
    return array if stays_replicated else jax.sharding.reshard(array, sharding)
