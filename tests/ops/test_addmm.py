"""`addmm`: accumulation in place, broadcasting, and a zero `beta`."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import jaxops
from jaxops.library import exclude
from tests.support.devices import is_on_cuda
from tests.support.matrices import (
    LAYOUTS,
    make_example_csr,
    make_random_array,
    make_random_example,
    to_float32,
)


def make_operands(layout="CSR", dtype="float32", width=(16,)):
    rng = np.random.default_rng(0)
    example = make_random_example(rng, layout, (300, 200), 900, dtype=dtype)
    c, b = (jnp.array(make_random_array(rng, (size, *width), dtype)) for size in (300, 200))
    return c, example.matrix, b


def assert_in_place(compiled, c):
    memory = compiled.memory_analysis()
    assert memory.alias_size_in_bytes == c.nbytes
    schedule_bytes = 16 * len(c) if is_on_cuda() else 0
    assert memory.temp_size_in_bytes < c.nbytes + schedule_bytes
    assert not [line for line in compiled.as_text().splitlines() if is_copy_of(line, c)]


def is_copy_of(line, array):
    return " copy(" in line and f"[{array.shape[0]}" in line.split(" copy(")[0]


@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize(
    ("dtype", "width"), [("float32", (16,)), ("bfloat16", (16,)), ("float64", ())]
)
def test_donated_c_is_the_result(layout, dtype, width):
    c, a, b = make_operands(layout, dtype, width)
    expected = jaxops.addmm(c, a, b, alpha=2, beta=0.5)
    update = jax.jit(lambda c, a, b: jaxops.addmm(c, a, b, alpha=2, beta=0.5), donate_argnums=0)
    compiled = update.lower(c, a, b).compile()
    assert_in_place(compiled, c)
    assert " copy(" not in compiled.as_text()

    address = c.unsafe_buffer_pointer()
    result = compiled(c, a, b)
    assert result.unsafe_buffer_pointer() == address
    assert_array_equal(result, expected)


def test_loop_carry_is_updated_in_place():
    c, a, b = make_operands()
    expected = c + 3 * (a @ b)

    def accumulate_in_loop(c, a, b):
        return jax.lax.fori_loop(0, 3, lambda _, c: jaxops.addmm(c, a, b), c)

    compiled = jax.jit(accumulate_in_loop, donate_argnums=0).lower(c, a, b).compile()
    assert_in_place(compiled, c)
    assert_allclose(compiled(c, a, b), expected, atol=1e-4)


def test_ref_is_updated_in_place():
    c, a, b = make_operands()

    @jax.jit
    def update(ref, a, b):
        ref[...] = jaxops.addmm(ref[...], a, b)

    ref = jax.new_ref(c)
    assert_in_place(update.lower(ref, a, b).compile(), c)
    address = ref.unsafe_buffer_pointer()
    update(ref, a, b)
    assert ref.unsafe_buffer_pointer() == address
    assert_allclose(ref[...], c + a @ b, atol=1e-4)


def test_undonated_c_is_unchanged():
    c, a, b = make_operands()
    original = np.array(c)
    jaxops.addmm(c, a, b).block_until_ready()
    assert_array_equal(c, original)


@pytest.mark.parametrize("donate", [(), (0,)])
def test_c_may_also_be_the_operand(donate):
    permutation = jaxops.CSR.from_dense(to_float32([[0, 1], [1, 0]]))
    update = jax.jit(lambda x: jaxops.addmm(x, permutation, x, alpha=10), donate_argnums=donate)
    assert_array_equal(update(to_float32([[1, 2], [3, 4]])), [[31, 42], [13, 24]])


@pytest.mark.parametrize("excluded", [(), ("CPU", "CUDA")], ids=["native", "reference"])
@pytest.mark.parametrize("dtype", ["float16", "float32", "complex64"])
def test_zero_beta_ignores_nan(excluded, dtype):
    a, x, c = make_example_csr(dtype), jnp.ones(2, dtype), jnp.full(2, jnp.nan, dtype)

    def compute_results(c, x):
        return jaxops.addmm(c, a, x, alpha=2, beta=0)

    with exclude(*excluded):
        assert_array_equal(compute_results(c, x), [6, 6])
        gradients = jax.grad(lambda *args: compute_results(*args).real.sum(), (0, 1))(c, x)
    assert_array_equal(gradients, [[0, 0], [2, 10]])


def test_c_broadcasts_as_a_bias():
    def compute_results(bias):
        return jaxops.addmm(bias, make_example_csr(), to_float32(np.eye(2)))

    assert_array_equal(compute_results(to_float32([10, 20])), [[11, 22], [10, 23]])
    assert_array_equal(
        jax.grad(lambda bias: compute_results(bias).sum())(to_float32([10, 20])), [2, 2]
    )


@pytest.mark.usefixtures("standard_promotion")
def test_half_operands_accumulate_in_a_float32_c():
    actual = jaxops.addmm(
        to_float32([1e-3, 0]), make_example_csr(jnp.bfloat16), jnp.ones(2, jnp.bfloat16)
    )
    assert_array_equal(actual, to_float32([3.001, 3]), strict=True)


def test_zero_beta_ignores_nan_in_the_tangent_of_c():
    a, x, nan = make_example_csr(), to_float32([1, 1]), to_float32([np.nan, np.nan])
    result, tangent = jax.jvp(lambda c: jaxops.addmm(c, a, x, beta=0), [nan], [nan])
    assert (result.tolist(), tangent.tolist()) == ([3, 3], [0, 0])
