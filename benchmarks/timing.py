"""Times several calls in one process."""

import functools
import math
from collections.abc import Callable, Mapping

import jax

from jaxops.bench.timing import median_seconds


def measure_best_seconds(
    calls: Mapping[str, Callable[[], object]],
    round_count: int = 5,
    min_duration_seconds: float = 0.03,
) -> dict[str, float]:
    """Returns each call's lowest median. Rounds interleave them, so system load affects all."""

    def call_and_block(call: Callable[[], object]) -> None:
        jax.block_until_ready(call())

    for call in calls.values():
        call_and_block(call)
    best_seconds = dict.fromkeys(calls, math.inf)
    for _ in range(round_count):
        for name, call in calls.items():
            seconds = median_seconds(functools.partial(call_and_block, call), min_duration_seconds)
            best_seconds[name] = min(best_seconds[name], seconds)
    return best_seconds
