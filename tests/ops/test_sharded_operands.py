"""A single-device matrix with dense operands that are distributed over a mesh."""

import functools
import re

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import P
from jax.sharding import AxisType, NamedSharding

import jaxops
from tests.support.assertions import assert_trees_close
from tests.support.matrices import (
    make_example_csr,
    make_random_array,
    make_random_example,
    to_float32,
)
from tests.support.programs import get_compiled_text

COLLECTIVE_PATTERN = re.compile(
    r" (all-gather|all-reduce|all-to-all|collective-permute)(-start)?\("
)


def make_mesh(kind):
    return jax.make_mesh((2, 2), ("x", "y"), (kind, kind), devices=jax.devices("cpu"))


def make_matrix(layout="CSR"):
    return make_random_example(np.random.default_rng(0), layout, (6, 8), 20).matrix


def add_gradients(function):
    def compute_results(a, x):
        result, pullback = jax.vjp(lambda data, x: function(a.with_data(data), x), a.data, x)
        return result, pullback(result)

    return compute_results


def multiply_batch(a, xs):
    return jax.vmap(lambda x: a @ x)(xs)


COMMUNICATION_FREE_CASES = {
    "columns": (lambda a, x: a @ x, (8, 4), P(None, ("x", "y"))),
    "batch and columns": (lambda a, x: a @ x, (2, 8, 4), P("x", None, "y")),
    "rows of a left operand": (lambda a, x: x @ a, (4, 6), P("x")),
    "vmap": (multiply_batch, (4, 8, 3), P("x")),
    "addmm": (lambda a, x: jaxops.addmm(x[:6], a, x, alpha=2), (8, 4), P(None, "y")),
}
REPLICATING_CASES = {
    "vmap and columns": (multiply_batch, (4, 8, 2), P("x", None, "y")),
    "rows": (lambda a, x: a @ x, (8, 4), P("x", "y")),
    "vector": (lambda a, x: jaxops.addmm(x, a.pad((8, 8)), x), (8,), P("x")),
    "sddmm": (lambda a, x: jaxops.sddmm(a, x[:6], x).data, (8, 4), P(None, "y")),
}


@pytest.mark.parametrize("kind", [AxisType.Explicit, AxisType.Auto])
@pytest.mark.parametrize("case", COMMUNICATION_FREE_CASES | REPLICATING_CASES)
def test_results_and_gradients_match_one_device(kind, case):
    function, shape, spec = (COMMUNICATION_FREE_CASES | REPLICATING_CASES)[case]
    a, x = make_matrix(), make_random_array(np.random.default_rng(1), shape)
    expected = jax.jit(add_gradients(function))(a, x)
    with jax.set_mesh(make_mesh(kind)):
        sharded_x = jax.device_put(x, spec)
        assert_trees_close(jax.jit(add_gradients(function))(a, sharded_x), expected)


@pytest.mark.parametrize("case", COMMUNICATION_FREE_CASES)
def test_explicit_mesh_needs_no_communication(case):
    function, shape, spec = COMMUNICATION_FREE_CASES[case]
    x = jax.device_put(np.ones(shape), NamedSharding(make_mesh(AxisType.Explicit), spec))
    a = make_matrix("COO")
    assert not COLLECTIVE_PATTERN.search(get_compiled_text(function, a, x))
    assert function(a, x).sharding.spec == jax.typeof(x).sharding.spec


@pytest.mark.parametrize("check_vma", [True, False])
def test_shard_map_over_matrices_with_a_replicated_operand(check_vma):
    rng = np.random.default_rng(0)
    row, col = rng.integers(0, 6, (2, 4 * 9))
    data, x = make_random_array(rng, 4 * 9), make_random_array(rng, (6, 3))

    def multiply(data, x, row, col):
        return jaxops.COO(data, row, col, (6, 6)) @ x

    edge_spec = P(("x", "y"))
    multiply_and_psum = jax.shard_map(
        lambda *args: jax.lax.psum(multiply(*args), ("x", "y")),
        mesh=make_mesh(AxisType.Auto),
        in_specs=(edge_spec, P(), edge_spec, edge_spec),
        out_specs=P(),
        check_vma=check_vma,
    )
    actual, expected = (
        jax.jit(jax.value_and_grad(lambda *args, f=f: jnp.sin(f(*args)).sum(), (0, 1)))(
            data, x, row, col
        )
        for f in (multiply_and_psum, multiply)
    )
    assert_trees_close(actual, expected)


@pytest.mark.parametrize("spec", [P("x", None, "y"), P("x", "y")])
def test_gradient_for_each_element_of_a_sharded_batch_with_values_from_outside_the_mesh(spec):
    rng = np.random.default_rng(0)
    a, x = make_random_example(rng, "COO", (4, 6)).matrix, make_random_array(rng, (2, 6, 2))

    def compute_loss(data, x):
        return jnp.sin(a.with_data(data) @ x).sum()

    compute_results = jax.jit(jax.vmap(jax.grad(compute_loss, (0, 1)), (None, 0)))
    sharded_x = jax.device_put(x, NamedSharding(make_mesh(AxisType.Explicit), spec))
    assert_trees_close(compute_results(np.asarray(a.data), sharded_x), compute_results(a.data, x))


def test_large_products_on_every_device_do_not_starve_the_pool():
    a = make_random_example(np.random.default_rng(0), "CSR", (2_000, 2_000), 60_000).matrix

    @jax.jit
    @jax.shard_map(
        mesh=make_mesh(AxisType.Auto), in_specs=(P(), P(None, ("x", "y"))), out_specs=P()
    )
    def compute_results(a, x):
        return jax.lax.psum(a @ jnp.sin(a @ jnp.sin(x)), ("x", "y"))

    x = make_random_array(np.random.default_rng(1), (2_000, 128))
    expected = (a @ jnp.sin(a @ jnp.sin(x))).reshape(2_000, 4, 32).sum(1)
    for _ in range(10):
        np.testing.assert_allclose(compute_results(a, x), expected, atol=1e-9)


@pytest.mark.parametrize("transform", [lambda f: f, jax.jit])
def test_replicated_under_shard_map(transform):
    mesh = jax.make_mesh((4,), ("x",), (jax.sharding.AxisType.Auto,), devices=jax.devices("cpu"))
    a, x = make_example_csr(), to_float32(np.arange(16).reshape(2, 8))

    def compute_loss(multiply, data, x):
        return (multiply(a.with_data(data), x) ** 2).sum()

    column_spec = jax.P(None, "x")
    multiply_shards = jax.shard_map(
        lambda a, x: a @ x, mesh=mesh, in_specs=(jax.P(), column_spec), out_specs=column_spec
    )
    actual = transform(jax.grad(functools.partial(compute_loss, multiply_shards), (0, 1)))(
        a.data, x
    )
    expected = jax.grad(functools.partial(compute_loss, jaxops.spmm), (0, 1))(a.data, x)
    assert_trees_close(actual, expected)
