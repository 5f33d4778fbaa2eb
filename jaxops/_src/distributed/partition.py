"""Plans, on the host, how each row shard is divided into blocks and which rows are transferred.

Device `r` holds row shard `r` of the matrix and of the dense operand. A block is a CSR matrix whose
columns index one buffer of operand rows: the local shard, a shard received around the ring, the
halo, or the gathered operand. All devices run one program, so each array has the largest size that
any device needs. No array is empty, because Orbax cannot save one.

Planning takes time and memory in proportion to the entries and to the pairs of devices that
communicate, and never builds a table of all pairs.
"""

import dataclasses
import functools
import itertools
from collections.abc import Container, Sequence
from typing import NamedTuple

import numpy as np

from jaxops._src.collectives.plans import RankPairs

STRATEGIES = ("auto", "halo", "ring", "gather")

# "auto" lets a device receive this many operand rows, or two shards: 512 MB at 128 float32 columns.
_MAX_RECEIVED_ROWS = 2**20

# One record for each row shard `rank` and column shard `owner` whose intersection has entries.
# `row_count` and `column_count` count the nonempty ones. Each shard has a record with
# `owner == rank`, whose `row_count` instead counts the rows that have any remote column.
_SUMMARY_DTYPE = np.dtype(
    [(field, np.int64) for field in ("rank", "owner", "nnz", "row_count", "column_count")]
)


class ShardEntries(NamedTuple):
    """The entries of one row shard, sorted by row. `row` is local and `col` is global."""

    row: np.ndarray
    col: np.ndarray
    input_indices: np.ndarray
    """Each entry's slot in input order."""


class Block(NamedTuple):
    slot_count: int
    column_count: int
    nonempty_row_count: int | None = None
    """Set if under half of the rows have entries. The block then stores only those rows."""


class Transfer(NamedTuple):
    """One `ppermute`."""

    distance: int
    """For a halo, the sender's rank minus the receiver's. For a ring, the hops from the owner."""
    row_count: int
    pairs: RankPairs


class BlockArrays(NamedTuple):
    indptr: np.ndarray
    indices: np.ndarray
    nonempty_rows: np.ndarray | None
    row: np.ndarray
    """Each entry's row in the block."""
    input_order: np.ndarray
    """The permutation that sorts the block's entries into input order. Padding stays last."""


class ShardArrays(NamedTuple):
    """The index arrays of one device."""

    input_indices: np.ndarray
    """For each slot, its index in input order, or -1 for padding."""
    blocks: list[BlockArrays]
    halo_indices: np.ndarray | None
    """For each row of the halo, its index in its owner's shard."""


