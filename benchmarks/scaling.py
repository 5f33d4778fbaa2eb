"""Times a product and measures its memory from a hundred entries to fifty million."""

import argparse
import ctypes
import multiprocessing
import re
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

import jax.numpy as jnp
from scipy.sparse import csr_array

import jaxops
from benchmarks.interfaces import CLASS_NAMES
from benchmarks.operations import OPERATIONS
from benchmarks.roofline import Roofline
from benchmarks.worker import measure_operation, start_workers
from jaxops._src.bench.tables import format_seconds, format_table
from jaxops._src.cli import describe_system
from jaxops.bench import generators

FAMILIES = {
    "stencil": lambda nnz: generators.stencil(round((nnz ** (1 / 3) + 2) / 3), seed=1),
    "power-law": lambda nnz: generators.power_law_graph(10 + nnz // 25, nnz, seed=1),
}


def _read_status_bytes(field: str) -> int:
    return 1024 * int(re.findall(rf"{field}:\s*(\d+)", Path("/proc/self/status").read_text())[0])


def measure_peak_bytes(matrix: csr_array, width: int) -> int:
    """Returns the peak memory that construction, the operand and one product add to a process."""
    (jaxops.CSR.from_dense(jnp.eye(2)) @ jnp.eye(2)).block_until_ready()
    ctypes.CDLL(None).malloc_trim(0)  # Freed memory would otherwise be reused, and not counted.
    Path("/proc/self/clear_refs").write_text("5")  # Resets the peak.
    initial_bytes = _read_status_bytes("VmRSS")
    (jaxops.CSR.from_scipy(matrix) @ jnp.ones((matrix.shape[1], width))).block_until_ready()
    return _read_status_bytes("VmHWM") - initial_bytes


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    default_nnz_values = [100, 50_000, 500_000, 5_000_000, 50_000_000]
    parser.add_argument("--entries", type=int, nargs="+", default=default_nnz_values)
    parser.add_argument("--width", type=int, default=64)
    options = parser.parse_args()
    roofline = Roofline()
    print(describe_system(), roofline, sep="\n", end="\n\n")

    table_rows = []
    pool = ProcessPoolExecutor(1, multiprocessing.get_context("spawn"), max_tasks_per_child=1)
    with pool, start_workers(CLASS_NAMES) as workers:
        for family, generate_matrix in FAMILIES.items():
            for matrix in map(generate_matrix, options.entries):
                peak_bytes = pool.submit(measure_peak_bytes, matrix, options.width).result()
                for worker in workers.values():
                    worker.set_matrix(matrix)
                times = measure_operation(workers, "forward", options.width)
                jaxops_seconds = times.pop("jaxops")
                roofline_seconds = roofline.estimate_seconds(
                    *OPERATIONS["forward"].estimate_cost(matrix, options.width)
                )
                ratio_cells = (
                    f"{min(times.values()) / jaxops_seconds:.1f}",
                    f"{roofline_seconds / jaxops_seconds:.0%}",
                )
                label = f"{family}, {matrix.nnz:,}"
                table_rows.append(
                    [
                        label,
                        format_seconds(jaxops_seconds),
                        *ratio_cells,
                        f"{peak_bytes / 1e6:,.0f} MB",
                    ]
                )
    print(format_table(["Matrix and entries", "Time", "Speedup", "Roofline", "Memory"], table_rows))


if __name__ == "__main__":
    main()
