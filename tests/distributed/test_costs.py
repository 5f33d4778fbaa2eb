"""Communication, memory and padding, and what `report` says of them."""

import re
import tracemalloc

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import P
from jax.sharding import AxisType, NamedSharding

import jaxops
from jaxops._src.distributed.building import split_rows
from jaxops._src.distributed.partition import choose_partition, summarize_shard
from jaxops.bench import generators
from tests.distributed.helpers import STRATEGIES
from tests.distributed.traffic import count_received_bytes
from tests.support.devices import make_cpu_mesh
from tests.support.programs import get_compiled_text

pytestmark = pytest.mark.cpu_kernels


@pytest.fixture(scope="module")
def stencil():
    return jaxops.CSR.from_scipy(generators.stencil(60))


def compile_product(function, sharded, width):
    x = jax.ShapeDtypeStruct((sharded.shape[1], width), "float32", sharding=sharded.data.sharding)
    return jax.jit(function).lower(sharded, x).compile()


def multiply_dense(a, x):
    return a @ x


def compute_gradients(a, x):
    return jax.grad(lambda data, x: jnp.sum((a.with_data(data) @ x) ** 2), (0, 1))(a.data, x)


def test_chained_products_keep_the_operand_sharding():
    mesh = make_cpu_mesh((2, 2), AxisType.Explicit)
    sharded = jaxops.shard(generators.stencil(4), mesh, "x", strategy="halo")
    x = jax.device_put(np.ones((64, 4), "float32"), NamedSharding(mesh, P("x", "y")))
    with jax.set_mesh(mesh):
        assert (sharded @ (sharded.T @ x)).sharding == x.sharding
        text = get_compiled_text(lambda a, x: a @ (a.T @ x), sharded, x)
    assert set(re.findall(r" (all-\w+|collective-permute)\(", text)) == {"collective-permute"}


def test_halo_transfers_a_tenth_of_the_bytes_and_reports_them(stencil):
    byte_counts = {}
    for strategy in ("auto", "gather"):
        sharded = jaxops.shard(stencil, make_cpu_mesh((8,)), "x", strategy=strategy)
        byte_count = count_received_bytes(compile_product(multiply_dense, sharded, 16).as_text(), 8)
        report = sharded.report(16)
        assert byte_count == report.bytes_received == sharded.communication_matrix()[3].sum() * 64
        assert 1 <= report.imbalance <= report.padding_ratio < 1.05
        byte_counts[report.strategy] = byte_count
    assert byte_counts["gather"] >= 10 * byte_counts["halo"]


@pytest.mark.parametrize("strategy", ["halo", "ring"])
def test_memory_per_device_falls_with_the_device_count(stencil, strategy):
    def measure_memory(device_count):
        sharded = jaxops.shard(stencil, make_cpu_mesh((device_count,)), "x", strategy=strategy)
        analyses = [
            compile_product(function, sharded, 16).memory_analysis()
            for function in (multiply_dense, compute_gradients)
        ]
        return np.array(
            [
                x.argument_size_in_bytes + x.output_size_in_bytes + x.temp_size_in_bytes
                for x in analyses
            ]
        )

    assert np.all(measure_memory(2) >= 3 * measure_memory(8))


def test_ring_never_holds_the_whole_operand():
    rng = np.random.default_rng(0)
    a = jaxops.COO(np.ones(4_000, "float32"), *rng.integers(0, 800, (2, 4_000)), (800, 800))
    sharded = jaxops.shard(a, make_cpu_mesh((8,)), "x", strategy="ring")
    shard_bytes = 100 * 512 * 4
    for function in (multiply_dense, lambda a, x: a.T @ x, lambda a, x: jaxops.sddmm(a, x, x).data):
        analysis = compile_product(function, sharded, 512).memory_analysis()
        assert analysis.temp_size_in_bytes < 5 * shard_bytes


@pytest.mark.parametrize("strategy", STRATEGIES)
def test_advice_balances_a_degree_sorted_graph(strategy):
    graph = generators.power_law_graph(2_048, 16_000)
    by_degree = np.argsort(-np.diff(graph.indptr))
    graph = graph[by_degree][:, by_degree]
    report = jaxops.shard(graph, make_cpu_mesh((8,)), "x", strategy=strategy).report()
    assert 3 < report.imbalance <= report.padding_ratio < 1.02 * report.imbalance
    assert "order = np.argsort(-row_nnz).reshape(-1, 8).T.ravel()" in report.advice

    order = np.argsort(-np.diff(graph.indptr)).reshape(-1, 8).T.ravel()
    report = jaxops.shard(
        graph[order][:, order], make_cpu_mesh((8,)), "x", strategy=strategy
    ).report()
    assert report.padding_ratio < 1.3
    assert report.advice is None


@pytest.mark.parametrize("strategy", ["auto", "ring"])
def test_planning_builds_no_table_of_all_device_pairs(strategy):
    device_count = 2_048
    size = 4 * device_count
    a = jaxops.CSR(np.ones(size), np.roll(np.arange(size), 1), np.arange(size + 1), (size, size))
    shards = split_rows(a, device_count)
    summary = np.concatenate([summarize_shard(x, rank, (4, 4)) for rank, x in enumerate(shards)])
    assert len(summary) == 2 * device_count
    tracemalloc.start()
    try:
        partition = choose_partition(summary, a.shape, strategy, range(device_count))
        _, peak_bytes = tracemalloc.get_traced_memory()
    finally:
        tracemalloc.stop()
    assert [len(transfer.pairs) for transfer in partition.transfers] == [device_count]
    assert peak_bytes < device_count**2 / 4
