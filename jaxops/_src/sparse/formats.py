"""The formats. Each converts to the others, so they share a module."""

from collections.abc import Sequence
from typing import Any, ClassVar, Self

import jax
import jax.numpy as jnp
import numpy as np
import scipy.sparse
from jax.typing import ArrayLike
lazy from jax.experimental.sparse import BCOO, BCSR

from jaxops._src.library.keys import DispatchKeySet
from jaxops._src.ops.common.compressed_index import CompressedIndex
from jaxops._src.ops.common.sharding import replicate
from jaxops._src.sparse import building, derived, inputs, interop
from jaxops._src.sparse.coordinates import compute_slot_coordinates, get_coordinates
from jaxops._src.sparse.layouts import COO_KEY, CSR_KEY
from jaxops._src.sparse.local import LocalMatrix

_CSR_NAMES = ("csr_indptr", "csr_indices", "csr_value_indices")
_CSC_NAMES = ("csc_indptr", "csc_indices", "csc_value_indices")


class _Compressed(LocalMatrix):
    __slots__ = ()

    dispatch_keys = DispatchKeySet(CSR_KEY)
    _argument_names = ("indices", "indptr")
    _compressed_axis: ClassVar[int]
    _scipy_type: ClassVar[Any]

    def __init__(
        self, data: ArrayLike, indices: ArrayLike, indptr: ArrayLike, shape: Sequence[int]
    ) -> None:
        name, axis = type(self).__name__, self._compressed_axis
        shape = inputs.check_shape(name, shape)
        data = inputs.to_values(name, data)
        indices = inputs.as_vector(name, "indices", indices, np.integer, data.size)
        indptr = inputs.as_vector(name, "indptr", indptr, np.integer, shape[axis] + 1)
        inputs.check_compressed(name, indptr, indices, shape[1 - axis])
        pair = building.build_compressed(name, indptr, indices, shape[1 - axis])
        self._assign(self._from_indices(shape, data, pair[axis], pair[1 - axis]))

    @classmethod
    def from_scipy(cls, matrix: Any, capacity: int | None = None) -> Self:
        """Converts from SciPy, as SciPy would: a COO matrix has its duplicates summed.

        Args:
            matrix: A SciPy sparse matrix or array of any format.
            capacity: The number of slots to pad to. Matrices of one shape and capacity share
                compilations.

        Returns:
            A matrix that shares no memory with `matrix`.

        Raises:
            ValueError: If `matrix` has an invalid index, or more entries than `capacity`.

        Examples:
            >>> import scipy.sparse
            >>> jaxops.CSR.from_scipy(scipy.sparse.eye_array(2), capacity=3)
            CSR(shape=(2, 2), dtype=float32, nnz=2, padding=1)
        """
        name = f"{cls.__name__}.from_scipy"
        converted = cls._scipy_type(interop.validate_scipy(name, matrix))
        data, indices = inputs.pad_slots(name, capacity, converted.data, converted.indices)
        return cls(data, indices, converted.indptr, converted.shape)

    @classmethod
    def from_dense(cls, dense: ArrayLike, capacity: int | None = None) -> Self:
        """Stores the nonzeros of a dense matrix.

        Args:
            dense: An array of two dimensions.
            capacity: The number of slots, by default the number of nonzeros.

        Returns:
            A matrix with sorted indices.

        Raises:
            TypeError: If `dense` is traced and there is no `capacity`.
            ValueError: If `dense` is concrete and has more nonzeros than `capacity`.

        Examples:
            >>> jaxops.CSR.from_dense([[1.0, 2.0], [0.0, 3.0]]).indptr.tolist()
            [0, 2, 3]
        """
        name = f"{cls.__name__}.from_dense"
        return cls(*interop.find_nonzeros(name, dense, capacity, cls._compressed_axis))

    @property
    def indices(self) -> jax.Array:
        """Each slot's column in a `CSR`, or row in a `CSC`."""
        return self._get_checked_leaf("indices")

    @property
    def indptr(self) -> jax.Array:
        """The first slot of each row in a `CSR`, or column in a `CSC`, and then `nnz`."""
        return self._get_checked_leaf("indptr")

    @property
    def has_sorted_indices(self) -> bool | jax.Array:
        """Whether `indices` never decreases within a row, or a column of a `CSC`."""
        return self._has_min_index_step(0)

    @property
    def has_canonical_format(self) -> bool | jax.Array:
        """Whether the indices are sorted, and no position has two entries."""
        return self._has_min_index_step(1)

    def tocoo(self) -> COO:
        """Converts to coordinates.

        Returns:
            A matrix with the same slots in the same order.

        Examples:
            >>> jaxops.CSR.from_dense([[1.0, 2.0], [0.0, 3.0]]).tocoo().row.tolist()
            [0, 0, 1]
        """
        self._check_unbatched(self._qualify("tocoo"))
        row, col, mask = compute_slot_coordinates(self)
        with inputs.evaluate_eagerly_if_concrete(row):
            row, col = (array.astype(self._csr_index.indices.dtype) for array in (row, col))
            indices = [*map(derived.add_value_indices, (self._csr_index, self._csc_index))]
        return COO._from_indices(self.shape, self.data, *indices, row=row, col=col, mask=mask)

    def to_scipy(self) -> Any:
        """Converts to SciPy.

        Returns:
            A `csr_array` or a `csc_array` without the padding. Half precision becomes float32.

        Examples:
            >>> jaxops.CSR.from_dense([[1.0, 0.0]]).to_scipy().format
            'csr'
        """
        data, nnz = self._copy_data_for_scipy(), self.nnz
        indices, indptr = np.array(self.indices)[:nnz], np.array(self.indptr)
        inputs.check_compressed("to_scipy", indptr, indices, self.shape[1 - self._compressed_axis])
        return self._scipy_type((data[:nnz], indices, indptr), shape=self.shape)

    def _has_min_index_step(self, min_step: int) -> bool | jax.Array:
        slots = get_coordinates(self._qualify("has_sorted_indices"), self)
        major, minor = slots[self._compressed_axis], slots[1 - self._compressed_axis]
        is_new_group = (major[1:] != major[:-1]) | ~slots.mask[1:]
        result = (is_new_group | (minor[1:] - minor[:-1] >= min_step)).all()
        return bool(result) if inputs.is_concrete(result) else result

    def _derive_indices(self) -> tuple[CompressedIndex, CompressedIndex]:
        indices = [self._csr_index, self._csc_index]
        primary, axis = indices[self._compressed_axis], 1 - self._compressed_axis
        transposed, _ = building.transpose_pattern(*primary.arrays[:2], self.shape[axis])
        indices[axis] = CompressedIndex(*transposed)
        return indices[0], indices[1]

    def _get_entry_mask(self) -> jax.Array:
        indptr = self._get_index_leaves()["indptr"]
        return jnp.arange(self.capacity, dtype=indptr.dtype) < indptr[..., -1:]


