"""Builds a sharded matrix: validates the input, plans the partition and transfers the shards."""

import functools
import hashlib
import json
import math
import zlib
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import scipy.sparse
from jax.sharding import Mesh, NamedSharding, PartitionSpec

from jaxops._src.collectives.plans import (
    AxisName,
    check_axes,
    get_axis_names,
    group_ranks_by_process,
)
from jaxops._src.distributed.layout import Layout
from jaxops._src.distributed.matrix import ShardedMatrix
from jaxops._src.distributed.partition import (
    STRATEGIES,
    ShardEntries,
    choose_partition,
    summarize_shard,
)
from jaxops._src.distributed.processes import merge_across_processes, validate_across_processes
from jaxops._src.jax_compat import eval_context
from jaxops._src.ops.common.guard import GUARD_LENGTH, make_guard
from jaxops._src.ops.compress import compress_op
from jaxops._src.sparse.formats import from_scipy
from jaxops._src.sparse.inputs import check_compressed, check_shape, is_concrete
from jaxops._src.sparse.local import LocalMatrix
from jaxops._src.sparse.pytree import Shape

type MatrixLike = LocalMatrix | scipy.sparse.sparray | scipy.sparse.spmatrix


def shard(a: MatrixLike, mesh: Mesh, axis: AxisName, *, strategy: str = "auto") -> ShardedMatrix:
    """Shards the rows of a matrix over a mesh axis. Call it outside `jit`.

    Args:
        a: A `CSR`, `CSC`, `COO` or SciPy matrix. Every process passes the whole matrix.
        mesh: The device mesh, which must be the same in every process.
        axis: The mesh axis, or tuple of axes in the mesh's order, to shard the rows over. Its size
            must divide both dimensions of `a`.
        strategy: How the rows of a dense operand reach the devices. `"halo"` transfers only the
            rows that a device reads, `"ring"` rotates whole shards, `"gather"` replicates the
            operand, and `"auto"` chooses from the pattern.

    Returns:
        A `ShardedMatrix` with the shape and the entries of `a`.

    Raises:
        ValueError: If `axis` or `strategy` is invalid, the size of `axis` does not divide the
            shape, or the processes pass different arguments.
        TypeError: If `a` is traced or is not a sparse matrix, or `mesh` is not a `Mesh`.

    Examples:
        >>> mesh = jax.make_mesh((2,), ("rows",))
        >>> A = jaxops.CSR.from_dense([[1.0, 2.0], [0.0, 3.0]])
        >>> S = jaxops.shard(A, mesh, "rows", strategy="halo")
        >>> (S @ jnp.array([1.0, 10.0])).tolist()
        [21.0, 30.0]
    """
    return _build_matrix("jaxops.shard", "a", a, mesh, axis, None, strategy)


def shard_local_rows(
    rows: MatrixLike, mesh: Mesh, axis: AxisName, *, shape: Sequence[int], strategy: str = "auto"
) -> ShardedMatrix:
    """Builds a sharded matrix from the rows that each process holds. Call it outside `jit`.

    Args:
        rows: The row shards of this process's devices, concatenated in order of rank. A `CSR`,
            `CSC`, `COO` or SciPy matrix with `shape[1]` columns.
        mesh: The device mesh, which must be the same in every process.
        axis: The mesh axis, or tuple of axes in the mesh's order, to shard the rows over.
        shape: The global `(row_count, column_count)`. The size of `axis` must divide both.
        strategy: `"halo"`, `"ring"`, `"gather"` or `"auto"`, as in `shard`.

    Returns:
        A `ShardedMatrix` of shape `shape`. Its input order is that of `rows` in each process.

    Raises:
        ValueError: As in `shard`, or if `rows` has the wrong shape in any process.
        TypeError: As in `shard`.

    Examples:
        A single process holds the rows of all devices.

        >>> mesh = jax.make_mesh((2,), ("rows",))
        >>> rows = jaxops.CSR.from_dense([[1.0, 2.0], [0.0, 3.0]])
        >>> jaxops.shard_local_rows(rows, mesh, "rows", shape=(2, 2)).nnz
        3
    """
    return _build_matrix("jaxops.shard_local_rows", "rows", rows, mesh, axis, shape, strategy)


def split_rows(a: LocalMatrix, shard_count: int) -> list[ShardEntries]:
    indptr, indices, value_indices = jax.tree.map(np.asarray, a._csr_index.arrays)
    check_compressed("jaxops.shard", indptr, indices, a.shape[1])
    if value_indices is None:
        value_indices = np.arange(indices.size, dtype=indices.dtype)
    row_count = a.shape[0] // shard_count

    def get_entries(shard_index: int) -> ShardEntries:
        shard_indptr = indptr[shard_index * row_count : (shard_index + 1) * row_count + 1]
        row = np.repeat(np.arange(row_count, dtype=np.int32), np.diff(shard_indptr))
        entries = slice(shard_indptr[0], shard_indptr[-1])
        return ShardEntries(row, indices[entries], value_indices[entries])

    return [get_entries(shard_index) for shard_index in range(shard_count)]


