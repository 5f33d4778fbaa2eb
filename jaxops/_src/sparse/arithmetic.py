"""Sums, and elementwise products and quotients, of a matrix and another operand."""

from collections.abc import Callable
from typing import Any, Self

import jax
import jax.numpy as jnp
import numpy as np
from scipy.sparse import issparse

from jaxops._src.library.signature import format_array_type
from jaxops._src.ops.common.dtypes import DType
from jaxops._src.sparse import coordinates, derived, inputs, structure
from jaxops._src.sparse.pytree import MatrixPytree, Shape

type _BinaryFunction = Callable[[Any, Any], jax.Array]


class ArithmeticMethods(MatrixPytree):
    """A result with a new pattern is a `CSC` if the left operand is, and otherwise a `CSR`."""

    __slots__ = ()

    def multiply(self, other: object) -> Any:
        """Multiplies elementwise, with broadcasting. `A * other` does the same.

        Args:
            other: A scalar, a dense array of at most two dimensions, or a matrix.

        Returns:
            A sparse matrix. It has the entries that both operands have, or if `other` is dense,
            the pattern of this one. An absent entry gives 0, even beside NaN.

        Raises:
            ValueError: If the shapes do not broadcast.

        Examples:
            >>> A = jaxops.CSR.from_dense([[1.0, 2.0], [0.0, 3.0]])
            >>> A.multiply(A.T).todense().tolist()
            [[1.0, 0.0], [0.0, 9.0]]
        """
        if isinstance(other, MatrixPytree):
            return _multiply_matrices("A * B", self, other)
        return _apply_to_entries("A * x", jnp.multiply, self, other)

    def maximum(self, other: object) -> Any:
        """Takes the larger of each pair of elements.

        Args:
            other: A matrix of the same shape, a scalar, or a dense array that broadcasts.

        Returns:
            A sparse matrix if `other` is one, or is a constant of at most 0. Else a dense array.

        Examples:
            >>> jaxops.CSR.from_dense([[-1.0, 2.0]]).maximum(0).data.tolist()
            [0.0, 2.0]
        """
        return _select_elements(self._qualify("maximum"), jnp.maximum, max, self, other)

    def minimum(self, other: object) -> Any:
        """Takes the smaller of each pair of elements.

        Args:
            other: A matrix of the same shape, a scalar, or a dense array that broadcasts.

        Returns:
            A sparse matrix if `other` is one, or is a constant of at least 0. Else a dense array.

        Examples:
            >>> jaxops.CSR.from_dense([[-1.0, 2.0]]).minimum(0).data.tolist()
            [-1.0, 0.0]
        """
        return _select_elements(self._qualify("minimum"), jnp.minimum, min, self, other)

    def __add__(self, other: object) -> Any:
        return _add("A + B", self, other)

    __radd__ = __add__

    def __sub__(self, other: object) -> Any:
        return _add("A - B", self, other, jnp.negative)

    def __rsub__(self, other: object) -> Any:
        promoted = self.astype(jnp.result_type(self.data, _as_dense("x - A", other, self.dtype)))
        return _add("x - A", -promoted, other)

    def __mul__(self, other: object) -> Any:
        return self.multiply(other)

    __rmul__ = __mul__

    def __truediv__(self, other: object) -> Any:
        if isinstance(other, MatrixPytree):
            raise TypeError("A / B would divide by the absent entries of B. Use A / B.todense().")
        return _apply_to_entries("A / x", jnp.true_divide, self, other)

    def __neg__(self) -> Self:
        return self._replace_data(-self.data)

    def __pos__(self) -> Self:
        return self


def map_merged_values(name: str, function: Callable[[jax.Array], jax.Array], a: Any) -> Any:
    """Applies `function`, which maps 0 to 0, to each element of `a`, after summing duplicates."""
    structure.check_local(name, a)
    merged, inverse = a.sum_duplicates(return_inverse=True)
    if inputs.is_concrete(inverse) and np.array_equal(inverse, np.arange(merged.capacity)):
        merged = a
    # Padding is masked on both sides, so that no derivative there reaches an entry.
    entry_mask = merged._get_entry_mask()
    data = merged._reshard_values(merged.data)
    values = function(jnp.where(entry_mask, data, jnp.zeros_like(data)))
    return merged._replace_data(merged._propagate_poison(merged._mask_values(entry_mask, values)))