@dataclasses.dataclass(frozen=True)
class Partition:
    """The array sizes and the transfers, which are the same on every device."""

    strategy: str
    shape: tuple[int, int]
    shard_nnz: tuple[int, ...]
    slot_count: int
    """Of each device. A block's values directly follow the last entry of the previous block."""
    blocks: tuple[Block, ...]
    transfers: tuple[Transfer, ...] = ()
    """Those that fill the halo or, for a ring, one before each block but the first."""
    ring: tuple[int, ...] = ()
    """The rank at each position."""

    @property
    def device_count(self) -> int:
        return len(self.shard_nnz)

    @property
    def shard_shape(self) -> tuple[int, int]:
        return self.shape[0] // self.device_count, self.shape[1] // self.device_count

    @property
    def has_halo(self) -> bool:
        return self.strategy == "halo" and bool(self.transfers)

    @property
    def received_row_count(self) -> int:
        """The operand rows that a device receives in one product."""
        if self.strategy == "gather":
            return self.shape[1] - self.shard_shape[1]
        return sum(transfer.row_count for transfer in self.transfers)

    @property
    def halo_slices(self) -> list[slice]:
        """The rows of the halo that each transfer fills."""
        return list(itertools.starmap(slice, itertools.pairwise(self._halo_offsets.tolist())))

    def get_fields(self) -> dict[str, object]:
        """Returns the fields by name. As JSON, they are part of the stored format."""
        return {field.name: getattr(self, field.name) for field in dataclasses.fields(self)}

    def make_shard_arrays(self, entries: ShardEntries, rank: int) -> ShardArrays:
        block_indices, columns, halo_indices = self._assign_blocks(entries, rank)
        order = np.argsort(block_indices, kind="stable")
        ends = np.cumsum(np.bincount(block_indices, minlength=len(self.blocks)))
        entry_arrays = entries.row, columns, entries.input_indices
        blocks = [
            self._make_block_arrays(block, *(array[selection] for array in entry_arrays))
            for block, selection in zip(self.blocks, np.split(order, ends[:-1]), strict=True)
        ]
        input_indices = _pad_to(entries.input_indices[order], self.slot_count, -1)
        return ShardArrays(input_indices, blocks, halo_indices)

    @functools.cached_property
    def _distances(self) -> np.ndarray:
        return np.array([transfer.distance for transfer in self.transfers], np.int64)

    @functools.cached_property
    def _halo_offsets(self) -> np.ndarray:
        return np.cumsum([0, *(transfer.row_count for transfer in self.transfers)])

    @functools.cached_property
    def _ring_positions(self) -> np.ndarray:
        return np.argsort(self.ring)

    def _make_block_arrays(
        self, block: Block, row: np.ndarray, col: np.ndarray, input_indices: np.ndarray
    ) -> BlockArrays:
        row_count, nonempty_rows = self.shard_shape[0], None
        if block.nonempty_row_count is not None:
            distinct_rows, row = np.unique(row, return_inverse=True)
            nonempty_rows = _pad_to(distinct_rows, block.nonempty_row_count, row_count)
            row_count = block.nonempty_row_count
        indptr = np.searchsorted(row, np.arange(row_count + 1))
        input_order = np.arange(block.slot_count)
        input_order[: row.size] = np.argsort(input_indices, kind="stable")
        row, col = (_pad_to(array, block.slot_count, 0) for array in (row, col))
        return BlockArrays(indptr, col, nonempty_rows, row, input_order)

    def _assign_blocks(
        self, entries: ShardEntries, rank: int
    ) -> tuple[np.ndarray, np.ndarray, np.ndarray | None]:
        """Returns each entry's block, its column in that block, and the shard's `halo_indices`."""
        if self.strategy == "gather":
            return np.zeros(entries.col.size, np.int8), entries.col, None
        shard_size = max(self.shard_shape[1], 1)
        owners, columns = np.divmod(entries.col, shard_size)
        is_remote = owners != rank
        if self.strategy == "ring":
            hops = (self._ring_positions[rank] - self._ring_positions[owners]) % self.device_count
            return np.searchsorted(self._distances, hops, "right"), columns, None
        if not self.has_halo:
            return is_remote, columns, None

        remote_columns, inverse = np.unique(entries.col[is_remote], return_inverse=True)
        owners, owner_rows = np.divmod(remote_columns, shard_size)
        transfer_indices = np.searchsorted(self._distances, (owners - rank) % self.device_count)
        transfer_rows = np.arange(owners.size) - np.searchsorted(owners, owners)
        halo_rows = self._halo_offsets[transfer_indices] + transfer_rows
        halo_indices = np.full(self._halo_offsets[-1], shard_size)
        halo_indices[halo_rows] = owner_rows
        columns[is_remote] = halo_rows[inverse]
        return is_remote, columns, halo_indices


def summarize_shard(entries: ShardEntries, rank: int, shard_shape: tuple[int, int]) -> np.ndarray:
    """Returns the records of one row shard, as the rows of an int64 matrix."""
    row_count, column_count = (max(size, 1) for size in shard_shape)
    owners = entries.col // column_count
    is_remote = owners != rank
    remote_rows, remote_owners = entries.row[is_remote], owners[is_remote]
    distinct_owners, nnz = np.unique(remote_owners, return_counts=True)
    remote_records = np.column_stack(
        [
            np.full(nnz.size, rank),
            distinct_owners,
            nnz,
            _count_distinct(remote_owners.astype(np.int64) * row_count + remote_rows, row_count),
            _count_distinct(entries.col[is_remote], column_count),
        ]
    )
    remote_row_count = np.count_nonzero(np.diff(remote_rows, prepend=-1))
    local_record = rank, rank, owners.size - remote_rows.size, remote_row_count, 0
    return np.vstack([np.array(local_record), remote_records], dtype=np.int64)


def choose_partition(
    summary: np.ndarray,
    shape: tuple[int, int],
    strategy: str,
    ring: Sequence[int],
    reserved_slot_counts: Container[int] = (),
) -> Partition:
    """Plans a partition.

    Args:
        summary: The results of `summarize_shard` for all shards, concatenated in order of rank.
        shape: The global shape.
        strategy: One of `STRATEGIES`.
        ring: The rank at each position of the ring.
        reserved_slot_counts: Values that `Partition.slot_count` must not have.
    """
    planner = _Planner(summary, shape, tuple(ring), reserved_slot_counts)
    if strategy == "auto":
        strategy = planner.choose_strategy()
    plans = {"halo": planner.plan_halo, "ring": planner.plan_ring, "gather": planner.plan_gather}
    return plans[strategy]()


