"""Plots the speedups of `benchmarks.race`, with one row for each matrix."""

from collections.abc import Mapping
from pathlib import Path

from matplotlib import rc_context
from matplotlib.figure import Figure

from benchmarks.report import Comparison, Times, compute_speedup


def plot_speedups(times: Times, comparisons: Mapping[str, Comparison], path: Path) -> None:
    matrix_names = list(dict.fromkeys(case.matrix for case in times))
    figure = Figure((7.5, 1.4 + 0.24 * len(matrix_names)), layout="constrained")
    axes = figure.subplots()
    for (label, comparison), marker in zip(comparisons.items(), "oDs^", strict=False):
        means = {
            name: compute_speedup(
                times, [case for case in times if case.matrix == name], comparison
            )
            for name in matrix_names
        }
        if speedups := {name: mean for name, mean in means.items() if mean}:
            axes.plot(list(speedups.values()), list(speedups), marker, label=label)
    ticks = [1, 2, 4, 8, 16, 32, 64]
    axes.set_xscale("log")
    axes.set_xticks(ticks, [f"{tick}×" for tick in ticks])
    axes.minorticks_off()
    axes.invert_yaxis()
    axes.grid(alpha=0.3)
    axes.axvline(1, color="black", linewidth=0.8)
    axes.set_xlabel("Speedup over the fastest baseline, geometric mean over widths")
    figure.legend(loc="outside upper center", ncols=2, frameon=False)
    with rc_context({"svg.fonttype": "none"}):
        figure.savefig(path)
