"""Indexing a matrix as SciPy's sparse arrays do."""

from typing import Any, NoReturn, Self

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import ArrayLike

from jaxops._src.library.signature import format_array_type
from jaxops._src.sparse import inputs, structure
from jaxops._src.sparse.coordinates import get_namespace
from jaxops._src.sparse.inputs import AnyArray
from jaxops._src.sparse.local_pytree import FORMAT_TYPES
from jaxops._src.sparse.pytree import MatrixPytree


class IndexingMethods(MatrixPytree):
    __slots__ = ()

    def take(self, indices: ArrayLike, axis: int, *, capacity: int | None = None) -> Self:
        """Selects rows or columns, as `A[indices]` and `A[:, indices]` do.

        Args:
            indices: A vector of integers, which may repeat. Negative ones count from the end.
            axis: 0 for rows, or 1 for columns.
            capacity: The result's number of slots. A traced pattern needs it, unless `indices` is
                concrete and has no repeats.

        Returns:
            A matrix of the same format.

        Raises:
            IndexError: For a concrete index out of range. A traced one fails when it is used.
            TypeError: If `capacity` is needed and missing.

        Examples:
            >>> jaxops.CSR.from_dense([[1.0, 2.0], [0.0, 3.0]]).take([-1, 0], 1).todense().tolist()
            [[2.0, 1.0], [3.0, 0.0]]
        """
        name = self._qualify("take")
        format_name = structure.check_local(name, self).format
        if axis not in (-2, -1, 0, 1):
            raise ValueError(f"{name}: expected an axis in [-2, 2), got {axis!r}")
        vector = inputs.as_vector(name, "indices", indices, np.integer)
        vector = _normalize_indices(name, vector, self.shape[axis])
        return _select(name, self, vector, axis % 2, capacity).asformat(format_name)

    def __getitem__(self, key: Any) -> Any:
        name = "A[...]"
        format_name = structure.check_local(name, self).format
        rows, columns = _parse_key(name, key, self.shape)
        if not isinstance(rows, slice) and not isinstance(columns, slice):
            is_outer = rows.shape[1:] == (1,) and columns.shape[:-1] in ((), (1,)) and columns.ndim
            if not is_outer:
                return _look_up_elements(name, self, rows, columns)
            rows, columns = rows[:, 0], columns.reshape(-1)
        result: Any = self
        scalar_axes = []
        for axis, selection in enumerate((rows, columns)):
            if isinstance(selection, slice):
                if range(size := self.shape[axis]) == (selected := range(size)[selection]):
                    continue
                selection = np.arange(selected.start, selected.stop, selected.step, dtype=np.int32)
            if selection.ndim > 1:
                raise IndexError(
                    f"{name}: expected a scalar or a vector beside a slice, got "
                    f"{format_array_type(selection)}"
                )
            scalar_axes += [axis] * (selection.ndim == 0)
            result = _select(name, result, selection.reshape(-1), axis, None)
        return (
            result.todense().squeeze(scalar_axes) if scalar_axes else result.asformat(format_name)
        )

    def __setitem__(self, key: Any, value: Any) -> NoReturn:
        raise TypeError(
            "a jaxops matrix is immutable. Use A.with_data, A.with_diagonal or A.with_mask, or add "
            "a matrix of updates."
        )

    # Python would otherwise iterate through `__getitem__`, and NumPy would take it for a sequence.
    __iter__ = None


def _select(name: str, a: Any, indices: AnyArray, axis: int, capacity: int | None) -> Any:
    """Returns a `CSR` of rows, or a `CSC` of columns."""
    if axis == 0:
        return structure.select_rows(name, a, indices, capacity)
    return structure.select_rows(name, a.T, indices, capacity).T


def _parse_key(name: str, key: Any, shape: tuple[int, int]) -> list[Any]:
    """Returns a slice or an array of nonnegative indices for each axis."""
    parts = list(key) if isinstance(key, tuple) else [key]
    ellipses = [index for index, part in enumerate(parts) if part is Ellipsis]
    if ellipses:
        parts[ellipses[0] : ellipses[0] + 1] = [slice(None)] * (3 - len(parts))
    parts = [x if isinstance(x, slice) else _as_index_array(name, x) for x in parts]
    if len(parts) == 1 and getattr(parts[0], "ndim", 0) == 2 and parts[0].dtype == bool:
        return list(_find_true_indices(name, parts[0], shape))
    if len(parts) > 2:
        raise IndexError(f"{name}: expected at most two indices, got {len(parts)}")

    def normalize(part: Any, size: int) -> Any:
        if isinstance(part, slice):
            return part
        if part.dtype == bool:
            return _find_true_indices(name, part, (size,))[0]
        return _normalize_indices(name, part, size)

    return list(map(normalize, [*parts, slice(None), slice(None)][:2], shape, strict=True))


def _as_index_array(name: str, part: Any) -> AnyArray:
    is_matrix = isinstance(part, MatrixPytree)
    array = np.array(None) if is_matrix else inputs.as_array(part)
    if isinstance(part, list | tuple) and array.size == 0:
        return array.astype(np.int32)
    if array.dtype.kind not in "biu":
        actual = type(part).__name__ if array.dtype.kind == "O" else format_array_type(array)
        raise IndexError(f"{name}: expected a slice, integers or a dense mask, got {actual}")
    return array


def _find_true_indices(name: str, mask: AnyArray, shape: tuple[int, ...]) -> tuple[Any, ...]:
    if not inputs.is_concrete(mask):
        raise TypeError(
            f"{name}: a traced mask gives a result of unknown shape. Use A.with_mask or A.scale."
        )
    if mask.shape != shape:
        raise IndexError(f"{name}: expected a mask of shape {shape}, got {mask.shape}")
    return tuple(indices.astype(np.int32) for indices in np.nonzero(np.asarray(mask)))


def _normalize_indices(name: str, indices: AnyArray, size: int) -> AnyArray:
    """Counts negative indices from the end. A traced one that is out of range stays so."""
    if inputs.is_concrete(indices):
        indices = np.asarray(indices)
        if (invalid := indices[(indices < -size) | (indices >= size)]).size:
            raise IndexError(f"{name}: the index {invalid[0]} is outside [{-size}, {size})")
    indices = inputs.saturate_indices(indices, np.dtype(np.int32)).astype(np.int32)
    is_negative = (indices < 0) & (indices >= -size)
    return get_namespace(indices).where(is_negative, indices + size, indices)


def _look_up_elements(name: str, a: MatrixPytree, row: Any, col: Any) -> jax.Array:
    """Returns the dense `a[row, col]`, by merging the queries into the pattern."""
    try:
        shape = np.broadcast_shapes(row.shape, col.shape)
    except ValueError:
        raise IndexError(
            f"{name}: cannot broadcast indices of the shapes {row.shape} and {col.shape}"
        ) from None
    row, col = (get_namespace(x).broadcast_to(x, shape).reshape(-1) for x in (row, col))
    leaves = {"row": row, "col": col, "mask": np.ones(row.size, bool)}
    merged = structure.merge_patterns(name, a, FORMAT_TYPES["coo"]._rebuild(a.shape, leaves))
    values = structure.gather_from_slots(merged.sum_values(0, a.data), merged.inverses[1])
    return jnp.reshape(structure.poison_with_pattern(merged.pattern, values), shape)
