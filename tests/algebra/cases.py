"""Each operation, as a function of two jaxops matrices, two SciPy arrays and two dense arrays."""

from collections.abc import Callable
from typing import NamedTuple

import jax.numpy as jnp
import numpy as np
import scipy.sparse
import scipy.sparse.linalg

import jaxops

SHAPE = (5, 7)
DENSE = np.arange(1.0, 36).reshape(SHAPE) / 8
ROWS, COLUMNS = np.array([4, 0, -2]), np.array([6, 1, -7])
ROW_MASK = np.array([True, False, True, True, False])


class Case(NamedTuple):
    run_jaxops: Callable
    run_scipy: Callable
    run_dense: Callable


def make_case(function, run_dense=None):
    return Case(function, function, run_dense or function)


def make_module_case(function, run_dense):
    """`function(module, a, b)` takes `jaxops` or `scipy.sparse`."""
    return Case(
        lambda a, b: function(jaxops, a, b), lambda a, b: function(scipy.sparse, a, b), run_dense
    )


def make_norm_case(order, axis):
    return Case(
        lambda a, b: jaxops.norm(a, order, axis),
        lambda a, b: scipy.sparse.linalg.norm(a, order, axis),
        lambda a, b: jnp.linalg.norm(a + 1e-150, order, axis),
    )


def set_diagonal(a, values):
    a = a.tolil()
    a.setdiag(values)
    return a


def keep_matrix(a, b):
    return a


CASES = {
    "A + B": make_case(lambda a, b: a + b),
    "A - B": make_case(lambda a, b: a - b),
    "sum": make_case(lambda a, b: sum([a, b, 2 * a])),
    "dense - A": make_case(lambda a, b: DENSE - a),
    "A * B": make_case(lambda a, b: a * b),
    "A * row of B": make_case(lambda a, b: a * b[1:2]),
    "column of A * B": make_case(lambda a, b: a[:, :1] * b),
    "row of A * column of B": make_case(lambda a, b: a[:1] * b[:, :1]),
    "A + dense": make_case(lambda a, b: a + DENSE[:1]),
    "imag": make_case(lambda a, b: ((a + 2j * b) * 1j).imag),
    "A * dense": make_case(lambda a, b: a * DENSE),
    "row of A * column": make_case(lambda a, b: a[:1] * DENSE[:, :1]),
    "A / row": make_case(lambda a, b: a / DENSE[:1]),
    "maximum": make_case(lambda a, b: a.maximum(b), jnp.maximum),
    "minimum": make_case(lambda a, b: a.minimum(0.25), lambda a, b: jnp.minimum(a, 0.25)),
    "spgemm": Case(
        lambda a, b: jaxops.spgemm(a, b.T, capacity=27), lambda a, b: a @ b.T, lambda a, b: a @ b.T
    ),
    "abs": make_case(lambda a, b: abs(a)),
    "A ** 3": make_case(lambda a, b: a**3),
    "tanh": make_case(lambda a, b: a.tanh(), lambda a, b: jnp.tanh(a)),
    "mean": make_case(lambda a, b: a.mean(axis=0)),
    "max": make_case(lambda a, b: a.max(axis=1)),
    "min": make_case(lambda a, b: a.min()),
    "count_nonzero": Case(
        lambda a, b: a.count_nonzero(0).astype(float),
        lambda a, b: a.count_nonzero(0),
        lambda a, b: jnp.count_nonzero(a, 0).astype(float),
    ),
    "diagonal": make_case(lambda a, b: a.diagonal(3)),
    "trace": make_case(lambda a, b: a.trace(-1)),
    "Frobenius norm": make_norm_case("fro", None),
    "1-norm": make_norm_case(1, None),
    "row norms": make_norm_case(2, 1),
    "A[i, j]": make_case(lambda a, b: a[0, -7]),
    "A[rows, columns]": make_case(lambda a, b: a[ROWS, COLUMNS]),
    "A[i]": make_case(lambda a, b: a[0]),
    "A[slices]": make_case(lambda a, b: a[:4, 5::-2]),
    "A[rows]": make_case(lambda a, b: a[ROWS]),
    "A[:, columns]": make_case(lambda a, b: a[:, COLUMNS]),
    "A[mask]": make_case(lambda a, b: a[ROW_MASK]),
    "A[ix_]": make_case(lambda a, b: a[np.ix_(ROWS, COLUMNS)]),
    "take": Case(
        lambda a, b: a.take([0, 0, 2], 1, capacity=40),
        lambda a, b: a[:, [0, 0, 2]],
        lambda a, b: a[:, [0, 0, 2]],
    ),
    "sum_duplicates": Case(lambda a, b: a.sum_duplicates(), keep_matrix, keep_matrix),
    "sort_indices": Case(lambda a, b: a.sort_indices(), keep_matrix, keep_matrix),
    "tocsc": Case(lambda a, b: a.tocsc(), keep_matrix, keep_matrix),
    "with_mask": Case(
        lambda a, b: a.with_mask(a.row != a.col),
        lambda a, b: set_diagonal(a, 0),
        lambda a, b: a * (1 - np.eye(*SHAPE)),
    ),
    "with_diagonal": Case(
        lambda a, b: a.with_diagonal(b.sum(1)),
        lambda a, b: set_diagonal(a, b.sum(1)),
        lambda a, b: jnp.fill_diagonal(a, b.sum(1), inplace=False),
    ),
    "reshape": make_case(lambda a, b: a.reshape((7, 5), order="F")),
    "kron": make_module_case(lambda module, a, b: module.kron(a, b), jnp.kron),
    "block_diag": make_module_case(
        lambda module, a, b: module.block_diag([a, b]),
        lambda a, b: jnp.block([[a, 0 * DENSE], [0 * DENSE, b]]),
    ),
    "block_array": make_module_case(
        lambda module, a, b: module.block_array([[None, a], [b.T, None]]),
        lambda a, b: jnp.block([[np.zeros((5, 5)), a], [b.T, np.zeros((7, 7))]]),
    ),
    "hstack": make_module_case(
        lambda module, *blocks: module.hstack(blocks), lambda *x: jnp.hstack(x)
    ),
    "vstack": make_module_case(
        lambda module, *blocks: module.vstack(blocks), lambda *x: jnp.vstack(x)
    ),
    "triu": make_module_case(lambda module, a, b: module.triu(a, 1), lambda a, b: jnp.triu(a, 1)),
    "tril": make_module_case(lambda module, a, b: module.tril(a), lambda a, b: jnp.tril(a)),
}


def densify(result):
    """Returns a result of jaxops or of SciPy as a dense array."""
    return result.toarray() if hasattr(result, "toarray") else result
