"""The operands of a benchmark, and the check of its results."""

from collections.abc import Sequence

import numpy as np
from numpy.typing import ArrayLike
from scipy.sparse import csr_array, sparray

_MAX_CHECKED_SLOTS = 10_000


def to_float32_csr(matrix: sparray) -> csr_array:
    """Returns the real part, sorted, without duplicates and with int32 indices."""
    csr = csr_array(matrix.real, dtype=np.float32, copy=True)
    csr.sum_duplicates()
    indices, indptr = csr.indices.astype(np.int32), csr.indptr.astype(np.int32)
    return csr_array((csr.data, indices, indptr), shape=csr.shape)


class Workload:
    """A product `matrix @ x`, and the `cotangent` of its result."""

    def __init__(self, matrix: csr_array, width: int) -> None:
        rng = np.random.default_rng(width)
        self.matrix = matrix
        self.width = width
        self.x = rng.random((matrix.shape[1], width), np.float32) - 0.5
        self.cotangent = rng.random((matrix.shape[0], width), np.float32) - 0.5

    def check_results(self, results: Sequence[ArrayLike]) -> None:
        """Compares the product, and any gradients of the values and of `x`, with float64."""
        product, *gradients = map(np.asarray, results)
        _check_product("product", self.matrix, self.x, product)
        if not gradients:
            return
        values_gradient, x_gradient = gradients
        _check_product("gradient of x", self.matrix.T, self.cotangent, x_gradient)
        slots = np.arange(0, self.matrix.nnz, self.matrix.nnz // _MAX_CHECKED_SLOTS + 1)
        row = np.searchsorted(self.matrix.indptr, slots, side="right") - 1
        terms = self.cotangent[row].astype(np.float64) * self.x[self.matrix.indices[slots]]
        expected, magnitude = terms.sum(1), abs(terms).sum(1)
        _assert_close("gradient of the values", values_gradient[slots], expected, magnitude)


def _check_product(name: str, matrix: sparray, dense: np.ndarray, actual: np.ndarray) -> None:
    # One random linear combination tests all columns, at the cost of one.
    weights = np.random.default_rng(0).uniform(0.5, 1, dense.shape[1])

    def combine_columns(array: np.ndarray) -> np.ndarray:
        # With `@`, BLAS threads would still be spinning while the next call is timed.
        return np.einsum("ij,j->i", array.reshape(len(array), dense.shape[1]), weights)

    expected, magnitude = matrix @ combine_columns(dense), abs(matrix) @ combine_columns(abs(dense))
    _assert_close(name, combine_columns(actual), expected, magnitude)


def _assert_close(
    name: str, actual: np.ndarray, expected: np.ndarray, magnitude: np.ndarray
) -> None:
    # XLA flushes subnormal float32 values to zero.
    tolerance = 1e-4 * magnitude + 1e-30
    is_mismatch = np.isfinite(expected) & ~(abs(actual - expected) <= tolerance)
    if is_mismatch.any():
        raise AssertionError(
            f"the {name} differs from its float64 reference: "
            f"expected {expected[is_mismatch][0]}, got {actual[is_mismatch][0]}"
        )
