import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import P
from jax.sharding import AxisType, NamedSharding

import jaxops
from jaxops._src.ops.spmm import spmm_op
from tests.distributed.helpers import (
    STRATEGIES,
    assert_matches_local,
    compute_products,
    make_banded_matrix,
    make_operands,
)
from tests.support.assertions import assert_trees_close
from tests.support.devices import make_cpu_mesh
from tests.support.matrices import LAYOUTS, make_random_array, make_random_example

pytestmark = pytest.mark.cpu_kernels


@pytest.mark.parametrize("strategy", STRATEGIES)
@pytest.mark.parametrize(
    ("mesh_shape", "axis", "axis_type"),
    [
        ((1,), "x", AxisType.Auto),
        ((2,), "x", AxisType.Explicit),
        ((3,), "x", AxisType.Auto),
        ((8,), "x", AxisType.Explicit),
        ((2, 3), "y", AxisType.Explicit),
        ((2, 2), ("x", "y"), AxisType.Auto),
    ],
    ids=str,
)
def test_products_and_gradients_match_one_device(strategy, mesh_shape, axis, axis_type):
    a = make_banded_matrix(LAYOUTS[np.prod(mesh_shape) % 3])
    sharded = jaxops.shard(a, make_cpu_mesh(mesh_shape, axis_type), axis, strategy=strategy)
    assert (sharded.strategy, sharded.nnz, sharded.shape) == (strategy, a.nnz, a.shape)
    assert_matches_local(compute_products, a, sharded, *make_operands(a))


@pytest.mark.parametrize("strategy", ["halo", "ring"])
def test_blocks_of_very_different_sizes(strategy):
    rng = np.random.default_rng(0)
    a = make_random_example(rng, "COO", (16, 16), 60).matrix
    sharded = jaxops.shard(a, make_cpu_mesh((4,)), "x", strategy=strategy)
    assert_matches_local(compute_products, a, sharded, *make_operands(a))


@pytest.mark.parametrize(
    ("strategy", "axis_type"), [("halo", AxisType.Explicit), ("ring", AxisType.Auto)]
)
def test_other_methods_and_transformations(strategy, axis_type):
    a = make_banded_matrix()
    sharded = jaxops.shard(a, make_cpu_mesh((3,), axis_type), "x", strategy=strategy)

    def run_methods(a, x, y):
        scaled = (2 * a).scale(y[0, :, 0], x[0, :, 0])
        heads = jax.vmap(lambda data, x: a.with_data(data) @ x)(jnp.stack([a.data, -a.data]), x)
        added = jaxops.addmm(y[0, :, 0], a, x[0, :, 0], alpha=2, beta=3)
        gradient = jax.grad(lambda x: jnp.sum((a @ x) ** 3))(x[1])
        return scaled.data, a @ x, y[0].T @ a, heads, added, gradient, a.sum(0), a.diagonal()

    assert_matches_local(run_methods, a, sharded, *make_operands(a, 2))


@pytest.mark.parametrize("is_transposed", [False, True])
def test_graph_operations(is_transposed):
    a = make_banded_matrix()
    sharded = jaxops.shard(a, make_cpu_mesh((3,), AxisType.Explicit), "x", strategy="halo")
    # Rounded values produce ties, which must select the same entries.
    a = a.with_data(a.data.round())
    sharded = sharded.with_data(sharded.shard_data(a.data))
    a, sharded = (a.T, sharded.T) if is_transposed else (a, sharded)

    def run_operations(a, x, y):
        reductions = [jaxops.spmm(a, x, reduce=reduce) for reduce in ("max", "mean")]
        return jaxops.softmax(a).data, *reductions, jaxops.attention(a, y, x, x)

    assert_matches_local(run_operations, a, sharded, *(x.round() for x in make_operands(a)))


@pytest.mark.parametrize("strategy", STRATEGIES)
def test_half_precision_accumulates_in_float32_across_devices(strategy):
    values = jnp.array([256, 1, 1, 1] * 2, "bfloat16")
    a = jaxops.COO(values, [0] * 4 + [0, 1, 2, 3], [0, 1, 2, 3] + [3] * 4, (4, 4))
    sharded = jaxops.shard(a, make_cpu_mesh((4,)), "x", strategy=strategy)
    x = np.ones(4, values.dtype)
    assert (sharded @ x).tolist() == (a @ x).tolist()
    assert (sharded.T @ x).tolist() == (a.T @ x).tolist()


@pytest.mark.parametrize("strategy", STRATEGIES)
@pytest.mark.parametrize("shape", [(4, 6), (0, 2), (2, 0)], ids=str)
def test_matrix_without_entries(strategy, shape):
    a = jaxops.COO(np.zeros(0), [], [], shape)
    sharded = jaxops.shard(a, make_cpu_mesh((2,)), "x", strategy=strategy)
    for reduce in ("sum", "max"):
        product = jaxops.spmm(sharded, np.ones((shape[1], 3)), reduce=reduce)
        np.testing.assert_array_equal(product, np.zeros((shape[0], 3)))


def test_dispatch_key_outranks_a_sharded_operand():
    mesh = make_cpu_mesh((2,), AxisType.Explicit)
    sharded = jaxops.shard(make_banded_matrix(), mesh, "x")
    x = jax.device_put(np.ones((72, 1)), NamedSharding(mesh, P("x")))
    assert "keys: {ShardedMatrix, Sharded," in spmm_op.explain(sharded, x)


def test_invalid_operands_raise():
    sharded = jaxops.shard(make_banded_matrix(), make_cpu_mesh((2,), AxisType.Explicit), "x")
    with pytest.raises(ValueError, match="72"):
        sharded @ np.ones(48)
    other_sharding = NamedSharding(make_cpu_mesh((4,), AxisType.Explicit), P("x"))
    with pytest.raises(ValueError, match=r"mesh|devices"):
        sharded @ jax.device_put(np.ones(72), other_sharding)


def test_export_with_a_sharded_operand_for_several_platforms():
    rng = np.random.default_rng(0)
    a, x = make_random_example(rng, "COO", (4, 4), 9).matrix, make_random_array(rng, (4, 2))
    checks = [jax.export.DisabledSafetyCheck.custom_call("jaxops.spmm")]
    export = jax.export.export(
        jax.jit(lambda x: a @ x), platforms=["cpu", "tpu"], disabled_checks=checks
    )
    expected = a @ x
    with jax.set_mesh(make_cpu_mesh((2, 2), AxisType.Explicit)):
        sharded_x = jax.device_put(x, P(None, "x"))
        actual = export(sharded_x).call(sharded_x)
    assert_trees_close(actual, expected)


@pytest.mark.parametrize("strategy", ["halo", "ring"])
def test_infinite_operand_that_loses_a_maximum_leaves_gradients_finite(strategy):
    s = jaxops.shard(
        jaxops.CSR.from_dense(np.ones((2, 2))), make_cpu_mesh((2,)), "x", strategy=strategy
    )
    x = np.array([[-np.inf], [3]])

    def compute_loss(data):
        by_values = jaxops.spmm(s.with_data(data), x, reduce="max")
        return jnp.sum(by_values + jaxops.gspmm(s, x, data[:, None], reduce="max"))

    assert s.unshard_data(jax.jit(jax.grad(compute_loss))(s.data)).tolist() == [0, 6, 0, 6]