def _as_dense(name: str, other: object, dtype: DType) -> Any:
    """Returns an array, or a Python scalar as it is, so that it stays weakly typed."""
    if issparse(other):
        raise TypeError(f"{name} got a SciPy sparse matrix. Convert it with CSR.from_scipy.")
    array = inputs.as_array(other)
    if array.dtype.kind in "OSUMm" or array.ndim > 2:
        actual = type(other).__name__ if array.dtype.kind == "O" else format_array_type(array)
        raise TypeError(
            f"{name}: expected a matrix, or numbers with at most two dimensions, got {actual}"
        )
    is_python_scalar = isinstance(other, int | float | complex)
    return inputs.check_scalar_range(name, other if is_python_scalar else array, dtype)


def _is_constant_scalar(value: Any) -> bool:
    return inputs.is_concrete(value) and np.ndim(value) == 0


def _broadcast_shapes(name: str, left: Shape, right: tuple[int, ...]) -> Shape:
    try:
        row_count, column_count = np.broadcast_shapes(left, right)
    except ValueError:
        raise ValueError(f"{name}: cannot broadcast the shapes {left} and {right}") from None
    return row_count, column_count


def _broadcast_matrix(name: str, a: Any, shape: Shape) -> Any:
    """Repeats a single row or column of `a`."""
    for axis, size in enumerate(shape):
        if a.shape[axis] != size:
            structure.check_local(name, a)
            is_concrete = inputs.is_concrete(*a._get_index_leaves().values())
            capacity = None if is_concrete else size * a.capacity
            a = a.take(np.zeros(size, np.int32), axis, capacity=capacity)
    return a


def _apply_to_entries(name: str, function: _BinaryFunction, a: MatrixPytree, other: object) -> Any:
    """Applies `function(value, other[row, col])`, which is linear in `value`, to each entry."""
    dense = _as_dense(name, other, a.dtype)
    if np.ndim(dense):
        a = _broadcast_matrix(name, a, _broadcast_shapes(name, a.shape, dense.shape))
        a._check_unbatched(name)
        dense = _sample_dense(name, a, jnp.atleast_2d(dense))
    # Padding is cleared first, since its NaN would reach the gradient of `other`.
    data = function(a._mask_values(a._get_entry_mask(), a.data), dense)
    return a._replace_data(a._propagate_poison(data) if np.ndim(dense) else data)


def _sample_dense(name: str, a: MatrixPytree, dense: jax.Array) -> jax.Array:
    """Returns `dense[row, col]` for each entry, with broadcasting, and 1 for padding."""
    row, col, entry_mask = coordinates.compute_slot_coordinates(a)
    with inputs.evaluate_eagerly_if_concrete(row):
        dtype = inputs.get_index_dtype(name, dense.size)
        strides = dense.shape[1] * (dense.shape[0] > 1), int(dense.shape[1] > 1)
        offsets = row.astype(dtype) * strides[0] + col.astype(dtype) * strides[1]
        offsets = jnp.where(row < 0, -1, offsets)
    values = a._reshard_values(structure.gather_from_slots(dense.ravel(), offsets))
    return jnp.where(entry_mask, values, jnp.ones_like(values))


def _share_index_leaves(a: MatrixPytree, b: MatrixPytree) -> bool:
    leaf_pairs = zip(a._leaves[1:], b._leaves[1:], strict=True)
    return type(a) is type(b) and a._metadata == b._metadata and all(x is y for x, y in leaf_pairs)


def _merge_operands(name: str, a: MatrixPytree, b: MatrixPytree) -> tuple[structure.Merged, bool]:
    """Returns the union of the patterns, and whether it is that of their transposes."""
    if a.shape != b.shape:
        raise ValueError(f"{name}: expected matrices of one shape, got {a.shape} and {b.shape}")
    is_transposed = structure.check_local(name, a).format == "csc"
    return structure.merge_patterns(name, *((a.T, b.T) if is_transposed else (a, b))), is_transposed


def _combine_matrices(
    name: str, function: _BinaryFunction, a: MatrixPytree, b: MatrixPytree
) -> Any:
    """Applies `function` to the elements at each position where `a` or `b` has an entry."""
    merged, is_transposed = _merge_operands(name, a, b)
    data = function(merged.sum_values(0, a.data), merged.sum_values(1, b.data))
    result = structure.fill_pattern(merged.pattern, data)
    return result.T if is_transposed else result


