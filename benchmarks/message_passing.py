"""Times message passing with all of its gradients, against gathers and `segment_sum`."""

import argparse
import functools
import statistics
from collections.abc import Callable, Sequence
from typing import NamedTuple, Protocol

import jax
import jax.numpy as jnp
import numpy as np
from scipy.sparse import csr_array

import jaxops
from benchmarks import matrices
from benchmarks.timing import measure_best_seconds
from jaxops._src.bench.tables import format_table
from jaxops._src.cli import describe_system

WIDTH = 64
# XLA frees the memory of one call during the next, so a median should span several calls.
MIN_DURATION_SECONDS = 0.3
# A model holds about ten edge arrays, of 256 bytes for each entry.
MAX_ENTRY_COUNT = 2_000_000


class Graph(Protocol):
    def convolve(self, x: jax.Array, edge: jax.Array) -> jax.Array: ...

    def gather_senders(self, x: jax.Array) -> jax.Array: ...

    def add_endpoints(self, u: jax.Array, v: jax.Array) -> jax.Array: ...

    def sum_edges(self, edge: jax.Array) -> jax.Array: ...


class JaxopsGraph(NamedTuple):
    a: jaxops.CSR

    def convolve(self, x: jax.Array, edge: jax.Array) -> jax.Array:
        return jaxops.gspmm(self.a, x, edge)

    def gather_senders(self, x: jax.Array) -> jax.Array:
        return jaxops.gsddmm(self.a, v=x)

    def add_endpoints(self, u: jax.Array, v: jax.Array) -> jax.Array:
        return jaxops.gsddmm(self.a, u, v)

    def sum_edges(self, edge: jax.Array) -> jax.Array:
        return jaxops.gspmm(self.a, edge=edge)


class SegmentSumGraph(NamedTuple):
    row: jax.Array
    col: jax.Array
    indptr: jax.Array

    def convolve(self, x: jax.Array, edge: jax.Array) -> jax.Array:
        return self.sum_edges(x[self.col] * edge)

    def gather_senders(self, x: jax.Array) -> jax.Array:
        return x[self.col]

    def add_endpoints(self, u: jax.Array, v: jax.Array) -> jax.Array:
        return u[self.row] + v[self.col]

    def sum_edges(self, edge: jax.Array) -> jax.Array:
        return jax.ops.segment_sum(edge, self.row, len(self.indptr) - 1, indices_are_sorted=True)


type Weights = Sequence[jax.Array]
type Model = Callable[[Graph, Weights, jax.Array, jax.Array], tuple[jax.Array, ...]]


def apply_convolution(
    graph: Graph, weights: Weights, x: jax.Array, edge: jax.Array
) -> tuple[jax.Array]:
    return (graph.convolve(x, edge),)


def apply_gine(graph: Graph, weights: Weights, x: jax.Array, edge: jax.Array) -> tuple[jax.Array]:
    hidden = x + graph.sum_edges(jax.nn.relu(graph.gather_senders(x) + edge))
    return (jax.nn.relu(hidden @ weights[0]) @ weights[1],)


def apply_mesh_step(
    graph: Graph, weights: Weights, x: jax.Array, edge: jax.Array
) -> tuple[jax.Array, jax.Array]:
    """One processor step of MeshGraphNet. Both graphs project the nodes before they gather them."""
    hidden = edge @ weights[0] + graph.add_endpoints(x @ weights[1], x @ weights[2])
    messages = jax.nn.standardize(jax.nn.relu(hidden) @ weights[3])
    hidden = x @ weights[4] + graph.sum_edges(messages) @ weights[5]
    return x + jax.nn.standardize(jax.nn.relu(hidden) @ weights[6]), edge + messages


MODELS: dict[str, Model] = {
    "gspmm": apply_convolution,
    "GINE": apply_gine,
    "MeshGraphNet": apply_mesh_step,
}


@functools.partial(jax.jit, static_argnums=0)
def compute_with_gradients(
    model: Model, graph: Graph, operands: Sequence[object], cotangents: tuple[jax.Array, ...]
) -> object:
    results, pull_back = jax.vjp(functools.partial(model, graph), *operands)
    return results, pull_back(cotangents[: len(results)])


def measure_models(
    matrix: csr_array, model_names: Sequence[str], round_count: int
) -> dict[str, tuple[float, float]]:
    """Returns the seconds of jaxops and of the baseline, after checking that they agree."""
    rng = np.random.default_rng(0)

    def sample_rows(row_count: int, scale: float = 1) -> jax.Array:
        return jnp.asarray(scale * rng.standard_normal((row_count, WIDTH), np.float32))

    weights = [sample_rows(WIDTH, WIDTH**-0.5) for _ in range(7)]
    x, x_cotangent = (sample_rows(matrix.shape[0]) for _ in range(2))
    edge = sample_rows(matrix.nnz)
    graphs: dict[str, Graph] = {
        "jaxops": JaxopsGraph(jaxops.CSR.from_scipy(matrix)),
        "baseline": SegmentSumGraph(
            *map(jnp.asarray, (matrix.tocoo().row, matrix.indices, matrix.indptr))
        ),
    }
    seconds = {}
    for name in model_names:
        calls = {
            key: functools.partial(
                compute_with_gradients,
                MODELS[name],
                graph,
                (weights, x, edge),
                (x_cotangent, -edge),
            )
            for key, graph in graphs.items()
        }
        for actual, expected in zip(
            *(jax.tree.leaves(call()) for call in calls.values()), strict=True
        ):
            error = float(jnp.linalg.norm(actual - expected))
            if not error <= 1e-2 * float(jnp.linalg.norm(expected)):
                raise SystemExit(f"{name}: a result differs from the baseline's by {error:.1e}")
        best_seconds = measure_best_seconds(calls, round_count, MIN_DURATION_SECONDS)
        seconds[name] = best_seconds["jaxops"], best_seconds["baseline"]
    return seconds


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    matrices.add_arguments(parser)
    parser.add_argument("--models", nargs="+", choices=MODELS, default=[*MODELS])
    parser.add_argument("--rounds", type=int, default=3, help="how often each call is measured")
    options = parser.parse_args()
    print(describe_system())
    results = {}
    for name, matrix in matrices.load_selected(options):
        if matrix.shape[0] == matrix.shape[1] and matrix.nnz <= MAX_ENTRY_COUNT:
            results[name] = measure_models(matrix, options.models, options.rounds)
        else:
            print(f"{name}: skipped, since it is not square or has over {MAX_ENTRY_COUNT} entries")
    if not results:
        raise SystemExit("no graph was measured; pass some with --data")
    rows = [
        [name, *(f"{1e3 * own:.1f} / {1e3 * baseline:.1f}" for own, baseline in times.values())]
        for name, times in results.items()
    ]
    speedups = (
        statistics.geometric_mean(times[model][1] / times[model][0] for times in results.values())
        for model in options.models
    )
    rows.append(["geometric mean speedup", *(f"{speedup:.2f}" for speedup in speedups)])
    print(format_table(["Milliseconds, jaxops / segment_sum", *options.models], rows))


if __name__ == "__main__":
    main()
