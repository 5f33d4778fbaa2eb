"""The native kernels of message passing, on the CPU and on CUDA: dtypes, widths and bad indices."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxops
from tests.graph import message_oracle
from tests.graph.message_oracle import make_edges, make_nodes
from tests.support.assertions import assert_trees_close, raises_invalid_index
from tests.support.devices import is_on_cuda
from tests.support.matrices import (
    make_example_csr,
    make_random_array,
    make_random_example,
    replace_leaf_undetected,
    to_full_precision,
)
from tests.support.programs import find_handler_calls, get_compiled_text


def make_example_with_long_rows(layout):
    """The first row is longer than a CPU block or, on CUDA, than the segments of a hub."""
    rng = np.random.default_rng(0)
    return rng, make_random_example(rng, layout, (9, 12), 1300 if is_on_cuda() else 10_000)


def pass_messages(functions, x, edge, u):
    """Reaches each kernel mode. Every result is rounded once."""
    gspmm, gsddmm = functions
    product, pull_back = jax.vjp(gspmm, x, edge)
    return (
        product,
        pull_back(u),
        gspmm(x, edge, op="add", reduce="max"),
        jax.vjp(lambda x, edge: gspmm(x, edge, reduce="min"), x, edge)[1](u),
        gsddmm(u, x, op="sub"),
        gsddmm(u, x, op="dot"),
    )


def run_native(a, *operands):
    functions = (jax.tree_util.Partial(f, a) for f in (jaxops.gspmm, jaxops.gsddmm))
    return pass_messages(functions, *operands)


@pytest.mark.parametrize(
    ("dtype", "layout", "x_shape", "edge_shape"),
    [
        ("float32", "CSR", (68,), (68,)),
        ("float32", "COO", (5, 19), (5, 1)),
        ("float64", "CSC", (2, 12), (2, 1)),
        ("float64", "CSR", (3, 1), (3, 1)),
        ("bfloat16", "COO", (2, 16), (16,)),
        ("bfloat16", "CSR", (7,), (7,)),
        ("float16", "CSC", (40,), (40,)),
        ("float16", "COO", (2, 3), (2, 3)),
    ],
    ids=str,
)
def test_dtypes_and_widths(each_isa, dtype, layout, x_shape, edge_shape):
    rng, example = make_example_with_long_rows(layout)
    operands = make_nodes(rng, 12, x_shape, dtype), make_edges(rng, example, edge_shape, dtype)
    operands = *operands, make_nodes(rng, 9, x_shape, dtype)
    functions = [
        jax.tree_util.Partial(function, example)
        for function in (message_oracle.compute_gspmm, message_oracle.compute_gsddmm)
    ]
    expected = jax.jit(lambda *x: pass_messages(functions, *x))(*map(to_full_precision, operands))
    tolerance = (
        float(jnp.finfo(dtype).eps) + 500 * np.finfo("f8" if dtype == "float64" else "f4").eps
    )
    native_function = jax.jit(run_native)
    for _ in each_isa():
        actual = native_function(example.matrix, *operands)
        for result, exact in zip(*map(jax.tree.leaves, (actual, expected)), strict=True):
            assert result.dtype == dtype
            atol = 1e-10 if dtype == "float64" else 3e-4
            np.testing.assert_allclose(to_full_precision(result), exact, rtol=tolerance, atol=atol)


@pytest.mark.parametrize(
    ("dtype", "layout", "width"), [("float32", "COO", 37), ("float64", "CSR", 3)]
)
def test_softmax_of_long_rows(each_isa, dtype, layout, width):
    rng, example = make_example_with_long_rows(layout)
    scores = 20 * make_edges(rng, example, (width,), dtype)
    expected = jax.jit(lambda x: message_oracle.compute_edge_softmax(example, x))(
        to_full_precision(scores)
    )
    for _ in each_isa():
        actual = jaxops.edge_softmax(example.matrix, scores)
        np.testing.assert_allclose(actual, expected, rtol=100 * np.finfo(dtype).eps)


@pytest.mark.cpu_kernels
def test_a_cotangent_that_bypasses_the_caches(each_isa):
    rng = np.random.default_rng(0)
    example = make_random_example(rng, "CSR", nnz=2100, padding_count=0)
    x, cotangent = (make_nodes(rng, size, (1024,), "float32") for size in (7, 5))
    edge = make_edges(rng, example, (1024,), "float32")
    pull_back = jax.jit(
        lambda *x: jax.vjp(jax.tree_util.Partial(jaxops.gspmm, example.matrix), *x)[1](cotangent)
    )
    for _ in each_isa():
        np.testing.assert_array_equal(
            pull_back(x, edge)[1], cotangent[example.row] * x[example.col]
        )


def test_gradients_take_one_pass_and_no_copy():
    a, x, edge = make_example_csr(), jnp.ones((2, 4, 8)), jnp.ones((3, 4, 1))
    value_and_grad = jax.value_and_grad(lambda *x: jaxops.gspmm(a, *x).sum(), (0, 1))
    assert sorted(find_handler_calls(value_and_grad, x, edge)) == ["gspmm", "gspmm_pullback"]
    assert "[3,4,8]" not in get_compiled_text(value_and_grad, x, edge)
    gather_gradient = jax.grad(lambda x: jaxops.gsddmm(a, v=x).sum())
    assert find_handler_calls(gather_gradient, x) == ["gspmm"]


def test_vmap_over_matrices_and_operands():
    rng = np.random.default_rng(0)
    matrices = [make_random_example(rng, "COO").matrix for _ in range(2)]
    x, edge, u = (make_random_array(rng, shape) for shape in [(7, 2, 4), (17, 4), (2, 5, 4)])
    stacked = jax.tree.map(lambda *leaves: jnp.stack(leaves), *matrices)
    actual = jax.jit(jax.vmap(run_native, (0, 1, None, 0)))(stacked, x, edge, u)
    expected = [jax.jit(run_native)(a, x[:, i], edge, u[i]) for i, a in enumerate(matrices)]
    assert_trees_close(actual, jax.tree.map(lambda *x: jnp.stack(x), *expected))


@pytest.mark.parametrize(("shape", "width"), [((0, 3), 2), ((3, 0), 2), ((3, 3), 0)])
def test_empty_arrays_give_zeros(shape, width):
    a = jaxops.COO([1.0], [0], [0], shape, [False])
    x, edge, u = (np.full((size, 2, width), np.nan) for size in (shape[1], 1, shape[0]))
    for result in jax.tree.leaves(jax.jit(run_native)(a, x, edge, u)):
        np.testing.assert_array_equal(result, 0)


def test_nan_and_ties_in_a_maximum():
    a = jaxops.COO([1.0] * 3, [0, 0, 0], [1, 0, 1], (2, 2))
    edge = jnp.array([[1.0, 1.0, -np.inf], [1.0, np.nan, -np.inf], [0.0, 2.0, -np.inf]])
    maxima, pull_back = jax.vjp(lambda edge: jaxops.gspmm(a, edge=edge, reduce="max"), edge)
    np.testing.assert_array_equal(maxima, [[1, np.nan, -np.inf], [0, 0, 0]])
    np.testing.assert_array_equal(pull_back(np.ones((2, 3)))[0], [[1, 0, 1], [0, 1, 0], [0, 0, 0]])


def test_softmax_ignores_removed_entries_and_the_cotangent_of_padding():
    a = jaxops.COO([1.0] * 4, [0, 0, 1, 0], [0, 1, 1, 0], (2, 2), [True, True, True, False])
    scores = jnp.array([[1e4, 0.0], [1e4, -np.inf], [-np.inf, 3.0], [np.nan, np.inf]])
    weights, pull_back = jax.vjp(lambda scores: jaxops.edge_softmax(a, scores), scores)
    np.testing.assert_array_equal(weights, [[0.5, 1], [0.5, 0], [0, 1], [0, 0]])
    (gradient,) = pull_back(jnp.array([[4.0, 1.0], [0.0, 2.0], [1.0, 1.0], [np.nan, np.nan]]))
    np.testing.assert_array_equal(gradient, [[1, 0], [-1, 0], [0, 0], [0, 0]])


CALLS = {
    "gspmm": lambda a, x, edge: jaxops.gspmm(a, x, edge),
    "max": lambda a, x, edge: jaxops.gspmm(a, x, edge, reduce="max"),
    "gsddmm": lambda a, x, edge: jaxops.gsddmm(a, x, x),
    "edge_softmax": lambda a, x, edge: jaxops.edge_softmax(a, edge),
}


@pytest.mark.parametrize("name", CALLS)
def test_invalid_indices_are_reported(name):
    a = jaxops.COO([1.0] * 3, [0, 1, 0], [0, 1, 0], (2, 2), [True, True, False])
    index, call = a._csr_index, jax.jit(CALLS[name])
    cases = [
        (index.indptr, [0, 9, 2], "indptr"),
        (index.indices, [0, -1, 0], "indices"),
        (index.value_indices, [0, 3, 2], "order|value_indices"),
        (index.guard, index.guard + 1, "guard|index leaves"),
    ]
    if name in ("gsddmm", "edge_softmax"):
        cases.append((index.value_indices, [0, 1, 3], "order|value_indices"))
    for leaf, values, message in cases:
        corrupted = replace_leaf_undetected(a, leaf, np.array(values, leaf.dtype))
        with raises_invalid_index(message):
            assert np.isnan(call(corrupted, np.ones((2, 4)), np.ones((3, 4)))).all()