def _add(
    name: str, a: MatrixPytree, other: object, apply_sign: Callable[[Any], Any] = lambda x: x
) -> Any:
    """Returns `a + apply_sign(other)`, where the sign is applied in the promoted dtype."""

    def add_arrays(left: jax.Array, right: Any) -> jax.Array:
        return left + apply_sign(jnp.asarray(right, jnp.result_type(left, right)))

    if isinstance(other, MatrixPytree):
        if _share_index_leaves(a, other):
            return a._replace_data(add_arrays(*map(a._reshard_values, (a.data, other.data))))
        merged, is_transposed = _merge_operands(name, a, other)
        values = [a.data, apply_sign(other.data.astype(jnp.result_type(a.data, other.data)))]
        data = structure.sum_into_slots(values, list(merged.inverses), merged.pattern.capacity)
        result = structure.fill_pattern(merged.pattern, data)
        return result.T if is_transposed else result
    dense = _as_dense(name, other, a.dtype)
    if np.ndim(dense):
        return _apply_densely(name, add_arrays, a, dense)
    if not _is_constant_scalar(dense) or dense != 0:
        raise TypeError(f"{name}: adding a scalar would fill the matrix. Use A.todense() + x.")
    return a


def _apply_densely(name: str, function: _BinaryFunction, a: MatrixPytree, dense: Any) -> jax.Array:
    _broadcast_shapes(name, a.shape, np.shape(dense))
    operand = jnp.atleast_2d(dense) if np.ndim(dense) else dense
    return function(derived.compute_dense(structure.check_local(name, a)), operand)


def _select_elements(
    name: str, function: _BinaryFunction, select: Callable[..., Any], a: Any, other: object
) -> Any:
    """`select` is to Python's scalars what `function` is to arrays."""
    if isinstance(other, MatrixPytree):
        return _combine_matrices(name, function, a, other)
    dense = _as_dense(name, other, a.dtype)
    if _is_constant_scalar(dense) and select(np.asarray(dense).item(), 0) == 0:
        return map_merged_values(name, lambda values: function(values, dense), a)
    return _apply_densely(name, function, a, dense)


def _multiply_by_vector(name: str, a: Any, vector: Any) -> Any:
    """Multiplies by a matrix of one row or column, which is made dense and not repeated."""
    slots, pattern = coordinates.get_coordinates(name, a), structure.check_local(name, vector)
    with inputs.evaluate_eagerly_if_concrete(*a._leaves[1:], *pattern._leaves[1:]):
        is_stored = derived.compute_dense(pattern._replace_data(np.ones(vector.capacity, bool)))
        mask = slots.mask & coordinates.to_numpy_if_concrete(_sample_dense(name, a, is_stored))
    factors = _sample_dense(name, a, derived.compute_dense(vector))
    data = a._mask_values(mask, a.data) * factors
    return coordinates.build_matrix("csr", a.shape, data, slots._replace(mask=mask))


def _multiply_matrices(name: str, a: Any, b: Any) -> Any:
    shape = _broadcast_shapes(name, a.shape, b.shape)
    if a.shape != b.shape:
        format_name = "csc" if structure.check_local(name, a).format == "csc" else "csr"
        if shape not in (a.shape, b.shape):
            column, row = (a, b) if a.shape[1] == 1 else (b, a)
            return coordinates.compute_kron(name, column, row, format_name)
        full, vector = (a, b) if a.shape == shape else (b, a)
        return _multiply_by_vector(name, full, vector).asformat(format_name)
    merged, is_transposed = _merge_operands(name, a, b)
    union = coordinates.get_coordinates(name, merged.pattern)
    with inputs.evaluate_eagerly_if_concrete(*merged.inverses):
        in_a, in_b = (merged.sum_values(i, np.ones(x.capacity, bool)) for i, x in enumerate((a, b)))
        mask = coordinates.to_numpy_if_concrete(in_a & in_b)
    # Each factor is masked, so that NaN in one operand alone reaches no gradient.
    left, right = (merged.sum_values(i, x.data) for i, x in enumerate((a, b)))
    left, right = (jnp.where(mask, x, jnp.zeros_like(x)) for x in (left, right))
    pattern_shape = merged.pattern.shape
    result = coordinates.build_matrix("csr", pattern_shape, left * right, union._replace(mask=mask))
    if result.capacity > (bound := min(a.capacity, b.capacity)):
        index = result._csr_index
        result = type(result)(
            result.data[:bound], index.indices[:bound], index.indptr, result.shape
        )
    return result.T if is_transposed else result
