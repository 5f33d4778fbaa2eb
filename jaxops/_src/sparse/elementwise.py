"""The elementwise functions that map 0 to 0, and so keep a matrix sparse."""

from collections.abc import Callable
from typing import Any, Self

import jax
import jax.numpy as jnp
import numpy as np

from jaxops._src.sparse import inputs
from jaxops._src.sparse.arithmetic import map_merged_values
from jaxops._src.sparse.pytree import MatrixPytree


def _make_method[Matrix: MatrixPytree](name: str) -> Callable[[Matrix], Matrix]:
    def apply_function(self: Matrix) -> Matrix:
        return map_merged_values(self._qualify(name), getattr(jnp, name), self)

    apply_function.__name__ = apply_function.__qualname__ = name
    apply_function.__doc__ = f"""Applies `jnp.{name}` to each element, after summing duplicates.

    Returns:
        A matrix of the same format, with sorted indices.

    Examples:
        >>> A = jaxops.CSR.from_dense([[0.25, 0.0]])
        >>> bool(jnp.allclose(A.{name}().todense(), jnp.{name}(A.todense())))
        True
    """
    return apply_function


class ElementwiseMethods(MatrixPytree):
    __slots__ = ()

    arcsin = _make_method("arcsin")
    arcsinh = _make_method("arcsinh")
    arctan = _make_method("arctan")
    arctanh = _make_method("arctanh")
    ceil = _make_method("ceil")
    deg2rad = _make_method("deg2rad")
    expm1 = _make_method("expm1")
    floor = _make_method("floor")
    log1p = _make_method("log1p")
    rad2deg = _make_method("rad2deg")
    rint = _make_method("rint")
    sign = _make_method("sign")
    sin = _make_method("sin")
    sinh = _make_method("sinh")
    sqrt = _make_method("sqrt")
    tan = _make_method("tan")
    tanh = _make_method("tanh")
    trunc = _make_method("trunc")
    __abs__ = _make_method("abs")

    conjugate = MatrixPytree.conj

    @property
    def real(self) -> Self:
        """The real parts, on the same pattern."""
        return self._replace_data(self.data.real)

    @property
    def imag(self) -> Self:
        """The imaginary parts, on the same pattern."""
        return self._replace_data(self.data.imag)

    def power(self, exponent: Any) -> Self:
        """Raises each element to a power, after summing duplicates. `A ** exponent` does the same.

        Args:
            exponent: A positive constant.

        Returns:
            A matrix of the same format, with sorted indices.

        Raises:
            ValueError: For any other `exponent`, which would not map absent entries to 0.

        Examples:
            >>> jaxops.COO([1.0, 2.0], [0, 0], [0, 0], (1, 1)).power(2).data.tolist()
            [9.0]
        """
        name = self._qualify("power")
        is_scalar = isinstance(exponent, int | float | np.number | np.ndarray | jax.Array)
        is_constant = is_scalar and inputs.is_concrete(exponent) and np.ndim(exponent) == 0
        if (
            not is_constant
            or np.iscomplexobj(exponent)
            or not (value := np.asarray(exponent).item()) > 0
        ):
            raise ValueError(
                f"{name}: expected a positive constant exponent, got {exponent!r}. For the stored "
                "entries alone, use A.with_data(A.data ** exponent)."
            )
        return map_merged_values(name, lambda values: values**value, self)

    __pow__ = power
