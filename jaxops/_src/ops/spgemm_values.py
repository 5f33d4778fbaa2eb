"""The values of `c = a @ b` for sparse `a` and `b`, and their cotangents.

All three are partial applications of the sum of `a[i, k] * b[k, j] * c[i, j]`. The operator returns
whichever is None, so it is its own transpose, and each takes the same multiplications.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from jaxops._src.library.operator import define
from jaxops._src.library.placement import broadcast_varying_axes
from jaxops._src.library.signature import Arguments, ArrayType
from jaxops._src.ops.common.batching import (
    broadcast_batch_shapes,
    make_batching_rule,
    map_over_batch,
    unbroadcast,
)
from jaxops._src.ops.common.compressed_index import (
    CompressedIndex,
    decompress_index,
    poison_if_invalid,
    take_rows,
)
from jaxops._src.ops.common.dtypes import check_kernel_dtypes
from jaxops._src.ops.common.multilinear import check_linear_in_one, make_multilinear_jvp
from jaxops._src.ops.common.native import register_cpu
from jaxops._src.ops.common.product_terms import ProductTerms, fold_product_terms
from jaxops._src.ops.common.sharding import register_sharded
from jaxops._src.ops.slots import gather_slots_op, sum_slots_op

# The pattern of `c` is that which `spgemm_pattern` gives. The values have at least 32 bits.
spgemm_values_op = define(
    "jaxops::spgemm_values(Tensor? a, Tensor? b, Tensor? c, Tensor?[] a_csr, Tensor?[] b_csr,"
    " Tensor?[] c_csr, Tensor?[] a_csc, Tensor?[] b_csc, Tensor?[] c_csc) -> Tensor"
)
_NAME = "jaxops.spgemm"
_CORE_NDIMS = {argument.name: 1 for argument in spgemm_values_op.schema.arguments}


class _Factor(NamedTuple):
    values: Any
    csr_index: CompressedIndex
    csc_index: CompressedIndex

    def transpose(self) -> _Factor:
        return _Factor(self.values, self.csc_index, self.csr_index)

    def order_values_by_entry(self) -> jax.Array:
        slots = self.csr_index.value_indices
        return self.values if slots is None else gather_slots_op(self.values, slots)

    def order_by_slot(self, by_entry: jax.Array) -> jax.Array:
        slots = self.csr_index.value_indices
        if slots is None:
            return by_entry
        return sum_slots_op([by_entry], [slots], capacity=self.csr_index.capacity)


def _group_arguments(arguments: tuple[Any, ...]) -> tuple[_Factor, _Factor, _Factor]:
    """Returns the factors of `c = a @ b`, or of its transpose, such that `b` has values."""
    a, b, c = (_Factor(*arguments[i::3]) for i in range(3))
    return (b.transpose(), a.transpose(), c.transpose()) if b.values is None else (a, b, c)


def _infer_result_type(*arguments: Any) -> jax.ShapeDtypeStruct:
    a, b, c = _group_arguments(arguments)
    result, other = (a, c) if a.values is None else (c, a)
    operands: dict[str, ArrayType] = {"b": b.values, "the other operand": other.values}
    batch_shape = broadcast_batch_shapes(_NAME, (arguments, 1))
    dtype = check_kernel_dtypes(_NAME, operands, None)
    return jax.ShapeDtypeStruct((*batch_shape, result.csr_index.capacity), dtype)


def _compute_reference(*arguments: Any) -> jax.Array:
    def compute_unbatched(a: _Factor, b: _Factor, c: _Factor) -> jax.Array:
        result, other = (a, c) if a.values is None else (c, a)
        b_values, other_values = b.order_values_by_entry(), other.order_values_by_entry()
        capacity, column_count = result.csr_index.capacity, b.csc_index.row_count

        def add_terms(sums: jax.Array, terms: ProductTerms) -> jax.Array:
            entries = terms.a_entries, _find_entries(c.csr_index, terms.row, terms.col)
            targets, sources = entries if a.values is None else entries[::-1]
            products = take_rows(other_values, sources) * take_rows(b_values, terms.b_entries)
            targets = jnp.where(terms.row < a.csr_index.row_count, targets, capacity)
            return sums + sum_slots_op([products], [targets], capacity=capacity)

        zeros, _ = broadcast_varying_axes([jnp.zeros(capacity, b_values.dtype), b_values])
        sums, is_valid = fold_product_terms(
            a.csr_index, b.csr_index, column_count, c.csr_index.capacity, add_terms, zeros
        )
        is_valid &= decompress_index(c.csr_index, column_count).is_valid
        return poison_if_invalid(is_valid, result.order_by_slot(sums))

    return map_over_batch(compute_unbatched, *((x, 1) for x in _group_arguments(arguments)))


def _find_entries(index: CompressedIndex, row: jax.Array, col: jax.Array) -> jax.Array:
    """Returns the entry at each `(row, col)`, by a binary search of the sorted rows of `index`."""

    def halve_ranges(_: Any, bounds: tuple[jax.Array, jax.Array]) -> tuple[jax.Array, jax.Array]:
        low, high = bounds
        middle = low + (high - low) // 2
        is_before = (take_rows(index.indices, middle) < col) & (low < high)
        return jnp.where(is_before, middle + 1, low), jnp.where(is_before, high, middle)

    bounds = take_rows(index.indptr, row), take_rows(index.indptr, row + 1)
    return jax.lax.fori_loop(0, index.capacity.bit_length(), halve_ranges, bounds)[0]


def _compute_transpose(cotangent: jax.Array, linear_names: frozenset[str], *args: Any) -> Arguments:
    check_linear_in_one(_NAME, linear_names, "a", "b", "c")
    (name,), arguments = linear_names, spgemm_values_op.signature.bind(args, {})
    factors = {key: cotangent if arguments[key] is None else arguments[key] for key in "abc"}
    result = spgemm_values_op(**arguments | factors | {name: None})
    return {name: unbroadcast(result, arguments[name])}


def _call_cpu(call_handler: Callable[..., jax.Array], *arguments: Any) -> jax.Array:
    a, b, c = _group_arguments(arguments)
    result, other = (a, c) if a.values is None else (c, a)
    by_entry = call_handler(
        *(array for factor in (a, b, c) for array in factor.csr_index[:2]),
        b.order_values_by_entry(),
        other.order_values_by_entry(),
        column_count=b.csc_index.row_count,
        computes_a=a.values is None,
    )
    return result.order_by_slot(by_entry)


spgemm_values_op.register_abstract_eval(_infer_result_type)
spgemm_values_op.register_kernel("Reference", _compute_reference)
spgemm_values_op.register_jvp(make_multilinear_jvp(spgemm_values_op))
spgemm_values_op.register_transpose(_compute_transpose)
spgemm_values_op.register_batching(make_batching_rule(spgemm_values_op, _CORE_NDIMS))
register_cpu(spgemm_values_op, _call_cpu)
register_sharded(spgemm_values_op, _CORE_NDIMS)
