"""Random matrices, and their exact values in NumPy and SciPy."""

import dataclasses

import jax
import jax.numpy as jnp
import numpy as np
import scipy.sparse

import jaxops

LAYOUTS = ["CSR", "CSC", "COO"]
FLOATING_DTYPES = ["float16", "bfloat16", "float32", "float64", "complex64", "complex128"]
DTYPES = [*FLOATING_DTYPES, "int32", "int64"]


def make_example_csr(dtype="float32"):
    """[[1, 2], [0, 3]]"""
    return jaxops.CSR(np.array([1, 2, 3], dtype), [0, 1, 1], [0, 2, 3], (2, 2))


def to_float32(values):
    return jnp.array(values, jnp.float32)


def to_full_precision(array):
    """The values in float64, complex128 or int64."""
    array = np.asarray(array)
    return array.astype({"c": np.complex128, "i": np.int64}.get(array.dtype.kind, np.float64))


def make_random_array(rng, shape, dtype="float64"):
    dtype = jnp.dtype(dtype)
    if dtype.kind == "i":
        return rng.integers(-9, 10, shape).astype(dtype)
    values = rng.uniform(-1, 1, shape)
    return (values + 1j * rng.uniform(-1, 1, shape) if dtype.kind == "c" else values).astype(dtype)


@dataclasses.dataclass
class Example:
    """A matrix, and the coordinates of its slots as the test chose them."""

    matrix: jaxops.SparseMatrix
    row: np.ndarray
    col: np.ndarray
    entry_mask: np.ndarray

    def to_exact_scipy(self, transform=lambda values: values):
        """The matrix in SciPy, with duplicates kept apart."""
        values = transform(to_full_precision(np.asarray(self.matrix.data)[self.entry_mask]))
        return scipy.sparse.coo_array((values, (self.row, self.col)), self.matrix.shape)

    def to_dense(self, data=None):
        """A differentiable dense matrix with these values."""
        data = self.matrix.data if data is None else data
        zeros = jnp.zeros(self.matrix.shape, data.dtype)
        return zeros.at[self.row, self.col].add(data[np.flatnonzero(self.entry_mask)])

    def sample_product(self, u, v):
        """`u @ v.T` in each slot."""
        values = np.zeros(self.entry_mask.size, u.dtype)
        values[self.entry_mask] = np.einsum("ij,ij->i", u[self.row], v[self.col])
        return values


def make_example_from(
    rng, layout, shape, row, col, dtype="float64", index_dtype="int32", padding_count=0
):
    """Padding holds NaN and indices far out of range."""
    capacity = len(row) + padding_count
    data = make_random_array(rng, capacity, dtype)
    entry_mask = np.arange(capacity) < len(row)
    if layout == "COO":
        entry_mask = rng.permutation(entry_mask)
    else:
        order = np.argsort(row if layout == "CSR" else col, kind="stable")
        row, col = row[order], col[order]
    data[~entry_mask] = np.nan if jnp.issubdtype(data.dtype, jnp.inexact) else 99

    def pad_indices(indices):
        full = rng.choice([-7, 2**30], capacity).astype(index_dtype)
        full[entry_mask] = indices
        return full

    if layout == "COO":
        matrix = jaxops.COO(data, pad_indices(row), pad_indices(col), shape, entry_mask)
    else:
        major, minor, group_count = (
            (row, col, shape[0]) if layout == "CSR" else (col, row, shape[1])
        )
        indptr = np.searchsorted(major, np.arange(group_count + 1)).astype(index_dtype)
        matrix = getattr(jaxops, layout)(data, pad_indices(minor), indptr, shape)
    return Example(matrix, row, col, entry_mask)


def make_random_example(rng, layout="CSR", shape=(5, 7), nnz=14, padding_count=3, **types):
    """Has duplicates, unsorted indices, and rows and columns that are skewed or empty."""
    row, col = ((rng.random(nnz) ** 3 * size).astype(int) for size in shape)
    return make_example_from(rng, layout, shape, row, col, padding_count=padding_count, **types)


def replace_leaf_undetected(matrix, old_leaf, new_leaf):
    """Copies the other leaves, as a damaged checkpoint would, so only a kernel can notice."""
    return jax.tree.map(lambda leaf: np.array(new_leaf if leaf is old_leaf else leaf), matrix)