class CSR(_Compressed):
    """Compressed sparse rows: row `r` has the slots from `indptr[r]` to `indptr[r + 1]`.

    Columns within a row may be unsorted and may repeat. Slots from `indptr[-1]` on are padding.

    Args:
        data: One value for each slot.
        indices: One column for each slot.
        indptr: One offset for each row, and one more.
        shape: `(row_count, column_count)`, as constants.

    Raises:
        ValueError: For an invalid concrete index. An invalid traced one fails when it is used.

    Examples:
        >>> jaxops.CSR([1.0, 2.0, 3.0], [0, 1, 1], [0, 2, 3], (2, 2)).todense().tolist()
        [[1.0, 2.0], [0.0, 3.0]]
    """

    __slots__ = ()
    __module__ = "jaxops"  # Pickles record this, and must outlive any move of the class.

    format = "csr"
    # Each format has its guard at another position, so that a checkpoint without keys does not
    # restore into another format.
    _leaf_names = ("data", "indices", "indptr", "guard", *_CSC_NAMES)
    _csr_names, _csc_names = ("indptr", "indices"), _CSC_NAMES
    _compressed_axis = 0
    _scipy_type = scipy.sparse.csr_array

    @classmethod
    def from_bcsr(cls, matrix: BCSR) -> CSR:
        """Converts from JAX's sparse module.

        Args:
            matrix: A `BCSR` with no batch or dense dimension.

        Returns:
            A matrix in which the out-of-range indices of `matrix` are padding.

        Examples:
            >>> from jax.experimental.sparse import BCSR
            >>> jaxops.CSR.from_bcsr(BCSR.fromdense(jnp.eye(2))).nnz
            2
        """
        interop.check_jax_sparse("CSR.from_bcsr", matrix, "BCSR")
        is_padding = interop.widen_indices(matrix.indices) >= matrix.shape[1]
        indices = jnp.where(is_padding, 0, matrix.indices)
        # Padding may lie within a row, and its index 0 needs at least one column.
        slots = cls(matrix.data, indices, matrix.indptr, (matrix.shape[0], matrix.shape[1] or 1))
        row, col, mask = derived.compute_coordinates(slots)
        return COO(matrix.data, row, col, matrix.shape, mask & ~is_padding).tocsr()

    def to_bcsr(self) -> BCSR:
        """Converts to JAX's sparse module.

        Returns:
            A `BCSR` in which padding is zero and out of range.

        Examples:
            >>> jaxops.CSR.from_dense([[1.0, 0.0]]).to_bcsr()
            BCSR(float32[1, 2], nse=1)
        """
        self._check_unbatched("CSR.to_bcsr")
        data, _, col = derived.compute_jax_coordinates(self)
        return BCSR((data, col.astype(self.indptr.dtype), self.indptr), shape=self.shape)

    @property
    def T(self) -> CSC:
        """The transpose, without conjugation. It shares every array."""
        return CSC._from_indices(self.shape[::-1], self.data, self._csc_index, self._csr_index)

    def tocsr(self) -> CSR:
        """Returns the matrix itself.

        Examples:
            >>> A = jaxops.CSR.from_dense([[1.0]])
            >>> A.tocsr() is A
            True
        """
        return self


