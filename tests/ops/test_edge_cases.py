"""Padding, stored zeros, duplicates, empty shapes, invalid indices and sizes beyond int32."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import jaxops
from jaxops import COO, CSR
from jaxops.library import exclude
from tests.ops.helpers import compute_sum_gradients
from tests.support.matrices import LAYOUTS, make_random_example, to_float32


def test_nan_and_invalid_indices_in_padding_are_ignored():
    a = CSR(to_float32([1, 2, np.nan]), [0, 1, 99], [0, 1, 2], (2, 2))
    assert_array_equal(a @ to_float32([3, 4]), [3, 8])
    assert_array_equal(compute_sum_gradients(a, to_float32([3, 4]))[0], [3, 4, 0])


def test_stored_zeros_multiply_and_absent_entries_do_not():
    a = CSR(to_float32([0, 1]), [0, 1], [0, 1, 2], (2, 2))
    assert_array_equal(a @ to_float32([np.inf, 5]), [np.nan, 5])
    assert_array_equal(compute_sum_gradients(a, to_float32([3, 4]))[0], [3, 4])


def test_duplicates_and_stored_zeros_count():
    a, x = jaxops.COO(np.int32([4, 4, 0]), [0, 0, 0], [0, 0, 1], (1, 2)), np.int32([1, 5])
    results = [jaxops.spmm(a, x, reduce=reduce).item() for reduce in ("mean", "max", "min")]
    assert results == [pytest.approx(8 / 3), 4, 0]
    assert_allclose(jaxops.softmax(a.with_data(to_float32([1, 1, 1]))).data, 1 / 3, 1e-6)


@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize("padding", [0, 2])
@pytest.mark.parametrize(("m", "k", "n"), [(3, 2, 4), (0, 2, 4), (3, 0, 4), (3, 2, 0)])
@pytest.mark.parametrize("excluded", [(), ("CPU", "CUDA")], ids=["native", "reference"])
def test_matrix_without_entries_gives_zeros(layout, padding, m, k, n, excluded):
    @jax.jit
    def compute_results(a, x, y):
        return a @ x, y.T @ a, *compute_sum_gradients(a, x), a.todense()

    with jaxops.library.exclude(*excluded):
        a = make_random_example(np.random.default_rng(0), layout, (m, k), 0, padding).matrix
        results = compute_results(a, jnp.ones((k, n)), jnp.ones((m, n)))
    for actual, shape in zip(results, [(m, n), (n, k), (padding,), (k, n), (m, k)], strict=True):
        assert_array_equal(actual, np.zeros(shape), strict=True)


def test_invalid_index_on_the_reference_poisons_results_and_gradients():
    def compute_results_and_gradients(data, col):
        def compute_results(data):
            a, x = jaxops.COO(data, [0, 1], col, (2, 2)), jnp.outer(data, data)
            reduced = [jaxops.spmm(a, x, reduce=reduce) for reduce in ("max", "mean")]
            return *reduced, jaxops.softmax(a).data, jaxops.attention(a, x, x, x)

        return compute_results(data), [
            jax.grad(lambda data, i=i: compute_results(data)[i].sum())(data) for i in range(4)
        ]

    with exclude("CPU", "CUDA"):
        arrays = jax.jit(compute_results_and_gradients)(to_float32([1, 2]), np.array([0, 2]))
    assert [bool(np.isnan(x).all()) for x in jax.tree.leaves(arrays)] == [True] * 8


def test_nnz_times_width_exceeds_int32():
    zeros = np.zeros(65_536, np.int32)
    a = COO(jnp.ones(65_536, jnp.float32), zeros, zeros, (1, 1))
    assert_array_equal(a @ jnp.ones((1, 32_769), jnp.float32), np.full((1, 32_769), 65_536))


@pytest.mark.slow
def test_operand_offsets_exceed_int32():
    a = COO(jnp.ones(1, jnp.float16), np.int32([0]), np.int32([65_536]), (1, 65_537))
    x = jax.jit(lambda: jnp.zeros((65_537, 32_768), jnp.float16).at[-1].set(7))()
    row = a @ x
    assert_array_equal(row, np.full((1, 32_768), 7))
    assert_array_equal(jaxops.sddmm(a, jnp.full_like(row, 2**-10), x).data, [7 * 32])
    del x
    assert_array_equal(np.asarray(a.T @ row)[-2:], [[0] * 32_768, [7] * 32_768])
