"""Prints the voluntary context switches during 10,000 products of size 2, and then their result."""

import resource

import jax
import numpy as np

import jaxops


def get_context_switch_count():
    return resource.getrusage(resource.RUSAGE_SELF).ru_nvcsw


def main():
    a = jaxops.CSR.from_dense(np.float32([[1, 2], [0, 3]]))

    @jax.jit
    def iterate_product(x):
        return jax.lax.scan(lambda x, _: (a @ x / 3, None), x, length=10_000)[0]

    x = iterate_product(np.float32([0, 1])).block_until_ready()
    initial_count = get_context_switch_count()
    x = iterate_product(x).block_until_ready()
    print(get_context_switch_count() - initial_count, *x)


if __name__ == "__main__":
    main()