class CSC(_Compressed):
    """Compressed sparse columns: a `CSR` with the roles of rows and columns exchanged.

    Args:
        data: One value for each slot.
        indices: One row for each slot.
        indptr: One offset for each column, and one more.
        shape: `(row_count, column_count)`, as constants.

    Raises:
        ValueError: For an invalid concrete index. An invalid traced one fails when it is used.

    Examples:
        >>> jaxops.CSC([1.0, 2.0, 3.0], [0, 0, 1], [0, 1, 3], (2, 2)).todense().tolist()
        [[1.0, 2.0], [0.0, 3.0]]
    """

    __slots__ = ()
    __module__ = "jaxops"

    format = "csc"
    _leaf_names = ("data", "guard", "indices", "indptr", *_CSR_NAMES)
    _csr_names, _csc_names = _CSR_NAMES, ("indptr", "indices")
    _compressed_axis = 1
    _scipy_type = scipy.sparse.csc_array

    @property
    def T(self) -> CSR:
        """The transpose, without conjugation. It shares every array."""
        return CSR._from_indices(self.shape[::-1], self.data, self._csc_index, self._csr_index)

    def tocsr(self) -> CSR:
        """Groups the entries by row, keeping their order within each. Duplicates stay apart.

        Returns:
            A matrix with the same capacity.

        Examples:
            >>> jaxops.CSC.from_dense([[1.0, 2.0], [3.0, 4.0]]).tocsr().data.tolist()
            [1.0, 2.0, 3.0, 4.0]
        """
        return _group_by_row(self)


