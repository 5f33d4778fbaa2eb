"""The transpose of `gather_arg_terms`: the cotangent of whichever of `values` and `b` is None."""

from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp

from jaxops._src.library.signature import Arguments, ArrayType
from jaxops._src.ops import gather_arg_terms
from jaxops._src.ops.common.batching import (
    broadcast_batch_shapes,
    make_batching_rule,
    map_over_batch,
    unbroadcast,
)
from jaxops._src.ops.common.compressed_index import CompressedIndex, poison_if_invalid
from jaxops._src.ops.common.multilinear import make_multilinear_jvp
from jaxops._src.ops.common.native import register_cpu
from jaxops._src.ops.common.schedule import make_plan, register_scheduled
from jaxops._src.ops.common.sharding import register_sharded
from jaxops._src.ops.declarations import scatter_arg_cotangent_op
from jaxops._src.ops.gather_arg_terms import gather_arg_terms_op, get_operand_indices, take_or_fill

_CORE_NDIMS = {"cotangent": 2, **gather_arg_terms.CORE_NDIMS}


def _infer_result_type(
    cotangent: ArrayType,
    values: ArrayType | None,
    b: ArrayType | None,
    arg_indices: ArrayType,
    csr_index: CompressedIndex,
    csc_index: CompressedIndex,
) -> jax.ShapeDtypeStruct:
    batch_shape = broadcast_batch_shapes(
        "jaxops::scatter_arg_cotangent",
        ((values, csr_index, csc_index), 1),
        ((cotangent, b, arg_indices), 2),
    )
    b_shape = csc_index.row_count, cotangent.shape[-1]
    core_shape = (csr_index.capacity,) if values is None else b_shape
    return jax.ShapeDtypeStruct((*batch_shape, *core_shape), cotangent.dtype)


def _compute_reference(
    cotangent: jax.Array,
    values: jax.Array | None,
    b: jax.Array | None,
    arg_indices: jax.Array,
    csr_index: CompressedIndex,
    csc_index: CompressedIndex,
) -> jax.Array:
    def compute_unbatched(
        cotangent: jax.Array,
        values: jax.Array,
        b: jax.Array,
        arg_indices: jax.Array,
        csr_index: CompressedIndex,
        csc_index: CompressedIndex,
    ) -> jax.Array:
        slots, b_indices = get_operand_indices(arg_indices, csr_index)
        if is_for_values:
            targets, factors = slots, take_or_fill(b, b_indices)
        else:
            targets, factors = b_indices, take_or_fill(values, slots)
        shape = _infer_result_type(cotangent, values, b, arg_indices, csr_index, csc_index).shape
        sums = jnp.zeros(shape, cotangent.dtype)
        if sums.size:
            terms = cotangent * factors
            sums = sums.at[targets].add(terms, mode="drop", wrap_negative_indices=False)
        return poison_if_invalid(jnp.all(arg_indices >= 0), sums)

    is_for_values = values is None
    operands = (cotangent, 2), (values, 1), (b, 2), (arg_indices, 2), (csr_index, 1), (csc_index, 1)
    return map_over_batch(compute_unbatched, *operands)


def _compute_transpose(
    result_cotangent: jax.Array,
    linear_names: frozenset[str],
    cotangent: jax.Array,
    values: jax.Array | None,
    b: jax.Array | None,
    arg_indices: jax.Array,
    csr_index: CompressedIndex,
    csc_index: CompressedIndex,
) -> Arguments:
    values, b = (result_cotangent if operand is None else operand for operand in (values, b))
    gather_arguments = values, b, arg_indices, csr_index, csc_index
    if linear_names == {"cotangent"}:
        return {"cotangent": unbroadcast(gather_arg_terms_op(*gather_arguments), cotangent)}
    return gather_arg_terms.compute_transpose(cotangent, linear_names, *gather_arguments)


def _call_cpu(
    call_handler: Callable[..., jax.Array],
    cotangent: jax.Array,
    values: jax.Array | None,
    b: jax.Array | None,
    arg_indices: jax.Array,
    csr_index: CompressedIndex,
    csc_index: CompressedIndex,
) -> jax.Array:
    factor = b if values is None else values
    return call_handler(*csr_index.arrays, arg_indices, cotangent, factor, of_values=values is None)


def _call_cuda(
    call_handler: Callable[..., jax.Array],
    cotangent: jax.Array,
    values: jax.Array | None,
    b: jax.Array | None,
    arg_indices: jax.Array,
    csr_index: CompressedIndex,
    csc_index: CompressedIndex,
) -> jax.Array:
    if values is None:
        return call_handler(*csr_index.arrays, None, b, cotangent, arg_indices, of_values=True)
    # The kernel iterates over `csc_index`, which gives an entry's slot but not its CSR index.
    if csr_index.value_indices is not None:
        operands = (arg_indices, 2), (csr_index.value_indices, 1)
        arg_indices = map_over_batch(_convert_to_slots, *operands)
    return call_handler(*csc_index.arrays, values, None, cotangent, arg_indices, of_values=False)


def _convert_to_slots(arg_indices: jax.Array, value_indices: jax.Array) -> jax.Array:
    """Maps 1-based entry indices to 1-based slots. Zeros and poisoned indices are unchanged."""
    has_entry = arg_indices > 0
    slots = take_or_fill(value_indices, (arg_indices - 1,)).astype(jnp.int32)
    return jnp.where(has_entry, slots + 1, arg_indices)


def _make_cuda_plan(
    result_types: Sequence[ArrayType],
    indptr: ArrayType,
    indices: ArrayType,
    value_indices: ArrayType | None,
    values: ArrayType | None,
    b: ArrayType,
    cotangent: ArrayType,
    arg_indices: ArrayType,
) -> Any:
    shape = result_types[0].shape
    # An absent operand reaches the handler as an empty boolean array.
    if values is None or values.dtype == bool:
        return make_plan("minmax_values_gradient", shape[:-1], indptr, indices, b)
    return make_plan("minmax_dense_gradient", shape[:-2], indptr, indices, cotangent)


scatter_arg_cotangent_op.register_abstract_eval(_infer_result_type)
scatter_arg_cotangent_op.register_kernel("Reference", _compute_reference)
scatter_arg_cotangent_op.register_jvp(make_multilinear_jvp(scatter_arg_cotangent_op))
scatter_arg_cotangent_op.register_transpose(_compute_transpose)
scatter_arg_cotangent_op.register_batching(
    make_batching_rule(scatter_arg_cotangent_op, _CORE_NDIMS)
)
register_sharded(scatter_arg_cotangent_op, _CORE_NDIMS)
register_cpu(scatter_arg_cotangent_op, _call_cpu)
register_scheduled(scatter_arg_cotangent_op, _call_cuda, _make_cuda_plan)
