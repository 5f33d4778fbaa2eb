"""`softmax` over each row's entries: derivatives, precision and masks."""

import functools

import jax
import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import jaxops
from jaxops.library import exclude
from tests.ops.helpers import (
    apply_transformations,
    compute_dense_softmax,
    make_example_and_values,
)
from tests.support.assertions import assert_trees_close
from tests.support.devices import make_cpu_mesh
from tests.support.matrices import (
    make_example_csr,
    make_example_from,
    to_float32,
    to_full_precision,
)


@pytest.mark.parametrize("layout", ["CSR", "COO"])
def test_softmax_under_transformations(layout):
    example, data, _ = make_example_and_values(layout)
    actual = apply_transformations(
        lambda data: jaxops.softmax(example.matrix.with_data(data)).data, data
    )
    assert_trees_close(
        actual, apply_transformations(functools.partial(compute_dense_softmax, example), data)
    )


@pytest.mark.parametrize(
    ("layout", "dtype", "index_dtype"), [("CSR", "float32", "int64"), ("COO", "float64", "int32")]
)
def test_softmax_of_rows_of_every_length(each_isa, layout, dtype, index_dtype):
    rng = np.random.default_rng(0)
    row = np.repeat(np.arange(44), [*range(40), 30_000, 0, 4_097, 4_096])
    example = make_example_from(
        rng, layout, (45, 9), row, row % 9, dtype, index_dtype, padding_count=3
    )
    a = example.matrix.with_data(example.matrix.data * 9 + 500)
    with jax.numpy_dtype_promotion("standard"):
        expected = compute_dense_softmax(example, to_full_precision(a.data) - 500)
    for _ in each_isa():
        assert_allclose(jaxops.softmax(a).data, expected, rtol=2e-5)


@pytest.mark.parametrize("dtype", ["float32", "float64"])
def test_softmax_keeps_its_precision_down_to_the_smallest_weights(each_isa, dtype):
    limits, row_count = np.finfo(dtype), 5_000
    score_differences = np.linspace(0, np.log(limits.tiny) + 1, row_count, dtype=dtype)
    scores = np.stack([np.zeros_like(score_differences), score_differences], 1).ravel()
    a = jaxops.CSR(
        scores, np.tile([0, 1], row_count), np.arange(0, 2 * row_count + 1, 2), (row_count, 2)
    )
    exponentials = np.exp(score_differences.astype(np.longdouble))
    for _ in each_isa():
        assert_allclose(
            jaxops.softmax(a).data[1::2], exponentials / (1 + exponentials), 4 * limits.eps
        )


def test_rounding_error_does_not_accumulate_in_the_softmax_of_a_long_row():
    size = 2**20
    scores = np.log(np.where(np.arange(size) == 0, 1, 0.1), dtype="float32")
    weights = jaxops.softmax(jaxops.CSR(scores, np.zeros(size, int), [0, size], (1, 1))).data
    assert to_full_precision(weights).sum() == pytest.approx(1, abs=2e-5)


@pytest.mark.cpu_kernels
@pytest.mark.parametrize("path", ["native", "reference", "sharded"])
def test_nan_tangent_of_a_masked_entry_propagates(path):
    a = jaxops.COO(to_float32([-np.inf, 1, 2]), [0, 0, 1], [0, 1, 1], (2, 2))
    tangent = to_float32([np.nan, 1, 1])
    if path == "sharded":
        a = jaxops.shard(a, make_cpu_mesh((2,)), "x")
        tangent = a.shard_data(tangent)
    with exclude(*["CPU"] * (path == "reference")):
        _, actual = jax.jvp(lambda x: jaxops.softmax(a.with_data(x)).data, [a.data], [tangent])
    assert_array_equal(a.unshard_data(actual) if path == "sharded" else actual, [np.nan, np.nan, 0])


def test_softmax_of_huge_and_masked_scores():
    a = jaxops.COO(to_float32([1e30, 1e30, -np.inf, -1e30]), [0, 0, 0, 2], [0, 1, 2, 0], (3, 3))
    assert jaxops.softmax(a).data.tolist() == [0.5, 0.5, 0, 1]
    assert np.isfinite(jax.grad(lambda x: jaxops.softmax(a.with_data(x)).data[0])(a.data)).all()


@pytest.mark.parametrize("path", ["native", "reference", "sharded"])
@pytest.mark.parametrize("masked_count", [2, 3_000])
def test_fully_masked_row_gives_zeros_and_finite_gradients(path, masked_count):
    scores = to_float32([0, 0] + [-np.inf] * masked_count)
    a = jaxops.CSR(scores, np.zeros(scores.size, int), [0, 2, scores.size], (2, 2))
    a = jaxops.shard(a, make_cpu_mesh((2,)), "x") if path == "sharded" else a
    to_slots, from_slots = (
        (a.shard_data, a.unshard_data) if path == "sharded" else (to_float32, to_float32)
    )
    with exclude(*["CPU", "CUDA"] * (path == "reference")):
        weights, pullback = jax.vjp(lambda x: jaxops.softmax(a.with_data(x)).data, a.data)
        (gradient,) = pullback(to_slots(to_float32(np.arange(scores.size))))
    assert_array_equal(from_slots(weights), [0.5, 0.5] + [0] * masked_count)
    assert_array_equal(from_slots(gradient), [-0.25, 0.25] + [0] * masked_count)


def test_complex_matrix_is_rejected():
    with pytest.raises(TypeError, match=r"real.*complex64"):
        jaxops.softmax(make_example_csr("complex64"))


def test_dense_array_is_rejected():
    with pytest.raises(TypeError, match="jaxops matrix"):
        jaxops.softmax(np.ones((2, 2), np.float32))
