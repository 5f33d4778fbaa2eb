"""The operations that are benchmarked, and the minimum cost of each.

An implementation supports an operation if it has the method `prepare_<name>`, which takes a
`Workload` and returns a `Call`. All implementations give the same result in the same layout.
"""

from typing import NamedTuple

import numpy as np
from scipy.sparse import coo_array, csr_array

from jaxops._src.bench.workload import Workload

BATCH_SIZE = 4


class Operation(NamedTuple):
    label: str
    entry_array_count: int = 2  # Arrays of `nnz` elements that are read or written.
    dense_pair_count: float = 1  # Pairs of arrays with `shape[0]` and `shape[1]` rows.
    product_count: int = 1
    element_bytes: int = 4

    def estimate_cost(self, matrix: csr_array, width: int) -> tuple[float, float]:
        """Returns the distinct bytes, and the multiply-adds in units of float32."""
        entry_bytes = 4 + (self.entry_array_count - 1) * self.element_bytes
        sparse_bytes = 4 * matrix.shape[0] + matrix.nnz * entry_bytes
        dense_bytes = self.dense_pair_count * sum(matrix.shape) * width * self.element_bytes
        return sparse_bytes + dense_bytes, self.product_count * matrix.nnz * width


OPERATIONS = {
    "forward": Operation("A @ x"),
    "eager": Operation("A @ x, eager"),
    "gradient": Operation(
        "with both gradients", entry_array_count=3, dense_pair_count=2, product_count=3
    ),
    "transposed": Operation("A.T @ x"),
    "adjoint_a": Operation("adjoint_a"),
    "adjoint_b": Operation("adjoint_b"),
    "from_left": Operation("x @ A"),
    "transposed_from_left": Operation("x @ A.T"),
    "unsorted": Operation("unsorted COO @ x", entry_array_count=3),
    "sddmm": Operation("sddmm"),
    "addmm": Operation("addmm", dense_pair_count=1.5),
    "mean": Operation("mean"),
    "max": Operation("max"),
    "min": Operation("min"),
    "max_gradient": Operation("max, with the gradient of x", dense_pair_count=2),
    "softmax": Operation("softmax", dense_pair_count=0, product_count=0),
    "attention": Operation("attention", entry_array_count=1, dense_pair_count=2, product_count=2),
    "mapped_operand": Operation(
        "vmap over x", dense_pair_count=BATCH_SIZE, product_count=BATCH_SIZE
    ),
    "mapped_values": Operation(
        "vmap over values", 1 + BATCH_SIZE, (1 + BATCH_SIZE) / 2, BATCH_SIZE
    ),
    "mapped_matrix": Operation("vmap over matrices", 2 * BATCH_SIZE, BATCH_SIZE, BATCH_SIZE),
    "bfloat16": Operation("bfloat16", element_bytes=2),
    "float64": Operation("float64", product_count=2, element_bytes=8),
    "complex64": Operation("complex64", product_count=4, element_bytes=8),
}


def shuffle_entries(matrix: csr_array) -> coo_array:
    """Returns the entries of `matrix` in random order."""
    coo = matrix.tocoo()
    permutation = np.random.default_rng(0).permutation(coo.nnz)
    coordinates = coo.row[permutation], coo.col[permutation]
    return coo_array((coo.data[permutation], coordinates), shape=coo.shape)


def make_batch(array: np.ndarray) -> np.ndarray:
    """Stacks `BATCH_SIZE` different multiples of `array`."""
    return np.multiply.outer(np.arange(1, BATCH_SIZE + 1, dtype=array.dtype), array)


def cast_operands(workload: Workload, dtype: str) -> tuple[csr_array, np.ndarray]:
    """Returns the matrix and `x` in float64 or complex64."""
    factor = np.array(1 + 2j if dtype == "complex64" else 1, dtype)
    return workload.matrix * factor, workload.x * factor
