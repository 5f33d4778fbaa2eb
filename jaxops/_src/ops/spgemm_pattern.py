"""The pattern of sparse × sparse, with sorted rows and no duplicates."""

from collections.abc import Callable

import jax
import jax.numpy as jnp

from jaxops._src.library.operator import define
from jaxops._src.ops.common.batching import make_batching_rule, map_over_batch
from jaxops._src.ops.common.compressed_index import CompressedIndex
from jaxops._src.ops.common.native import register_cpu
from jaxops._src.ops.common.new_pattern import (
    DistinctCoordinates,
    find_distinct,
    make_vector_types,
)
from jaxops._src.ops.common.product_terms import ProductTerms, fold_product_terms

# Only the guard of `csr_index` is checked.
spgemm_pattern_op = define(
    "jaxops::spgemm_pattern(Tensor?[] csr_index, Tensor?[] other_index, *, int column_count,"
    " int capacity) -> (Tensor indptr, Tensor indices)"
)
_CORE_NDIMS = {"csr_index": 1, "other_index": 1}


def _infer_result_types(
    csr_index: CompressedIndex, other_index: CompressedIndex, *, column_count: int, capacity: int
) -> tuple[jax.ShapeDtypeStruct, ...]:
    lengths = csr_index.row_count + 1, capacity
    return make_vector_types("jaxops.spgemm_pattern", (csr_index, other_index), *lengths)


def _compute_reference(
    csr_index: CompressedIndex, other_index: CompressedIndex, *, column_count: int, capacity: int
) -> tuple[jax.Array, ...]:
    row_count = csr_index.row_count

    def add_terms(distinct: DistinctCoordinates, terms: ProductTerms) -> DistinctCoordinates:
        row, col = jnp.append(distinct.row, terms.row), jnp.append(distinct.col, terms.col)
        return find_distinct(row, col, distinct.is_valid, row_count, capacity)[0]

    def compute_unbatched(a: CompressedIndex, b: CompressedIndex) -> tuple[jax.Array, ...]:
        empty = DistinctCoordinates.make_empty(row_count, capacity, a.indptr)
        distinct, is_valid = fold_product_terms(a, b, column_count, capacity, add_terms, empty)
        return distinct._replace(is_valid=distinct.is_valid & is_valid).compress(row_count)

    return map_over_batch(compute_unbatched, (csr_index, 1), (other_index, 1))


def _call_cpu(
    call_handler: Callable[..., tuple[jax.Array, ...]],
    csr_index: CompressedIndex,
    other_index: CompressedIndex,
    *,
    column_count: int,
    capacity: int,
) -> tuple[jax.Array, ...]:
    return call_handler(*csr_index[:2], *other_index[:2], column_count=column_count)


spgemm_pattern_op.register_abstract_eval(_infer_result_types)
spgemm_pattern_op.register_kernel("Reference", _compute_reference)
spgemm_pattern_op.register_batching(make_batching_rule(spgemm_pattern_op, _CORE_NDIMS))
register_cpu(spgemm_pattern_op, _call_cpu)
