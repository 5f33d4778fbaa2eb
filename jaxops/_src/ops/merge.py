"""The union of two patterns of one shape, with sorted rows and no duplicates."""

from collections.abc import Callable

import jax
import jax.numpy as jnp

from jaxops._src.library.operator import define
from jaxops._src.ops.common.batching import make_batching_rule, map_over_batch
from jaxops._src.ops.common.compressed_index import CompressedIndex, decompress_index
from jaxops._src.ops.common.native import register_cpu
from jaxops._src.ops.common.new_pattern import find_distinct, make_vector_types

# Each inverse has the result's slot for each slot of that operand, and `capacity` for padding. Only
# the guard of `csr_index` is checked.
merge_op = define(
    "jaxops::merge(Tensor?[] csr_index, Tensor?[] other_index, *, int column_count, int capacity)"
    " -> (Tensor indptr, Tensor indices, Tensor inverse, Tensor other_inverse)"
)


def _infer_result_types(
    csr_index: CompressedIndex, other_index: CompressedIndex, *, column_count: int, capacity: int
) -> tuple[jax.ShapeDtypeStruct, ...]:
    lengths = csr_index.row_count + 1, capacity, csr_index.capacity, other_index.capacity
    return make_vector_types("jaxops.merge", (csr_index, other_index), *lengths)


def _compute_reference(
    csr_index: CompressedIndex, other_index: CompressedIndex, *, column_count: int, capacity: int
) -> tuple[jax.Array, ...]:
    def merge_unbatched(*indices: CompressedIndex) -> tuple[jax.Array, ...]:
        first, second = (decompress_index(index, column_count) for index in indices)
        row, col = jnp.append(first.row, second.row), jnp.append(first.col, second.col)
        is_valid, row_count = first.is_valid & second.is_valid, csr_index.row_count
        distinct, inverse = find_distinct(row, col, is_valid, row_count, capacity)
        inverses = map(_order_by_slot, jnp.split(inverse, [first.row.size]), indices, strict=True)
        return distinct.compress(row_count, *inverses)

    return map_over_batch(merge_unbatched, (csr_index, 1), (other_index, 1))


def _order_by_slot(by_entry: jax.Array, index: CompressedIndex) -> jax.Array:
    if index.value_indices is None:
        return by_entry
    return jax.lax.sort((index.value_indices, by_entry))[1]


def _call_cpu(
    call_handler: Callable[..., tuple[jax.Array, ...]],
    csr_index: CompressedIndex,
    other_index: CompressedIndex,
    *,
    column_count: int,
    capacity: int,
) -> tuple[jax.Array, ...]:
    return call_handler(*csr_index.arrays, *other_index.arrays, column_count=column_count)


merge_op.register_abstract_eval(_infer_result_types)
merge_op.register_kernel("Reference", _compute_reference)
merge_op.register_batching(make_batching_rule(merge_op, {"csr_index": 1, "other_index": 1}))
register_cpu(merge_op, _call_cpu)
