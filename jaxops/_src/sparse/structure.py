"""The primitives of sparse algebra: merging, selecting rows, multiplying, and rebuilding.

Each has a symbolic step on indices alone, and a numeric step that is linear in the values. With
concrete patterns the symbolic step runs once, even while tracing, and leaves no padding.
"""

import os
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from jaxops._src import backends
from jaxops._src.ops.common.compressed_index import CompressedIndex
from jaxops._src.ops.common.dtypes import get_accumulation_dtype, get_native_dtype
from jaxops._src.ops.common.guard import is_guard_valid
from jaxops._src.ops.merge import merge_op
from jaxops._src.ops.select_rows import select_rows_op
from jaxops._src.ops.slots import gather_slots, sum_slots
from jaxops._src.ops.spgemm_pattern import spgemm_pattern_op
from jaxops._src.ops.spgemm_values import spgemm_values_op
from jaxops._src.sparse import inputs
from jaxops._src.sparse.entry import entry_point, is_eager
from jaxops._src.sparse.inputs import AnyArray
from jaxops._src.sparse.local_pytree import FORMAT_TYPES, LocalPytree
from jaxops._src.sparse.pytree import MatrixPytree, Shape

MAX_IMPLICIT_CAPACITY = 2**28
"""The most slots that an operation allocates for a bound that the caller did not ask for."""


class Merged(NamedTuple):
    """A `CSR` whose data is None, and for each operand, the slot there of each of its slots."""

    pattern: Any
    inverses: tuple[jax.Array, ...]

    def sum_values(self, operand_index: int, values: AnyArray) -> jax.Array:
        """Sums one operand's `values` into the slots of the pattern."""
        return sum_into_slots([values], [self.inverses[operand_index]], self.pattern.capacity)


@entry_point()
def gather_from_slots(values: jax.Array, slots: jax.Array) -> jax.Array:
    return gather_slots(values, slots)


@entry_point(2)
def sum_into_slots(values: list[jax.Array], slots: list[jax.Array], capacity: int) -> jax.Array:
    return sum_slots(values, slots, capacity)


@entry_point(2)
def sum_into_checked_slots(values: jax.Array, slots: jax.Array, capacity: int) -> jax.Array:
    """Takes only the slot `capacity` for padding, and any beyond it as invalid."""
    dtype = inputs.get_index_dtype("jaxops", capacity + 1)
    slots = inputs.saturate_indices(slots, dtype).astype(dtype)
    return sum_slots([values], [jnp.where(slots > capacity, -slots, slots)], capacity)


def check_local(name: str, a: MatrixPytree) -> LocalPytree:
    """Returns `a`, once it is known to be one matrix whose pattern can change."""
    if not isinstance(a, LocalPytree):
        raise NotImplementedError(
            f"{name} needs another pattern, and a sharded matrix keeps its own. Apply it before "
            "jaxops.shard, or change the values alone with with_data."
        )
    a._check_unbatched(name)
    a._check_concrete_guard(name)
    if a.data is not None and a.data.shape != ((capacity := a._csr_index.capacity),):
        raise ValueError(f"{name}: expected data of length {capacity}, got {a.data.shape}")
    return a


def fill_pattern(pattern: Any, data: jax.Array) -> Any:
    """Gives a new `CSR` pattern its values, and poisons integers again if it is poisoned."""
    return pattern._replace_data(poison_with_pattern(pattern, data))


def poison_with_pattern(pattern: Any, values: jax.Array) -> jax.Array:
    return values if inputs.is_concrete(*pattern._leaves) else pattern._propagate_poison(values)


def merge_patterns(name: str, *operands: MatrixPytree, capacity: int | None = None) -> Merged:
    """Returns the union of one or two patterns of one shape, sorted and without duplicates."""
    indices = [check_local(name, a)._csr_index for a in operands]
    shape, bound = operands[0].shape, sum(index.capacity for index in indices)
    with inputs.evaluate_eagerly_if_concrete(*jax.tree.leaves(indices)):
        size = bound if is_eager() or capacity is None else check_capacity(name, capacity)
        indptr, columns, *inverses = _merge(indices, shape[1], size)
        pattern = _make_pattern(name, shape, indptr, columns, capacity)
    return Merged(pattern, tuple(inverses[: len(operands)]))


def merge_duplicates(
    name: str, a: MatrixPytree, capacity: int | None = None
) -> tuple[Any, jax.Array]:
    """Returns `a` as a `CSR` without duplicates, and the new slot of each old one."""
    merged = merge_patterns(name, a, capacity=capacity)
    return fill_pattern(merged.pattern, merged.sum_values(0, a.data)), merged.inverses[0]


def select_rows(name: str, a: MatrixPytree, rows: AnyArray, capacity: int | None) -> Any:
    """Returns the `CSR` whose row `r` is row `rows[r]` of `a`."""
    index = check_local(name, a)._csr_index
    with inputs.evaluate_eagerly_if_concrete(rows, *jax.tree.leaves(index)):
        if capacity is None or is_eager():
            size = _bound_selection(name, index, rows)
        else:
            size = check_capacity(name, capacity)
        indptr, columns, slots = _select_rows(index, rows, a.shape[1], size)
        pattern = _make_pattern(name, (rows.size, a.shape[1]), indptr, columns, capacity)
        if (padding_count := pattern.capacity - size) > 0:
            slots = jnp.pad(slots, (0, padding_count), constant_values=index.capacity)
    return fill_pattern(pattern, gather_from_slots(a.data, slots))


