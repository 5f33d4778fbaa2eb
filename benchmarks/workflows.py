"""Times jaxops and its baselines on training steps, a max, a pruned layer and a linear solve."""

import argparse
import functools
from collections.abc import Callable, Iterator, Mapping

import jax
import jax.numpy as jnp
import numpy as np
import scipy.sparse
import scipy.sparse.linalg
from jax.experimental import sparse
from scipy.sparse import csr_array

import jaxops
from benchmarks import matrices, models
from benchmarks.timing import measure_best_seconds
from jaxops._src.bench.tables import format_seconds, format_table
from jaxops._src.bench.workload import Workload
from jaxops._src.cli import describe_system
from jaxops.bench import generators

type TableRow = list[str]
type Call = Callable[[], object]
CG_STEP_COUNT = 50


def run_benchmark(
    label: str, jaxops_call: Call, baselines: Mapping[str, Call]
) -> Iterator[TableRow]:
    """Checks each baseline's result against jaxops, and yields a table row for it."""
    expected_leaves = jax.tree.leaves(jaxops_call())
    for call in baselines.values():
        for actual, expected in zip(jax.tree.leaves(call()), expected_leaves, strict=True):
            np.testing.assert_allclose(actual, expected, atol=1e-4 * np.abs(expected).max())
    seconds = measure_best_seconds({"jaxops": jaxops_call, **baselines}, min_duration_seconds=0.4)
    for name in baselines:
        times = seconds["jaxops"], seconds[name]
        yield [label, name, *map(format_seconds, times), f"{times[1] / times[0]:.1f}"]


def benchmark_training(matrix: csr_array) -> Iterator[TableRow]:
    node_count = matrix.shape[0]
    a = jaxops.CSR.from_scipy(abs(matrix) + scipy.sparse.eye_array(node_count, dtype="float32"))
    a = a.scale(a.sum(1) ** -0.5, a.sum(0) ** -0.5)
    coo = a.tocoo()
    graphs = models.JaxopsGraph(a), models.SegmentSumGraph(coo.data, coo.row, coo.col)
    bcsr_graph = models.BcsrGraph(a.to_bcsr(), a.T.tocsr().to_bcsr())
    x = jax.random.normal(jax.random.key(1), (node_count, models.WIDTHS[0]))
    labels = jax.nn.one_hot(x[:, :2].argmax(1), 2)
    for name, model in (("GCN", models.apply_gcn), ("attention", models.apply_attention_network)):
        weights = models.initialize_weights(model)
        argument_lists = [(model, weights, graph, x, labels) for graph in graphs]
        jaxops_step, segment_sum_step = (
            functools.partial(models.train_step, *arguments) for arguments in argument_lists
        )
        baselines = {"segment_sum": segment_sum_step}
        if model is models.apply_gcn:
            baselines["JAX BCSR"] = functools.partial(
                models.train_step, model, weights, bcsr_graph, x, labels
            )
        yield from run_benchmark(f"{name} step", jaxops_step, baselines)
        scratch_bytes = [
            get_scratch_bytes(models.train_step.lower(*args)) for args in argument_lists
        ]
        scratch_cells = (f"{byte_count / 1e6:.0f} MB" for byte_count in scratch_bytes)
        yield [
            f"{name} scratch",
            "segment_sum",
            *scratch_cells,
            f"{scratch_bytes[1] / scratch_bytes[0]:.1f}",
        ]


def get_scratch_bytes(lowered: jax.stages.Lowered) -> int:
    analysis = lowered.compile().memory_analysis()
    assert analysis is not None
    return analysis.temp_size_in_bytes


def benchmark_max(matrix: csr_array) -> Iterator[TableRow]:
    try:
        from benchmarks.torch_baseline import TorchOperations
    except ImportError as error:
        print(f"Skipping PyTorch: {error}")
        return
    workload = Workload(matrix, 64)
    spmm_max = jax.jit(functools.partial(jaxops.spmm, reduce="max"))
    call = functools.partial(spmm_max, jaxops.CSR.from_scipy(matrix), jnp.array(workload.x))
    baselines = {"PyTorch amax": TorchOperations(matrix).prepare_max(workload)}
    yield from run_benchmark("max, width 64", call, baselines)


def benchmark_pruned_layer() -> Iterator[TableRow]:
    x = jax.random.normal(jax.random.key(0), (256, 768))
    apply_layer = jax.jit(lambda x, weights: x @ weights.T)
    for sparsity in (0.5, 0.7, 0.9):
        weights = matrices.generate_pruned_weights(3072, 768, sparsity)
        jaxops_call = functools.partial(apply_layer, x, jaxops.CSR.from_scipy(weights))
        baselines = {"XLA dense": functools.partial(apply_layer, x, jnp.array(weights.toarray()))}
        yield from run_benchmark(f"x @ W.T, {sparsity:.0%} sparse", jaxops_call, baselines)


def benchmark_cg(side: int) -> Iterator[TableRow]:
    adjacency = abs(generators.stencil(side))
    adjacency = adjacency + adjacency.T
    laplacian = (scipy.sparse.diags_array(adjacency.sum(1) + 0.5) - adjacency).tocsr()
    b = np.random.default_rng(0).normal(size=side**3)

    # The tolerance is 0, so that every implementation runs the same number of steps.
    @jax.jit
    def solve_with_jax(a: jaxops.CSR | sparse.JAXSparse, b: jax.Array) -> jax.Array:
        return jax.scipy.sparse.linalg.cg(a, b, tol=0, maxiter=CG_STEP_COUNT)[0]

    def solve_with_scipy(a: csr_array, b: np.ndarray) -> np.ndarray:
        return scipy.sparse.linalg.cg(a, b, rtol=0, maxiter=CG_STEP_COUNT)[0]

    for dtype in ("float32", "float64"):
        matrix, rhs = laplacian.astype(dtype), b.astype(dtype)
        with jax.enable_x64(dtype == "float64"):
            jaxops_call, bcsr_call, bcoo_call = (
                functools.partial(solve_with_jax, convert(matrix), jnp.array(rhs))
                for convert in (
                    jaxops.CSR.from_scipy,
                    sparse.BCSR.from_scipy_sparse,
                    sparse.BCOO.from_scipy_sparse,
                )
            )
            baselines: dict[str, Call] = {
                "JAX BCSR": bcsr_call,
                "JAX BCOO": bcoo_call,
                "SciPy": functools.partial(solve_with_scipy, matrix, rhs),
            }
            yield from run_benchmark(f"cg, {dtype}", jaxops_call, baselines)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    matrices.add_arguments(parser)
    parser.add_argument("--side", type=int, default=60, help="of the stencil for cg")
    options = parser.parse_args()
    print(describe_system(), end="\n\n")
    if options.only:
        graphs = dict(matrices.load_selected(options))
    else:
        graphs = {"power-law": generators.power_law_graph(40_000, 600_000)}
    table_rows = []
    for name, matrix in graphs.items():
        graph_table_rows = *benchmark_training(matrix), *benchmark_max(matrix)
        table_rows += [[f"{name}: {label}", *cells] for label, *cells in graph_table_rows]
    table_rows += [*benchmark_pruned_layer(), *benchmark_cg(options.side)]
    print(format_table(["Workflow", "Baseline", "jaxops", "Baseline's value", "Ratio"], table_rows))


if __name__ == "__main__":
    main()
