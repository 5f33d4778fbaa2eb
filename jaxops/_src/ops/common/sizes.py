"""Comparisons of sizes, which `jax.export` may leave symbolic."""

import jax


def is_statically_less(size: int, bound: int) -> bool:
    """Returns `size < bound`, or False if the difference is symbolic."""
    difference = bound - size
    return not jax.export.is_symbolic_dim(difference) and difference > 0
