"""Every operation agrees with SciPy, and its gradients with dense JAX.

The operands have duplicates, unsorted indices, empty rows, and padding that holds NaN. Each case
runs on one format by default, and on the other two among the slow tests.
"""

import contextlib

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import scipy.sparse
from numpy.testing import assert_allclose

import jaxops
from jaxops.library import exclude
from tests.algebra.cases import CASES, SHAPE, densify
from tests.support.matrices import LAYOUTS, make_random_example

pytestmark = pytest.mark.usefixtures("standard_promotion")

SEEDS = range(12)


def parametrize_cases(rotation):
    cases = [
        pytest.param(name, layout, marks=[pytest.mark.slow] * ((i + j + rotation) % 3 != 0))
        for i, name in enumerate(CASES)
        for j, layout in enumerate(LAYOUTS)
    ]
    return pytest.mark.parametrize(("name", "layout"), cases)


def make_operands(seed, layout):
    """The second has another format. Their nnz varies with `seed`, but not their capacity."""
    rng = np.random.default_rng(seed)
    layouts = layout, LAYOUTS[LAYOUTS.index(layout) - 1]
    counts = (16, 14) if seed == 0 else rng.integers(0, 19, 2)
    return [
        make_random_example(rng, name, SHAPE, count, 18 - count)
        for name, count in zip(layouts, counts, strict=True)
    ]


def compute_with_gradients(function, *arrays):
    result, pullback = jax.vjp(function, *arrays)
    return result, pullback(jnp.cos(np.arange(float(result.size))).reshape(result.shape))


def run_in_jaxops(case, a, b, a_data, b_data):
    def run(a_data, b_data):
        return densify(case.run_jaxops(a.with_data(a_data), b.with_data(b_data)))

    return compute_with_gradients(run, a_data, b_data)


def assert_matches(case, examples, result, gradients=None):
    operands = [example.to_exact_scipy().tocsr() for example in examples]
    assert_allclose(result, densify(case.run_scipy(*operands)), atol=1e-13, equal_nan=False)
    if gradients is None:
        return
    _, dense_gradients = compute_with_gradients(case.run_dense, *(x.toarray() for x in operands))
    for example, actual, dense in zip(examples, gradients, dense_gradients, strict=True):
        expected = np.zeros(example.entry_mask.size)
        expected[example.entry_mask] = np.asarray(dense)[example.row, example.col]
        assert_allclose(actual, expected, atol=1e-13, equal_nan=False)


@parametrize_cases(rotation=0)
def test_traced_patterns_under_vmap(name, layout):
    examples = [make_operands(seed, layout) for seed in SEEDS]
    matrices = [[example.matrix for example in pair] for pair in examples]
    a, b = jax.tree.map(lambda *leaves: np.stack(leaves), *matrices)
    run = jax.jit(jax.vmap(lambda a, b: run_in_jaxops(CASES[name], a, b, a.data, b.data)))
    results, gradients = jax.device_get(run(a, b))
    for seed, pair in enumerate(examples):
        assert_matches(CASES[name], pair, results[seed], [x[seed] for x in gradients])


@parametrize_cases(rotation=1)
def test_concrete_patterns_under_jit(name, layout):
    a, b = examples = make_operands(list(CASES).index(name), layout)
    run = jax.jit(lambda *data: run_in_jaxops(CASES[name], a.matrix, b.matrix, *data))
    assert_matches(CASES[name], examples, *run(a.matrix.data, b.matrix.data))


@parametrize_cases(rotation=2)
def test_eager_call(name, layout):
    a, b = examples = make_operands(0, layout)
    assert_matches(CASES[name], examples, densify(CASES[name].run_jaxops(a.matrix, b.matrix)))


@pytest.mark.parametrize("name", ["A + B", "spgemm", "take"])
@pytest.mark.parametrize("layout", ["CSR", "COO"])
def test_reference_with_traced_patterns(name, layout):
    run = jax.jit(lambda a, b: run_in_jaxops(CASES[name], a, b, a.data, b.data))
    for seed in SEEDS:
        a, b = examples = make_operands(seed, layout)
        with exclude("CPU", "CUDA"):
            results = run(a.matrix, b.matrix)
        assert_matches(CASES[name], examples, *results)


@pytest.mark.parametrize(("layout", "shape"), [("CSR", (0, 3)), ("COO", (3, 0)), ("CSC", (2, 3))])
@pytest.mark.parametrize("mode", ["eager", "jit", "reference"])
def test_empty_matrices(layout, shape, mode):
    def compute_all(module, multiply, a):
        stacks = module.hstack([a, a]), module.kron(a, a), module.triu(a)
        return a + a.tocoo(), a * a, abs(a), a[::2, ::2], multiply(a.T, a), a.diagonal(1), *stacks

    def run(a):
        return compute_all(jaxops, lambda a, b: jaxops.spgemm(a, b, capacity=0), a)

    source = scipy.sparse.csr_array(shape)
    with exclude("CPU", "CUDA") if mode == "reference" else contextlib.nullcontext():
        results = (run if mode == "eager" else jax.jit(run))(
            getattr(jaxops, layout).from_scipy(source)
        )
    expected_results = compute_all(scipy.sparse, lambda a, b: a @ b, source)
    for actual, expected in zip(results, expected_results, strict=True):
        assert actual.shape == expected.shape
        assert not densify(actual.to_scipy() if hasattr(actual, "to_scipy") else actual).any()
