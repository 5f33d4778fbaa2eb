"""The matrices that benchmarks run on."""

import argparse
import functools
import os
from collections.abc import Callable, Iterator
from pathlib import Path

import numpy as np
from scipy.sparse import csr_array, sparray

import jaxops
from jaxops._src.bench.workload import to_float32_csr
from jaxops.bench import generators


def generate_pruned_weights(row_count: int, column_count: int, sparsity: float) -> csr_array:
    """Returns Gaussian weights, with a random scale for each row, pruned by magnitude."""
    rng = np.random.default_rng(0)
    weights = rng.normal(size=(row_count, column_count)) * rng.uniform(0.75, 1.25, (row_count, 1))
    weights[np.abs(weights) < np.quantile(np.abs(weights), sparsity)] = 0
    return csr_array(weights.astype(np.float32))


GENERATORS: dict[str, Callable[[], sparray]] = {
    "power-law": lambda: generators.power_law_graph(250_000, 5_000_000),
    "stencil": lambda: generators.stencil(56),
    "pruned": lambda: generate_pruned_weights(3072, 768, sparsity=0.9),
}


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--data",
        type=Path,
        default=os.environ.get("JAXOPS_MATRICES"),
        help="a directory of .npz and .mtx files to add (default: $JAXOPS_MATRICES)",
    )
    parser.add_argument("--only", nargs="+", metavar="NAME", help="run just these matrices")


def load_selected(options: argparse.Namespace) -> Iterator[tuple[str, csr_array]]:
    """Yields each name with its float32 SciPy matrix. A complex one gives its real part."""
    sources: dict[str, Callable[[], sparray]] = {}
    if options.data:
        files = sorted([*options.data.rglob("*.npz"), *options.data.rglob("*.mtx*")])
        if not files:
            raise SystemExit(f"no .npz or .mtx file under {options.data}")
        for path in files:
            name = path.stem if path.stem not in sources | GENERATORS else str(path)
            sources[name] = functools.partial(_load_file, path)
    sources |= GENERATORS
    if unknown := set(options.only or ()) - set(sources):
        raise SystemExit(f"no matrix named {sorted(unknown)}; expected some of {list(sources)}")
    for name in options.only or sources:
        yield name, to_float32_csr(sources[name]())


def _load_file(path: Path) -> sparray:
    return jaxops.load(path).to_scipy()
