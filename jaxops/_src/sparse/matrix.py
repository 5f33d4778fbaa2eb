"""What every matrix has, on one device or on many: products, reductions and arithmetic."""

import abc
from typing import Any, NoReturn, Self, overload

import jax
import numpy as np
from jax.typing import ArrayLike
from scipy.sparse import issparse

from jaxops._src.sparse import derived, inputs, products, structure
from jaxops._src.sparse.arithmetic import ArithmeticMethods
from jaxops._src.sparse.conversions import ConversionMethods
from jaxops._src.sparse.elementwise import ElementwiseMethods
from jaxops._src.sparse.entry import is_eager
from jaxops._src.sparse.indexing import IndexingMethods
from jaxops._src.sparse.inputs import as_dense_operand
from jaxops._src.sparse.reductions import ReductionMethods


class SparseMatrix(
    ArithmeticMethods, ConversionMethods, ElementwiseMethods, IndexingMethods, ReductionMethods
):
    """The base class of every matrix: an immutable pytree with a fixed number of slots.

    A slot holds one value, and is either an entry or padding. Duplicate entries add up, and padding
    never touches a result, whatever it holds. The index arrays are leaves, so a new pattern of the
    same size does not recompile.

    `A @ x` and `x @ A` multiply by a dense array as `jnp.matmul` does. `+`, `-`, `*`, `/`, `**`,
    `abs`, `A @ B` and indexing are those of SciPy's sparse arrays.
    `==`, `!=`, `bool(A)` and `np.asarray(A)` raise `TypeError`.

    Examples:
        >>> A = jaxops.CSR.from_dense([[1.0, 2.0], [0.0, 3.0]])
        >>> isinstance(A, jaxops.SparseMatrix)
        True
        >>> (2 * A @ jnp.ones(2)).tolist()
        [6.0, 6.0]
    """

    __slots__ = ()

    # Makes NumPy defer to __rmatmul__ and __rmul__.
    __array_ufunc__ = None
    ndim = 2

    @property
    @abc.abstractmethod
    def capacity(self) -> int:
        """The number of slots."""

    @property
    @abc.abstractmethod
    def nnz(self) -> int | jax.Array:
        """The number of entries: an int where it is concrete, and an array where it is traced."""

    @property
    def size(self) -> int | jax.Array:
        """The same as `nnz`, as in SciPy."""
        return self.nnz

    @property
    @abc.abstractmethod
    def T(self) -> SparseMatrix:
        """The transpose, without conjugation. It shares every array."""

    def with_data(self, values: ArrayLike) -> Self:
        """Replaces the values. Nothing is rebuilt.

        Args:
            values: One value for each slot, in the order of `data`.

        Returns:
            A matrix with the same pattern.

        Raises:
            ValueError: If `values` is not a vector of length `capacity`.

        Examples:
            >>> A = jaxops.CSR.from_dense([[1.0, 0.0], [0.0, 1.0]])
            >>> A.with_data([2.0, 3.0]).todense().tolist()
            [[2.0, 0.0], [0.0, 3.0]]
        """
        name = self._qualify("with_data")
        return self._replace_data(inputs.to_values(name, values, self.capacity))

    def scale(self, rows: ArrayLike | None = None, cols: ArrayLike | None = None) -> Self:
        """Computes `diag(rows) @ A @ diag(cols)`.

        Args:
            rows: One factor for each row, or None for ones.
            cols: One factor for each column, or None for ones.

        Returns:
            A matrix with the same pattern.

        Raises:
            ValueError: If a factor has the wrong length.

        Examples:
            >>> jaxops.CSR.from_dense([[1.0, 2.0], [0.0, 3.0]]).scale([10.0, 1.0]).data.tolist()
            [10.0, 20.0, 3.0]
        """
        name = self._qualify("scale")

        def to_factors(parameter: str, factors: ArrayLike | None, length: int) -> jax.Array:
            factors = np.ones(length, bool) if factors is None else factors
            vector = inputs.as_vector(name, parameter, factors, np.number, length)
            return inputs.to_numbers(name, vector)

        factors = to_factors("rows", rows, self.shape[0]), to_factors("cols", cols, self.shape[1])
        self._check_unbatched(name)
        return self._replace_data(derived.scale_data(self, *factors))

    def dot(self, other: Any) -> Any:
        """Computes `A @ other`, or for a scalar, `A * other`.

        Args:
            other: A dense array, a matrix or a scalar.

        Returns:
            A dense array if `other` is one, and otherwise a matrix.

        Examples:
            >>> jaxops.CSR.from_dense([[1.0, 2.0]]).dot(jnp.ones(2)).tolist()
            [3.0]
        """
        is_scalar = not isinstance(other, SparseMatrix) and inputs.as_array(other).ndim == 0
        return self * other if is_scalar else self @ other

    def matvec(self, x: ArrayLike) -> Any:
        """Computes `A @ x`. With it, SciPy's solvers take the matrix.

        Args:
            x: A dense vector or matrix.

        Returns:
            A dense array. For a NumPy `x` it is a NumPy array, which a solver may write to.

        Examples:
            >>> jaxops.CSR.from_dense([[1.0, 2.0]]).matvec(np.ones(2))
            array([3.], dtype=float32)
        """
        result = self @ x
        return np.array(result) if isinstance(x, np.ndarray) and is_eager() else result

    def rmatvec(self, x: ArrayLike) -> Any:
        """Multiplies by the conjugate transpose.

        Args:
            x: A dense vector or matrix.

        Returns:
            `A.conj().T.matvec(x)`.

        Examples:
            >>> jaxops.CSR.from_dense([[1.0, 2.0]]).rmatvec(jnp.ones(1)).tolist()
            [1.0, 2.0]
        """
        return self.conj().T.matvec(x)

    rmatmat = rmatvec

    def setdiag(self, *args: object, **kwargs: object) -> NoReturn:
        """Stands in for SciPy's method, which mutates. Use `with_diagonal`.

        Args:
            *args: Ignored.
            **kwargs: Ignored.

        Raises:
            TypeError: Always.

        Examples:
            >>> jaxops.eye_array(2).setdiag(0)
            Traceback (most recent call last):
            TypeError: a jaxops matrix is immutable. Use A = A.with_diagonal(values).
        """
        raise TypeError("a jaxops matrix is immutable. Use A = A.with_diagonal(values).")

    def eliminate_zeros(self) -> NoReturn:
        """Stands in for SciPy's method, which mutates. Use `with_mask`.

        Raises:
            TypeError: Always.

        Examples:
            >>> jaxops.eye_array(2).eliminate_zeros()
            Traceback (most recent call last):
            TypeError: a jaxops matrix is immutable. Use A = A.with_mask(A.data != 0).
        """
        raise TypeError("a jaxops matrix is immutable. Use A = A.with_mask(A.data != 0).")

    @overload
    def __matmul__(self, other: ArrayLike) -> jax.Array: ...

    @overload
    def __matmul__(self, other: SparseMatrix) -> SparseMatrix: ...

    def __matmul__(self, other: Any) -> Any:
        # The common case comes first, since this is on the path of every eager product.
        if isinstance(other, jax.Array):
            return products.matmul(self, other)
        if isinstance(other, SparseMatrix):
            return structure.multiply_sparse("A @ B", self, other, None)
        return products.matmul(self, as_dense_operand("A @ x", other))

    def __rmatmul__(self, other: ArrayLike) -> jax.Array:
        return products.rmatmul(self, as_dense_operand("x @ A", other))

    # The defaults of the next three would answer by identity, or give an array of one object.
    def __eq__(self, other: object) -> bool:
        if not isinstance(other, SparseMatrix | ArrayLike) and not issparse(other):
            return NotImplemented
        raise TypeError(
            f"a {type(self).__name__} cannot be compared with == or !=. Compare A.data or "
            "A.todense(), or test identity with `is`."
        )

    def __bool__(self) -> NoReturn:
        raise TypeError(
            f"a {type(self).__name__} has no truth value. Use `A is not None`, or A.nnz > 0."
        )

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> NoReturn:
        raise TypeError(
            f"a {type(self).__name__} is not converted to a dense array implicitly. Use A @ x "
            "for a product, and A.todense() or A.to_scipy() to convert."
        )

    def __array_function__(self, function: Any, types: Any, args: Any, kwargs: Any) -> Any:
        # Some others, such as `np.array_equal`, would catch the error of `__array__`.
        if function not in (np.iscomplexobj, np.isrealobj, np.ndim, np.result_type, np.shape):
            self.__array__()
        return function.__wrapped__(*args, **kwargs)

    __hash__ = object.__hash__


def check_matrix(name: str, a: object) -> None:
    if not isinstance(a, SparseMatrix):
        raise TypeError(
            f"{name}: expected a jaxops matrix, got {type(a).__name__}. Convert it with a method "
            "such as CSR.from_scipy or CSR.from_dense."
        )
