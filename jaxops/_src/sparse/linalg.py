"""Sparse × sparse products, norms, and the operator that Lineax takes."""

import math
from collections.abc import Iterable
from typing import Any

import jax
import jax.numpy as jnp

from jaxops._src.ops.common.dtypes import get_accumulation_dtype, get_native_dtype
from jaxops._src.sparse import products, structure
from jaxops._src.sparse.formats import AnyFormat
from jaxops._src.sparse.matrix import SparseMatrix, check_matrix
lazy from jaxops._src.sparse.lineax_operator import SparseLinearOperator


def spgemm(a: SparseMatrix, b: SparseMatrix, *, capacity: int | None = None) -> AnyFormat:
    """Multiplies two sparse matrices, as `a @ b` does.

    Memory grows with the operands and the result, and not with the number of multiplications.

    Args:
        a: The left factor.
        b: The right factor.
        capacity: The result's number of slots. It is needed if a pattern is traced, and otherwise
            defaults to the number of entries.

    Returns:
        A `CSC` if `a` is one, and otherwise a `CSR`, with sorted indices and no duplicates.

    Raises:
        TypeError: If a pattern is traced and there is no `capacity`.
        ValueError: If the shapes do not match, or a concrete result exceeds `capacity`.

    Examples:
        >>> A = jaxops.CSR.from_dense([[1.0, 2.0], [0.0, 3.0]])
        >>> jax.jit(lambda A: jaxops.spgemm(A, A, capacity=4))(A).todense().tolist()
        [[1.0, 8.0], [0.0, 9.0]]
    """
    check_matrix("jaxops.spgemm", a)
    check_matrix("jaxops.spgemm", b)
    return structure.multiply_sparse("jaxops.spgemm", a, b, capacity)


def norm(a: SparseMatrix, ord: float | str | None = None, axis: int | None = None) -> jax.Array:
    """Computes a matrix norm, or the vector norm of each row or column.

    Args:
        a: The matrix. Its duplicates are summed first.
        ord: For a matrix, `"fro"`, ±1 or ±inf. For vectors, any number from 0 up, or ±inf. The
            default is the root of the sum of squares.
        axis: The axis along which the vectors lie, or None for a matrix norm.

    Returns:
        A real scalar or vector. The norm of an empty vector has a zero gradient.

    Raises:
        ValueError: For any other `ord`.

    Examples:
        >>> jaxops.norm(jaxops.CSR.from_dense([[3.0, 4.0], [0.0, 0.0]]), axis=1).tolist()
        [5.0, 0.0]
    """
    check_matrix("jaxops.norm", a)
    dtype = products.get_inexact_dtype(a.dtype)
    magnitudes = abs(a.astype(get_accumulation_dtype(get_native_dtype(dtype))))
    return _compute_norm(magnitudes, ord, axis).astype(jnp.finfo(dtype).dtype)


def as_lineax_operator(a: SparseMatrix, tags: Any = ()) -> Any:
    """Wraps a matrix for the solvers of Lineax, which must be installed.

    Args:
        a: The matrix.
        tags: Lineax's tags for what is known of it, such as `lineax.positive_semidefinite_tag`.

    Returns:
        A `lineax.AbstractLinearOperator` with a transpose, a diagonal and gradients in `a.data`.

    Examples:
        >>> import lineax  # doctest: +SKIP
        >>> operator = jaxops.as_lineax_operator(2 * jaxops.eye_array(2))  # doctest: +SKIP
        >>> lineax.linear_solve(operator, jnp.ones(2)).value.tolist()  # doctest: +SKIP
        [0.5, 0.5]
    """
    check_matrix("jaxops.as_lineax_operator", a)
    return SparseLinearOperator(a, frozenset(tags if isinstance(tags, Iterable) else [tags]))


def _compute_norm(magnitudes: Any, order: Any, axis: int | None) -> jax.Array:
    if order is None or (order == "fro" and axis is None):
        order = 2
    elif axis is None and order in (1, -1, math.inf, -math.inf):
        sums = magnitudes.sum(0 if abs(order) == 1 else 1)
        return sums.max() if order > 0 else sums.min()
    elif axis is None or isinstance(order, str) or -math.inf < order < 0:
        expected = "'fro', 1, -1, inf or -inf" if axis is None else "a number from 0 up, or -inf"
        raise ValueError(f"jaxops.norm: expected ord to be {expected} for {axis=}, got {order!r}")
    if math.isinf(order):
        return magnitudes.max(axis) if order > 0 else magnitudes.min(axis)
    if order == 0:
        return magnitudes.count_nonzero(axis)
    sums = magnitudes._replace_data(magnitudes.data**order).sum(axis)
    return jnp.where(sums == 0, 0, jnp.where(sums == 0, 1, sums) ** (1 / order))
