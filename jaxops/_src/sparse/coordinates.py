"""Reads a matrix as coordinates, and builds one from coordinates that were computed from those."""

import functools
import operator
from types import ModuleType
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from jaxops._src.ops.common.compressed_index import poison_if_invalid
from jaxops._src.sparse import derived, inputs
from jaxops._src.sparse.local_pytree import FORMAT_TYPES
from jaxops._src.sparse.pytree import MatrixPytree, Shape
from jaxops._src.sparse.structure import MAX_IMPLICIT_CAPACITY, check_local, gather_from_slots

_MAX_CONCRETE_CAPACITY = 2**34


class Coordinates(NamedTuple):
    """Each slot's position, in int32. Concrete ones are NumPy arrays, so they stay concrete."""

    row: Any
    col: Any
    mask: Any
    is_valid: Any
    """False for a poisoned pattern, which arithmetic on `row` and `col` could otherwise hide."""


def compute_slot_coordinates(a: MatrixPytree) -> tuple[jax.Array, jax.Array, jax.Array]:
    """Returns `row`, `col` and `mask`, outside of any trace if the pattern is concrete."""
    # The values are not read, and would make a constant pattern part of a trace.
    pattern = a._replace_data(None)
    with inputs.evaluate_eagerly_if_concrete(*jax.tree.leaves(pattern)):
        return derived.compute_coordinates(pattern)


def get_coordinates(name: str, a: MatrixPytree) -> Coordinates:
    row, col, mask = map(to_numpy_if_concrete, compute_slot_coordinates(check_local(name, a)))
    # Without slots, only indptr can hold the poison.
    indptr = to_numpy_if_concrete(check_local(name, a)._csr_index.indptr)
    return Coordinates(row, col, mask, (row >= 0).all() & (indptr[0] == 0))


def to_numpy_if_concrete(array: Any) -> Any:
    return np.asarray(array) if inputs.is_concrete(array) else array


def get_namespace(*arrays: object) -> ModuleType:
    """Returns NumPy if all of `arrays` are concrete, and otherwise `jax.numpy`."""
    return np if inputs.is_concrete(*arrays) else jnp


def concatenate_coordinates(parts: list[Coordinates]) -> Coordinates:
    row, col, mask, is_valid = zip(*parts, strict=True)
    concatenate = get_namespace(*row, *col, *mask).concatenate
    arrays = map(concatenate, (row, col, mask))
    return Coordinates(*arrays, functools.reduce(operator.and_, is_valid))  # type: ignore[call-arg]


def build_matrix(
    format_name: str,
    shape: Shape,
    data: jax.Array,
    coordinates: Coordinates,
    *,
    keeps_padding: bool = False,
) -> Any:
    """Returns a matrix of that format. Concrete padding is dropped unless `keeps_padding`."""
    row, col, mask, is_valid = coordinates
    row, mask = get_namespace(row, is_valid).where(is_valid, row, -1), mask | ~is_valid
    if inputs.is_concrete(row, col, mask) and not keeps_padding and not mask.all():
        slots = np.flatnonzero(mask).astype(inputs.get_index_dtype("jaxops", mask.size))
        data, row, col, mask = gather_from_slots(data, slots), row[slots], col[slots], mask[slots]
    pattern = FORMAT_TYPES["coo"]._rebuild(shape, {"row": row, "col": col, "mask": mask})
    if not inputs.is_concrete(is_valid):
        data = poison_if_invalid(is_valid, data)
    return pattern._replace_data(data).asformat(format_name)


def compute_kron(name: str, a: Any, b: Any, format_name: str) -> Any:
    """Returns the Kronecker product, with one slot for each pair of slots."""
    shape = inputs.check_shape(name, (a.shape[0] * b.shape[0], a.shape[1] * b.shape[1]))
    left, right = get_coordinates(name, a), get_coordinates(name, b)
    limit = _MAX_CONCRETE_CAPACITY if inputs.is_concrete(*left, *right) else MAX_IMPLICIT_CAPACITY
    if a.capacity * b.capacity > limit:
        raise ValueError(
            f"{name}: expected at most {limit:,} slots in the result, got {a.capacity:,} × "
            f"{b.capacity:,}. Reduce the operands with sum_duplicates(capacity=...)."
        )
    slots = Coordinates(
        (left.row[:, None] * b.shape[0] + right.row[None]).ravel(),
        (left.col[:, None] * b.shape[1] + right.col[None]).ravel(),
        (left.mask[:, None] & right.mask[None]).ravel(),
        left.is_valid & right.is_valid,
    )
    data = jnp.outer(a._mask_values(left.mask, a.data), b._mask_values(right.mask, b.data))
    return build_matrix(format_name, shape, data.ravel(), slots)
