"""Prints a digest of products whose plans scatter into partial results, or pack."""

import hashlib

import jax
import numpy as np
import scipy.sparse

import jaxops

rng = np.random.default_rng(0)
digest = hashlib.sha256()
for size, row_length, width in [(20_000, 50, 4), (1_000, 100, 30)]:
    nnz = size * row_length
    arrays = (
        rng.random(nnz, np.float32),
        rng.integers(0, size, nnz),
        np.arange(size + 1) * row_length,
    )
    matrix = jaxops.CSR.from_scipy(scipy.sparse.csr_array(arrays, shape=(size, size)))
    x = rng.random((size, width), np.float32)

    @jax.jit
    def compute_products(matrix, x):
        _, pullback = jax.vjp(lambda data, x: matrix.with_data(data) @ x, matrix.data, x)
        return matrix.T @ x, *pullback(x)

    products = compute_products(matrix, x)
    np.testing.assert_allclose(products[0], matrix.to_scipy().T @ x, rtol=1e-4)
    for product in products:
        digest.update(np.asarray(product).tobytes())
print(digest.hexdigest())
