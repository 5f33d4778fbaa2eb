"""Python's and NumPy's defaults must not give a plausible answer that ignores the entries."""

import operator

import jax.numpy as jnp
import numpy as np
import pytest

import jaxops
from tests.support.devices import make_cpu_mesh
from tests.support.matrices import make_example_csr

CONVERSIONS = {
    "CSR": lambda a: a,
    "CSC": lambda a: a.T,
    "COO": lambda a: a.tocoo(),
    "static": lambda a: a.with_static_pattern(),
    "sharded": lambda a: jaxops.shard(a, make_cpu_mesh((2,)), "x"),
}


@pytest.fixture(params=CONVERSIONS)
def matrix(request):
    return CONVERSIONS[request.param](make_example_csr())


@pytest.mark.parametrize("compare", [operator.eq, operator.ne, operator.lt, operator.ge])
def test_comparisons_raise(matrix, compare):
    for other in (matrix, matrix.T, 0, 1.5, np.float32(0), np.eye(2), jnp.eye(2)):
        for operands in ((matrix, other), (other, matrix)):
            with pytest.raises(TypeError):
                compare(*operands)


def test_comparison_with_scipy_raises(matrix):
    with pytest.raises(TypeError, match="cannot be compared"):
        operator.eq(matrix, make_example_csr().to_scipy())


def test_unrelated_objects_are_unequal_and_a_matrix_is_a_key(matrix):
    assert matrix not in (None, "auto", ())
    assert {matrix: 1, matrix.T: 2}[matrix] == 1


def test_truth_value_raises(matrix):
    with pytest.raises(TypeError, match="no truth value"):
        bool(matrix)


@pytest.mark.parametrize(
    "function",
    [
        np.asarray,
        lambda a: np.array_equal(a, a),
        lambda a: np.array_equiv(np.eye(2), a),
        np.count_nonzero,
        np.linalg.norm,
        np.mean,
        np.transpose,
        lambda a: np.array([a, a]),
        lambda a: np.dot(a, np.ones(2)),
        lambda a: np.dot(np.ones(2), a),
        lambda a: np.kron(a, np.eye(2)),
        lambda a: np.where(a, 1, 0),
    ],
)
def test_numpy_functions_raise(matrix, function):
    with pytest.raises(TypeError, match="not converted to a dense array"):
        function(matrix)
