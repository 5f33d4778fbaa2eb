"""Example matrices and a timer, for notebooks and benchmarks."""

from jaxops.bench import generators, timing

__all__ = ["generators", "timing"]
