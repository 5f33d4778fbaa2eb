"""The methods that reduce a matrix to a dense vector or a scalar. Absent entries count as zeros."""

import math
import operator

import jax
import jax.numpy as jnp

from jaxops._src.ops.common.dtypes import get_accumulation_dtype, get_native_dtype
from jaxops._src.sparse import derived, products, structure
from jaxops._src.sparse.entry import entry_point
from jaxops._src.sparse.pytree import MatrixPytree


class ReductionMethods(MatrixPytree):
    __slots__ = ()

    def sum(self, axis: int | None = None) -> jax.Array:
        """Sums the entries.

        Args:
            axis: The axis to sum over, or None for both.

        Returns:
            A dense vector, or a scalar for `axis=None`.

        Raises:
            ValueError: If a matrix has no such axis.

        Examples:
            >>> jaxops.CSR.from_dense([[1.0, 2.0], [0.0, 3.0]]).sum(0).tolist()
            [1.0, 5.0]
        """
        self._check_axis("sum", axis)
        return derived.compute_sum(self, axis)

    def mean(self, axis: int | None = None) -> jax.Array:
        """Averages the elements, absent ones included.

        Args:
            axis: The axis to average over, or None for both.

        Returns:
            A dense vector, or a scalar for `axis=None`.

        Examples:
            >>> jaxops.CSR.from_dense([[1.0, 2.0], [0.0, 3.0]]).mean(1).tolist()
            [1.5, 1.5]
        """
        self._check_axis("mean", axis)
        dtype = products.get_inexact_dtype(self.dtype)
        sums = self.astype(get_accumulation_dtype(get_native_dtype(dtype))).sum(axis)
        element_count = math.prod(self.shape) if axis is None else self.shape[axis]
        return (sums / float(element_count)).astype(dtype)

    def max(self, axis: int | None = None) -> jax.Array:
        """Finds the largest elements, absent ones included. NaN propagates.

        Args:
            axis: The axis to reduce, or None for both.

        Returns:
            A dense vector, or a scalar for `axis=None`.

        Raises:
            ValueError: If the reduced axis is empty.

        Examples:
            >>> jaxops.CSR.from_dense([[-1.0, -2.0], [0.0, -3.0]]).max(1).tolist()
            [-1.0, 0.0]
        """
        return self._reduce_minmax("max", axis)

    def min(self, axis: int | None = None) -> jax.Array:
        """Finds the smallest elements, absent ones included. NaN propagates.

        Args:
            axis: The axis to reduce, or None for both.

        Returns:
            A dense vector, or a scalar for `axis=None`.

        Raises:
            ValueError: If the reduced axis is empty.

        Examples:
            >>> jaxops.CSR.from_dense([[1.0, 2.0], [0.0, 3.0]]).min(1).tolist()
            [1.0, 0.0]
        """
        return self._reduce_minmax("min", axis)

    def count_nonzero(self, axis: int | None = None) -> jax.Array:
        """Counts the nonzero elements. Unlike `nnz`, it sums duplicates and skips stored zeros.

        Args:
            axis: The axis to count along, or None for both.

        Returns:
            A dense vector, or a scalar for `axis=None`.

        Examples:
            >>> jaxops.COO([1.0, -1.0, 2.0], [0, 0, 0], [0, 0, 1], (1, 2)).count_nonzero().item()
            1
        """
        self._check_axis("count_nonzero", axis)
        merged, _ = structure.merge_duplicates(self._qualify("count_nonzero"), self)
        return merged._replace_data(merged.data.astype(bool)).sum(axis)

    def diagonal(self, k: int = 0) -> jax.Array:
        """Extracts a diagonal.

        Args:
            k: Its offset: positive above the main diagonal, and negative below.

        Returns:
            A dense vector of the elements `A[i, i + k]`.

        Examples:
            >>> jaxops.CSR.from_dense([[1.0, 2.0], [0.0, 3.0]]).diagonal().tolist()
            [1.0, 3.0]
        """
        self._check_unbatched(self._qualify("diagonal"))
        offset = min(max(operator.index(k), -self.shape[0]), self.shape[1])
        return derived.compute_diagonal(self, offset)

    def trace(self, offset: int = 0) -> jax.Array:
        """Sums a diagonal.

        Args:
            offset: As `k` in `diagonal`.

        Returns:
            A scalar.

        Examples:
            >>> jaxops.CSR.from_dense([[1.0, 2.0], [0.0, 3.0]]).trace().item()
            4.0
        """
        return self._propagate_poison(self.diagonal(offset).sum())

    def _check_axis(self, method: str, axis: int | None) -> None:
        name = self._qualify(method)
        if axis not in (None, -2, -1, 0, 1):
            raise ValueError(f"{name}: expected an axis in [-2, 2) or None, got {axis!r}")
        self._check_unbatched(name)

    def _reduce_minmax(self, method: str, axis: int | None) -> jax.Array:
        self._check_axis(method, axis)
        if 0 in (self.shape if axis is None else [self.shape[axis]]):
            raise ValueError(
                f"{self._qualify(method)}: cannot reduce the empty axis={axis} of {self.shape}"
            )
        merged, _ = structure.merge_duplicates(self._qualify(method), self)
        result = _reduce_rows(merged.T if axis in (0, -2) else merged, method)
        return merged._propagate_poison(getattr(result, method)()) if axis is None else result


@entry_point(1)
def _reduce_rows(a: MatrixPytree, reduction: str) -> jax.Array:
    """Returns each row's max or min, where absent entries are 0. `a` has no duplicates."""
    ones = jnp.ones(a.shape[1], a.dtype)
    of_entries = products.compute_product(a, ones, f"A.{reduction}", reduction)
    select = jnp.maximum if reduction == "max" else jnp.minimum
    is_full = a._count_row_entries() == a.shape[1]
    return a._propagate_poison(
        jnp.where(is_full, of_entries, select(of_entries, jnp.zeros_like(of_entries)))
    )