class _Input(NamedTuple):
    """What this process was passed."""

    matrix: LocalMatrix
    global_shape: Shape
    entries: Mapping[int, ShardEntries]
    """By rank."""
    checksums: Mapping[int, int]
    """Of each shard's pattern, by rank."""

    @property
    def index_dtype(self) -> np.dtype:
        return self.matrix._csr_index.indices.dtype


def _build_matrix(
    name: str,
    parameter: str,
    matrix: MatrixLike,
    mesh: Mesh,
    axis: AxisName,
    global_shape: Sequence[int] | None,
    strategy: str,
) -> ShardedMatrix:
    axis = tuple(axis) if isinstance(axis, list) else axis
    if not isinstance(mesh, Mesh):
        raise TypeError(f"{name}: expected a jax.sharding.Mesh for mesh, got {type(mesh).__name__}")
    if not is_concrete(*jax.tree.leaves(matrix)):
        raise TypeError(
            f"{name}: expected a concrete matrix for {parameter}, got a traced one. Call it "
            "outside jit, and pass in its result."
        )

    def read_input() -> _Input:
        if strategy not in STRATEGIES:
            raise ValueError(f"{name}: expected strategy in {STRATEGIES}, got {strategy!r}")
        return _read_input(name, parameter, matrix, mesh, axis, global_shape)

    def get_options(source: _Input) -> dict[str, object]:
        dtypes = source.matrix.dtype.name, source.index_dtype.name
        return {"shape": source.global_shape, "dtypes": dtypes, "axis": axis, "strategy": strategy}

    with eval_context(), jax.set_mesh(None):
        source = validate_across_processes(name, mesh, read_input, get_options)
        _check_same_patterns(name, mesh, source)
        is_per_process = global_shape is not None and mesh.is_multi_process
        return _transfer_shards(source, _plan_layout(source, mesh, axis, strategy, is_per_process))


def _read_input(
    name: str,
    parameter: str,
    matrix: MatrixLike,
    mesh: Mesh,
    axis: AxisName,
    global_shape: Sequence[int] | None,
) -> _Input:
    check_axes(name, "axis", axis, mesh)
    if scipy.sparse.issparse(matrix):
        matrix = from_scipy(matrix)
    if not isinstance(matrix, LocalMatrix):
        raise TypeError(
            f"{name}: expected a CSR, CSC, COO or SciPy matrix for {parameter}, got "
            f"{type(matrix).__name__}"
        )
    shape = matrix.shape if global_shape is None else check_shape(name, global_shape)
    device_count = math.prod(mesh.shape[axis_name] for axis_name in get_axis_names(axis))
    if shape[0] % device_count or shape[1] % device_count:
        padded_shape = tuple(size + -size % device_count for size in shape)
        raise ValueError(
            f"{name}: expected a shape that is divisible by the {device_count} devices of "
            f"{axis!r}, got {shape}. Use A.pad({padded_shape})."
        )
    local_ranks = _get_local_ranks(mesh, axis, device_count).values()
    ranks = sorted(range(device_count) if global_shape is None else set(local_ranks))
    expected_shape = len(ranks) * shape[0] // device_count, shape[1]
    if matrix.shape != expected_shape:
        raise ValueError(
            f"{name}: this process has the shards {ranks} of {device_count}, so expected "
            f"{parameter}.shape == {expected_shape}, got {matrix.shape}"
        )
    matrix._check_unbatched(name)
    matrix._check_concrete_guard(name)
    entries = dict(zip(ranks, split_rows(matrix, len(ranks)), strict=True))
    checksums = {
        rank: zlib.crc32(col.tobytes(), zlib.crc32(row.tobytes()))
        for rank, (row, col, _) in entries.items()
    }
    return _Input(matrix, shape, entries, checksums)


def _get_local_ranks(mesh: Mesh, axis: AxisName, device_count: int) -> dict[Any, int]:
    """Returns the rank of each device of this process."""
    sharding = NamedSharding(mesh, PartitionSpec(axis))
    indices: Any = sharding.addressable_devices_indices_map((device_count,))
    return {device: index[0].start or 0 for device, index in indices.items()}


def _check_same_patterns(name: str, mesh: Mesh, source: _Input) -> None:
    ranks = merge_across_processes(mesh, np.array([*source.checksums.items()], np.int64))[:, 0]
    if differing_ranks := np.unique(ranks[1:][np.diff(ranks) == 0]).tolist():
        raise ValueError(
            f"{name}: expected the same pattern in every process that has a shard, got different "
            f"ones for the shards {differing_ranks}"
        )


