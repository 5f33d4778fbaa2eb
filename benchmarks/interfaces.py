"""Compares each operation of jaxops with the fastest baseline and with the roofline."""

import argparse
import statistics
from collections.abc import Mapping, Sequence
from typing import NamedTuple

from benchmarks import matrices
from benchmarks.operations import OPERATIONS
from benchmarks.roofline import Roofline
from benchmarks.worker import measure_operation, start_workers
from jaxops._src.bench.tables import format_seconds, format_table
from jaxops._src.cli import describe_system

CLASS_NAMES = {
    "jaxops": "benchmarks.jaxops_calls:JaxopsOperations",
    "MKL": "benchmarks.mkl_baseline:Mkl",
    "PyTorch": "benchmarks.torch_baseline:TorchOperations",
    "SciPy": "benchmarks.scipy_baseline:ScipyOperations",
}
WIDTHS = [1, 2, 7, 16, 41, 64, 100, 256, 1024]
MAX_BYTES = 1 << 30
LARGE_OPERAND_BYTES = 8 << 20


class Result(NamedTuple):
    matrix: str
    operation_name: str
    width: int
    seconds: float
    speedup: float
    roofline_fraction: float


def format_summary(results: Sequence[Result], widths: Sequence[int]) -> str:
    def format_mean(values: Sequence[float], format_spec: str) -> str:
        return format(statistics.geometric_mean(values), format_spec) if values else "-"

    table_rows = []
    for operation_name in dict.fromkeys(result.operation_name for result in results):
        operation_results = [
            result for result in results if result.operation_name == operation_name
        ]
        table_rows.append(
            [
                f"`{OPERATIONS[operation_name].label}`",
                *(
                    format_mean(
                        [result.speedup for result in operation_results if result.width == width],
                        ".1f",
                    )
                    for width in widths
                ),
                f"{min(result.speedup for result in operation_results):.2f}",
                format_mean([result.roofline_fraction for result in operation_results], ".0%"),
            ]
        )
    return format_table(["Speedup at width", *map(str, widths), "Worst", "Roofline"], table_rows)


def compare_precisions(results: Sequence[Result], operand_row_counts: Mapping[str, int]) -> str:
    seconds = {result[:3]: result.seconds for result in results}
    ratios = [
        seconds[matrix, "forward", width] / bfloat16_seconds
        for (matrix, operation_name, width), bfloat16_seconds in seconds.items()
        if operation_name == "bfloat16"
        and (matrix, "forward", width) in seconds
        and width >= 64
        and 4 * width * operand_row_counts[matrix] > LARGE_OPERAND_BYTES
    ]
    mean = f"{statistics.geometric_mean(ratios):.2f}" if ratios else "-"
    return f"bfloat16 over float32, in {len(ratios)} cases with a large operand: {mean}"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    matrices.add_arguments(parser)
    parser.add_argument("--widths", type=int, nargs="+", default=WIDTHS)
    parser.add_argument("--operations", nargs="+", choices=OPERATIONS, default=list(OPERATIONS))
    options = parser.parse_args()
    roofline = Roofline()
    print(describe_system(), roofline, sep="\n", end="\n\n")

    results = []
    operand_row_counts = {}
    with start_workers(CLASS_NAMES) as workers:
        print(f"{'':42} {'jaxops':>10} {'bound':>10} {'fastest baseline':>18}")
        for label, matrix in matrices.load_selected(options):
            operand_row_counts[label] = matrix.shape[1]
            for worker in workers.values():
                worker.set_matrix(matrix)
            for operation_name, width in (
                (k, w) for k in options.operations for w in options.widths
            ):
                cost = OPERATIONS[operation_name].estimate_cost(matrix, width)
                times = (
                    measure_operation(workers, operation_name, width) if cost[0] < MAX_BYTES else {}
                )
                if len(times) < 2:
                    continue
                jaxops_seconds, roofline_seconds = (
                    times.pop("jaxops"),
                    roofline.estimate_seconds(*cost),
                )
                baseline_seconds, baseline = min((seconds, name) for name, seconds in times.items())
                results.append(
                    Result(
                        label,
                        operation_name,
                        width,
                        jaxops_seconds,
                        baseline_seconds / jaxops_seconds,
                        roofline_seconds / jaxops_seconds,
                    )
                )
                cells = (
                    f"{format_seconds(seconds):>10}"
                    for seconds in (jaxops_seconds, roofline_seconds, baseline_seconds)
                )
                print(
                    f"{label[:16]:16} {operation_name:20} {width:4}", *cells, baseline, flush=True
                )
    print("", format_summary(results, options.widths), sep="\n")
    print("", compare_precisions(results, operand_row_counts), sep="\n")


if __name__ == "__main__":
    main()
