"""Times jaxops and every installed baseline in float32, and prints the mean speedups."""

import argparse
import itertools
from pathlib import Path

from benchmarks import matrices
from benchmarks.operations import OPERATIONS
from benchmarks.report import Case, Times, format_summary
from benchmarks.roofline import Roofline
from benchmarks.worker import measure_operation, start_workers
from jaxops._src.bench.implementations import IMPLEMENTATIONS
from jaxops._src.bench.tables import format_seconds
from jaxops._src.cli import describe_system

CLASS_NAMES = {
    name: f"{cls.__module__}:{cls.__name__}" for name, cls in IMPLEMENTATIONS.items()
} | {
    "PyTorch": "benchmarks.torch_baseline:Torch",
    "MKL": "benchmarks.mkl_baseline:Mkl",
}
NATIVE_BASELINES = ("MKL", "PyTorch", "SciPy")
JAX_BASELINES = ("JAX BCSR", "JAX BCOO", "segment_sum")
COMPARISONS = {
    "forward: MKL, PyTorch, SciPy": ("forward", NATIVE_BASELINES),
    "forward: JAX": ("forward", JAX_BASELINES),
    "gradients: PyTorch": ("gradient", NATIVE_BASELINES),
    "gradients: JAX": ("gradient", JAX_BASELINES),
}
ROOFLINE_COMPARISONS = {
    f"{operation_name}: roofline": (operation_name, ("roofline",))
    for operation_name in ("forward", "gradient")
}
# With fewer entries, JAX's dispatch dominates the time of a product of width 1.
MIN_NNZ_FOR_VECTOR = 200_000


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    matrices.add_arguments(parser)
    parser.add_argument("--widths", type=int, nargs="+", default=[1, 16, 41, 64, 100, 256])
    baselines = [name for name in CLASS_NAMES if name != "jaxops"]
    parser.add_argument("--baselines", nargs="+", choices=baselines, default=baselines)
    parser.add_argument("--chart", type=Path, help="an image file to plot, with Matplotlib")
    options = parser.parse_args()
    if options.chart:
        from benchmarks.chart import plot_speedups
    roofline = Roofline()
    print(describe_system(), roofline, sep="\n", end="\n\n")

    matrix_times: Times = {}
    vector_times: Times = {}
    with start_workers(
        {name: CLASS_NAMES[name] for name in ("jaxops", *options.baselines)}
    ) as workers:
        columns = [*workers, "roofline"]
        print(f"{'':36}", *(f"{name:>12}" for name in columns))
        for label, matrix in matrices.load_selected(options):
            construction_cells = [
                format_seconds(worker.set_matrix(matrix)) for worker in workers.values()
            ]
            print(
                f"{label:22} {'construction':13}", *(f"{cell:>12}" for cell in construction_cells)
            )
            for operation_name, width in itertools.product(("forward", "gradient"), options.widths):
                if width == 1 and (operation_name == "gradient" or matrix.nnz < MIN_NNZ_FOR_VECTOR):
                    continue
                seconds = measure_operation(workers, operation_name, width)
                seconds["roofline"] = roofline.estimate_seconds(
                    *OPERATIONS[operation_name].estimate_cost(matrix, width)
                )
                (matrix_times if width > 1 else vector_times)[
                    Case(label, operation_name, width)
                ] = seconds
                cells = (f"{format_seconds(seconds.get(name)):>12}" for name in columns)
                print(f"{label:22} {operation_name:8} {width:4}", *cells, flush=True)

    for times in filter(None, (vector_times, matrix_times)):
        print("", format_summary(times, COMPARISONS | ROOFLINE_COMPARISONS), sep="\n")
    if options.chart:
        plot_speedups(matrix_times, COMPARISONS, options.chart)


if __name__ == "__main__":
    main()
