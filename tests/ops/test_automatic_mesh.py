"""Batches that are sharded over an automatic mesh, which XLA partitions at compile time."""

import re

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import P
from jax.sharding import AxisType, NamedSharding

import jaxops
from tests.support.assertions import assert_trees_close
from tests.support.matrices import make_random_example

pytestmark = pytest.mark.cpu_kernels

SIZE = 6


def shard(array, spec=("x",), mesh_shape=(4, 1)):
    mesh = jax.make_mesh(mesh_shape, ("x", "y"), (AxisType.Auto,) * 2, devices=jax.devices("cpu"))
    return jax.device_put(array, NamedSharding(mesh, P(*spec)))


def make_operands(shape, layout="CSR"):
    rng = np.random.default_rng(0)
    return make_random_example(rng, layout, (SIZE, SIZE), 20).matrix, rng.normal(size=shape)


def list_collectives(compiled):
    pattern = r" (all-gather|all-reduce|all-to-all|collective-permute)(?:-start)?\("
    return set(re.findall(pattern, compiled.as_text()))


def assert_matches_one_device(function, a, x, sharded_x):
    """Returns the compiled function for `sharded_x`."""
    compiled = jax.jit(function).lower(a, sharded_x).compile()
    assert_trees_close(compiled(a, sharded_x), jax.jit(function)(a, x))
    return compiled


def map_over_operand(function):
    return jax.vmap(function, (None, 0))


def multiply_by_own_values(a, x):
    return a.with_data(a.data + x[0, 0]) @ x


def multiply_by_own_pattern(a, x):
    col = jnp.argsort(x[:, 0]).astype("int32")
    coo = jaxops.COO(x[:, 1], jnp.arange(SIZE, dtype="int32"), col, a.shape)
    csr = jaxops.CSR(x[:, 1], col, jnp.arange(SIZE + 1, dtype="int32"), a.shape)
    return coo @ x + csr.T @ x


# The function, and the shape of its dense operand.
CASES = {
    "wide": (jaxops.spmm, (8, SIZE, 16)),
    "folded": (jaxops.spmm, (8, SIZE, 2)),
    "one element for each device": (jaxops.spmm, (4, SIZE, 2)),
    "two batch axes": (jaxops.spmm, (8, 3, SIZE, 1)),
    "x @ A": (lambda a, x: x @ a, (8, SIZE)),
    "max": (lambda a, x: jaxops.spmm(a, x, reduce="max"), (8, SIZE, 2)),
    "addmm": (lambda a, x: jaxops.addmm(x, a, x, alpha=2), (8, SIZE, 2)),
    "attention": (map_over_operand(lambda a, x: jaxops.attention(a, x, x, x)), (8, SIZE, 2)),
    "batched values": (map_over_operand(multiply_by_own_values), (8, SIZE, 4)),
}


@pytest.mark.parametrize("case", CASES)
def test_result_and_operand_gradient_need_no_collective(case):
    function, shape = CASES[case]

    def compute_with_gradient(a, x):
        result, pullback = jax.vjp(lambda x: function(a, x), x)
        return result, pullback(result)

    a, x = make_operands(shape)
    compiled = assert_matches_one_device(compute_with_gradient, a, x, shard(x))
    assert not list_collectives(compiled)
    assert 'custom_call_target="jaxops.' in compiled.as_text()
    assert {sharding.spec[0] for sharding in jax.tree.leaves(compiled.output_shardings)} == {"x"}


def test_batched_patterns_need_no_collective():
    a, x = make_operands((8, SIZE, 2))
    function = map_over_operand(multiply_by_own_pattern)
    assert not list_collectives(assert_matches_one_device(function, a, x, shard(x)))


@pytest.mark.parametrize("case", ["wide", "folded", "x @ A", "max"])
def test_gradient_of_shared_values_needs_only_an_all_reduce(case):
    function, shape = CASES[case]

    def compute_gradient(a, x):
        return jax.grad(lambda data: jnp.sin(function(a.with_data(data), x)).sum())(a.data)

    a, x = make_operands(shape, "COO")
    compiled = assert_matches_one_device(compute_gradient, a, x, shard(x))
    assert list_collectives(compiled) == {"all-reduce"}


@pytest.mark.parametrize(
    ("batch_size", "spec"), [(8, P("y")), (8, P(("y", "x"))), (6, P("x")), (2, P("y")), (8, P())]
)
def test_batch_that_is_sharded_over_any_mesh_axes_needs_no_collective(batch_size, spec):
    a, x = make_operands((batch_size, SIZE, 2))
    compiled = assert_matches_one_device(jaxops.spmm, a, x, shard(x, spec, (2, 2)))
    assert not list_collectives(compiled)


def test_mesh_that_only_in_shardings_gives():
    a, x = make_operands((8, SIZE, 2))
    multiply = jax.jit(jaxops.spmm, in_shardings=(None, shard(x).sharding))
    assert not list_collectives(multiply.lower(a, x).compile())
    assert_trees_close(multiply(a, x), a @ x)


@pytest.mark.parametrize("batch_size", [2, 3, 6])
def test_padding_of_an_uneven_sharding_is_not_read_as_indices(batch_size):
    a, x = make_operands((batch_size, SIZE, 2))
    sharding = shard(np.ones(4), mesh_shape=(4, 1) if batch_size != 3 else (2, 3)).sharding

    @jax.jit
    def sum_products(matrices, x):
        products = jax.vmap(jaxops.spmm)(matrices, jax.lax.with_sharding_constraint(x, sharding))
        return jax.lax.with_sharding_constraint(products, sharding).sum(0)

    matrices = jax.tree.map(lambda leaf: np.stack([leaf] * batch_size), a)
    assert_trees_close(sum_products(matrices, x), a @ x.sum(0))


def test_invalid_index_on_one_shard_poisons_it_and_blocks_no_other():
    @jax.jit
    def multiply(indices):
        def multiply_one(indices):
            return jaxops.CSR(jnp.ones(2), indices, [0, 1, 2], (2, 2)) @ jnp.ones(2)

        products = jax.vmap(multiply_one)(indices)
        return products, products.sum()

    products, total = multiply(shard(np.array([[0, 1], [0, 1], [0, 7], [0, 1]], "int32")))
    assert np.isnan(total)
    assert np.isnan(products).all(axis=1).tolist() == [False, False, True, False]
    with pytest.raises(jaxops.debug.DeviceAssertionError, match=r"indices\[1\] = 7"):
        jaxops.debug.check()
