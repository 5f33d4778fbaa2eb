"""Prints the fraction of subnormals that a product preserves with flushing on, off and on again."""

import jax
import numpy as np
import scipy.sparse

import jaxops


def main():
    identity = jaxops.CSR.from_scipy(scipy.sparse.eye_array(200_000, dtype="float32"))
    x = np.full((200_000, 16), 1e-40, "float32")
    for flush_subnormals in (True, False, True):
        jax.config.update("jax_cpu_flush_subnormals", flush_subnormals)
        print(np.mean(np.asarray(identity @ x) == x))


if __name__ == "__main__":
    main()
