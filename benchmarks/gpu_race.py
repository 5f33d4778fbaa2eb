"""Times jaxops, cuSPARSE, `segment_sum` and PyTorch Geometric on a GPU."""

import argparse
import dataclasses
import functools
import importlib
import os
import statistics
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import NamedTuple, Protocol

import torch

from benchmarks.gpu import matrices, timing
from benchmarks.gpu.workloads import Workload, make_workload
from jaxops._src.bench.tables import format_table
from jaxops._src.cli import describe_system

# Imported on demand, so that a missing package disables only its own baseline.
IMPLEMENTATIONS = {
    "jaxops": "jax_programs.Jaxops",
    "cuSPARSE": "cusparse.Cusparse",
    "segment_sum": "jax_programs.SegmentSum",
    "PyG": "geometric.Geometric",
}


class Implementation(Protocol):
    def prepare(self, workload: Workload) -> timing.Program: ...


class Case(NamedTuple):
    operation_name: str
    width: int
    dtype: str = "float32"

    def __str__(self) -> str:
        return f"{self.operation_name} {self.width} {self.dtype}"


OPERATION_CASES = [
    Case("forward", 128),
    Case("gradients", 128),
    Case("forward", 128, "bfloat16"),
    Case("gradients", 128, "bfloat16"),
    Case("forward", 41),
    Case("max", 128),
    Case("max_gradients", 128),
    Case("gspmm_gradients", 64),
    Case("softmax", 1),
    Case("attention", 128),
    Case("building", 128),
    Case("gcn_step", 128),
]


@dataclasses.dataclass(frozen=True)
class Measurement:
    device_seconds: float
    call_seconds: float

    def __str__(self) -> str:
        return f"{self.device_seconds * 1e6:.1f} ({self.call_seconds * 1e6:.0f})"


class MatrixBenchmark:
    """Runs cases on one matrix. Each implementation converts it once."""

    def __init__(self, name: str, bytes_per_second: float) -> None:
        self.label = Path(name).stem
        self._load_matrix = functools.cache(functools.partial(matrices.load_matrix, name))
        self.failure_count = 0
        self._bytes_per_second = bytes_per_second
        self._implementations: dict[str, Implementation] = {}

    def run_case(self, case: Case, baselines: Sequence[str]) -> dict[str, Measurement]:
        """Prints one line. An implementation that fails or disagrees is reported and skipped."""
        measurements: dict[str, Measurement] = {}
        torch.cuda.empty_cache()
        try:
            workload = make_workload(
                case.operation_name, self._load_matrix(), case.width, case.dtype
            )
        except torch.OutOfMemoryError:
            print(f"{self.label} {case}: skipped, since the operands do not fit", flush=True)
            return measurements
        first_results: list[torch.Tensor] = []
        for name in ("jaxops", *baselines):
            try:
                measurements[name] = self._measure(name, workload, first_results)
            except NotImplementedError:
                continue
            except Exception as error:
                print(f"{self.label} {case}: {name} failed: {error!r:.300}", flush=True)
                self.failure_count += name == "jaxops" or isinstance(error, AssertionError)
        cells = [f"{name} {measurement}" for name, measurement in measurements.items()]
        if workload.byte_count:
            cells.insert(0, f"bound {workload.byte_count / self._bytes_per_second * 1e6:.1f}")
        print(f"{self.label} {case}:", ", ".join(cells), flush=True)
        return measurements

    def _measure(
        self, name: str, workload: Workload, first_results: list[torch.Tensor]
    ) -> Measurement:
        if name not in self._implementations:
            module, _, class_name = IMPLEMENTATIONS[name].partition(".")
            factory = getattr(importlib.import_module(f"benchmarks.gpu.{module}"), class_name)
            self._implementations[name] = factory(workload.matrix)
        program = self._implementations[name].prepare(workload)
        results = [torch.from_dlpack(result).float().clone() for result in program.call_once()]
        first_results[:] = first_results or results
        for index, (actual, expected) in enumerate(zip(results, first_results, strict=True)):
            error = float((actual - expected).abs().max() / expected.abs().max())
            if not error <= workload.tolerance:
                raise AssertionError(f"result {index} differs from the first by {error:.1e}")
        return Measurement(
            timing.measure_device_seconds(program), timing.measure_call_seconds(program)
        )


def format_speedups(speedups: dict[tuple[str, Case], float], labels: Sequence[str]) -> str:
    """Geometric means of `speedups`, which is keyed by matrix and case."""
    columns = {
        "Forward": lambda case: case.operation_name == "forward" and case.width > 1,
        "With both gradients": lambda case: case.operation_name == "gradients",
        "One column": lambda case: case.width == 1,
    }

    def generate_means(label: str) -> Iterator[str]:
        for is_included in columns.values():
            ratios = [
                ratio
                for (matrix, case), ratio in speedups.items()
                if label in (matrix, "all") and is_included(case)
            ]
            yield f"{statistics.geometric_mean(ratios):.2f}" if ratios else "-"

    table_rows = [[label, *generate_means(label)] for label in (*labels, "all")]
    return format_table(["cuSPARSE's device time over that of jaxops", *columns], table_rows)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    add_list_argument = functools.partial(parser.add_argument, nargs="*")
    matrix_choices = f"{', '.join(matrices.GENERATORS)}, or an .npz file"
    add_list_argument(
        "--matrices", default=[*matrices.GENERATORS], help=f"for products: {matrix_choices}"
    )
    add_list_argument(
        "--widths", type=int, default=[1, 16, 32, 64, 128, 256], help="of those products"
    )
    add_list_argument("--operations", default=["arxiv-like"], help="matrices for all operations")
    options = parser.parse_args()

    # PyTorch needs memory too. cuSPARSE cannot be captured on the default stream.
    os.environ["XLA_PYTHON_CLIENT_PREALLOCATE"] = "false"
    torch.set_default_device("cuda")
    torch.set_float32_matmul_precision("high")
    torch.cuda.set_stream(torch.cuda.Stream())
    bytes_per_second = timing.measure_bytes_per_second()
    print(describe_system())
    print(f"{torch.cuda.get_device_name()}, copying {bytes_per_second / 1e12:.2f} TB/s")
    print(f"PyTorch {torch.__version__}")
    print("Microseconds on the device, and in parentheses for one call from Python\n", flush=True)

    product_cases = [Case("forward", width) for width in options.widths]
    product_cases += [Case("gradients", width) for width in options.widths if width > 1]
    speedups: dict[tuple[str, Case], float] = {}
    failure_count = 0
    for name in options.operations:
        benchmark = MatrixBenchmark(name, bytes_per_second)
        for case in OPERATION_CASES:
            benchmark.run_case(case, [*IMPLEMENTATIONS][1:])
        failure_count += benchmark.failure_count
    for name in options.matrices:
        benchmark = MatrixBenchmark(name, bytes_per_second)
        for case in product_cases:
            if len(measurements := benchmark.run_case(case, ["cuSPARSE"])) == 2:
                jaxops_seconds, baseline_seconds = (x.device_seconds for x in measurements.values())
                speedups[benchmark.label, case] = baseline_seconds / jaxops_seconds
        failure_count += benchmark.failure_count
    print("", format_speedups(speedups, [Path(name).stem for name in options.matrices]), sep="\n")
    if failure_count:
        raise SystemExit(f"{failure_count} cases failed in jaxops, or gave different results")


if __name__ == "__main__":
    main()