def multiply_sparse(name: str, a: MatrixPytree, b: MatrixPytree, capacity: int | None) -> Any:
    """Returns `a @ b`, as a `CSC` if `a` is one and otherwise as a `CSR`."""
    a, b = check_local(name, a), check_local(name, b)
    if a.shape[1] != b.shape[0]:
        raise ValueError(
            f"{name}: expected a.shape[1] == b.shape[0], got the shapes {a.shape} and {b.shape}"
        )
    if a.format == "csc":
        return _multiply_by_rows(name, b.T, a.T, capacity).T
    return _multiply_by_rows(name, a, b, capacity)


def _multiply_by_rows(name: str, a: Any, b: Any, capacity: int | None) -> Any:
    indices, shape = [a._csr_index, b._csr_index], (a.shape[0], b.shape[1])
    with inputs.evaluate_eagerly_if_concrete(*jax.tree.leaves(indices)):
        if is_eager():
            size = _count_product_entries(name, indices, shape[1])
        elif capacity is None:
            raise _make_capacity_error(name, "jaxops.spgemm(A, B, capacity=...)")
        else:
            size = check_capacity(name, capacity)
        indptr, columns = _multiply_patterns(indices, shape[1], size)
        pattern = _make_pattern(name, shape, indptr, columns, capacity)
    return pattern._replace_data(_multiply_values(a, b, pattern))


def check_capacity(name: str, capacity: int) -> int:
    inputs.count_padding(name, capacity, 0)
    return int(capacity)


def _make_capacity_error(name: str, call: str) -> TypeError:
    return TypeError(
        f"{name}: the result's size depends on a traced pattern or index, and has no useful bound. "
        f"Pass one, as in {call}."
    )


def _make_pattern(
    name: str, shape: Shape, indptr: AnyArray, indices: AnyArray, capacity: int | None
) -> Any:
    """Returns a `CSR` without values. If it is concrete, it has `capacity` slots or no padding."""
    if is_eager():
        indptr = np.asarray(indptr)
        inputs.check_compressed(name, indptr, indices, shape[1])
        (indices,) = inputs.pad_slots(name, capacity, np.asarray(indices)[: indptr[-1]])
    return FORMAT_TYPES["csr"]._rebuild(shape, {"indices": indices, "indptr": indptr})


def _bound_selection(name: str, index: CompressedIndex, rows: AnyArray) -> int:
    if inputs.is_concrete(index.indptr):
        lengths = np.diff(np.asarray(index.indptr))
        if inputs.is_concrete(rows):
            return int(lengths[np.asarray(rows)].sum(dtype=np.int64))
        if (bound := rows.size * int(lengths.max(initial=0))) <= MAX_IMPLICIT_CAPACITY:
            return bound
    elif rows.size < 2 or (inputs.is_concrete(rows) and np.unique(rows).size == rows.size):
        return index.capacity if rows.size else 0
    raise _make_capacity_error(name, "A.take(indices, axis, capacity=...)")


def _count_product_entries(name: str, indices: list[CompressedIndex], column_count: int) -> int:
    dtype = np.result_type(*(index.indices.dtype for index in indices))
    arrays = (np.asarray(array, dtype) for index in indices for array in index[:2])
    sizes = *(index.row_count for index in indices), column_count, os.process_cpu_count() or 1
    if (nnz := backends.cpu.count_product_entries(*arrays, *sizes)) < 0:
        raise ValueError(f"{name}: an operand was built from an invalid traced index")
    return int(nnz)


def _unify_indices(indices: list[CompressedIndex], capacity: int) -> list[CompressedIndex]:
    """Casts to an index dtype that holds `capacity`, and moves any invalid guard to the first."""
    dtype = inputs.get_index_dtype("jaxops", capacity, *(index.indices for index in indices))
    guard: Any = indices[0].guard
    for index in indices[1:]:
        other: Any = index.guard
        guard = guard if other is None else jnp.where(is_guard_valid(other), guard, 0)
    arrays = (jax.tree.map(lambda x: x.astype(dtype), index.arrays) for index in indices)
    first, *others = (CompressedIndex(*x) for x in arrays)
    return [first._replace(guard=guard), *others]


@entry_point(1, 2)
def _merge(indices: list[CompressedIndex], column_count: int, capacity: int) -> Any:
    empty = CompressedIndex(jnp.zeros_like(indices[0].indptr), indices[0].indices[:0])
    operands = _unify_indices([*indices, empty][:2], capacity)
    return merge_op(*operands, column_count=column_count, capacity=capacity)


@entry_point(2, 3)
def _select_rows(index: CompressedIndex, rows: jax.Array, column_count: int, capacity: int) -> Any:
    (index,) = _unify_indices([index], capacity)
    rows = inputs.saturate_indices(rows, index.indices.dtype).astype(index.indices.dtype)
    return select_rows_op(index, rows, column_count=column_count, capacity=capacity)


@entry_point(1, 2)
def _multiply_patterns(indices: list[CompressedIndex], column_count: int, capacity: int) -> Any:
    operands = _unify_indices(indices, capacity)
    return spgemm_pattern_op(*operands, column_count=column_count, capacity=capacity)


@entry_point()
def _multiply_values(a: LocalPytree, b: LocalPytree, pattern: LocalPytree) -> jax.Array:
    dtype = jnp.result_type(a.data, b.data)
    kernel_dtype = get_accumulation_dtype(get_native_dtype(dtype))
    factors = a, b, pattern
    indices = [*(x._csr_index for x in factors), *(x._csc_index for x in factors)]
    indices = _unify_indices([index._replace(guard=None) for index in indices], 0)
    values = (x.data.astype(dtype).astype(kernel_dtype) for x in (a, b))
    return poison_with_pattern(pattern, spgemm_values_op(*values, None, *indices).astype(dtype))
