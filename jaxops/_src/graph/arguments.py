"""Checks of arguments that several functions of this package take."""

import jax
import jax.numpy as jnp

from jaxops._src.ops.common.dtypes import DType
from jaxops._src.sparse import products


def check_choice(name: str, parameter: str, value: object, choices: tuple[str, ...]) -> None:
    if not isinstance(value, str) or value not in choices:
        raise ValueError(f"{name}: expected {parameter} in {choices}, got {value!r}")


def get_real_dtype(name: str, *operands: jax.Array | None) -> DType:
    """Returns the floating-point dtype of a result, or raises TypeError for complex `operands`."""
    dtype = jnp.result_type(*(x for x in operands if x is not None))
    if jnp.issubdtype(dtype, jnp.complexfloating):
        raise TypeError(f"{name}: expected real values, got {dtype}")
    return products.get_inexact_dtype(dtype)
