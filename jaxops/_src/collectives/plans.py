"""Plans the rings and trees of a collective. `xla_ffi/collective` computes them."""

import collections
import dataclasses
import operator
from collections.abc import Hashable, Iterable, Sequence

import numpy as np
from jax.sharding import AbstractMesh, Mesh

from jaxops._src import backends

type AxisName = str | tuple[str, ...]
type RankPairs = tuple[tuple[int, int], ...]
"""The (sender, receiver) pairs of a transfer."""

# For each kind, the `collective_name` without and with NCCL.
_COLLECTIVE_NAMES = {
    "all_reduce": ("RingReduce", "NcclReduce"),
    "all_gather": ("RingGather", "NcclGather"),
    "reduce_scatter": ("RingReduceScatter", "NcclReduceScatter"),
    "broadcast": ("HierarchicalTreeBroadcast", "NcclBroadcast"),
}
_COMMUNICATION_HINTS = ("auto", "nccl", "ring")


@dataclasses.dataclass(frozen=True)
class CollImplDetails:
    """The immutable, hashable plan of one collective, which `plan` returns.

    A rank is a device's index along the mesh axis. A subdivision is one ring or one tree.

    Attributes:
        kind: `"all_reduce"`, `"all_gather"`, `"reduce_scatter"` or `"broadcast"`.
        collective_name: TensorFlow's name for the implementation, such as `"RingReduce"`.
        subdiv_offsets: The rotation of each ring.
        subdiv_permutations: For each subdivision, the rank at each position.
        subdiv_source_rank: For each tree, the position of its root.
        communication_hint: `"ring"` runs this plan. `"auto"` and `"nccl"` run XLA's collective.
        instance_key: The key by which other plans depend on this one.
        dependencies: The instance keys of the collectives that `launch` runs first.

    Examples:
        >>> from jaxops import collectives
        >>> details = collectives.plan("broadcast", devices_per_task=[2, 2], source_rank=3)
        >>> details.subdiv_permutations, details.subdiv_source_rank
        (((0, 3), (0, 1), (2, 3)), (1, 0, 1))
    """

    kind: str
    collective_name: str
    subdiv_offsets: tuple[int, ...]
    subdiv_permutations: tuple[tuple[int, ...], ...]
    subdiv_source_rank: tuple[int, ...]
    communication_hint: str
    instance_key: Hashable
    dependencies: tuple[Hashable, ...]

    @property
    def device_count(self) -> int:
        """The number of devices in the collective."""
        return 1 + max(map(max, self.subdiv_permutations))

    @property
    def source_rank(self) -> int | None:
        """The rank that a broadcast starts from, or None for any other kind."""
        positions = self.subdiv_source_rank
        return self.subdiv_permutations[0][positions[0]] if positions else None

    @property
    def root_positions(self) -> tuple[int, ...]:
        """`subdiv_source_rank`, with -1 for each ring."""
        return self.subdiv_source_rank or (-1,) * len(self.subdiv_permutations)

    def subdiv_rank(self, rank: int) -> tuple[int, ...]:
        """Looks up a device's position in each subdivision.

        Args:
            rank: The device's rank.

        Returns:
            One position for each subdivision, or -1 where the device is not a member.

        Raises:
            ValueError: If `rank` is outside `[0, device_count)`.

        Examples:
            >>> from jaxops import collectives
            >>> collectives.plan("broadcast", devices_per_task=[2, 2], source_rank=3).subdiv_rank(3)
            (1, -1, 1)
        """
        if not 0 <= rank < self.device_count:
            raise ValueError(
                f"CollImplDetails.subdiv_rank: expected rank in [0, {self.device_count}), "
                f"got {rank}"
            )
        return tuple(
            ranks.index(rank) if rank in ranks else -1 for ranks in self.subdiv_permutations
        )

    def transfers(self) -> tuple[RankPairs, ...]:
        """Lists the transfers of each subdivision.

        Returns:
            For each subdivision, its (sender, receiver) pairs. The pairs of one sender are in the
            order in which it sends.

        Examples:
            >>> from jaxops import collectives
            >>> collectives.plan("all_gather", devices_per_task=[3]).transfers()
            (((0, 1), (1, 2), (2, 0)),)
        """
        return tuple(
            tuple(
                (rank, receiver)
                for rank, (_, _, *receivers) in zip(
                    ranks, backends.cpu.peers_of_members(ranks, root), strict=True
                )
                for receiver in receivers
                if receiver >= 0
            )
            for ranks, root in zip(self.subdiv_permutations, self.root_positions, strict=True)
        )


