"""`vmap` over a sharded matrix's pattern, and over an axis that is sharded on an explicit mesh."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import P
from jax.sharding import AxisType

import jaxops
from tests.distributed.helpers import (
    STRATEGIES,
    assert_matches_local,
    compute_products,
    make_banded_matrix,
    make_operands,
    make_permutation_matrix,
)
from tests.support.assertions import assert_trees_close
from tests.support.devices import make_cpu_mesh
from tests.support.matrices import make_random_array, make_random_example

pytestmark = pytest.mark.cpu_kernels


def multiply_in_scan(a, x):
    return jax.lax.scan(lambda x, _: (a @ x, None), x, length=2)[0]


def differentiate_values(a, x):
    return a.with_data(jax.grad(lambda data: jnp.sin(a.with_data(data) @ x).sum())(a.data)) @ x


def differentiate_attention(a, x):
    return jax.grad(lambda x: jnp.sin(jaxops.attention(a, x, x, x)).sum())(x)


@pytest.mark.parametrize("strategy", ["halo", "ring"])
@pytest.mark.parametrize(
    "function", [multiply_in_scan, differentiate_values, differentiate_attention]
)
def test_batch_that_is_sharded_over_another_axis(function, strategy):
    rng = np.random.default_rng(0)
    a, x = make_random_example(rng, "COO", (4, 4), 9).matrix, make_random_array(rng, (2, 4, 2))
    run = jax.jit(jax.vmap(function, (None, 0)))
    expected = run(a, x)
    mesh = make_cpu_mesh((2, 2), AxisType.Explicit)
    with jax.set_mesh(mesh):
        actual = run(jaxops.shard(a, mesh, "x", strategy=strategy), jax.device_put(x, P("y", "x")))
    assert_trees_close(actual, expected)
    assert actual.sharding.spec == P("y", "x", None)


def test_sharded_batch_for_an_operator_without_a_batching_rule():
    double_op = jaxops.library.define("test::double_in_a_loop(Tensor x) -> Tensor")
    double_op.register_abstract_eval(lambda x: x)
    double_op.register_kernel("Reference", lambda x: 2 * x)
    x = make_random_array(np.random.default_rng(0), (2, 4, 2))
    with jax.set_mesh(make_cpu_mesh((2, 2), AxisType.Explicit)):
        actual = jax.jit(jax.vmap(double_op))(jax.device_put(x, P("y")))
    assert_trees_close(actual, 2 * x)


@pytest.mark.parametrize("strategy", STRATEGIES)
def test_cond_with_a_mapped_predicate(strategy):
    def run_mapped_cond(a, xs, ys):
        def run_cond(x, y, predicate):
            def run_true_branch():
                return *compute_products(a, x, y), jaxops.spmm(a, x, reduce="max")

            return jax.lax.cond(predicate, run_true_branch, lambda: (a.data * 0, y, x, y))

        values, *others = jax.vmap(run_cond)(xs, ys, np.array([True, False, True]))
        return values.sum(0), *others

    a = make_banded_matrix().tocsr()
    a = a.with_data(jnp.nan_to_num(a.data))
    sharded = jaxops.shard(a, make_cpu_mesh((2,)), "x", strategy=strategy)
    assert_matches_local(run_mapped_cond, a, sharded, *make_operands(a, 3))


@pytest.mark.parametrize("strategy", STRATEGIES)
def test_batched_matrix(strategy):
    columns = [[1, 0, 3, 2, 5, 4, 7, 6], [3, 2, 1, 0, 7, 6, 5, 4]]
    matrices = [make_permutation_matrix(col) for col in columns]
    sharded = [jaxops.shard(a, make_cpu_mesh((2,)), "x", strategy=strategy) for a in matrices]
    batched = jax.tree.map(lambda *leaves: jnp.stack(leaves), *sharded)
    x = make_random_array(np.random.default_rng(0), (2, 8, 3))
    assert_trees_close(jax.vmap(lambda a: a @ x)(batched), np.stack([a @ x for a in matrices]))
