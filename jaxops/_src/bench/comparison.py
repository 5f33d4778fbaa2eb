"""The benchmark behind `jaxops bench`: every implementation on one matrix, in one process."""

from scipy.sparse import sparray

from jaxops._src.bench.implementations import IMPLEMENTATIONS, Call, Implementation
from jaxops._src.bench.tables import format_seconds, format_table
from jaxops._src.bench.timing import median_seconds
from jaxops._src.bench.workload import Workload, to_float32_csr


def compare_implementations(matrix: sparray, width: int) -> str:
    """Checks each implementation's results, and returns a table of their times."""
    workload = Workload(to_float32_csr(matrix), width)

    def measure_seconds(implementation: Implementation, call: Call | None) -> float | None:
        if call is None:
            return None
        workload.check_results(call())
        return median_seconds(lambda: implementation.wait_until_ready(call()), 0.25)

    times = {}
    for name, implementation_class in IMPLEMENTATIONS.items():
        implementation = implementation_class(workload.matrix)
        times[name] = [
            measure_seconds(implementation, prepare(workload))
            for prepare in (implementation.prepare_forward, implementation.prepare_gradient)
        ]

    jaxops_forward_seconds, jaxops_gradient_seconds = times["jaxops"]
    table_rows = [
        [
            name,
            *_format_cells(forward_seconds, jaxops_forward_seconds),
            *_format_cells(gradient_seconds, jaxops_gradient_seconds),
        ]
        for name, (forward_seconds, gradient_seconds) in times.items()
    ]
    return format_table(["", "forward", "relative", "with gradients", "relative"], table_rows)


def _format_cells(seconds: float | None, jaxops_seconds: float | None) -> tuple[str, str]:
    ratio = f"{seconds / jaxops_seconds:.1f}x" if seconds and jaxops_seconds else "-"
    return format_seconds(seconds), ratio
