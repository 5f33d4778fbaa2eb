"""Exchanges host data between the processes of a mesh. Every process must make the same calls."""

import hashlib
from collections.abc import Callable, Mapping

import numpy as np
from jax.experimental import multihost_utils
from jax.sharding import Mesh

_DIGEST_SIZE = 32


def validate_across_processes[Result](
    name: str,
    mesh: Mesh,
    read_input: Callable[[], Result],
    get_options: Callable[[Result], Mapping[str, object]],
) -> Result:
    """Returns `read_input()`, or raises in every process if it raises in one or `options` differ.

    A process that raised alone would leave the others blocked in their next collective.
    """
    if not mesh.is_multi_process:
        return read_input()
    try:
        result = read_input()
    except Exception:
        multihost_utils.process_allgather(np.zeros(_DIGEST_SIZE, np.uint8))
        raise
    options = {"mesh": (dict(mesh.shape), mesh.axis_types), **get_options(result)}
    text = repr((name, options, mesh.device_ids.tolist()))
    digest = hashlib.blake2b(text.encode(), digest_size=_DIGEST_SIZE).digest()
    digests = multihost_utils.process_allgather(np.frombuffer(digest, np.uint8))
    if failed := np.flatnonzero(~digests.any(1)).tolist():
        raise ValueError(f"{name}: the arguments are invalid in the processes {failed}")
    if differing := np.flatnonzero((digests != np.frombuffer(digest, np.uint8)).any(1)).tolist():
        raise ValueError(
            f"{name}: expected the same arguments in every process, but the processes {differing} "
            f"differ from this one, which has {options}"
        )
    return result


def merge_across_processes(mesh: Mesh, table: np.ndarray) -> np.ndarray:
    """Returns the distinct rows, sorted, of the nonempty int64 `table`s of all processes."""
    if mesh.is_multi_process:
        row_count = multihost_utils.process_allgather(np.int32(len(table))).max()
        padded = np.pad(table, [(0, row_count - len(table)), (0, 0)], mode="edge")
        # Transferred as pairs of 32-bit words, because x64 may be off.
        words = multihost_utils.process_allgather(padded.view(np.uint32), tiled=True)
        table = np.array(words).view(np.int64)
    return np.unique(table, axis=0)
