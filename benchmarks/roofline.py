"""A lower bound on a call's time on this machine, from its bytes and its multiply-adds."""

import os
import time
import timeit
from concurrent.futures import ThreadPoolExecutor

import numpy as np

_BUFFER_SIZES = [2**power for power in range(17, 30)]
_BYTES_PER_TRIAL = 1 << 29
_DENSE_SIDE = 1536


class Roofline:
    """Measures the read bandwidth of all cores at each buffer size, and the dense matmul rate."""

    def __init__(self) -> None:
        core_count = len(os.sched_getaffinity(0))
        with ThreadPoolExecutor(core_count) as pool:
            self._bandwidths = [
                max(_measure_bandwidth(pool, core_count, buffer_bytes) for _ in range(5))
                for buffer_bytes in _BUFFER_SIZES
            ]
        dense = np.ones((_DENSE_SIDE, _DENSE_SIDE), np.float32)
        self._multiply_adds_per_second = _DENSE_SIDE**3 / min(
            timeit.repeat(lambda: dense @ dense, number=1)
        )

    def estimate_seconds(self, distinct_bytes: float, multiply_adds: float) -> float:
        """Assumes one read of each byte, from the fastest memory level that fits all of them."""
        bandwidth = np.interp(np.log(distinct_bytes), np.log(_BUFFER_SIZES), self._bandwidths)
        return float(
            max(distinct_bytes / bandwidth, multiply_adds / self._multiply_adds_per_second)
        )

    def __str__(self) -> str:
        pairs = zip(_BUFFER_SIZES[::3], self._bandwidths[::3], strict=True)
        bandwidth_summary = ", ".join(
            f"{bandwidth / 1e9:.0f} GB/s from {buffer_bytes >> 10:,} KiB"
            for buffer_bytes, bandwidth in pairs
        )
        gflops = 2 * self._multiply_adds_per_second / 1e9
        return f"read bandwidth: {bandwidth_summary}\ndense float32: {gflops:.0f} GFLOP/s"


def _measure_bandwidth(pool: ThreadPoolExecutor, core_count: int, buffer_bytes: int) -> float:
    repeat_count = _BYTES_PER_TRIAL // buffer_bytes
    buffers = np.ones((core_count, 1, buffer_bytes // core_count // 4), np.int32)
    start = time.perf_counter()
    list(pool.map(np.max, np.broadcast_to(buffers, (core_count, repeat_count, buffers.shape[-1]))))
    return repeat_count * buffers.nbytes / (time.perf_counter() - start)
