"""The methods that all formats share."""

import abc
from collections.abc import Sequence
from typing import Any, Self

import jax
import jax.numpy as jnp
import numpy as np

from jaxops._src.ops.common.compressed_index import (
    has_valid_indices,
    poison_if_invalid,
    propagate_poison,
)
from jaxops._src.ops.common.dtypes import get_accumulation_dtype, get_native_dtype
from jaxops._src.ops.common.sharding import replicate
from jaxops._src.sparse import derived, inputs
from jaxops._src.sparse.inputs import AnyArray, is_concrete
from jaxops._src.sparse.local_pytree import LocalPytree
from jaxops._src.sparse.matrix import SparseMatrix
from jaxops._src.sparse.pytree import Shape


class LocalMatrix(LocalPytree, SparseMatrix):
    """A matrix that is not sharded. Its `data` stays in the order that it was given."""

    __slots__ = ()

    @property
    def capacity(self) -> int:
        """The number of slots."""
        return self._csr_index.capacity

    @property
    def nnz(self) -> int | jax.Array:
        """The number of entries: an int where it is concrete, and an array where it is traced."""
        indptr = self._get_checked_leaf(min(self._csr_names, self._csc_names, key=len)[0])
        if is_concrete(indptr) and indptr.ndim == 1:
            return int(np.asarray(indptr)[-1])
        return indptr[..., -1]

    def todense(self) -> jax.Array:
        """Converts to a dense array, in which duplicates are summed.

        Returns:
            An array of shape `shape` and dtype `dtype`.

        Examples:
            >>> jaxops.COO([1.0, 2.0], [0, 0], [1, 1], (1, 2)).todense().tolist()
            [[0.0, 3.0]]
        """
        self._check_unbatched(self._qualify("todense"))
        return derived.compute_dense(self)

    toarray = todense

    def tocsc(self) -> Any:
        """Groups the entries by column, keeping their order within each. Duplicates stay apart.

        Returns:
            A `CSC` with the same capacity.

        Examples:
            >>> jaxops.CSR.from_dense([[1.0, 2.0], [3.0, 4.0]]).tocsc().data.tolist()
            [1.0, 3.0, 2.0, 4.0]
        """
        return self if self.format == "csc" else self.T.asformat("csr").T

    @abc.abstractmethod
    def to_scipy(self) -> Any:
        """Converts to a SciPy sparse array of this format."""

    def pad(self, shape: Sequence[int]) -> Self:
        """Appends empty rows and columns.

        Args:
            shape: The new `(row_count, column_count)`.

        Returns:
            A matrix with the same slots.

        Raises:
            ValueError: If a dimension of `shape` is smaller than the current one.

        Examples:
            >>> jaxops.CSR.from_dense([[1.0]]).pad((2, 2)).todense().tolist()
            [[1.0, 0.0], [0.0, 0.0]]
        """
        name = self._qualify("pad")
        self._check_unbatched(name)
        shape = inputs.check_shape(name, shape)
        if shape[0] < self.shape[0] or shape[1] < self.shape[1]:
            raise ValueError(f"{name} cannot shrink {self.shape} to {shape}")
        leaves = self._get_index_leaves()

        def pad_indptrs(indptrs: Any) -> Any:
            return [
                indptr.__array_namespace__().pad(indptr, (0, new - old), mode="edge")
                for indptr, old, new in zip(indptrs, self.shape, shape, strict=True)
            ]

        names = self._csr_names[0], self._csc_names[0]
        indptrs = inputs.apply_on_host_if_concrete(pad_indptrs, [leaves[key] for key in names])
        return self._resize(shape, self.data, leaves | dict(zip(names, indptrs, strict=True)))

    def with_capacity(self, capacity: int) -> Self:
        """Appends slots of padding. Nothing is sorted again, and a concrete call compiles nothing.

        Args:
            capacity: The new number of slots.

        Returns:
            A matrix with the same entries.

        Raises:
            ValueError: If `capacity` is below the current one, or beyond the index dtype.

        Examples:
            >>> jaxops.CSR.from_dense([[1.0, 2.0]]).with_capacity(3)
            CSR(shape=(1, 2), dtype=float32, nnz=2, padding=1)
        """
        name = self._qualify("with_capacity")
        self._check_unbatched(name)
        padding_count = inputs.count_padding(name, capacity, self.capacity)
        index_dtype = self._csr_index.indices.dtype
        if capacity > np.iinfo(index_dtype).max:
            raise ValueError(f"{name}: the capacity {capacity} does not fit {index_dtype} indices")

        def append_zeros(array: Any) -> Any:
            return array.__array_namespace__().pad(array, (0, padding_count))

        def append_slots(leaves: dict[str, Any]) -> dict[str, Any]:
            slots = np.arange(self.capacity, capacity, dtype=index_dtype)
            return {
                key: leaf.__array_namespace__().concatenate([leaf, slots])
                if key.endswith("value_indices")
                else append_zeros(leaf)
                for key, leaf in leaves.items()
            }

        leaves = self._get_index_leaves()
        per_slot = {key: x for key, x in leaves.items() if not key.endswith(("indptr", "guard"))}
        data = inputs.apply_on_host_if_concrete(append_zeros, replicate(self.data))
        leaves |= inputs.apply_on_host_if_concrete(append_slots, per_slot)
        return self._resize(self.shape, data, leaves)

    def __repr__(self) -> str:
        prefix = f"{type(self).__name__}(shape={self.shape}"
        is_vector = isinstance(self.data, AnyArray) and self.data.ndim == 1
        if not is_vector or not self._has_leaf_types(()):
            return f"{prefix}, data={self.data!r})"
        prefix = f"{prefix}, dtype={self.dtype}"
        if not is_concrete(*self._get_index_leaves().values()):
            return f"{prefix}, capacity={self.capacity})"
        if not self._has_valid_host_pattern():
            return f"{prefix}, capacity={self.capacity}, with invalid indices)"
        suffix = ", static pattern" if self._static_pattern else ""
        return f"{prefix}, nnz={self.nnz}, padding={self.capacity - self.nnz}{suffix})"

    def _resize(self, shape: Shape, data: jax.Array, leaves: dict[str, Any]) -> Self:
        """An invalid index must stay invalid, though the new shape or capacity may hold it."""
        if not is_concrete(*leaves.values()) or not self._has_valid_host_pattern():
            is_valid = has_valid_indices(self._csr_index, self._csc_index)
            for key in (self._csr_names[0], self._csc_names[0]):
                leaves[key] = poison_if_invalid(is_valid, leaves[key])
        return self._from_named_leaves(shape, data, leaves)

    def _reshard_values(self, values: jax.Array) -> jax.Array:
        return replicate(values)

    def _count_row_entries(self) -> jax.Array:
        return jnp.diff(self._csr_index.indptr)

    def _propagate_poison(self, result: jax.Array) -> jax.Array:
        return propagate_poison(result, self._csr_index, self._csc_index)

    def _copy_data_for_scipy(self) -> np.ndarray:
        """Returns the values in a dtype that SciPy has."""
        self._check_unbatched(self._qualify("to_scipy"))
        data = np.array(self.data)
        is_in_scipy = issubclass(data.dtype.type, np.number | np.bool) and data.dtype != np.float16
        if is_in_scipy:
            return data
        return data.astype(get_accumulation_dtype(get_native_dtype(data.dtype)))
