"""Mini-batches: building matrices of many sizes, and padding them to one capacity."""

import gc
import logging
import tracemalloc

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import scipy.sparse
from numpy.testing import assert_allclose, assert_array_equal

from jaxops import COO, CSC, CSR
from jaxops.library import exclude
from tests.support.assertions import assert_trees_close
from tests.support.matrices import (
    LAYOUTS,
    make_example_csr,
    make_random_array,
    make_random_example,
    to_float32,
)


@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize("capacity", [17, 30])
@pytest.mark.parametrize("transform", [lambda function: function, jax.jit], ids=["eager", "jit"])
def test_with_capacity_keeps_the_matrix_its_slots_and_its_gradients(layout, capacity, transform):
    rng = np.random.default_rng(0)
    a = make_random_example(rng, layout).matrix
    x = make_random_array(rng, (7, 8))
    pad = transform(lambda a: a.with_capacity(capacity))

    padded = pad(a)
    assert (type(padded), padded.capacity, padded.nnz) == (type(a), capacity, a.nnz)
    assert_array_equal(padded.data[: a.capacity], a.data)
    assert_array_equal(padded.to_scipy().toarray(), a.to_scipy().toarray())

    def compute_gradients(convert):
        return jax.grad(lambda v, x: jnp.sum((convert(a.with_data(v)) @ x) ** 2), (0, 1))(a.data, x)

    assert_trees_close(compute_gradients(pad), compute_gradients(lambda a: a))


def test_with_capacity_of_a_static_pattern():
    padded = make_example_csr().with_static_pattern().with_capacity(5)
    assert_array_equal(padded.T @ to_float32([1, 1]), [1, 5])


def test_a_larger_capacity_does_not_make_an_invalid_indptr_valid():
    def multiply(indptr):
        return CSR(to_float32([1, 2]), [0, 1], indptr, (1, 2)).with_capacity(4) @ to_float32([1, 1])

    with exclude("CPU", "CUDA"):
        assert np.isnan(jax.jit(multiply)(np.array([0, 3]))).all()


@pytest.mark.parametrize("layout", [CSR, CSC, COO])
def test_mini_batches_of_one_capacity_compile_once(layout, caplog):
    multiply = jax.jit(lambda a, x: a @ x)
    x = np.arange(11.0)
    for index, density in enumerate([0.3, 0, 0.1, 0.5, 1]):
        source = scipy.sparse.random_array((9, 11), density=density, rng=index, format="csr")
        with jax.log_compiles(index > 0), caplog.at_level(logging.WARNING):
            a = layout.from_scipy(source, capacity=99)
            assert_allclose(multiply(a, x), source @ x)
        assert (a.capacity, a.nnz) == (99, source.nnz)
    assert [message for message in caplog.messages if message.startswith("Compiling")] == []


@pytest.mark.parametrize("layout", [CSR, CSC, COO])
def test_building_from_the_host_compiles_nothing_and_keeps_no_memory(layout, caplog):
    source = scipy.sparse.random_array((1000, 50), density=0.1, rng=0, format="csr")

    def build(row_counts):
        for row_count in row_counts:
            layout.from_scipy(source[:row_count])
        rows = source[: row_counts[-1]]
        layout.from_dense(rows.toarray()).with_capacity(6000).pad((1000, 60))
        gc.collect()
        return tracemalloc.get_traced_memory()[0], len(jax.live_arrays())

    with jax.log_compiles(), caplog.at_level(logging.WARNING):
        build([5])
        tracemalloc.start()
        (bytes_before, arrays_before), after = build(range(1, 10)), build(range(10, 110))
        tracemalloc.stop()
    assert caplog.messages == []
    # JAX keeps the type of each new size in a bounded cache.
    assert after[0] - bytes_before < 100 * 2000
    assert after[1] == arrays_before


@pytest.mark.parametrize("layout", [CSR, CSC, COO])
def test_host_and_device_build_the_same_leaves(layout):
    dense = scipy.sparse.random_array((300, 200), density=0.3, rng=0).toarray()
    on_device = jax.jit(lambda dense: layout.from_dense(dense, 18_010))(dense)
    on_host = layout.from_dense(dense, 18_010)
    for name, leaf in on_host._get_index_leaves().items():
        # A converted matrix inherits the guard of its source.
        if name != "guard" or layout is not COO:
            assert_array_equal(leaf, on_device._get_index_leaves()[name])
    assert_array_equal(on_host.data, on_device.data)


@pytest.mark.parametrize("layout", [CSR, CSC, COO])
@pytest.mark.parametrize(
    ("capacity", "error", "message"),
    [
        (2, ValueError, "3 slots do not fit the capacity 2"),
        (4.0, TypeError, "capacity must be a constant integer, got 4.0"),
    ],
)
def test_invalid_capacity(layout, capacity, error, message):
    source = make_example_csr().to_scipy()
    with pytest.raises(error, match=f"from_scipy: {message}"):
        layout.from_scipy(source, capacity)
    with pytest.raises(error, match=f"with_capacity: {message}"):
        layout.from_scipy(source).with_capacity(capacity)


def test_capacity_beyond_the_index_dtype():
    a = CSR(to_float32([1]), np.int32([0]), np.int32([0, 1]), (1, 1))
    with pytest.raises(ValueError, match="does not fit int32 indices"):
        a.with_capacity(2**31)
