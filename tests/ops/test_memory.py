"""The memory that matrices, products and gradients use."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from numpy.testing import assert_array_equal

import jaxops
from jaxops import COO
from tests.ops.helpers import compute_sum_gradients
from tests.support.devices import is_on_cuda
from tests.support.matrices import LAYOUTS, make_random_example, to_float32


@pytest.mark.parametrize("layout", LAYOUTS)
def test_scratch_is_bounded_by_the_operand_size(layout):
    rng = np.random.default_rng(0)
    a = make_random_example(rng, layout, (20_000, 20_000), 200_000, dtype="float32").matrix
    x = jnp.ones((20_000, 64), jnp.float32)

    def get_scratch_bytes(function, x):
        return jax.jit(function).lower(a, x).compile().memory_analysis().temp_size_in_bytes

    def compute_batched_loss(data, xs):
        return (jax.vmap(lambda x: a.with_data(data) @ x)(xs) ** 2).sum()

    # A GPU keeps a schedule, and partial sums for long rows.
    assert get_scratch_bytes(lambda a, x: a @ x, x) <= (
        x.nbytes // 2 if is_on_cuda() else a.data.nbytes
    )
    assert get_scratch_bytes(compute_sum_gradients, x) <= 2 * x.nbytes
    batch = jnp.stack([x, x])
    assert (
        get_scratch_bytes(lambda a, xs: jax.grad(compute_batched_loss, (0, 1))(a.data, xs), batch)
        <= 3 * batch.nbytes
    )


@pytest.mark.parametrize(("layout", "max_bytes_per_slot"), [("CSR", 12), ("CSC", 12), ("COO", 28)])
def test_bytes_per_slot(layout, max_bytes_per_slot):
    a = make_random_example(np.random.default_rng(0), layout, (30, 50), 10_000).matrix
    total_bytes = sum(leaf.nbytes for leaf in jax.tree.leaves(a))
    index_bytes = total_bytes - a.data.nbytes - a._csr_index.guard.nbytes
    assert index_bytes <= max_bytes_per_slot * a.capacity + 4 * (30 + 1 + 50 + 1)


def test_gradient_of_a_huge_matrix_stays_sparse():
    a = COO(to_float32([2]), [0], [0], (10**6, 10**6))
    data_gradient, x_gradient = compute_sum_gradients(a, jnp.ones((10**6, 2), jnp.float32))
    assert_array_equal(data_gradient, [2])
    assert_array_equal(x_gradient[0], [2, 2])
    assert not x_gradient[1:].any()


def test_scratch_does_not_grow_with_nnz_times_width():
    a = make_random_example(
        np.random.default_rng(0), "COO", (200, 200), 100_000, dtype="float32"
    ).matrix
    x = jnp.ones((200, 64), "float32")

    def compute_loss(data, a, x):
        a = a.with_data(data)
        columns = jax.vmap(lambda x: jaxops.spmm(a, x, reduce="max"), 1)(x)
        return columns.sum() + jaxops.attention(a, x, x, jaxops.spmm(a, x, reduce="min")).sum()

    compiled = jax.jit(jax.grad(compute_loss, (0, 2))).lower(a.data, a, x).compile()
    assert compiled.memory_analysis().temp_size_in_bytes < 12 * a.data.nbytes
