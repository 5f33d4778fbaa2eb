"""Times `jaxops.load` and `scipy.io.mmread` on Matrix Market files."""

import argparse
import tempfile
from pathlib import Path

import numpy as np
import scipy.io
import scipy.sparse

import jaxops
from benchmarks.timing import measure_best_seconds
from jaxops._src.bench.tables import format_seconds, format_table
from jaxops._src.cli import describe_system


def write_random_files(directory: Path, nnz: int) -> list[Path]:
    row_count = max(nnz // 10, 10)
    matrix = scipy.sparse.random_array((row_count, row_count), density=nnz / row_count**2, rng=0)
    triangle = scipy.sparse.tril(matrix + matrix.T)
    dense = np.random.default_rng(0).random((round(nnz**0.5),) * 2)
    scipy.io.mmwrite(directory / "real.mtx", matrix)
    scipy.io.mmwrite(directory / "symmetric.mtx", triangle, symmetry="symmetric")
    scipy.io.mmwrite(directory / "pattern.mtx", matrix, field="pattern")
    scipy.io.mmwrite(directory / "array.mtx", dense)
    return sorted(directory.iterdir())


def measure_file(path: Path) -> list[str]:
    calls = {
        "load": lambda: jaxops.load(path),
        "mmread": lambda: scipy.io.mmread(path, spmatrix=False),
    }
    times = measure_best_seconds(calls, round_count=3)
    ratio = f"{times['load'] / times['mmread']:.1f}"
    return [path.name, f"{path.stat().st_size:,}", *map(format_seconds, times.values()), ratio]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("files", nargs="*", type=Path, help="default: four generated files")
    parser.add_argument("--entries", type=int, default=3_000_000, help="in each generated file")
    options = parser.parse_args()
    print(describe_system(), end="\n\n")
    with tempfile.TemporaryDirectory() as directory:
        paths = options.files or write_random_files(Path(directory), options.entries)
        table_rows = [*map(measure_file, paths)]
    print(format_table(["File", "Bytes", "jaxops.load", "mmread", "Ratio"], table_rows))


if __name__ == "__main__":
    main()