def plan(
    kind: str,
    *,
    devices_per_task: Sequence[int] | None = None,
    mesh: Mesh | None = None,
    axis_name: AxisName | None = None,
    nbytes: int = 0,
    subdiv_offsets: Iterable[int] = (),
    max_subdivs_per_device: int = -1,
    source_rank: int | None = None,
    communication_hint: str = "auto",
    instance_key: Hashable = None,
    dependencies: Iterable[Hashable] = (),
) -> CollImplDetails:
    """Plans the rings or trees of a collective.

    Args:
        kind: `"all_reduce"`, `"all_gather"`, `"reduce_scatter"` or `"broadcast"`.
        devices_per_task: The number of devices in each process. Pass either this or `mesh`.
        mesh: The mesh whose devices take part.
        axis_name: An axis of `mesh`, or a tuple of axes in its order. By default, all of them.
        nbytes: The size of the array, which sets the number of automatic rings.
        subdiv_offsets: For each ring, its rotation within each process. A negative offset also
            reverses the ring.
        max_subdivs_per_device: Without `subdiv_offsets`, -1 gives one ring. Any other value gives
            enough rings for chunks of 4 MiB, up to this many for each device of a process, where
            0 means 2.
        source_rank: The rank that a broadcast starts from.
        communication_hint: `"ring"` runs this plan with `ppermute`. `"auto"` and `"nccl"` run
            XLA's collective.
        instance_key: The key by which other plans depend on this one in `launch`.
        dependencies: The instance keys of the collectives that `launch` must run first.

    Returns:
        The plan, to pass as `details` to the collective of that `kind`.

    Raises:
        ValueError: If an argument is out of range or does not apply to `kind`, or if the plan
            exceeds 65,536 devices or 256 rings.
        TypeError: If `instance_key` or a dependency is not hashable.

    Examples:
        >>> from jaxops import collectives
        >>> details = collectives.plan("all_reduce", devices_per_task=[2, 2], subdiv_offsets=[0, 1])
        >>> details.subdiv_permutations
        ((0, 1, 2, 3), (1, 0, 3, 2))
    """
    name = "jaxops.collectives.plan"
    if kind not in _COLLECTIVE_NAMES:
        raise ValueError(f"{name}: expected kind in {tuple(_COLLECTIVE_NAMES)}, got {kind!r}")
    if communication_hint not in _COMMUNICATION_HINTS:
        raise ValueError(
            f"{name}: expected communication_hint in {_COMMUNICATION_HINTS}, "
            f"got {communication_hint!r}"
        )
    if (kind == "broadcast") != (source_rank is not None):
        expected = "an integer source_rank" if kind == "broadcast" else "source_rank=None"
        raise ValueError(f"{name}: expected {expected} for kind={kind!r}, got {source_rank!r}")

    # The native planner numbers devices process by process, and `ranks` maps those indices back.
    ranks: Sequence[int]
    if mesh is not None and devices_per_task is None:
        axis_name = mesh.axis_names if axis_name is None else axis_name
        check_axes(name, "axis_name", axis_name, mesh)
        groups = group_ranks_by_process(mesh, axis_name)
        device_counts = tuple(map(len, groups))
        ranks = [rank for group in groups for rank in group]
    elif mesh is None and devices_per_task is not None:
        device_counts = tuple(map(operator.index, devices_per_task))
        ranks = range(sum(device_counts))
    else:
        actual = "neither" if mesh is None else "both"
        raise ValueError(f"{name}: expected either devices_per_task or mesh, got {actual}")

    offsets = tuple(map(operator.index, subdiv_offsets))
    root_positions: list[int] = []
    try:
        if source_rank is not None:
            if (source_rank := operator.index(source_rank)) not in ranks:
                raise ValueError(
                    f"expected source_rank in [0, {sum(device_counts)}), got {source_rank}"
                )
            offsets = ()
            members, root_positions = backends.cpu.hierarchical_trees(
                device_counts, ranks.index(source_rank)
            )
        else:
            if kind == "all_gather" and offsets not in ((), (0,)):
                raise ValueError(f"expected subdiv_offsets=(0,) for kind={kind!r}, got {offsets}")
            limit = -1 if kind == "all_gather" else max_subdivs_per_device
            offsets = offsets or tuple(backends.cpu.automatic_offsets(device_counts, nbytes, limit))
            members = backends.cpu.rings(device_counts, offsets)
    except ValueError as error:
        raise ValueError(f"{name}: {error}") from None

    is_on_gpu = mesh is not None and mesh.devices.flat[0].platform == "gpu"
    details = CollImplDetails(
        kind,
        _COLLECTIVE_NAMES[kind][is_on_gpu and communication_hint == "nccl"],
        offsets,
        tuple(tuple(ranks[member] for member in subdivision) for subdivision in members),
        tuple(root_positions),
        communication_hint,
        instance_key,
        (dependencies,) if isinstance(dependencies, str) else tuple(dependencies),
    )
    try:
        hash(details)
    except TypeError:
        raise TypeError(
            f"{name}: expected hashable instance_key and dependencies, got {instance_key!r} and "
            f"{details.dependencies!r}"
        ) from None
    return details


def get_axis_names(axis_name: AxisName) -> tuple[str, ...]:
    return axis_name if isinstance(axis_name, tuple) else (axis_name,)


def check_axes(name: str, parameter: str, axis_name: AxisName, mesh: Mesh | AbstractMesh) -> None:
    """Requires the mesh's order of axes, because `ppermute` always numbers devices in it."""
    names = get_axis_names(axis_name)
    if names != tuple(mesh_axis for mesh_axis in mesh.axis_names if mesh_axis in names):
        raise ValueError(
            f"{name}: expected {parameter} among the mesh axes {mesh.axis_names}, in that order, "
            f"got {axis_name!r}"
        )


def group_ranks_by_process(mesh: Mesh, axis_name: AxisName) -> list[list[int]]:
    """Returns, for each process, the ranks of its devices along `axis_name`."""
    # All indices of the other mesh axes run one program, so index 0 represents them.
    names = get_axis_names(axis_name)
    devices = mesh.devices[tuple(slice(None) if name in names else 0 for name in mesh.axis_names)]
    ranks_by_process = collections.defaultdict(list)
    for rank, device in enumerate(np.ravel(devices)):
        ranks_by_process[device.process_index].append(rank)
    return list(ranks_by_process.values())
