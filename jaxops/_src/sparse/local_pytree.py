"""The leaves of a matrix that is not sharded: their names, their validity and their storage."""

import abc
import functools
import io
from collections.abc import Mapping, Sequence
from typing import Any, ClassVar, Self

import jax
import jax.numpy as jnp
import numpy as np

from jaxops._src.library.keys import exclude
from jaxops._src.library.signature import format_array_type
from jaxops._src.ops.common.compressed_index import (
    CompressedIndex,
    poison_if_invalid,
)
from jaxops._src.ops.common.dtypes import INDEX_DTYPES
from jaxops._src.ops.common.guard import CORRUPTION_MESSAGE, has_guard_type, is_guard_valid
from jaxops._src.sparse import inputs
from jaxops._src.sparse.inputs import AnyArray, is_concrete
from jaxops._src.sparse.pytree import MatrixPytree, Shape
from jaxops._src.sparse.static_pattern import StaticPattern

FORMAT_TYPES: dict[str, Any] = {}
"""Each format's class by its `format`, for the code that the classes themselves depend on."""


class LocalPytree(MatrixPytree):
    """Holds a whole pattern twice, grouped by row and by column."""

    __slots__ = ()

    format: ClassVar[str]
    """`"csr"`, `"csc"` or `"coo"`."""

    _argument_names: ClassVar[tuple[str, ...]]
    """The index leaves that the constructor takes. The others are derived from them."""
    _csr_names: ClassVar[tuple[str, ...]]
    _csc_names: ClassVar[tuple[str, ...]]
    """The leaves of each compressed index, which has no `value_indices` if there are two."""

    def __init_subclass__(cls) -> None:
        super().__init_subclass__()
        if "format" in vars(cls):
            FORMAT_TYPES[cls.format] = cls
        jax.export.register_pytree_node_serialization(
            cls,
            serialized_name=f"{cls.__module__}.{cls.__qualname__}",
            serialize_auxdata=_serialize_metadata,
            deserialize_auxdata=cls._deserialize_metadata,
        )

    def with_static_pattern(self) -> Self:
        """Makes `data` the only leaf, so that `jax.grad` and optimizers can take the matrix.

        The pattern becomes a constant of compiled functions, so each new one recompiles. The leaf's
        key holds a digest of the pattern, so a checkpoint does not restore into another.

        Returns:
            A matrix with the same entries. Methods that change only values keep its pattern static.

        Raises:
            TypeError: If the pattern is traced.

        Examples:
            >>> W = jaxops.CSR.from_dense([[1.0, 2.0]]).with_static_pattern()
            >>> jax.grad(lambda W: (W @ jnp.array([3.0, 4.0])).sum())(W).data.tolist()
            [3.0, 4.0]
        """
        if self._static_pattern:
            return self
        self._check_unbatched(self._qualify("with_static_pattern"))
        if not is_concrete(*self._leaves[1:]):
            raise TypeError("with_static_pattern needs a concrete pattern, so call it outside jit")
        arguments = map(self._get_checked_leaf, self._argument_names)
        pattern = StaticPattern.make(type(self).__name__, self.shape, arguments, self._leaves[1:])
        return self._from_leaves(self.shape, pattern, [self.data])

    # A valid pattern is pickled as the constructor's arguments, which take a third of the memory.
    # Optimizer states and filtered trees hold other values as leaves, so all leaves are pickled.
    def __getstate__(self) -> dict[str, Any]:
        data = np.asarray(self.data) if isinstance(self.data, jax.Array) else self.data
        state = {"shape": self.shape, "data": data, "is_static": bool(self._static_pattern)}
        leaves = self._get_index_leaves()
        if self._has_valid_host_pattern():
            return state | {
                key: np.asarray(leaves[key]) for key in (*self._argument_names, "guard")
            }
        return state | {"index_leaves": leaves}

    def __setstate__(self, state: dict[str, Any]) -> None:
        data, shape = _unwrap_placeholder(state["data"]), state["shape"]
        if isinstance(data, np.ndarray) and data.dtype != jax.dtypes.float0:
            data = inputs.to_numbers(type(self).__name__, data)
        if "index_leaves" in state:
            matrix = self._from_named_leaves(shape, data, state["index_leaves"])
        elif (first_leaf := state[self._argument_names[0]]).dtype == object:
            placeholders = dict.fromkeys(self._leaf_names, _unwrap_placeholder(first_leaf))
            matrix = self._from_named_leaves(shape, data, placeholders)
        else:
            leaves = self._rebuild(shape, state)._get_index_leaves()
            # A converted matrix has the guard of its source. Version 1 has none.
            if "guard" in state:
                leaves["guard"] = inputs.adopt_array(inputs.copy_if_numpy(state["guard"]))
            matrix = self._from_named_leaves(shape, data, leaves)
        if state["is_static"]:
            matrix = matrix._replace_data(None).with_static_pattern()._replace_data(data)
        self._assign(matrix)

    def _assign(self, matrix: Self) -> None:
        """Initializes a new matrix with the state of `matrix`."""
        self._leaves, self._metadata = matrix._leaves, matrix._metadata

    @classmethod
    def _from_named_leaves(cls, shape: Shape, data: Any, leaves: Mapping[str, Any]) -> Self:
        return cls._from_leaves(shape, None, [data, *(leaves[key] for key in cls._leaf_names[1:])])

    @classmethod
    def _from_indices(
        cls,
        shape: Shape,
        data: Any,
        csr_index: CompressedIndex,
        csc_index: CompressedIndex,
        **other_leaves: Any,
    ) -> Self:
        leaves = {
            **dict(zip(cls._csr_names, csr_index.arrays, strict=False)),
            **dict(zip(cls._csc_names, csc_index.arrays, strict=False)),
            "guard": csr_index.guard,
        }
        return cls._from_named_leaves(shape, data, leaves | other_leaves)

    @classmethod
    def _rebuild(cls, shape: Shape, leaves: Mapping[str, Any]) -> Self:
        """Calls the constructor with those of `leaves` that it takes. `data` is None."""
        arguments = {key: leaves[key] for key in cls._argument_names}
        data = np.zeros(arguments[cls._argument_names[0]].shape, bool)
        constructor: Any = cls
        return constructor(data, **arguments, shape=shape)._replace_data(None)

    @classmethod
    def _deserialize_metadata(cls, serialized: bytes) -> tuple[Shape, StaticPattern | None]:
        archive = np.load(io.BytesIO(serialized))
        (row_count, column_count), *arrays = (archive[key] for key in archive.files)
        shape = int(row_count), int(column_count)
        if not arrays:
            return shape, None
        return cls._from_leaves(shape, None, [None, *arrays]).with_static_pattern()._metadata

    @property
    def _static_pattern(self) -> StaticPattern | None:
        return self._metadata[1]

    @property
    def _csr_index(self) -> CompressedIndex:
        return self._get_compressed_index(self._csr_names)

    @property
    def _csc_index(self) -> CompressedIndex:
        return self._get_compressed_index(self._csc_names)

    def _get_compressed_index(self, names: Sequence[str]) -> CompressedIndex:
        leaves = self._get_index_leaves()
        return CompressedIndex(*(leaves[key] for key in names))._replace(guard=leaves["guard"])

    def _get_index_leaves(self) -> dict[str, Any]:
        static_pattern = self._static_pattern
        arrays = static_pattern.index_leaves if static_pattern else self._leaves[1:]
        return dict(zip(self._leaf_names[1:], arrays, strict=True))

    def _get_checked_leaf(self, key: str) -> Any:
        """Returns an index leaf after checking the guard, for callers other than kernels."""
        leaves = self._get_index_leaves()
        leaf, guard = leaves[key], leaves["guard"]
        if not is_concrete(guard) and has_guard_type(guard):
            return poison_if_invalid(is_guard_valid(guard), leaf)
        self._check_concrete_guard(self._qualify(key))
        return leaf

    def _check_concrete_guard(self, name: str) -> None:
        guard = self._get_index_leaves()["guard"]
        is_readable = isinstance(guard, AnyArray) and is_concrete(guard) and has_guard_type(guard)
        if is_readable and not is_guard_valid(np.asarray(guard)):
            raise ValueError(f"{name}: {CORRUPTION_MESSAGE}")

    def _get_key_names(self) -> Sequence[str]:
        static_pattern = self._static_pattern
        return [f"data_{static_pattern.digest}"] if static_pattern else self._leaf_names

    def _has_leaf_types(self, batch_shape: tuple[int, ...]) -> bool:
        """Returns whether the index leaves are arrays with the shapes and dtypes of a pattern."""
        leaves = self._get_index_leaves()
        if not all(isinstance(leaf, AnyArray) and leaf.ndim for leaf in leaves.values()):
            return False
        guard, indices = leaves.pop("guard"), self._csr_index.indices
        lengths = {self._csr_names[0]: self.shape[0] + 1, self._csc_names[0]: self.shape[1] + 1}
        return (
            has_guard_type(guard)
            and guard.shape[:-1] == batch_shape
            and indices.dtype in INDEX_DTYPES
            and all(
                leaf.shape == (*batch_shape, lengths.get(key, indices.shape[-1]))
                and leaf.dtype == (bool if key == "mask" else indices.dtype)
                for key, leaf in leaves.items()
            )
        )

    def _has_valid_host_pattern(self) -> bool:
        """Returns whether the index leaves are one valid pattern, which must not be traced."""
        if not self._has_leaf_types(()):
            return False
        starts = (np.asarray(index.indptr)[0] for index in (self._csr_index, self._csc_index))
        return not any(starts) and bool(is_guard_valid(np.asarray(self._csr_index.guard)))

    def _check_unbatched(self, name: str) -> None:
        """Also raises for index leaves that were cast, or restored from another shape."""
        super()._check_unbatched(name)
        if not self._has_leaf_types(()):
            types = {
                key: format_array_type(leaf) if isinstance(leaf, AnyArray) else leaf
                for key, leaf in self._get_index_leaves().items()
            }
            raise TypeError(f"{name}: {CORRUPTION_MESSAGE}. The shape {self.shape} has {types}")

    def _are_leaves_consistent(self, previous: Sequence[Any]) -> bool | jax.Array:
        if not self._has_leaf_types(self._csr_index.indptr.shape[:-1]):
            return False
        # The reference poisons its result for an invalid index, where a handler would raise.
        with exclude("CPU", "CUDA"):
            rebuilt = self._derive_indices()
        indices = self._csr_index, self._csc_index
        return functools.reduce(
            jnp.logical_and, map(_are_indices_equal, indices, rebuilt, strict=True)
        )

    @abc.abstractmethod
    def _derive_indices(self) -> tuple[CompressedIndex, CompressedIndex]:
        """Groups the constructor's arguments by row and by column again."""


@jax.jit
def _are_indices_equal(left: CompressedIndex, right: CompressedIndex) -> jax.Array:
    """Ignores what `indices` holds for padding."""
    slot_indices = jax.lax.broadcasted_iota(
        left.indptr.dtype, left.indices.shape, left.indices.ndim - 1
    )
    is_padding = slot_indices >= left.indptr[..., -1:]
    are_equal = jnp.all(left.indptr == right.indptr)
    are_equal &= jnp.all((left.indices == right.indices) | is_padding)
    if left.value_indices is not None:
        are_equal &= jnp.all(left.value_indices == right.value_indices)
    return are_equal


def _serialize_metadata(metadata: tuple[Shape, StaticPattern | None]) -> bytes:
    shape, static_pattern = metadata
    buffer = io.BytesIO()
    np.savez(buffer, shape, *(static_pattern.index_leaves if static_pattern else ()))
    return buffer.getvalue()


def _unwrap_placeholder(leaf: Any) -> Any:
    """A version 1 pickle holds a non-array leaf, such as None, in an object array."""
    return leaf.item() if isinstance(leaf, np.ndarray) and leaf.dtype == object else leaf
