"""Example matrices, and the comparison of a sharded matrix with a local one."""

import jax
import jax.numpy as jnp
import numpy as np

import jaxops
from tests.support.assertions import assert_trees_close
from tests.support.matrices import make_example_from, make_random_array

STRATEGIES = ["halo", "ring", "gather"]


def make_banded_matrix(layout="COO", dtype="float64"):
    """Returns a 48 × 72 matrix with a few off-band entries, duplicates, empty rows and padding."""
    rng = np.random.default_rng(0)
    row = rng.integers(0, 44, 150)
    col = np.where(rng.random(150) < 0.06, rng.integers(0, 72, 150), row * 3 // 2 + row % 5)
    return make_example_from(rng, layout, (48, 72), row, col, dtype, padding_count=4).matrix


def make_permutation_matrix(columns):
    size = len(columns)
    return jaxops.COO(np.arange(1.0, size + 1), np.arange(size), columns, (size, size))


def make_operands(a, *batch_shape):
    """Returns `x` and `y` for `a @ x` and `a.T @ y`."""
    rng = np.random.default_rng(1)
    return [make_random_array(rng, (*batch_shape, size, 3), a.dtype) for size in a.shape[::-1]]


def compute_products(a, x, y):
    return jaxops.sddmm(a, y, x).data, a @ x, a.T @ y


def assert_matches_local(function, a, sharded, *operands):
    """Compares results and gradients. The first result of `function` has a value for each slot."""

    @jax.jit
    def run_with_vjp(a, *operands):
        def run(data, *operands):
            return function(a.with_data(data), *operands)

        results, pullback = jax.vjp(run, a.data, *operands)
        data_gradient, *gradients = pullback(jax.tree.map(jnp.sin, results))
        return [results[0], data_gradient], results[1:], gradients

    slot_arrays, *others = run_with_vjp(sharded, *operands)
    actual = [sharded.unshard_data(array) for array in slot_arrays], *others
    assert_trees_close(actual, run_with_vjp(a, *operands))
