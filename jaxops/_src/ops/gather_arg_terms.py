"""The terms `values[slot] * b[col]` that the `arg_indices` of `spmm_minmax` select.

In a neighbourhood of the operands that gave `arg_indices`, these terms equal the maximum or
minimum. This operator and `scatter_arg_cotangent` are partial applications of one trilinear form,
so derivatives of every order use the same two operators.
"""

import jax
import jax.numpy as jnp

from jaxops._src.library.operator import define
from jaxops._src.library.signature import Arguments, ArrayType
from jaxops._src.ops.common.batching import (
    broadcast_batch_shapes,
    make_batching_rule,
    map_over_batch,
    unbroadcast,
)
from jaxops._src.ops.common.compressed_index import CompressedIndex, poison_if_invalid
from jaxops._src.ops.common.dtypes import get_accumulation_dtype
from jaxops._src.ops.common.folding import fold_shared_axes
from jaxops._src.ops.common.multilinear import make_multilinear_jvp
from jaxops._src.ops.common.sharding import register_sharded
from jaxops._src.ops.declarations import scatter_arg_cotangent_op

gather_arg_terms_op = define(
    "jaxops::gather_arg_terms(Tensor values, Tensor b, Tensor arg_indices, Tensor?[] csr_index,"
    " Tensor?[] csc_index) -> Tensor"
)
CORE_NDIMS = {"values": 1, "b": 2, "arg_indices": 2, "csr_index": 1, "csc_index": 1}

type _IndexArrays = tuple[jax.Array, ...]


def gather_arg_terms(
    values: jax.Array,
    b: jax.Array,
    arg_indices: jax.Array,
    csr_index: CompressedIndex,
    csc_index: CompressedIndex,
) -> jax.Array:
    """Calls `gather_arg_terms_op` in the accumulation dtype."""
    values, b = (x.astype(get_accumulation_dtype(x.dtype)) for x in (values, b))
    return gather_arg_terms_op(values, b, arg_indices, csr_index, csc_index)


def _infer_result_type(
    values: ArrayType,
    b: ArrayType,
    arg_indices: ArrayType,
    csr_index: CompressedIndex,
    csc_index: CompressedIndex,
) -> jax.ShapeDtypeStruct:
    batch_shape = broadcast_batch_shapes(
        "jaxops::gather_arg_terms", ((values, csr_index, csc_index), 1), ((b, arg_indices), 2)
    )
    return jax.ShapeDtypeStruct((*batch_shape, *arg_indices.shape[-2:]), b.dtype)


def _compute_reference(
    values: jax.Array,
    b: jax.Array,
    arg_indices: jax.Array,
    csr_index: CompressedIndex,
    csc_index: CompressedIndex,
) -> jax.Array:
    def compute_unbatched(
        values: jax.Array,
        b: jax.Array,
        arg_indices: jax.Array,
        csr_index: CompressedIndex,
        csc_index: CompressedIndex,
    ) -> jax.Array:
        slots, b_indices = get_operand_indices(arg_indices, csr_index)
        is_valid = jnp.all(arg_indices >= 0)
        return poison_if_invalid(is_valid, take_or_fill(values, slots) * take_or_fill(b, b_indices))

    operands = (values, 1), (b, 2), (arg_indices, 2), (csr_index, 1), (csc_index, 1)
    return map_over_batch(compute_unbatched, *operands)


def get_operand_indices(
    arg_indices: jax.Array, csr_index: CompressedIndex
) -> tuple[_IndexArrays, _IndexArrays]:
    """Returns each term's indices in `values` and in `b`. An empty row's are out of range."""
    slots = entry_indices = arg_indices - 1
    if csr_index.value_indices is not None:
        slots = take_or_fill(csr_index.value_indices, (entry_indices,), fill_value=-1)
    b_columns = jnp.arange(arg_indices.shape[-1], dtype=jnp.int32)[None]
    b_rows = take_or_fill(csr_index.indices, (entry_indices,), fill_value=-1)
    return (slots,), (b_rows, b_columns)


def take_or_fill(array: jax.Array, indices: _IndexArrays, fill_value: int = 0) -> jax.Array:
    """Returns `array[indices]`, with `fill_value` where an index is negative or too large."""
    if array.size == 0:
        return jnp.full(indices[0].shape, fill_value, array.dtype)
    return array.at[indices].get(mode="fill", fill_value=fill_value, wrap_negative_indices=False)


def compute_transpose(
    cotangent: jax.Array,
    linear_names: frozenset[str],
    values: jax.Array,
    b: jax.Array,
    arg_indices: jax.Array,
    csr_index: CompressedIndex,
    csc_index: CompressedIndex,
) -> Arguments:
    if linear_names == {"b"}:
        sums = scatter_arg_cotangent_op(cotangent, values, None, arg_indices, csr_index, csc_index)
        return {"b": unbroadcast(sums, b)}
    cotangent, b, arg_indices = fold_shared_axes(
        values, csr_index, csc_index, cotangent, b, arg_indices
    )
    sums = scatter_arg_cotangent_op(cotangent, None, b, arg_indices, csr_index, csc_index)
    return {"values": unbroadcast(sums, values)}


gather_arg_terms_op.register_abstract_eval(_infer_result_type)
gather_arg_terms_op.register_kernel("Reference", _compute_reference)
gather_arg_terms_op.register_jvp(make_multilinear_jvp(gather_arg_terms_op))
gather_arg_terms_op.register_transpose(compute_transpose)
gather_arg_terms_op.register_batching(make_batching_rule(gather_arg_terms_op, CORE_NDIMS))
register_sharded(gather_arg_terms_op, CORE_NDIMS)
