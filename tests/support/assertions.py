"""Compares results with exact ones, and expects errors on any backend."""

import contextlib

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxops
from tests.support.devices import is_on_cuda
from tests.support.matrices import to_full_precision


@contextlib.contextmanager
def raises_invalid_index(message):
    """The CPU raises from the call, and a GPU from the next check."""
    on_cpu = jax.errors.JaxRuntimeError, ValueError
    error = jaxops.debug.DeviceAssertionError if is_on_cuda() else on_cpu
    with pytest.raises(error, match=message):  # noqa: PT012
        yield
        jaxops.debug.check()


def assert_rounded(actual, exact, magnitude):
    """Allows one rounding of the result, and a few of each term in the dtype of the sums."""
    assert actual.shape == exact.shape
    if actual.dtype.kind == "i":
        np.testing.assert_array_equal(actual, exact)
        return
    result_info = jnp.finfo(actual.dtype)
    accumulator_info = jnp.finfo(jnp.float32) if actual.dtype.itemsize == 2 else result_info
    tolerance = float(result_info.eps) * abs(exact) + 24 * float(accumulator_info.eps) * magnitude
    error = abs(to_full_precision(actual) - exact)
    assert np.all(error <= tolerance + float(result_info.smallest_subnormal)), np.max(error)


def assert_product(actual, example, b, transform=lambda a: a):
    b = to_full_precision(b)
    columns = b[:, None] if b.ndim == 1 else b
    exact = (transform(example.to_exact_scipy()) @ columns).reshape(actual.shape)
    magnitude = (transform(example.to_exact_scipy(abs)) @ abs(columns)).reshape(actual.shape)
    assert_rounded(actual, exact, magnitude)


def assert_sampled(actual, example, u, v):
    u, v = to_full_precision(u), to_full_precision(v)
    assert_rounded(actual, example.sample_product(u, v), example.sample_product(abs(u), abs(v)))


def assert_trees_close(actual, expected):
    assert jax.tree.structure(actual) == jax.tree.structure(expected)
    for left, right in zip(jax.tree.leaves(actual), jax.tree.leaves(expected), strict=True):
        np.testing.assert_allclose(
            left, right, rtol=1e-10, atol=1e-11, equal_nan=False, strict=True
        )
