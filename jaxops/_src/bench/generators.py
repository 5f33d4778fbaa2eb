"""Seeded float32 SciPy matrices with typical sparsity patterns."""

import numpy as np
import scipy.sparse
from scipy.sparse import csr_array


def power_law_graph(node_count: int, edge_count: int, seed: int = 0) -> csr_array:
    """Generates an undirected graph whose degrees follow a power law of exponent 2.5.

    Args:
        node_count: The number of rows and columns. The nodes are in random order.
        edge_count: The number of edges to draw, counting both directions. Duplicates are merged, so
            the result has somewhat fewer entries.
        seed: The seed of the pattern and the values.

    Returns:
        A float32 `scipy.sparse.csr_array` with a symmetric pattern and uniform values in [-1, 1].

    Examples:
        >>> from jaxops.bench import generators
        >>> graph = generators.power_law_graph(100, 1000)
        >>> graph.shape, graph.nnz <= 1000
        ((100, 100), True)
    """
    rng = np.random.default_rng(seed)
    weights = rng.permutation(np.arange(1, node_count + 1) ** (-1 / 1.5))
    endpoints = rng.choice(node_count, (2, edge_count // 2), p=weights / weights.sum())
    directed = csr_array(
        (np.ones(edge_count // 2), tuple(endpoints.astype(np.int32))),
        shape=(node_count, node_count),
    )
    return _assign_random_values(directed + directed.T, rng)


def stencil(side: int, seed: int = 0) -> csr_array:
    """Generates the matrix of a 27-point stencil on a cubic grid.

    Args:
        side: The number of grid points along each axis.
        seed: The seed of the values.

    Returns:
        A float32 `scipy.sparse.csr_array` with `side**3` rows and uniform values in [-1, 1].

    Examples:
        >>> from jaxops.bench import generators
        >>> matrix = generators.stencil(3)
        >>> matrix.shape, matrix.nnz
        ((27, 27), 343)
    """
    tridiagonal = scipy.sparse.diags_array([1.0] * 3, offsets=[-1, 0, 1], shape=(side, side))
    pattern = scipy.sparse.kron(
        tridiagonal, scipy.sparse.kron(tridiagonal, tridiagonal, "csr"), "csr"
    )
    return _assign_random_values(pattern, np.random.default_rng(seed))


def _assign_random_values(pattern: csr_array, rng: np.random.Generator) -> csr_array:
    pattern.sort_indices()
    values = rng.uniform(-1, 1, pattern.nnz).astype(np.float32)
    indices, indptr = pattern.indices.astype(np.int32), pattern.indptr.astype(np.int32)
    return csr_array((values, indices, indptr), shape=pattern.shape)
