"""Prints a digest of products and gradients for each matrix and width. Fails if repeats differ."""

import hashlib

import jax
import numpy as np

import jaxops
from jaxops.bench.generators import power_law_graph


def hash_products(a, width):
    rng = np.random.default_rng(0)
    x = rng.uniform(1, min(a.shape[0], 2), (a.shape[1], width)).astype("float32")

    def compute_loss(data, x):
        return ((a.with_data(data) @ x) ** 2).sum()

    @jax.jit
    def compute_products(x):
        return a @ x, x.T @ a.T, *jax.grad(compute_loss, (0, 1))(a.data, x)

    (result_bytes,) = {
        b"".join(np.asarray(result).tobytes() for result in compute_products(x))
        for _ in range(100 if width == 1 else 3)
    }
    return hashlib.sha256(result_bytes).hexdigest()


def main():
    # The sum of this row depends on the order of its terms.
    row = jaxops.CSR.from_dense(np.tile(np.float32([1e8, 1, -1e8, 1]), 4_096)[None])
    graph = jaxops.COO.from_scipy(power_law_graph(3_000, 200_000))
    for a in (row, row.T.tocsr().T, graph, graph.tocsr().T):
        for width in (1, 64, 200):
            print(hash_products(a, width))


if __name__ == "__main__":
    main()
