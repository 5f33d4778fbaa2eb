"""The methods that give a matrix another pattern or format, with the same or fewer entries."""

import math
import operator
from collections.abc import Sequence
from typing import Any, Literal, Self, overload

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import ArrayLike

from jaxops._src.sparse import coordinates, inputs, structure
from jaxops._src.sparse.coordinates import Coordinates, build_matrix, get_coordinates
from jaxops._src.sparse.entry import is_eager
from jaxops._src.sparse.local_pytree import FORMAT_TYPES
from jaxops._src.sparse.pytree import MatrixPytree


class ConversionMethods(MatrixPytree):
    __slots__ = ()

    @property
    def row(self) -> jax.Array:
        """Each slot's row, in the order of `data`. It is unspecified for padding."""
        return coordinates.compute_slot_coordinates(self)[0]

    @property
    def col(self) -> jax.Array:
        """Each slot's column, in the order of `data`. It is unspecified for padding."""
        return coordinates.compute_slot_coordinates(self)[1]

    @property
    def mask(self) -> jax.Array:
        """False for each slot that is padding, in the order of `data`."""
        return coordinates.compute_slot_coordinates(self)[2]

    @property
    def mT(self) -> Any:
        """The same as `T`."""
        return self.T

    def transpose(self) -> Any:
        """Returns `T`.

        Examples:
            >>> jaxops.CSR.from_dense([[1.0, 2.0]]).transpose().shape
            (2, 1)
        """
        return self.T

    def copy(self) -> Self:
        """Returns an equal matrix with buffers of its own, which can be donated.

        Examples:
            >>> jaxops.CSR.from_dense([[1.0, 2.0]]).copy().data.tolist()
            [1.0, 2.0]
        """
        return jax.tree.map(jnp.copy, self) if is_eager() else self

    def asformat(self, format: str | None) -> Any:
        """Converts to another format.

        Args:
            format: `"csr"`, `"csc"` or `"coo"`, or None for the current one.

        Returns:
            The result of `tocsr`, `tocsc` or `tocoo`.

        Raises:
            ValueError: For any other `format`.

        Examples:
            >>> jaxops.CSR.from_dense([[1.0, 2.0]]).asformat("coo").format
            'coo'
        """
        if format is None:
            return self
        name = self._qualify("asformat")
        if format not in FORMAT_TYPES:
            raise ValueError(f"{name}: expected a format in {sorted(FORMAT_TYPES)}, got {format!r}")
        return getattr(structure.check_local(name, self), f"to{format}")()

    @overload
    def sum_duplicates(
        self, *, capacity: int | None = None, return_inverse: Literal[False] = False
    ) -> Self: ...

    @overload
    def sum_duplicates(
        self, *, capacity: int | None = None, return_inverse: Literal[True]
    ) -> tuple[Self, jax.Array]: ...

    def sum_duplicates(self, *, capacity: int | None = None, return_inverse: bool = False) -> Any:
        """Merges the entries at each position into one. Unlike SciPy's, it returns a new matrix.

        Args:
            capacity: The result's number of slots. By default it is the number of entries if the
                pattern is concrete, and otherwise the current capacity.
            return_inverse: Whether to also return where each slot went, for `assemble`.

        Returns:
            A matrix of the same format with sorted indices. With `return_inverse`, also a vector
            with the new slot of each old one, which is out of range for padding.

        Raises:
            ValueError: If a concrete result exceeds `capacity`.

        Examples:
            >>> A = jaxops.COO([1.0, 2.0, 4.0], [1, 0, 1], [0, 0, 0], (2, 1))
            >>> merged, inverse = A.sum_duplicates(return_inverse=True)
            >>> merged.data.tolist(), inverse.tolist()
            ([2.0, 5.0], [1, 0, 1])
        """
        name = self._qualify("sum_duplicates")
        format_name = structure.check_local(name, self).format
        is_by_column = format_name == "csc"
        result, inverse = structure.merge_duplicates(
            name, self.T if is_by_column else self, capacity
        )
        result = result.T if is_by_column else result.asformat(format_name)
        if not return_inverse:
            return result
        # Concrete padding was merged into the slot after a bound, which `capacity` may exceed.
        with inputs.evaluate_eagerly_if_concrete(inverse):
            return result, jnp.where(self.mask, inverse, result.capacity)

    def assemble(self, values: ArrayLike, inverse: ArrayLike) -> Self:
        """Sums new values of an unmerged matrix into this merged pattern, with no sort.

        Args:
            values: One value for each slot of the unmerged matrix.
            inverse: What `sum_duplicates(return_inverse=True)` returned with this matrix.

        Returns:
            A matrix with the same pattern.

        Raises:
            ValueError: If `values` and `inverse` differ in length.

        Examples:
            >>> A = jaxops.COO([1.0, 1.0, 1.0], [1, 0, 1], [0, 0, 0], (2, 1))
            >>> merged, inverse = A.sum_duplicates(return_inverse=True)
            >>> merged.assemble(jnp.array([10.0, 20.0, 40.0]), inverse).data.tolist()
            [20.0, 50.0]
        """
        name = self._qualify("assemble")
        capacity = structure.check_local(name, self)._csr_index.capacity
        slots = inputs.as_vector(name, "inverse", inverse, np.integer)
        inputs.check_indices(name, "inverse", slots, capacity + 1)
        vector = inputs.as_vector(name, "values", values, np.number, slots.size)
        return self._replace_data(
            structure.sum_into_checked_slots(inputs.to_numbers(name, vector), slots, capacity)
        )

    def sort_indices(self) -> Self:
        """Sorts the entries within each row, or column of a `CSC`. Duplicates stay apart.

        Unlike SciPy's, it returns a new matrix.

        Returns:
            A matrix of the same format and capacity. A `COO` is sorted by row and then by column.

        Examples:
            >>> jaxops.CSR([1.0, 2.0], [1, 0], [0, 2], (1, 2)).sort_indices().data.tolist()
            [2.0, 1.0]
        """
        format_name = structure.check_local(self._qualify("sort_indices"), self).format
        # Each conversion is a stable counting sort.
        minor, major = ("csr", "csc") if format_name == "csc" else ("csc", "csr")
        return self.asformat(minor).asformat(major).asformat(format_name)

    sorted_indices = sort_indices

    def with_mask(self, keep: ArrayLike) -> Self:
        """Turns entries into padding, in linear time.

        Args:
            keep: For each slot, False to remove its entry.

        Returns:
            A matrix of the same format and capacity. Only a `COO` keeps its order of slots.

        Raises:
            TypeError: If `keep` is not boolean.
            ValueError: If `keep` does not have one element for each slot.

        Examples:
            >>> A = jaxops.CSR.from_dense([[1.0, 2.0], [0.0, 3.0]])
            >>> A.with_mask(A.data > 1).todense().tolist()
            [[0.0, 2.0], [0.0, 3.0]]
        """
        name = self._qualify("with_mask")
        a, slots = structure.check_local(name, self), get_coordinates(name, self)
        keep = inputs.as_vector(name, "keep", keep, np.bool_, slots.mask.size)
        # The result has the same type as the operand, so that it can be a loop's carry.
        row, col = (x.astype(a._csr_index.indices.dtype) for x in (slots.row, slots.col))
        mask = slots.mask & coordinates.to_numpy_if_concrete(keep)
        slots = slots._replace(row=row, col=col, mask=mask)
        return build_matrix(a.format, a.shape, a.data, slots, keeps_padding=True)

    def with_diagonal(self, values: ArrayLike) -> Self:
        """Replaces the main diagonal, as SciPy's `setdiag` does in place.

        Args:
            values: A scalar, or one value for each element of the diagonal.

        Returns:
            A matrix of the same format with sorted indices, no duplicates and a stored diagonal.

        Raises:
            ValueError: If `values` has another length.

        Examples:
            >>> jaxops.CSR.from_dense([[1.0, 2.0], [3.0, 0.0]]).with_diagonal(9).todense().tolist()
            [[9.0, 2.0], [3.0, 9.0]]
        """
        name, length = self._qualify("with_diagonal"), min(self.shape)
        slots = get_coordinates(name, self)
        values = inputs.check_scalar_range(name, values, self.dtype)
        if inputs.as_array(values).ndim:
            values = inputs.to_numbers(
                name, inputs.as_vector(name, "values", values, np.number, length)
            )
        dtype = jnp.result_type(self.data, values)
        parts = self.data.astype(dtype), jnp.full(length, values, dtype)
        data = jnp.concatenate([self._reshard_values(part) for part in parts])
        indices = np.arange(length, dtype=np.int32)
        slot_parts = [
            slots._replace(mask=slots.mask & (slots.row != slots.col)),
            Coordinates(indices, indices, np.ones(length, bool), np.True_),
        ]
        format_name = structure.check_local(name, self).format
        merged = coordinates.concatenate_coordinates(slot_parts)
        return build_matrix(format_name, self.shape, data, merged).sum_duplicates()

    def reshape(self, *shape: int | Sequence[int], order: str = "C") -> Any:
        """Gives the matrix another shape with as many elements.

        Args:
            *shape: Two sizes, apart or as a tuple. One may be -1.
            order: `"C"` to read and write by row, or `"F"` by column.

        Returns:
            A `COO` with the entries in the order of `data`.

        Raises:
            ValueError: If the shape has another number of elements, or if a traced pattern has
                2³¹ or more elements and `jax_enable_x64` is off.

        Examples:
            >>> jaxops.CSR.from_dense([[1.0, 2.0], [0.0, 3.0]]).reshape(1, -1).todense().tolist()
            [[1.0, 2.0, 0.0, 3.0]]
        """
        name, size = self._qualify("reshape"), math.prod(self.shape)
        sizes = [operator.index(n) for n in jax.tree.leaves(shape)]
        if sizes.count(-1) == 1 and (known := -math.prod(sizes)) > 0:
            sizes[sizes.index(-1)] = size // known
        new_shape = inputs.check_shape(name, sizes)
        if math.prod(new_shape) != size or order not in ("C", "F"):
            raise ValueError(
                f"{name}: expected a shape with {size} elements and the order 'C' or 'F', got "
                f"{new_shape} and {order!r}"
            )
        if order == "F":
            transposed: Any = self.T
            return transposed.reshape(new_shape[::-1]).T
        row, col, mask, is_valid = get_coordinates(name, self)
        dtype = np.int64 if inputs.is_concrete(row) else inputs.get_index_dtype(name, size)
        offsets = row.astype(dtype) * self.shape[1] + col.astype(dtype)
        row, col = (x.astype(np.int32) for x in divmod(offsets, max(new_shape[1], 1)))
        return build_matrix("coo", new_shape, self.data, Coordinates(row, col, mask, is_valid))

    def nonzero(self) -> tuple[jax.Array, jax.Array]:
        """Finds the nonzero elements, outside of any transformation.

        Returns:
            Their rows and their columns, sorted by row and then by column.

        Raises:
            TypeError: If the matrix is traced.

        Examples:
            >>> [x.tolist() for x in jaxops.CSR.from_dense([[0.0, 2.0], [3.0, 0.0]]).nonzero()]
            [[0, 1], [1, 0]]
        """
        name = self._qualify("nonzero")
        if not inputs.is_concrete(*self._leaves):
            raise TypeError(f"{name}: the count depends on traced values. Use row, col and mask.")
        with inputs.evaluate_eagerly_if_concrete():
            merged = self.asformat("csr").sum_duplicates()
            row, col, *_ = get_coordinates(name, merged)
            is_nonzero = np.asarray(merged.data).astype(bool)
            return inputs.adopt_array(row[is_nonzero]), inputs.adopt_array(col[is_nonzero])
