"""`attention` against a dense reference, and with scores of -inf."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from numpy.testing import assert_allclose

import jaxops
from jaxops.library import exclude
from tests.ops.helpers import (
    apply_transformations,
    compute_dense_softmax,
    make_example_and_values,
)
from tests.support.assertions import assert_trees_close
from tests.support.devices import make_cpu_mesh
from tests.support.matrices import make_example_csr, make_random_array, to_float32


def compute_dense_attention(example, q, k, v):
    scores = jnp.sum(q[example.row] * k[example.col], 1) / q.shape[1] ** 0.5
    data = jnp.zeros(example.entry_mask.size).at[np.flatnonzero(example.entry_mask)].set(scores)
    return example.to_dense(compute_dense_softmax(example, data)) @ v


def test_attention_under_transformations():
    example, _, rng = make_example_and_values("COO")
    arrays = [make_random_array(rng, (2, *shape)) for shape in [(6, 3), (4, 3), (4, 16)]]
    actual = apply_transformations(functools.partial(jaxops.attention, example.matrix), *arrays)
    assert_trees_close(
        actual, apply_transformations(functools.partial(compute_dense_attention, example), *arrays)
    )


# For a full 2 × 2 pattern: `q`, `k`, and the entries whose score is -inf.
MASK_CASES = {
    "infinite q": ([[-np.inf], [2]], [[1], [2]], [[1, 1], [0, 0]]),
    "infinite k": ([[1], [2]], [[-np.inf], [1]], [[1, 0], [1, 0]]),
    "overflow": ([[-1e30], [2e-30]], [[1e30], [2e30]], [[1, 1], [0, 0]]),
}


@jax.jit
def compute_attention_and_gradients(a, q, k, v, scale):
    def compute_attention(q, k, v, scale):
        return jaxops.attention(a, q, k, v, scale=scale)

    result, pullback = jax.vjp(compute_attention, q, k, v, scale)
    return result, *pullback(jnp.ones_like(result))


@pytest.mark.parametrize("path", ["native", "reference", "sharded"])
def test_score_of_negative_infinity_equals_an_absent_entry(path):
    a = jaxops.CSR.from_dense(to_float32(np.ones((2, 2))))
    a = jaxops.shard(a, make_cpu_mesh((2,)), "x") if path == "sharded" else a
    v, scale = to_float32([[1, 2], [3, 5]]), to_float32(0.5)
    for q, k, is_masked in MASK_CASES.values():
        unmasked = jaxops.CSR.from_dense(1 - to_float32(is_masked), capacity=4)
        expected = compute_attention_and_gradients(unmasked, to_float32(q), to_float32(k), v, scale)
        with exclude(*["CPU", "CUDA"] * (path == "reference")):
            actual = compute_attention_and_gradients(a, to_float32(q), to_float32(k), v, scale)
        for actual_array, expected_array in zip(actual, expected, strict=True):
            assert_allclose(actual_array, expected_array, rtol=1e-5, equal_nan=False)


def test_second_derivatives_are_finite_with_an_infinite_key():
    a = jaxops.CSR.from_dense(to_float32([[1, 1, 1]]))

    def compute_loss(q, k, scale):
        return jaxops.attention(a, q, k, to_float32([1, 2, 4]), scale=scale).sum()

    hessian = jax.jit(jax.jacrev(jax.grad(compute_loss, (0, 1, 2)), (0, 1, 2)))
    blocks = jax.tree.leaves(
        hessian(to_float32([[1]]), to_float32([[-np.inf], [1], [2]]), to_float32(1))
    )
    assert all(np.isfinite(block).all() and block.any() for block in blocks)


def test_score_of_positive_infinity_gives_nan_gradients():
    a = jaxops.CSR.from_dense(to_float32([[1, 1]]))
    operands = to_float32([[1]]), to_float32([[np.inf], [1]]), to_float32([1, 2]), to_float32(1)
    assert all(np.isnan(array).all() for array in compute_attention_and_gradients(a, *operands))


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"k": np.ones((2, 1), np.float32)}, r"\bk\b.*2, ?1"),
        ({"q": np.ones((1, 2, 2), np.float32), "k": np.ones((1, 2, 2), np.float32)}, "jax.vmap"),
        ({"scale": np.ones((2, 2), np.float32)}, "real scalar"),
        ({"scale": 1j}, "real scalar"),
    ],
)
def test_invalid_operand_is_rejected(arguments, message):
    valid_arguments = dict.fromkeys("qkv", np.ones((2, 2), np.float32))
    with pytest.raises(ValueError, match=message):
        jaxops.attention(make_example_csr(), **valid_arguments | arguments)
