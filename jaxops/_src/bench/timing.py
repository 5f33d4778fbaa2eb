"""Measures the duration of a call."""

import statistics
import time
from collections.abc import Callable


def median_seconds(call: Callable[[], object], min_duration_seconds: float = 0.1) -> float:
    """Measures the median wall-clock time of a function.

    Args:
        call: The function, which must block until its results are ready. Call it once beforehand,
            so that compilation is not measured.
        min_duration_seconds: How long to repeat `call`. It runs at least once.

    Returns:
        The median duration of one call, in seconds.

    Examples:
        >>> import time
        >>> from jaxops.bench.timing import median_seconds
        >>> median_seconds(lambda: time.sleep(0.001), 0.01) >= 0.001
        True
    """
    durations: list[float] = []
    deadline = time.perf_counter() + min_duration_seconds
    while not durations or time.perf_counter() < deadline:
        start = time.perf_counter()
        call()
        durations.append(time.perf_counter() - start)
    return statistics.median(durations)