class _Planner:
    def __init__(
        self,
        summary: np.ndarray,
        shape: tuple[int, int],
        ring: tuple[int, ...],
        reserved_slot_counts: Container[int],
    ) -> None:
        records = np.ascontiguousarray(summary).view(_SUMMARY_DTYPE).ravel()
        is_local = records["rank"] == records["owner"]
        self._local, self._remote = records[is_local], records[~is_local]
        self._shape, self._ring, self._reserved_slot_counts = shape, ring, reserved_slot_counts
        self._row_count, self._column_count = (size // len(ring) for size in shape)
        self._shard_nnz = np.zeros(len(ring), np.int64)
        np.add.at(self._shard_nnz, records["rank"], records["nnz"])

    def choose_strategy(self) -> str:
        halo_size = sum(records["column_count"].max() for records in self._halo_groups.values())
        gathered_size = self._shape[1] - self._column_count
        limit = max(_MAX_RECEIVED_ROWS, 2 * self._column_count)
        # A halo is packed and sent in several messages, so it is faster only with half the rows.
        if halo_size <= min(gathered_size // 2, limit):
            return "halo"
        return "gather" if gathered_size <= limit else "ring"

    def plan_gather(self) -> Partition:
        block = self._make_block(self._shard_nnz, self._shape[1])
        return self._make_partition("gather", block.slot_count, [block])

    def plan_halo(self) -> Partition:
        transfers = [
            Transfer(
                distance,
                int(records["column_count"].max()),
                _make_pairs(records["owner"], records["rank"]),
            )
            for distance, records in self._halo_groups.items()
        ]
        blocks = [self._make_block(self._local["nnz"], self._column_count)]
        if transfers:
            halo_size = sum(transfer.row_count for transfer in transfers)
            remote_nnz = self._shard_nnz - self._local["nnz"]
            blocks.append(self._make_block(remote_nnz, halo_size, self._local["row_count"]))
        slot_count = sum(block.slot_count for block in blocks)
        return self._make_partition("halo", slot_count, blocks, transfers)

    def plan_ring(self) -> Partition:
        ring, positions = np.array(self._ring), np.argsort(self._ring)
        hops = positions[self._remote["rank"]] - positions[self._remote["owner"]]
        blocks = [self._make_block(self._local["nnz"], self._column_count)]
        transfers = []
        offsets, slot_count, previous_distance = self._local["nnz"].copy(), blocks[0].slot_count, 0
        # A distance at which no device has entries is skipped, so one transfer covers several hops.
        for distance, records in self._group_remote_records(hops).items():
            pairs = _make_pairs(np.roll(ring, distance - previous_distance), ring)
            transfers.append(Transfer(distance, self._column_count, pairs))
            block = self._make_block(records["nnz"], self._column_count, records["row_count"])
            blocks.append(block)
            slot_count = max(slot_count, int(offsets.max()) + block.slot_count)
            offsets[records["rank"]] += records["nnz"]
            previous_distance = distance
        return self._make_partition("ring", slot_count, blocks, transfers)

    @functools.cached_property
    def _halo_groups(self) -> dict[int, np.ndarray]:
        return self._group_remote_records(self._remote["owner"] - self._remote["rank"])

    def _group_remote_records(self, distances: np.ndarray) -> dict[int, np.ndarray]:
        """Groups the records by distance modulo the device count, in increasing order."""
        distances = distances % len(self._ring)
        order = np.argsort(distances, kind="stable")
        keys, starts = np.unique(distances[order], return_index=True)
        return dict(zip(keys.tolist(), np.split(self._remote[order], starts)[1:], strict=True))

    def _make_block(
        self, nnz: np.ndarray, column_count: int, row_counts: np.ndarray | None = None
    ) -> Block:
        row_count = self._row_count if row_counts is None else int(row_counts.max())
        is_compact = 2 * row_count < self._row_count
        return Block(int(nnz.max(initial=1)), column_count, row_count if is_compact else None)

    def _make_partition(
        self,
        strategy: str,
        slot_count: int,
        blocks: list[Block],
        transfers: Sequence[Transfer] = (),
    ) -> Partition:
        while slot_count in self._reserved_slot_counts:
            slot_count += 1
        # A first block that spans every slot reads the values directly, instead of from a copy.
        if 2 * blocks[0].slot_count > slot_count:
            blocks[0] = blocks[0]._replace(slot_count=slot_count)
        return Partition(
            strategy,
            self._shape,
            tuple(self._shard_nnz.tolist()),
            slot_count,
            tuple(blocks),
            tuple(transfers),
            self._ring if strategy == "ring" else (),
        )


def _count_distinct(keys: np.ndarray, group_size: int) -> np.ndarray:
    """Counts the distinct nonnegative `keys` in each nonempty group `key // group_size`."""
    keys = np.sort(keys)
    distinct_keys = keys[np.diff(keys, prepend=-1) != 0]
    return np.unique(distinct_keys // group_size, return_counts=True)[1]


def _make_pairs(senders: np.ndarray, receivers: np.ndarray) -> RankPairs:
    return tuple(zip(senders.tolist(), receivers.tolist(), strict=True))


def _pad_to(array: np.ndarray, length: int, fill_value: int) -> np.ndarray:
    padded = np.full(length, fill_value, array.dtype)
    padded[: array.size] = array
    return padded
