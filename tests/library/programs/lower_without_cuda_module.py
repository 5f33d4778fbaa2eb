"""Lowers two operators for CUDA in a process that cannot import the CUDA module."""

import sys
import warnings

import jax


def main():
    sys.modules["_jaxops_cuda"] = None
    import jaxops
    from jaxops._src import cli

    warnings.simplefilter("always")
    a = jaxops.COO([1.0], [0], [0], (1, 1))
    for function in (lambda a, x: a @ x, lambda a, x: jaxops.sddmm(a, x, x)):
        traced = jax.jit(function).trace(a, a.data)
        assert "@jaxops" not in traced.lower(lowering_platforms=("cuda",)).as_text()
    cli.main(["info"])


if __name__ == "__main__":
    main()
