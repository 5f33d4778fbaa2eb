"""The memory, communication and load balance of a sharded matrix."""

from typing import NamedTuple

import numpy as np

from jaxops._src.distributed.partition import Partition

# Above this imbalance, a report advises permuting the rows.
_MAX_IMBALANCE = 1.5


class Report(NamedTuple):
    """The costs of a sharded matrix, which `ShardedMatrix.report` returns.

    Attributes:
        strategy: `"halo"`, `"ring"` or `"gather"`.
        bytes_received: The bytes that a device receives in one product.
        bytes_stored: The bytes of values and indices on each device.
        imbalance: The largest number of entries on a device, divided by the mean.
        padding_ratio: `capacity / nnz`. Every device has as many slots as the fullest needs, so
            this is at least `imbalance`.
        advice: How to balance the rows if `imbalance` exceeds 1.5, and otherwise None.
    """

    strategy: str
    bytes_received: int
    bytes_stored: int
    imbalance: float
    padding_ratio: float
    advice: str | None


def make_report(partition: Partition, row_bytes: int, total_bytes: int) -> Report:
    device_count, nnz = partition.device_count, sum(partition.shard_nnz)
    imbalance = max(partition.shard_nnz) * device_count / nnz if nnz else 1.0
    advice = (
        f"Shard {np.argmax(partition.shard_nnz)} has {imbalance:.1f} times the mean number of "
        "entries, and every shard is padded to its size. Permute the rows before sharding: "
        f"order = np.argsort(-row_nnz).reshape(-1, {device_count}).T.ravel(). For a graph, shard "
        "the SciPy matrix A[order][:, order] and multiply it by x[order]."
    )
    return Report(
        partition.strategy,
        partition.received_row_count * row_bytes,
        total_bytes // device_count,
        imbalance,
        partition.slot_count * device_count / max(nnz, 1),
        advice if imbalance > _MAX_IMBALANCE else None,
    )


def count_transferred_rows(partition: Partition) -> np.ndarray:
    """Returns the operand rows transferred in one product, indexed by (receiver, sender)."""
    row_counts = np.zeros((partition.device_count,) * 2, np.int64)
    if partition.strategy == "gather":
        row_counts += partition.shard_shape[1]
        np.fill_diagonal(row_counts, 0)
    for transfer in partition.transfers:
        senders, receivers = np.transpose(transfer.pairs)
        row_counts[receivers, senders] += transfer.row_count
    return row_counts
