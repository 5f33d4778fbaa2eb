"""A matrix as a pytree: its leaves, their key paths, and the detection of replaced leaves."""

import abc
import copy
import functools
import operator
import weakref
from collections.abc import Hashable, Iterable, Sequence
from typing import Any, ClassVar, Self

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import DTypeLike

from jaxops._src.jax_compat import Tracer
from jaxops._src.library.keys import DispatchKeySet
from jaxops._src.library.signature import format_array_type
from jaxops._src.ops.common.dtypes import DType
from jaxops._src.sparse.inputs import evaluate_eagerly_if_concrete, is_concrete

type Shape = tuple[int, int]


class _Metadata(tuple[Shape, Any]):
    """A matrix's auxiliary data: its shape, and the static state of its subclass.

    JAX hands it from a flattened matrix to the one that is unflattened from it. So `index_refs`,
    which takes no part in equality, shows which index leaves were replaced in between.
    """

    index_refs: tuple[weakref.ref[Any], ...] = ()

    def __reduce__(self) -> tuple[Any, ...]:
        return tuple, (tuple(self),)


class MatrixPytree(abc.ABC):
    """The state of a matrix, which the functions behind its methods need.

    The first leaf is `data`, and the others are index leaves. One of those is the guard, which
    reveals a function that was mapped over all of them. Replacing only some is detected when the
    matrix is unflattened, and invalidates the guard unless the leaves still agree.
    """

    # Every jitted call flattens the matrix, which is fastest with the two halves ready.
    __slots__ = ("_leaves", "_metadata")
    _leaves: tuple[Any, ...]
    _metadata: tuple[Shape, Any]

    dispatch_keys: ClassVar[DispatchKeySet]
    _leaf_names: ClassVar[tuple[str, ...]]
    """With their order, these are part of the stored format."""

    def __init_subclass__(cls) -> None:
        flatten = operator.attrgetter("_leaves", "_metadata")
        jax.tree_util.register_pytree_with_keys(
            cls, cls._flatten_with_keys, cls._unflatten, flatten
        )

    @property
    def data(self) -> jax.Array:
        """One value for each slot."""
        return self._leaves[0]

    @property
    def shape(self) -> Shape:
        """`(row_count, column_count)`."""
        return self._metadata[0]

    @property
    def dtype(self) -> DType:
        """The dtype of `data`."""
        return self.data.dtype

    @property
    @abc.abstractmethod
    def T(self) -> MatrixPytree:
        """The transpose, without conjugation. It shares every array."""

    def astype(self, dtype: DTypeLike) -> Self:
        """Casts the values.

        Args:
            dtype: The new dtype of `data`.

        Returns:
            A matrix with the same pattern.

        Examples:
            >>> jaxops.CSR.from_dense([[1.0, 2.0]]).astype(jnp.float16).dtype
            dtype('float16')
        """
        return self._replace_data(self.data.astype(dtype))

    def conj(self) -> Self:
        """Conjugates the values.

        Returns:
            A matrix with the same pattern.

        Examples:
            >>> jaxops.CSR.from_dense([[1 + 2j]]).conj().data.tolist()
            [(1-2j)]
        """
        return self._replace_data(self.data.conj())

    def __copy__(self) -> Self:
        return self._replace_data(self.data)

    def __deepcopy__(self, memo: dict[int, Any]) -> Self:
        return jax.tree.map(functools.partial(copy.deepcopy, memo=memo), self)

    @classmethod
    def _from_leaves(cls, shape: Shape, static: Hashable, leaves: Iterable[Any]) -> Self:
        """Makes a matrix of leaves that are known to agree."""
        return cls._unflatten((shape, static), leaves)

    @classmethod
    def _unflatten(cls, metadata: tuple[Shape, Any], children: Iterable[Any]) -> Self:
        matrix = object.__new__(cls)
        matrix._leaves, matrix._metadata = tuple(children), metadata
        index_leaves = matrix._leaves[1:]
        # Placeholders keep the references, for a function that wraps and then unwraps each leaf.
        if not _are_array_types(*map(type, index_leaves)):
            return matrix
        previous = [ref() for ref in getattr(metadata, "index_refs", ())]
        kept_count = sum(map(operator.is_, previous, index_leaves, strict=False))
        if kept_count == len(index_leaves):
            return matrix
        matrix._metadata = new_metadata = _Metadata(metadata)
        new_metadata.index_refs = tuple(map(weakref.ref, index_leaves))
        return matrix._verify_leaves(previous) if kept_count else matrix

    def _flatten_with_keys(self) -> tuple[list[tuple[Any, Any]], tuple[Shape, Any]]:
        keys = map(jax.tree_util.GetAttrKey, self._get_key_names())
        return list(zip(keys, self._leaves, strict=True)), self._metadata

    def _get_key_names(self) -> Sequence[str]:
        """Returns the leaves' keys. A checkpoint holds no static state, so a key may digest it."""
        return self._leaf_names

    def _verify_leaves(self, previous: Sequence[Any]) -> Self:
        """Returns the matrix, with its guard invalidated unless its index leaves agree."""
        leaves, position = list(self._leaves), self._leaf_names.index("guard")
        with evaluate_eagerly_if_concrete(*leaves[1:], *previous):
            are_consistent = self._are_leaves_consistent(previous)
            if is_concrete(are_consistent) and are_consistent:
                return self
            guard = leaves[position]
            leaves[position] = jnp.where(are_consistent, guard, jnp.zeros_like(guard))
        return self._from_leaves(*self._metadata, leaves)

    def _are_leaves_consistent(self, previous: Sequence[Any]) -> bool | jax.Array:
        """Returns whether the index leaves describe one pattern, after some were replaced.

        Args:
            previous: The index leaves from before, with None for any that no longer exists.
        """
        pairs = list(zip(previous, self._leaves[1:], strict=True))
        if any(
            old is None or (old.shape, old.dtype) != (new.shape, new.dtype) for old, new in pairs
        ):
            return False
        return functools.reduce(operator.and_, (jnp.all(old == new) for old, new in pairs))

    def _qualify(self, member: str) -> str:
        """Returns the name of a method or attribute as messages give it, such as `CSR.pad`."""
        return f"{type(self).__name__}.{member}"

    def _replace_data(self, data: Any) -> Self:
        matrix = object.__new__(type(self))
        matrix._leaves, matrix._metadata = (data, *self._leaves[1:]), self._metadata
        return matrix

    def _check_unbatched(self, name: str) -> None:
        """Raises for a matrix whose leaves were stacked. `name` is the caller's, for messages."""
        if any(leaf.ndim != 1 for leaf in jax.tree.leaves(self)):
            raise ValueError(
                f"{name}: expected one matrix, got a stack of matrices with the data "
                f"{format_array_type(self.data)}. Map over it with jax.vmap."
            )

    def _mask_values(self, condition: jax.Array, values: jax.Array) -> jax.Array:
        """Returns `values`, with zeros in the slots where `condition` is False."""
        values = self._reshard_values(values)
        return jnp.where(condition, values, jnp.zeros_like(values))

    @abc.abstractmethod
    def _get_entry_mask(self) -> jax.Array:
        """Returns whether each slot is an entry."""

    @abc.abstractmethod
    def _reshard_values(self, values: jax.Array) -> jax.Array:
        """Moves each slot's value to the devices that hold the slot."""

    @abc.abstractmethod
    def _count_row_entries(self) -> jax.Array: ...

    def _propagate_poison(self, result: jax.Array) -> jax.Array:
        """Poisons an integer `result` again if the pattern is invalid, since arithmetic wraps."""
        return result


@functools.cache
def _are_array_types(*types: type) -> bool:
    """False for the placeholders that JAX and other libraries build pytrees around."""
    return all(issubclass(leaf_type, jax.Array | np.ndarray | Tracer) for leaf_type in types)
