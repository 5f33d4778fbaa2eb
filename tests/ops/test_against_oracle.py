"""Every dtype, layout, adjoint flag and instruction set against full precision."""

import itertools

import jax
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import jaxops
from jaxops.library import exclude
from tests.support.assertions import assert_product, assert_sampled
from tests.support.matrices import DTYPES, LAYOUTS, make_random_array, make_random_example

ADJOINT_FLAGS = list(itertools.product([False, True], repeat=2))


@jax.jit
def compute_product_and_gradients(a, b, cotangent):
    """Runs each pair of adjoint flags, on operands adjusted so that all results are equal."""

    def multiply(adjoint_a, adjoint_b, data, b):
        left = a.with_data(data).conj().T if adjoint_a else a.with_data(data)
        right = b.conj().T if adjoint_b else b
        return jaxops.spmm(left, right, adjoint_a=adjoint_a, adjoint_b=adjoint_b)

    def compute_results(flags):
        if b.dtype.kind == "i":
            sddmm_result = jaxops.sddmm(a, cotangent, b).data
            return multiply(*flags, a.data, b), sddmm_result, a.T @ cotangent
        result, pullback = jax.vjp(lambda *args: multiply(*flags, *args), a.data, b)
        return result, *pullback(cotangent)

    return [compute_results(flags) for flags in ADJOINT_FLAGS]


def assert_matches_reference(rng, example, width):
    a = example.matrix
    b, cotangent = (make_random_array(rng, (size, width), a.dtype) for size in a.shape[::-1])
    for product, data_gradient, b_gradient in compute_product_and_gradients(a, b, cotangent):
        assert product.dtype == data_gradient.dtype == b_gradient.dtype == a.dtype
        assert_product(product, example, b)
        assert_sampled(data_gradient, example, cotangent, b)
        assert_product(b_gradient, example, cotangent, lambda a: a.T)


@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize("dtype", DTYPES)
@settings(max_examples=12)
@given(seed=st.integers(0, 2**32), case_index=st.sampled_from([0, 1, 2]), nnz=st.integers(0, 90))
def test_products_and_gradients(each_isa, dtype, layout, seed, case_index, nnz):
    # Few distinct shapes keep compilation short. A new pattern does not recompile.
    shape, width, index_dtype = [
        ((9, 4), 1, "int32"),
        ((3, 17), 13, "int64"),
        ((20, 6), 70, "int32"),
    ][case_index]
    rng = np.random.default_rng(seed)
    example = make_random_example(
        rng, layout, shape, nnz, 90 - nnz, dtype=dtype, index_dtype=index_dtype
    )
    for _ in each_isa():
        assert_matches_reference(rng, example, width)


@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize("dtype", DTYPES)
def test_reference(dtype, layout):
    rng = np.random.default_rng(0)
    with exclude("CPU", "CUDA"):
        assert_matches_reference(rng, make_random_example(rng, layout, dtype=dtype), 3)


@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize(("adjoint_a", "adjoint_b"), ADJOINT_FLAGS)
def test_adjoint_is_the_conjugate_transpose(layout, adjoint_a, adjoint_b):
    rng = np.random.default_rng(1)
    example = make_random_example(rng, layout, (6, 6), dtype="complex128")
    a, b = example.to_exact_scipy().toarray(), make_random_array(rng, (6, 6), "complex128")
    expected = (a.conj().T if adjoint_a else a) @ (b.conj().T if adjoint_b else b)
    actual = jaxops.spmm(example.matrix, b, adjoint_a=adjoint_a, adjoint_b=adjoint_b)
    np.testing.assert_allclose(actual, expected, atol=1e-13)

    indices = np.stack([example.row, example.col], axis=1)
    values = example.matrix.data[example.entry_mask]
    actual = jaxops.sparse_tensor_dense_matmul(indices, values, (6, 6), b, adjoint_a, adjoint_b)
    np.testing.assert_allclose(actual, expected, atol=1e-13)
