"""The static state of a sharded matrix, and how its arrays map to devices."""

import dataclasses
import json
from collections.abc import Callable
from typing import Any

import jax
import numpy as np
from jax.sharding import AxisType, Mesh, NamedSharding, PartitionSpec

from jaxops._src.collectives.plans import AxisName, get_axis_names
from jaxops._src.distributed.partition import Block, Partition, Transfer
from jaxops._src.sparse.pytree import Shape


@dataclasses.dataclass(frozen=True)
class Layout:
    mesh: Mesh
    axis: AxisName
    partition: Partition
    input_slot_count: int
    is_per_process: bool
    """Whether each process has its own input order, as after `shard_local_rows`."""
    digest: str
    """Of `partition` and of the input sizes of all processes. It is part of the stored format."""
    is_transposed: bool = False

    @property
    def spec(self) -> PartitionSpec:
        return PartitionSpec(self.axis)

    @property
    def sharding(self) -> NamedSharding:
        return NamedSharding(self.mesh, self.spec)

    @property
    def current_mesh(self) -> Mesh:
        """The mesh, with the axis types that an enclosing `auto_axes` or `explicit_axes` sets."""
        context = jax.sharding.get_abstract_mesh()
        if context.shape_tuple != self.mesh.shape_tuple or context.manual_axes:
            return self.mesh
        return self.mesh.update(axis_types=context.axis_types)

    @property
    def fingerprint(self) -> int:
        """A nonnegative int32 that depends on `digest` and on `is_transposed`."""
        return 2 * int(self.digest[:7], 16) + self.is_transposed

    def transpose(self) -> Layout:
        return dataclasses.replace(self, is_transposed=not self.is_transposed)

    def reshard(self, array: jax.Array, spec: PartitionSpec) -> jax.Array:
        """Shards `array` over the explicit axes in `spec`. XLA chooses for automatic axes."""
        array_mesh = jax.typeof(array).sharding.mesh
        if not array_mesh.empty and array_mesh.shape_tuple != self.mesh.shape_tuple:
            raise ValueError(
                f"ShardedMatrix: expected an operand on the mesh {dict(self.mesh.shape)}, got one "
                f"on {dict(array_mesh.shape)}"
            )
        mesh = self.current_mesh
        if not (explicit_axes := set(mesh.explicit_axes)):
            return array
        entries = (x if x and explicit_axes >= set(get_axis_names(x)) else None for x in spec)
        return jax.sharding.reshard(array, NamedSharding(mesh, PartitionSpec(*entries)))

    def map_shards[Result](
        self,
        function: Callable[..., Result],
        *arguments: tuple[Any, PartitionSpec],
        out_spec: PartitionSpec,
    ) -> Result:
        """Runs `function` under `shard_map`. Each argument is a pytree with its spec."""
        trees = [jax.tree.map(lambda x, s=spec: self.reshard(x, s), x) for x, spec in arguments]
        in_specs = tuple(spec for _, spec in arguments)
        mesh = self.current_mesh
        return jax.shard_map(function, mesh=mesh, in_specs=in_specs, out_specs=out_spec)(*trees)


def serialize_metadata(metadata: tuple[Shape, Layout]) -> bytes:
    """Serializes a sharded matrix's auxiliary data for `jax.export`."""
    shape, layout = metadata
    mesh = layout.mesh
    fields = vars(layout) | {
        "mesh": [
            mesh.devices.flat[0].platform,
            mesh.device_ids.tolist(),
            mesh.axis_names,
            [axis_type.name for axis_type in mesh.axis_types],
        ],
        "partition": layout.partition.get_fields(),
    }
    return json.dumps([shape, fields]).encode()


def deserialize_metadata(serialized: bytes) -> tuple[Shape, Layout]:
    shape, fields = json.loads(serialized, object_hook=_convert_to_tuples)
    platform, device_ids, axis_names, axis_types = fields["mesh"]
    devices = {device.id: device for device in jax.devices(platform)}
    if missing_ids := sorted(set(np.ravel(device_ids).tolist()) - devices.keys()):
        raise ValueError(
            f"ShardedMatrix: the function was exported for a mesh with the {platform} devices "
            f"{missing_ids}, but the available ones are {sorted(devices)}"
        )
    device_grid = np.vectorize(devices.get, otypes=[object])(device_ids)
    mesh = Mesh(device_grid, axis_names, tuple(AxisType[name] for name in axis_types))
    partition_fields = fields["partition"] | {
        "blocks": tuple(map(Block._make, fields["partition"]["blocks"])),
        "transfers": tuple(map(Transfer._make, fields["partition"]["transfers"])),
    }
    layout = Layout(**fields | {"mesh": mesh, "partition": Partition(**partition_fields)})
    return tuple(shape), layout


def _convert_to_tuples(value: Any) -> Any:
    if isinstance(value, dict):
        return {key: _convert_to_tuples(item) for key, item in value.items()}
    return tuple(map(_convert_to_tuples, value)) if isinstance(value, list) else value