def _plan_layout(
    source: _Input, mesh: Mesh, axis: AxisName, strategy: str, is_per_process: bool
) -> Layout:
    ring = [rank for ranks in group_ranks_by_process(mesh, axis) for rank in ranks]
    shape, device_count = source.global_shape, len(ring)
    shard_shape = shape[0] // device_count, shape[1] // device_count
    summary = np.concatenate(
        [summarize_shard(entries, rank, shard_shape) for rank, entries in source.entries.items()]
    )
    if is_per_process:
        summary = merge_across_processes(mesh, summary)

    # One row for each distinct input: its first rank, its shard count, its capacity and its nnz.
    nnz = sum(entries.row.size for entries in source.entries.values())
    local_sizes = min(source.entries), len(source.entries), source.matrix.capacity, nnz
    input_sizes = merge_across_processes(mesh, np.array([local_sizes], np.int64))

    reserved_slot_counts = _get_reserved_slot_counts(input_sizes, device_count)
    partition = choose_partition(summary, shape, strategy, ring, reserved_slot_counts)
    static_state = json.dumps([partition.get_fields(), input_sizes.tolist()], sort_keys=True)
    digest = hashlib.blake2b(static_state.encode(), digest_size=8).hexdigest()
    return Layout(mesh, axis, partition, source.matrix.capacity, is_per_process, digest)


def _get_reserved_slot_counts(input_sizes: np.ndarray, device_count: int) -> set[int]:
    """Returns the slot counts at which values in input order have a length of shard order.

    Values in input order are those of one process or of all, with or without the input's padding.
    Values in shard order are the global array, or the shards of one process.
    """
    cases = [(length, device_count) for length in input_sizes[:, 2:].sum(0).tolist()]
    for _, shard_count, *lengths in input_sizes.tolist():
        cases += [(length, count) for length in lengths for count in (shard_count, device_count)]
    return {length // count for length, count in cases if length % count == 0}


def _transfer_shards(source: _Input, layout: Layout) -> ShardedMatrix:
    partition = layout.partition
    # The -1 of padding selects the appended zero.
    values = np.append(source.matrix.data, np.zeros(1, source.matrix.dtype))
    fingerprints = [
        np.full(GUARD_LENGTH, x.fingerprint, np.int32) for x in (layout, layout.transpose())
    ]

    def make_host_arrays(rank: int) -> tuple[object, ...]:
        input_indices, *index = partition.make_shard_arrays(source.entries[rank], rank)
        guard = make_guard(np.array([source.checksums[rank]]), input_indices)
        input_indices, index = jax.tree.map(
            lambda array: array.astype(source.index_dtype), (input_indices, index)
        )
        return (values[input_indices], guard, *fingerprints, input_indices), index

    def assemble_array(*shards: jax.Array) -> jax.Array:
        shape = (partition.device_count * shards[0].size,)
        return jax.make_array_from_single_device_arrays(shape, layout.sharding, shards)

    ranks = _get_local_ranks(layout.mesh, layout.axis, partition.device_count)
    shards = [jax.device_put(make_host_arrays(rank), device) for device, rank in ranks.items()]
    leaves, (blocks, halo_indices) = jax.tree.map(assemble_array, *shards)
    index_leaves = _build_shard_index(layout, blocks, halo_indices)
    return ShardedMatrix._from_leaves(source.global_shape, layout, [*leaves, *index_leaves])


@functools.partial(jax.jit, static_argnums=0)
def _build_shard_index(
    layout: Layout, blocks: Sequence[Sequence[jax.Array]], halo_indices: jax.Array | None
) -> list[jax.Array]:
    """Returns the leaves of each device's `ShardIndex`.

    It transposes each block, and sends each part of `halo_indices` to the owner of those rows. Each
    column's entries are in input order, which breaks the ties of a maximum.
    """
    partition = layout.partition

    def build_on_shard(
        blocks: Sequence[Sequence[jax.Array]], halo_indices: jax.Array | None
    ) -> list[jax.Array]:
        leaves = []
        for block, arrays in zip(partition.blocks, blocks, strict=True):
            indptr, indices, nonempty_rows, row, order = arrays
            shape = indptr.size - 1, block.column_count
            *csc_arrays, sorted_slots = compress_op(
                row[order], indices[order], order < indptr[-1], shape=shape, by_column=True
            )
            csc_arrays.append(order[sorted_slots])
            leaves += jax.tree.leaves([indptr, indices, csc_arrays, nonempty_rows])
        if halo_indices is None:
            return leaves
        send_indices = [
            jax.lax.ppermute(halo_indices[rows], layout.axis, [x[::-1] for x in transfer.pairs])
            for transfer, rows in zip(partition.transfers, partition.halo_slices, strict=True)
        ]
        return [*leaves, jnp.concatenate(send_indices)]

    arguments = (blocks, layout.spec), (halo_indices, layout.spec)
    return layout.map_shards(build_on_shard, *arguments, out_spec=layout.spec)