class COO(LocalMatrix):
    """Coordinates: slot `e` holds `data[e]` at `(row[e], col[e])`, in any order.

    Args:
        data: One value for each slot.
        row: One row for each slot.
        col: One column for each slot.
        shape: `(row_count, column_count)`, as constants.
        mask: False for each slot that is padding. By default none is.

    Raises:
        ValueError: For an invalid concrete index. An invalid traced one fails when it is used.

    Examples:
        >>> jaxops.COO([3.0, 9.0], [1, 7], [0, 7], (2, 2), [True, False]).todense().tolist()
        [[0.0, 0.0], [3.0, 0.0]]
    """

    __slots__ = ()
    __module__ = "jaxops"

    format = "coo"
    dispatch_keys = DispatchKeySet(COO_KEY)
    _argument_names = ("row", "col", "mask")
    _leaf_names = ("data", *_argument_names, *_CSR_NAMES, *_CSC_NAMES, "guard")
    _csr_names, _csc_names = _CSR_NAMES, _CSC_NAMES

    def __init__(
        self,
        data: ArrayLike,
        row: ArrayLike,
        col: ArrayLike,
        shape: Sequence[int],
        mask: ArrayLike | None = None,
    ) -> None:
        shape = inputs.check_shape("COO", shape)
        data = inputs.to_values("COO", data)
        row = inputs.as_vector("COO", "row", row, np.integer, data.size)
        col = inputs.as_vector("COO", "col", col, np.integer, data.size)
        if mask is None:
            # NumPy's stays concrete under `jit`, but cannot take a symbolic size.
            mask = (jnp if jax.export.is_symbolic_dim(data.size) else np).ones(data.size, bool)
        mask = inputs.as_vector("COO", "mask", mask, np.bool_, data.size)
        inputs.check_indices("COO", "row", row, shape[0], mask)
        inputs.check_indices("COO", "col", col, shape[1], mask)
        csr_index, csc_index, (row, col, mask) = building.build_coordinates(row, col, mask, shape)
        self._assign(
            self._from_indices(shape, data, csr_index, csc_index, row=row, col=col, mask=mask)
        )

    @classmethod
    def from_scipy(cls, matrix: Any, capacity: int | None = None) -> COO:
        """Converts from SciPy, as SciPy would.

        Args:
            matrix: A SciPy sparse matrix or array of any format.
            capacity: The number of slots to pad to. Matrices of one shape and capacity share
                compilations.

        Returns:
            A matrix that shares no memory with `matrix`.

        Raises:
            ValueError: If `matrix` has an invalid index, or more entries than `capacity`.

        Examples:
            >>> import scipy.sparse
            >>> jaxops.COO.from_scipy(scipy.sparse.eye_array(2), capacity=3).mask.tolist()
            [True, True, False]
        """
        converted = interop.validate_scipy("COO.from_scipy", matrix).tocoo()
        arrays = converted.data, converted.row, converted.col, np.ones(converted.nnz, bool)
        data, row, col, mask = inputs.pad_slots("COO.from_scipy", capacity, *arrays)
        return cls(data, row, col, converted.shape, mask)

    @classmethod
    def from_dense(cls, dense: ArrayLike, capacity: int | None = None) -> COO:
        """Stores the nonzeros of a dense matrix.

        Args:
            dense: An array of two dimensions.
            capacity: The number of slots, by default the number of nonzeros.

        Returns:
            A matrix whose entries are sorted by row and then by column.

        Raises:
            TypeError: If `dense` is traced and there is no `capacity`.
            ValueError: If `dense` is concrete and has more nonzeros than `capacity`.

        Examples:
            >>> jaxops.COO.from_dense([[1.0, 2.0], [0.0, 3.0]]).col.tolist()
            [0, 1, 1]
        """
        data, col, indptr, shape = interop.find_nonzeros("COO.from_dense", dense, capacity, 0)
        if not isinstance(indptr, np.ndarray):
            return CSR(data, col, indptr, shape).tocoo()
        row = np.repeat(np.arange(shape[0], dtype=indptr.dtype), np.diff(indptr))
        row, mask = inputs.pad_slots("COO.from_dense", col.size, row, np.ones(row.size, bool))
        return cls(data, row, col, shape, mask)

    @classmethod
    def from_bcoo(cls, matrix: BCOO) -> COO:
        """Converts from JAX's sparse module.

        Args:
            matrix: A `BCOO` with two sparse dimensions and no others.

        Returns:
            A matrix in which the out-of-range indices of `matrix` are padding.

        Examples:
            >>> from jax.experimental.sparse import BCOO
            >>> jaxops.COO.from_bcoo(BCOO.fromdense(jnp.eye(2), nse=3)).nnz
            2
        """
        interop.check_jax_sparse("COO.from_bcoo", matrix, "BCOO")
        row, col = interop.widen_indices(matrix.indices).T
        mask = (row < matrix.shape[0]) & (col < matrix.shape[1])
        return cls(matrix.data, row, col, matrix.shape, mask)

    @property
    def row(self) -> jax.Array:
        """Each slot's row."""
        return self._get_checked_leaf("row")

    @property
    def col(self) -> jax.Array:
        """Each slot's column."""
        return self._get_checked_leaf("col")

    @property
    def mask(self) -> jax.Array:
        """False for each slot that is padding."""
        return self._get_checked_leaf("mask")

    @property
    def T(self) -> COO:
        """The transpose, without conjugation. It shares every array."""
        leaves = self._get_index_leaves()
        coordinates = {"row": leaves["col"], "col": leaves["row"], "mask": leaves["mask"]}
        indices = self._csc_index, self._csr_index
        return self._from_indices(self.shape[::-1], self.data, *indices, **coordinates)

    def tocoo(self) -> COO:
        """Returns the matrix itself.

        Examples:
            >>> A = jaxops.COO.from_dense([[1.0]])
            >>> A.tocoo() is A
            True
        """
        return self

    def tocsr(self) -> CSR:
        """Groups the entries by row, keeping their order within each. Duplicates stay apart.

        Returns:
            A matrix with the same capacity.

        Examples:
            >>> jaxops.COO([1.0, 2.0], [1, 0], [0, 0], (2, 1)).tocsr().data.tolist()
            [2.0, 1.0]
        """
        return _group_by_row(self)

    def to_bcoo(self) -> BCOO:
        """Converts to JAX's sparse module.

        Returns:
            A `BCOO` in which padding is zero and out of range.

        Examples:
            >>> jaxops.COO.from_dense([[1.0, 0.0]]).to_bcoo()
            BCOO(float32[1, 2], nse=1)
        """
        self._check_unbatched("COO.to_bcoo")
        data, row, col = derived.compute_jax_coordinates(self)
        return BCOO((data, jnp.stack([row, col], axis=1)), shape=self.shape)

    def to_scipy(self) -> Any:
        """Converts to SciPy.

        Returns:
            A `coo_array` without the padding. Half precision becomes float32.

        Examples:
            >>> jaxops.COO.from_dense([[1.0, 0.0]]).to_scipy().format
            'coo'
        """
        data, mask = self._copy_data_for_scipy(), np.asarray(self.mask)
        coordinates = np.asarray(self.row)[mask], np.asarray(self.col)[mask]
        return scipy.sparse.coo_array((data[mask], coordinates), shape=self.shape)

    def _derive_indices(self) -> tuple[CompressedIndex, CompressedIndex]:
        arguments = map(self._get_index_leaves().get, self._argument_names)
        by_row, by_column, _ = building.compress_pattern(*arguments, self.shape)
        return CompressedIndex(*by_row), CompressedIndex(*by_column)

    def _get_entry_mask(self) -> jax.Array:
        return self._get_index_leaves()["mask"]


type AnyFormat = CSR | CSC | COO


def from_scipy(matrix: Any) -> AnyFormat:
    """Converts to the format that keeps the order of SciPy's `data`, or else to a `COO`."""
    formats: dict[str, type[CSR | CSC]] = {"csr": CSR, "csc": CSC}
    return formats.get(matrix.format, COO).from_scipy(matrix)


def _group_by_row(a: CSC | COO) -> CSR:
    a._check_unbatched(a._qualify("tocsr"))
    a._check_concrete_guard(a._qualify("tocsr"))
    indptr, indices, value_indices, guard = a._csr_index
    assert value_indices is not None  # Only a CSR has none.
    data = jnp.take(replicate(a.data), value_indices, mode="fill") if a.capacity else a.data
    leaves = CSR(data, indices, indptr, a.shape)._get_index_leaves()
    # A traced guard may be invalid, and must stay so.
    return CSR._from_named_leaves(a.shape, data, leaves | {"guard": guard})
