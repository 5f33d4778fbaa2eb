"""The products that users call by name."""

from collections.abc import Sequence

import jax
import numpy as np
from jax.typing import ArrayLike, DTypeLike

from jaxops._src.library.signature import format_array_type
from jaxops._src.sparse import products
from jaxops._src.sparse.formats import COO
from jaxops._src.sparse.inputs import as_array, as_dense_operand, is_concrete, narrow_integers
from jaxops._src.sparse.matrix import SparseMatrix, check_matrix


def spmm(
    a: SparseMatrix,
    b: ArrayLike,
    *,
    adjoint_a: bool = False,
    adjoint_b: bool = False,
    reduce: str = "sum",
    preferred_element_type: DTypeLike | None = None,
) -> jax.Array:
    """Multiplies a sparse matrix by a dense array.

    Args:
        a: The sparse matrix.
        b: A vector, a matrix or a batch of matrices, as in `jnp.matmul`.
        adjoint_a: Whether to use the conjugate transpose of `a`.
        adjoint_b: Whether to use the conjugate transpose of `b`.
        reduce: How a row's terms combine: `"sum"`, `"mean"`, `"max"` or `"min"`. Each stored
            entry counts on its own, and an empty row gives 0.
        preferred_element_type: The result's dtype, by default the operands' promoted one. With
            float32, half-precision operands give an unrounded sum.

    Returns:
        A dense array of the rank of `b`.

    Raises:
        ValueError: If the shapes do not match, or `reduce` is unknown.
        TypeError: If `preferred_element_type` cannot hold the operands, or `reduce` cannot order
            them.

    Examples:
        >>> A = jaxops.CSR.from_dense([[1.0, 2.0], [0.0, 3.0]])
        >>> jaxops.spmm(A, jnp.ones(2), reduce="max").tolist()
        [2.0, 3.0]
    """
    name = "jaxops.spmm"
    check_matrix(name, a)
    if reduce not in products.REDUCTIONS:
        raise ValueError(f"{name}: reduce must be one of {[*products.REDUCTIONS]}, got {reduce!r}")
    dtype = None if preferred_element_type is None else np.dtype(preferred_element_type)
    b = as_dense_operand(name, b)
    return products.spmm(a, b, bool(adjoint_a), bool(adjoint_b), reduce, dtype)


def sparse_tensor_dense_matmul(
    a_indices: ArrayLike,
    a_values: ArrayLike,
    a_shape: Sequence[int],
    b: ArrayLike,
    adjoint_a: bool = False,
    adjoint_b: bool = False,
) -> jax.Array:
    """Computes `spmm` with TensorFlow's signature. To reuse a pattern, build a `COO` instead.

    Args:
        a_indices: The row and the column of each entry, with shape `(nnz, 2)`.
        a_values: One value for each entry.
        a_shape: `(row_count, column_count)`, as constants.
        b: A dense matrix.
        adjoint_a: Whether to use the conjugate transpose of the sparse matrix.
        adjoint_b: Whether to use the conjugate transpose of `b`.

    Returns:
        A dense matrix.

    Raises:
        ValueError: If the shapes do not match, or a concrete index is out of range.

    Examples:
        >>> jaxops.sparse_tensor_dense_matmul([[0, 1]], [2.0], (1, 2), jnp.eye(2)).tolist()
        [[0.0, 2.0]]
    """
    name = "jaxops.sparse_tensor_dense_matmul"
    indices, b = as_array(a_indices), as_array(b)
    if indices.shape[1:] != (2,) or b.ndim != 2:
        raise ValueError(
            f"{name}: expected a_indices of shape (nnz, 2) and a matrix b, got "
            f"{format_array_type(indices)} and {format_array_type(b)}"
        )
    row, col = (np.asarray(indices) if is_concrete(indices) else indices).T
    return spmm(COO(a_values, row, col, a_shape), b, adjoint_a=adjoint_a, adjoint_b=adjoint_b)


def sddmm[Matrix: SparseMatrix](a: Matrix, u: ArrayLike, v: ArrayLike) -> Matrix:
    """Computes `u @ v.T` at the entries of a sparse matrix. Nothing is conjugated.

    Args:
        a: The pattern. Its values are not read.
        u: An array of shape `(row_count, width)` or `(row_count,)`.
        v: An array of shape `(column_count, width)` or `(column_count,)`.

    Returns:
        A matrix with the pattern of `a`, `data[e] = u[row[e]] · v[col[e]]`, and zeros for padding.

    Raises:
        ValueError: If the shapes do not match.

    Examples:
        >>> A = jaxops.CSR.from_dense([[1.0, 1.0], [0.0, 1.0]])
        >>> jaxops.sddmm(A, jnp.array([1.0, 10.0]), jnp.array([2.0, 3.0])).data.tolist()
        [2.0, 3.0, 30.0]
    """
    name = "jaxops.sddmm"
    check_matrix(name, a)
    return a._replace_data(products.sddmm(a, as_dense_operand(name, u), as_dense_operand(name, v)))


def addmm(
    c: ArrayLike, a: SparseMatrix, b: ArrayLike, *, alpha: ArrayLike = 1, beta: ArrayLike = 1
) -> jax.Array:
    """Computes `beta * c + alpha * (a @ b)`.

    Under `jit` the result takes over the buffer of `c`, with no temporary, if `c` is donated, is a
    loop's carry, or is read from a ref that the result is written back to. Otherwise `c` is copied.

    Args:
        c: A dense array that broadcasts to the product.
        a: The sparse matrix.
        b: A vector, a matrix or a batch of matrices, as in `jnp.matmul`.
        alpha: A scalar.
        beta: A scalar. If it is 0, NaN in `c` is ignored.

    Returns:
        A dense array of the product's shape.

    Raises:
        ValueError: If the shapes do not match.

    Examples:
        >>> A = jaxops.CSR.from_dense([[1.0, 2.0], [0.0, 3.0]])
        >>> jaxops.addmm(jnp.array([10.0, 20.0]), A, jnp.ones(2), alpha=2).tolist()
        [16.0, 26.0]
    """
    name = "jaxops.addmm"
    check_matrix(name, a)
    c, b = as_dense_operand(name, c), as_dense_operand(name, b)
    alpha, beta = (narrow_integers(name, x) for x in (alpha, beta))
    return products.addmm(c, a, b, alpha, beta)
