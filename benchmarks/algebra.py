"""Times sparse algebra through `jax.jit` beside SciPy, and `A @ B` beside JAX's BCOO.

With a traced pattern, jaxops builds both compressed indices of the result, so SciPy's time includes
`tocsc()`. With a concrete pattern, jaxops computes only the values, and SciPy's time does not.
"""

import argparse
import functools
import statistics
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import numpy as np
from jax.experimental import sparse
from scipy.sparse import csr_array

import jaxops
from benchmarks import matrices
from benchmarks.timing import measure_best_seconds
from jaxops._src.bench.tables import format_seconds, format_table
from jaxops._src.cli import describe_system

MIN_NNZ = 200_000
MAX_MULTIPLICATIONS = 20_000_000
BCOO_NNZ = 5_000
"""BCOO takes memory for every pair of entries, so it multiplies a corner of this many."""


class Operation(NamedTuple):
    operands: tuple[csr_array, ...]
    in_scipy: Callable[..., csr_array]
    in_jaxops: Callable[..., Any]
    """Takes the result's nnz, and then the operands."""


def merge_in_scipy(a: csr_array) -> csr_array:
    merged = csr_array((a.data.copy(), a.indices.copy(), a.indptr.copy()), shape=a.shape)
    merged.sum_duplicates()
    return merged


def make_operations(
    a: csr_array, max_multiplications: float = MAX_MULTIPLICATIONS
) -> dict[str, Operation]:
    rng = np.random.default_rng(0)
    rows = rng.integers(0, a.shape[0], a.shape[0], np.int32)
    shifted = a[np.roll(np.arange(a.shape[0]), 1)]
    # Every entry twice, in random order within its row.
    row = np.tile(np.repeat(np.arange(a.shape[0]), np.diff(a.indptr)), 2)
    order = np.argsort(row + rng.random(row.size)) % a.nnz
    unmerged = csr_array((a.data[order], a.indices[order], 2 * a.indptr), shape=a.shape)
    # The leading rows of `a`, up to a number of multiplications.
    transposed = a.T.tocsr()
    counts = np.cumsum(np.diff(transposed.indptr)[a.indices], dtype=np.int64)
    left = a[: np.searchsorted(a.indptr, np.searchsorted(counts, max_multiplications), "right") - 1]
    return {
        "A + B": Operation((a, shifted), lambda a, b: a + b, lambda nnz, a, b: a + b),
        "sum_duplicates": Operation((unmerged,), merge_in_scipy, lambda nnz, a: a.sum_duplicates()),
        "A[rows]": Operation((a,), lambda a: a[rows], lambda nnz, a: a.take(rows, 0, capacity=nnz)),
        "A @ B": Operation(
            (left, transposed),
            lambda a, b: a @ b,
            lambda nnz, a, b: jaxops.spgemm(a, b, capacity=nnz),
        ),
    }


def measure_speedups(operation: Operation) -> tuple[float, float]:
    """Returns the speedups with a traced and with a concrete pattern, after checking the result."""
    operands = [jaxops.CSR(x.data, x.indices, x.indptr, x.shape) for x in operation.operands]
    expected = operation.in_scipy(*operation.operands)
    nnz = operation.in_jaxops(None, *operands).nnz
    traced = jax.jit(functools.partial(operation.in_jaxops, nnz))

    @jax.jit
    def compute_values(*values: jax.Array) -> jax.Array:
        arguments = map(jaxops.CSR.with_data, operands, values, strict=True)
        return operation.in_jaxops(None, *arguments).data

    if abs(traced(*operands).to_scipy() - expected).max() > 1e-4 * abs(expected).max():
        raise RuntimeError("jaxops and SciPy disagree")
    seconds = measure_best_seconds(
        {
            "traced": functools.partial(traced, *operands),
            "concrete": functools.partial(compute_values, *(x.data for x in operands)),
            "SciPy": lambda: operation.in_scipy(*operation.operands),
            "SciPy and tocsc": lambda: operation.in_scipy(*operation.operands).tocsc(),
        }
    )
    return seconds["SciPy and tocsc"] / seconds["traced"], seconds["SciPy"] / seconds["concrete"]


def measure_speedup_over_bcoo(matrix: csr_array) -> float:
    corner = matrix[: np.searchsorted(matrix.indptr, BCOO_NNZ)]
    a, bcoo = jaxops.CSR.from_scipy(corner), sparse.BCOO.from_scipy_sparse(corner)
    multiply = jax.jit(functools.partial(jaxops.spgemm, capacity=(a @ a.T).capacity))
    calls = {
        "jaxops": functools.partial(multiply, a, a.T),
        "BCOO": functools.partial(jax.jit(lambda a, b: a @ b), bcoo, bcoo.T),
    }
    seconds = measure_best_seconds(calls)
    return seconds["BCOO"] / seconds["jaxops"]


def print_scaling() -> None:
    """Prints the growth of time and of XLA's memory, from 300,000 entries to ten times as many."""
    costs: dict[str, list[tuple[float, int]]] = {}
    for row_count in (30_000, 300_000):
        col = np.random.default_rng(0).integers(0, row_count, (row_count, 10), np.int32)
        indptr = np.arange(0, col.size + 1, 10, dtype=np.int32)
        arrays = np.ones(col.size, np.float32), np.sort(col).ravel(), indptr
        for name, operation in make_operations(csr_array(arrays, (row_count,) * 2), np.inf).items():
            operands = [
                jaxops.CSR(x.data, x.indices, x.indptr, x.shape) for x in operation.operands
            ]
            run = functools.partial(operation.in_jaxops, operation.in_jaxops(None, *operands).nnz)
            compiled = jax.jit(run).lower(*operands).compile()
            memory: Any = compiled.memory_analysis()
            seconds = measure_best_seconds({name: functools.partial(compiled, *operands)})[name]
            size = memory.temp_size_in_bytes + memory.output_size_in_bytes
            costs.setdefault(name, []).append((seconds, size))
    rows = [
        [
            name,
            format_seconds(large[0]),
            *(f"{y / x:.1f}" for x, y in zip(small, large, strict=True)),
        ]
        for name, (small, large) in costs.items()
    ]
    print(format_table(["Ten times the entries", "time", "time ratio", "memory ratio"], rows))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    matrices.add_arguments(parser)
    parser.add_argument("--scaling", action="store_true", help="measure growth with size instead")
    options = parser.parse_args()
    print(describe_system(), end="\n\n")
    if options.scaling:
        return print_scaling()
    speedups: dict[str, dict[str, float]] = {}
    for label, matrix in matrices.load_selected(options):
        if matrix.nnz < MIN_NNZ:
            continue
        speedups[label] = row = {}
        for name, operation in make_operations(matrix).items():
            row[f"{name}, traced"], row[f"{name}, concrete"] = measure_speedups(operation)
        row["A @ B over BCOO"] = measure_speedup_over_bcoo(matrix)
    names = list(next(iter(speedups.values())))
    rows = []
    for name in names:
        values = [row[name] for row in speedups.values()]
        rows.append([name, *(f"{x:.2f}" for x in (*values, statistics.geometric_mean(values)))])
    return print(format_table(["Speedup", *speedups, "Geometric mean"], rows))


if __name__ == "__main__":
    main()
