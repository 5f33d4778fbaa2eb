"""SciPy's names, its constructors, and the solvers of other libraries."""

import re
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import scipy.sparse
import scipy.sparse.linalg
from jax.experimental.sparse.linalg import spsolve
from numpy.testing import assert_allclose, assert_array_equal

import jaxops
from tests.algebra.cases import densify
from tests.support.matrices import make_example_csr

pytestmark = pytest.mark.usefixtures("standard_promotion")

SCIPY_MEMBERS = {name for name in dir(scipy.sparse.csr_array((1, 1))) if not name.startswith("_")}
ARGUMENTS = {
    "asformat": ["coo"],
    "astype": ["float32"],
    "dot": [np.ones(3)],
    "maximum": [0],
    "minimum": [0],
    "multiply": [2],
    "power": [2],
    "reshape": [(3, 2)],
}
MUTATING_MEMBERS = {"sort_indices", "sum_duplicates"}


def list_replaced_members():
    page = (Path(__file__).parents[2] / "docs/algebra.md").read_text()
    rows = page.partition("## Members with a replacement")[2].partition("\n## ")[0].splitlines()
    cells = " ".join(row.split("|")[1] for row in rows if row.startswith("| `"))
    return set(re.findall(r"`(\w+)`", cells))


def test_every_member_of_scipy_agrees_or_has_a_documented_replacement():
    source = scipy.sparse.csr_array([[0.5, 0, 0.25], [0, 0.75, 0]])
    a, members = jaxops.CSR.from_scipy(source), SCIPY_MEMBERS - list_replaced_members()
    assert len(members) >= 55
    for name in members:
        actual, expected = getattr(a, name), getattr(source, name)
        if callable(expected):
            actual, expected = (method(*ARGUMENTS.get(name, [])) for method in (actual, expected))
        expected = source if name in MUTATING_MEMBERS else expected
        if name in ("dtype", "format"):
            assert actual == expected
        else:
            assert_allclose(densify(actual), densify(expected), err_msg=name)


@pytest.mark.parametrize(
    "construct",
    [
        lambda module: module.eye_array(3, 5, k=3, format="csc"),
        lambda module: module.eye_array(2, dtype="int32", format="coo"),
        lambda module: module.diags_array([1.0, 2.0], offsets=-1, format="csr"),
        lambda module: module.diags_array([[1.0, 2], [3.0]], offsets=[1, -1], format="csr"),
        lambda module: module.diags_array([1.0, -2], offsets=[2, 0], shape=(3, 4), format="csr"),
        lambda module: module.block_diag([module.eye_array(2), np.ones((1, 3))], format="csr"),
    ],
)
def test_constructors(construct):
    actual, expected = construct(jaxops), construct(scipy.sparse)
    assert actual.format == expected.format
    assert_array_equal(actual.toarray(), expected.toarray(), strict=True)


def test_diagonals_and_dense_blocks_are_differentiable():
    def compute_sum(diagonal, block):
        return jaxops.kron(jaxops.diags_array(diagonal), block).sum()

    gradients = jax.jit(jax.grad(compute_sum, (0, 1)))(jnp.array([1.0, 2]), jnp.array([[0.0, 4]]))
    assert [gradient.tolist() for gradient in gradients] == [[4, 4], [[3, 3]]]


@pytest.mark.parametrize("shape", [(6, 8), (2, 20)])
def test_random_array_has_distinct_uniform_positions(shape):
    keys = jax.random.split(jax.random.key(0), 2000)
    sample = jax.vmap(lambda key: jaxops.random_array(key, shape, density=0.25).todense() != 0)
    is_stored = np.asarray(jax.jit(sample)(keys)).reshape(len(keys), -1)
    size = is_stored.shape[1]
    assert_array_equal(is_stored.sum(1), size // 4)
    assert_allclose(is_stored.mean(0), 0.25, atol=0.04)
    pair_frequencies = (is_stored.T.astype(float) @ is_stored / len(keys))[np.triu_indices(size, 1)]
    assert_allclose(pair_frequencies, 0.25 * (size / 4 - 1) / (size - 1), atol=0.025)


def test_random_array_of_a_huge_shape():
    a = jaxops.random_array(jax.random.key(0), (10**5, 10**5), density=1e-8, format="csr")
    assert a.sum_duplicates().nnz == 100


SYMMETRIC = np.array([[2.0, 1, 0], [1, 2, 0], [0, 0, 1]])


def test_scipy_solvers_take_a_matrix():
    a, b = jaxops.CSR.from_dense(SYMMETRIC), np.array([3.0, 3, 1])
    assert_allclose(scipy.sparse.linalg.eigsh(a, k=1)[0], [3])
    assert_allclose(scipy.sparse.linalg.svds(a[:, :2], k=1, rng=0)[1], [3])
    for solve in (scipy.sparse.linalg.cg, scipy.sparse.linalg.gmres, scipy.sparse.linalg.lsqr):
        assert_allclose(solve(a, b)[0], 1)


@pytest.mark.cpu_kernels
def test_merged_csr_feeds_jax_spsolve():
    half = jaxops.COO.from_dense(SYMMETRIC / 2)
    a = half + half.T.tocsr()
    assert_allclose(spsolve(a.data, a.indices, a.indptr, jnp.array([3.0, 3, 1])), 1)


@pytest.mark.filterwarnings("ignore::DeprecationWarning")
def test_lineax_operator():
    lineax = pytest.importorskip("lineax")
    a, b = make_example_csr("float64"), jnp.array([1.0, 2])
    operator = jaxops.as_lineax_operator(a, lineax.upper_triangular_tag)
    assert lineax.is_lower_triangular(operator.T)
    assert lineax.diagonal(operator).tolist() == [1, 3]
    assert operator.T.mv(b).tolist() == [1, 8]

    def solve(data):
        solver = lineax.GMRES(rtol=1e-12, atol=1e-12)
        return lineax.linear_solve(jaxops.as_lineax_operator(a.with_data(data)), b, solver).value

    expected = jax.jacrev(lambda data: jnp.linalg.solve(a.with_data(data).todense(), b))(a.data)
    assert_allclose(jax.jacrev(solve)(a.data), expected, atol=1e-10)
