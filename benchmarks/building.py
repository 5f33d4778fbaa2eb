"""Times the construction of a matrix, with both compressed indices, and SciPy's conversions."""

import argparse
import functools
import statistics
from collections.abc import Callable

import jax
import jax.numpy as jnp
from scipy.sparse import csr_array

import jaxops
from benchmarks import matrices
from benchmarks.operations import shuffle_entries
from benchmarks.timing import measure_best_seconds
from jaxops._src.bench.tables import format_seconds, format_table
from jaxops._src.cli import describe_system

BASELINES = {"COO": "SciPy tocsr + tocsc", "CSR": "SciPy tocsc"}


def measure_construction(matrix: csr_array) -> dict[str, float]:
    coo = shuffle_entries(matrix)
    formats = {
        "COO": (jaxops.COO, (coo.data, coo.row, coo.col)),
        "CSR": (jaxops.CSR, (matrix.data, matrix.indices, matrix.indptr)),
    }
    calls: dict[str, Callable[[], object]] = {BASELINES["COO"]: lambda: (coo.tocsr(), coo.tocsc())}
    for name, (format_type, host_arrays) in formats.items():
        construct = functools.partial(format_type, shape=matrix.shape)
        device_arrays = [jnp.array(array) for array in host_arrays]
        calls[f"{name}, NumPy"] = functools.partial(construct, *host_arrays)
        calls[f"{name}, JAX"] = functools.partial(construct, *device_arrays)
        calls[f"{name}, jit"] = functools.partial(jax.jit(construct), *device_arrays)
    calls[BASELINES["CSR"]] = matrix.tocsc
    return measure_best_seconds(calls)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    matrices.add_arguments(parser)
    options = parser.parse_args()
    print(describe_system(), end="\n\n")
    results = {
        label: measure_construction(matrix) for label, matrix in matrices.load_selected(options)
    }

    def format_speedup(name: str) -> str:
        if (baseline := BASELINES.get(name.partition(",")[0])) is None:
            return ""
        speedups = (times[baseline] / times[name] for times in results.values())
        return f"{statistics.geometric_mean(speedups):.2f}"

    names = list(next(iter(results.values())))
    table_rows = [[label, *map(format_seconds, times.values())] for label, times in results.items()]
    table_rows.append(["Speedup", *map(format_speedup, names)])
    print(format_table(["Construction", *names], table_rows))


if __name__ == "__main__":
    main()
