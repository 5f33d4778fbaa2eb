"""The pattern whose row `r` is row `rows[r]` of another."""

from collections.abc import Callable

import jax
import jax.numpy as jnp

from jaxops._src.library.operator import define
from jaxops._src.library.signature import ArrayType
from jaxops._src.ops.common.batching import make_batching_rule, map_over_batch
from jaxops._src.ops.common.compressed_index import (
    CompressedIndex,
    decompress_index,
    is_in_range,
    poison_if_invalid,
    take_rows,
)
from jaxops._src.ops.common.native import register_cpu
from jaxops._src.ops.common.new_pattern import make_vector_types

# `source_slots` has the operand's slot for each slot of the result, and its capacity for padding.
select_rows_op = define(
    "jaxops::select_rows(Tensor?[] csr_index, Tensor rows, *, int column_count, int capacity)"
    " -> (Tensor indptr, Tensor indices, Tensor source_slots)"
)


def _infer_result_types(
    csr_index: CompressedIndex, rows: ArrayType, *, column_count: int, capacity: int
) -> tuple[jax.ShapeDtypeStruct, ...]:
    lengths = rows.shape[-1] + 1, capacity, capacity
    return make_vector_types("jaxops.select_rows", (csr_index, rows), *lengths)


def _compute_reference(
    csr_index: CompressedIndex, rows: jax.Array, *, column_count: int, capacity: int
) -> tuple[jax.Array, ...]:
    def select_unbatched(index: CompressedIndex, rows: jax.Array) -> tuple[jax.Array, ...]:
        starts, lengths = take_rows(index.indptr, rows), take_rows(jnp.diff(index.indptr), rows)
        indptr = jnp.cumulative_sum(lengths, dtype=rows.dtype, include_initial=True)
        # A sum that wraps is negative at first.
        is_valid = jnp.all(is_in_range(indptr, capacity + 1))
        is_valid &= jnp.all(is_in_range(rows, index.row_count))
        is_valid &= decompress_index(index, column_count).is_valid
        slots = jnp.arange(capacity, dtype=rows.dtype)
        row = jnp.searchsorted(indptr[1:], slots, side="right")
        entries = slots + take_rows(starts - indptr[:-1], row)
        is_entry = slots < indptr[-1]
        indices = jnp.where(is_entry, take_rows(index.indices, entries), 0)
        if index.value_indices is not None:
            entries = take_rows(index.value_indices, entries)
        source_slots = jnp.where(is_entry, entries, index.capacity)
        return tuple(poison_if_invalid(is_valid, x) for x in (indptr, indices, source_slots))

    return map_over_batch(select_unbatched, (csr_index, 1), (rows, 1))


def _call_cpu(
    call_handler: Callable[..., tuple[jax.Array, ...]],
    csr_index: CompressedIndex,
    rows: jax.Array,
    *,
    column_count: int,
    capacity: int,
) -> tuple[jax.Array, ...]:
    return call_handler(*csr_index.arrays, rows, column_count=column_count)


select_rows_op.register_abstract_eval(_infer_result_types)
select_rows_op.register_kernel("Reference", _compute_reference)
select_rows_op.register_batching(make_batching_rule(select_rows_op, {"csr_index": 1, "rows": 1}))
register_cpu(select_rows_op, _call_cpu)
