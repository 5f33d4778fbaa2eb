"""Summarizes benchmark times as geometric means."""

import statistics
from collections.abc import Iterable, Mapping
from typing import NamedTuple

from jaxops._src.bench.tables import format_table


class Case(NamedTuple):
    matrix: str
    operation_name: str
    width: int


type Times = dict[Case, dict[str, float]]

type Comparison = tuple[str, Iterable[str]]
"""An operation, and the names of its baselines."""


def _compute_ratios(times: Times, cases: Iterable[Case], comparison: Comparison) -> list[float]:
    operation_name, baselines = comparison
    ratios = []
    for case in cases:
        baseline_times = [times[case][name] for name in baselines if name in times[case]]
        if case.operation_name == operation_name and baseline_times:
            ratios.append(min(baseline_times) / times[case]["jaxops"])
    return ratios


def compute_speedup(times: Times, cases: Iterable[Case], comparison: Comparison) -> float | None:
    """Returns the geometric mean of the fastest baseline's time divided by that of jaxops."""
    ratios = _compute_ratios(times, cases, comparison)
    return statistics.geometric_mean(ratios) if ratios else None


def format_summary(times: Times, comparisons: Mapping[str, Comparison]) -> str:
    groups: dict[str, list[Case]] = {}
    for case in times:
        groups.setdefault(case.matrix, []).append(case)
    for case in sorted(times, key=lambda case: case.width):
        groups.setdefault(f"width {case.width}", []).append(case)
    groups["all"] = list(times)
    table_rows = []
    for label, cases in groups.items():
        means = (compute_speedup(times, cases, comparison) for comparison in comparisons.values())
        table_rows.append([label, *(f"{mean:.2f}" if mean else "-" for mean in means)])
    table_rows.append(
        ["cases", *(str(len(_compute_ratios(times, times, c))) for c in comparisons.values())]
    )
    return format_table(["Speedup over the fastest of", *comparisons], table_rows)
