"""Ranks and dtypes of dense operands."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import jaxops
from tests.support.matrices import (
    LAYOUTS,
    make_example_csr,
    make_random_array,
    make_random_example,
    to_float32,
)


@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize("batch", [None, (), (1,), (2, 3), (0,)])
@pytest.mark.parametrize("width", [1, 11])
def test_ranks_follow_matmul(layout, batch, width):
    rng = np.random.default_rng(0)
    example = make_random_example(rng, layout)
    a, dense = example.matrix, example.to_exact_scipy().toarray()
    right = make_random_array(rng, 7 if batch is None else (*batch, 7, width))
    left = make_random_array(rng, 5 if batch is None else (*batch, width, 5))
    assert_allclose(a @ right, dense @ right, atol=1e-14, strict=True)
    for operand in (left, jnp.asarray(left)):
        assert isinstance(operand @ a, jax.Array)
        assert_allclose(operand @ a, left @ dense, atol=1e-14, strict=True)


PROMOTION_DTYPES = [
    "bool",
    "int8",
    "uint32",
    "int64",
    "float16",
    "bfloat16",
    "float32",
    "complex64",
]


@pytest.mark.usefixtures("standard_promotion")
@pytest.mark.parametrize("a_dtype", PROMOTION_DTYPES)
def test_promotion_follows_jax_numpy(a_dtype):
    dense = jnp.array([[100, 2], [0, 3]]).astype(a_dtype)
    xs = [jnp.array([[2, 0], [1, 0]]).astype(dtype) for dtype in PROMOTION_DTYPES]
    actual = jax.jit(lambda a, xs: [a @ x for x in xs])(jaxops.CSR.from_dense(dense), xs)
    for product, expected in zip(actual, jax.jit(lambda: [dense @ x for x in xs])(), strict=True):
        assert_array_equal(product, expected, strict=True)


@pytest.mark.usefixtures("standard_promotion")
def test_gradients_of_mixed_operands_have_their_own_dtypes():
    a = make_example_csr(jnp.bfloat16)

    def compute_loss(data, x):
        return (a.with_data(data) @ x).real.sum()

    data_gradient, x_gradient = jax.grad(compute_loss, (0, 1))(
        a.data, jnp.array([1 + 1j, 2], "complex64")
    )
    assert_array_equal(data_gradient, jnp.array([1, 2, 2], jnp.bfloat16), strict=True)
    assert_array_equal(x_gradient, jnp.array([1, 5], "complex64"), strict=True)


def test_integers_wrap():
    a = jaxops.CSR(np.int32([2**30]), [0], [0, 1], (1, 1))
    assert_array_equal(a @ np.int32([6]), np.int32([-(2**31)]), strict=True)


@pytest.mark.parametrize(
    ("operand_dtype", "preferred_dtype", "expected"),
    [
        ("bfloat16", "float32", 257),
        ("bfloat16", "float16", 257),
        ("float32", "bfloat16", 256),
        ("float32", "float64", 2**30 + 1),
        ("int32", "int64", 2**30 + 1),
        ("int32", "float32", 257),
    ],
)
def test_preferred_element_type(operand_dtype, preferred_dtype, expected):
    a = jaxops.CSR.from_dense(jnp.ones((1, 2), operand_dtype))
    x = jnp.array([expected // 2 * 2, 1], operand_dtype)
    actual = jaxops.spmm(a, x, preferred_element_type=preferred_dtype)
    assert_array_equal(actual, jnp.array([expected], preferred_dtype), strict=True)


def test_gradient_of_a_widened_product():
    a = make_example_csr(jnp.bfloat16)

    def compute_loss(x):
        return jaxops.spmm(a, x, preferred_element_type=jnp.float32).sum()

    x = jnp.ones(2, jnp.bfloat16)
    assert_array_equal(jax.grad(compute_loss)(x), jnp.array([1, 5], jnp.bfloat16), strict=True)


def test_sddmm_does_not_read_the_values():
    a = make_example_csr().with_data(to_float32([np.nan] * 3))
    assert_array_equal(jaxops.sddmm(a, to_float32([2, 3]), to_float32([5, 7])).data, [10, 14, 21])


@pytest.mark.usefixtures("without_x64")
def test_numpy_defaults_without_x64():
    a = jaxops.COO(np.array([1.0, 2.0]), np.array([0, 1]), np.array([1, 0]), (2, 2))
    assert a.row.dtype == np.int32
    assert_array_equal(a @ np.array([3.0, 4.0]), np.float32([4, 6]), strict=True)
