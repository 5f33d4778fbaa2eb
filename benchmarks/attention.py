"""Times fused attention with all of its gradients, beside gathers and `segment_sum`."""

import argparse
import collections
import functools
import statistics
from collections.abc import Callable, Sequence

import jax
import jax.numpy as jnp
import numpy as np
from scipy.sparse import csr_array

import jaxops
from benchmarks import matrices
from benchmarks.timing import measure_best_seconds
from jaxops._src.bench.tables import format_seconds, format_table
from jaxops._src.cli import describe_system
from jaxops.bench import generators

type Coordinates = tuple[jax.Array, jax.Array]
type Model = Callable[..., jax.Array]

FUSED_MODELS: dict[str, Model] = {
    "dot": jaxops.attention,
    "gat": jaxops.gat_attention,
    "gatv2": jaxops.gatv2_attention,
}


def attend_with_segment_sum(score: str, pattern: Coordinates, *operands: jax.Array) -> jax.Array:
    (row, col), (u, v, *weights, values) = pattern, operands
    if score == "dot":
        scores = (u[row] * v[col]).sum(-1) * u.shape[-1] ** -0.5
    else:
        scores = jax.nn.leaky_relu(u[row] + v[col], 0.2)
        scores = (scores * weights[0]).sum(-1) if weights else scores
    maxima = jax.ops.segment_max(jax.lax.stop_gradient(scores), row, len(u), True)
    exponentials = jnp.exp(scores - maxima[row])
    probabilities = exponentials / jax.ops.segment_sum(exponentials, row, len(u), True)[row]
    return jax.ops.segment_sum(probabilities[..., None] * values[col], row, len(u), True)


@functools.partial(jax.vmap, in_axes=(None, 1, 1, 1), out_axes=1)
def attend_unfused(a: jaxops.CSR, q: jax.Array, k: jax.Array, v: jax.Array) -> jax.Array:
    return jaxops.softmax(jaxops.sddmm(a, q, k) * q.shape[-1] ** -0.5) @ v


@functools.partial(jax.jit, static_argnums=0)
def compute_with_gradients(
    model: Model, pattern: object, operands: Sequence[jax.Array], cotangent: jax.Array
) -> Sequence[jax.Array]:
    result, pullback = jax.vjp(functools.partial(model, pattern), *operands)
    return result, *pullback(cotangent)


def measure_score(matrix: csr_array, score: str, options: argparse.Namespace) -> dict[str, float]:
    """Checks each baseline's results against jaxops, and returns the seconds of each."""
    rng = np.random.default_rng(0)
    head_shape = options.heads, options.width
    score_shape = head_shape[:1] if score == "gat" else head_shape
    shapes = [(size, *score_shape) for size in matrix.shape] + [head_shape] * (score == "gatv2")
    shapes += [(size, *head_shape) for size in matrix.shape[::-1]]
    *operands, cotangent = (jnp.array(rng.standard_normal(x, np.float32)) for x in shapes)
    a, coo = jaxops.CSR.from_scipy(matrix), matrix.tocoo()
    coordinates = jnp.array(coo.row), jnp.array(coo.col)
    models: dict[str, tuple[Model, object]] = {
        "jaxops": (FUSED_MODELS[score], a),
        "segment_sum": (functools.partial(attend_with_segment_sum, score), coordinates),
    }
    if score == "dot":
        models["unfused"] = attend_unfused, a
    calls = {
        name: functools.partial(compute_with_gradients, *model, operands, cotangent)
        for name, model in models.items()
    }
    expected_results, *baseline_results = (call() for call in calls.values())
    for results in baseline_results:
        for actual, expected in zip(results, map(np.asarray, expected_results), strict=True):
            error = np.abs(np.asarray(actual) - expected).max() / np.abs(expected).max()
            if not error <= 1e-3:
                raise AssertionError(f"{score}: expected a relative error <= 1e-3, got {error}")
    # JAX frees a baseline's scratch in the background, which slows the first calls after it.
    return measure_best_seconds(calls, options.rounds, min_duration_seconds=1.0)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    matrices.add_arguments(parser)
    parser.add_argument("--scores", nargs="+", choices=FUSED_MODELS, default=list(FUSED_MODELS))
    parser.add_argument("--heads", type=int, default=8)
    parser.add_argument("--width", type=int, default=16, help="of each head")
    parser.add_argument("--rounds", type=int, default=3)
    options = parser.parse_args()
    print(describe_system(), end="\n\n")
    if options.only:
        graphs = dict(matrices.load_selected(options))
    else:
        graphs = {"power-law": generators.power_law_graph(40_000, 600_000)}
    rows, speedups = [], collections.defaultdict(list)
    for score in options.scores:
        for name, matrix in graphs.items():
            seconds = measure_score(matrix, score, options)
            fused_seconds = seconds.pop("jaxops")
            for baseline, baseline_seconds in seconds.items():
                speedups[score, baseline].append(speedup := baseline_seconds / fused_seconds)
                times = map(format_seconds, (fused_seconds, baseline_seconds))
                rows.append([name, score, baseline, *times, f"{speedup:.1f}"])
    for key, values in speedups.items():
        rows.append(["geometric mean", *key, "", "", f"{statistics.geometric_mean(values):.2f}"])
    print(format_table(["Graph", "Score", "Baseline", "jaxops", "Baseline's time", "Ratio"], rows))


if __name__ == "__main__":
    main()
