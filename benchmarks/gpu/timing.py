"""Measures device time, and the latency of a call from Python."""

import dataclasses
import statistics
import time
from collections.abc import Callable, Sequence

import jax
import torch

from jaxops.bench.timing import median_seconds

# Above any GPU's clock rate, so that a spin lasts at least as long as requested.
_CYCLES_PER_SECOND = 3e9
# For a runtime that queues work from another thread.
_DISPATCH_MARGIN_SECONDS = 1e-3


@dataclasses.dataclass(frozen=True)
class Program:
    """One implementation of a workload."""

    call_once: Callable[[], Sequence[jax.Array | torch.Tensor]]
    call_repeatedly: Callable[[], object]
    call_count: int
    """The number of calls that `call_repeatedly` makes."""
    stream: torch.cuda.Stream


def measure_device_seconds(program: Program) -> float:
    """The time between two events, for each call. A spinning kernel hides the host's launches."""

    def measure(spin_seconds: float) -> tuple[float, float]:
        start, end = torch.cuda.Event(enable_timing=True), torch.cuda.Event(enable_timing=True)
        with torch.cuda.stream(program.stream):
            torch.cuda._sleep(int(spin_seconds * _CYCLES_PER_SECOND))
        start.record(program.stream)
        dispatch_start = time.perf_counter()
        results = program.call_repeatedly()
        dispatch_seconds = time.perf_counter() - dispatch_start
        # A program that waited for the device has outlasted the spin, and a sleep would count.
        if not start.query():
            time.sleep(_DISPATCH_MARGIN_SECONDS)
        end.record(program.stream)
        _wait_until_ready(results)
        return start.elapsed_time(end) / 1e3 / program.call_count, dispatch_seconds

    _wait_until_ready(program.call_repeatedly())
    _, dispatch_seconds = measure(0)
    spin_seconds = 2 * (dispatch_seconds + _DISPATCH_MARGIN_SECONDS)
    return statistics.median(measure(spin_seconds)[0] for _ in range(3))


def measure_call_seconds(program: Program) -> float:
    """The time from one call in Python until its result is ready."""
    return median_seconds(lambda: _wait_until_ready(program.call_once()), min_duration_seconds=0.02)


def measure_bytes_per_second() -> float:
    """The bytes that a large copy reads and writes."""
    source = torch.ones(1 << 28)
    target = torch.empty_like(source)

    def copy() -> Sequence[torch.Tensor]:
        return [target.copy_(source)]

    program = Program(copy, copy, 1, torch.cuda.current_stream())
    return 2 * source.nbytes / measure_device_seconds(program)


def _wait_until_ready(results: object) -> None:
    jax.block_until_ready(results)
    torch.cuda.synchronize()
