"""A sparse matrix times a dense one: `out[row] += values[slot] * b[col]` for each entry.

`spmm` and `sddmm` are partial applications of one trilinear form, the sum over entries of
`values[slot] * (u[row] · v[col])`. So derivatives of every order use the same two operators.
"""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax.typing import DTypeLike

from jaxops._src.library.operator import define
from jaxops._src.library.signature import Arguments, ArrayType
from jaxops._src.ops.common.batching import (
    broadcast_batch_shapes,
    get_broadcast_axes,
    make_batching_rule,
    map_over_batch,
    unbroadcast,
)
from jaxops._src.ops.common.compressed_index import (
    CompressedIndex,
    Entries,
    check_indices_match,
    decompress_index,
    poison_if_invalid,
    take_rows,
)
from jaxops._src.ops.common.dtypes import (
    DType,
    check_kernel_dtypes,
    get_accumulation_dtype,
    get_kernel_dtypes,
    promote_dtypes,
)
from jaxops._src.ops.common.folding import (
    VECTOR_BYTES,
    fold_into_width,
    fold_shared_axes,
    get_shared_axes,
    is_narrow,
    unfold_from_width,
)
from jaxops._src.ops.common.matrix import Matrix, OptionalIndex
from jaxops._src.ops.common.multilinear import apply_product_rule, check_linear_in_one
from jaxops._src.ops.common.native import register_cpu
from jaxops._src.ops.common.schedule import make_plan, register_scheduled
from jaxops._src.ops.common.sharding import is_sharded, register_sharded
from jaxops._src.ops.common.sizes import is_statically_less
from jaxops._src.ops.declarations import compute_sddmm, pushforward_op

# `csc_index` gives the column count, and is the `csr_index` of the transposed product.
spmm_op = define(
    "jaxops::spmm(Tensor? matrix, Tensor b, Tensor? values=None, Tensor?[] csr_index=[],"
    " Tensor?[] csc_index=[], *, ScalarType? dtype=None) -> Tensor"
)
CORE_NDIMS = {"values": 1, "b": 2, "csr_index": 1, "csc_index": 1}

# Narrower rows of `b` have specialized kernels, which are faster than the fused `pullback`.
_MIN_FUSED_ROW_BYTES = 32


def compute_spmm(
    matrix: Matrix | None,
    b: jax.Array,
    values: jax.Array | None = None,
    csr_index: OptionalIndex = (),
    csc_index: OptionalIndex = (),
    *,
    dtype: DTypeLike,
) -> jax.Array:
    """Calls `spmm_op` with operands of any dtypes, and casts the result to `dtype`."""
    operand_dtype = promote_dtypes(*(x.dtype for x in (matrix, values, b) if x is not None))
    input_dtype, output_dtype = get_kernel_dtypes(operand_dtype, dtype)
    matrix = None if matrix is None else matrix.astype(input_dtype)
    values = None if values is None else values.astype(input_dtype)
    b = b.astype(input_dtype)
    return spmm_op(matrix, b, values, csr_index, csc_index, dtype=output_dtype).astype(dtype)


def infer_spmm_type(
    name: str,
    matrix: None,
    b: ArrayType,
    values: ArrayType,
    csr_index: CompressedIndex,
    csc_index: CompressedIndex,
    *,
    dtype: DType | None,
) -> jax.ShapeDtypeStruct:
    """Validates the arguments and returns the result's type. Errors start with `name`."""
    check_indices_match(name, csr_index, csc_index, values=values)
    batch_shape = broadcast_batch_shapes(name, ((values, csr_index, csc_index), 1), (b, 2))
    if b.shape[-2] != csc_index.row_count:
        raise ValueError(
            f"{name}: expected b.shape[-2] == column_count == {csc_index.row_count}, "
            f"got b.shape == {b.shape}"
        )
    dtype = check_kernel_dtypes(name, {"values": values, "b": b}, dtype)
    return jax.ShapeDtypeStruct((*batch_shape, csr_index.row_count, b.shape[-1]), dtype)


def compute_entry_terms(
    values: jax.Array, b: jax.Array, csr_index: CompressedIndex, entries: Entries
) -> jax.Array:
    """Returns `values[slot] * b[col]` for each unbatched entry, in the accumulation dtype."""
    if csr_index.value_indices is not None:
        values = take_rows(values, csr_index.value_indices)
    dtype = get_accumulation_dtype(values.dtype)
    return values.astype(dtype)[:, None] * take_rows(b, entries.col).astype(dtype)


def compute_reference(
    matrix: None,
    b: jax.Array,
    values: jax.Array,
    csr_index: CompressedIndex,
    csc_index: CompressedIndex,
    *,
    dtype: DType | None,
) -> jax.Array:
    def compute_unbatched(
        values: jax.Array, b: jax.Array, csr_index: CompressedIndex, csc_index: CompressedIndex
    ) -> jax.Array:
        entries = decompress_index(csr_index, csc_index.row_count)
        terms = compute_entry_terms(values, b, csr_index, entries)
        sums = jax.ops.segment_sum(terms, entries.row, csr_index.row_count)
        return poison_if_invalid(entries.is_valid, sums)

    result = map_over_batch(compute_unbatched, (values, 1), (b, 2), (csr_index, 1), (csc_index, 1))
    return result.astype(dtype or values.dtype)


def _compute_jvp(
    tangents: Arguments,
    result: jax.Array,
    matrix: None,
    b: jax.Array,
    values: jax.Array,
    csr_index: CompressedIndex,
    csc_index: CompressedIndex,
    *,
    dtype: DType | None,
) -> jax.Array:
    is_wide = is_statically_less(_MIN_FUSED_ROW_BYTES - 1, b.shape[-1] * b.itemsize)
    is_broadcast = not values.shape[:-1] == b.shape[:-2] == result.shape[:-2]
    is_real = jnp.issubdtype(values.dtype, jnp.floating) and result.dtype == values.dtype
    if len(tangents) == 2 and is_real and is_wide and not is_broadcast:
        return pushforward_op(tangents["values"], tangents["b"], values, b, csr_index, csc_index)
    spmm = functools.partial(spmm_op, None, csr_index=csr_index, csc_index=csc_index, dtype=dtype)
    first_term, *other_terms = apply_product_rule(spmm, tangents, values=values, b=b)
    return sum(other_terms, first_term)


def compute_transpose(
    cotangent: jax.Array,
    linear_names: frozenset[str],
    matrix: None,
    b: jax.Array,
    values: jax.Array,
    csr_index: CompressedIndex,
    csc_index: CompressedIndex,
    *,
    dtype: DType | None = None,
) -> Arguments:
    check_linear_in_one("jaxops.spmm", linear_names, "values", "b")
    if "values" in linear_names:
        return {"values": compute_values_cotangent(values, cotangent, b, csr_index, csc_index)}
    return {"b": compute_dense_cotangent(b, cotangent, values, csc_index, csr_index)}


def compute_dense_cotangent(
    primal_type: ArrayType,
    b: jax.Array,
    values: jax.Array,
    csr_index: CompressedIndex,
    csc_index: CompressedIndex,
) -> jax.Array:
    """Returns `spmm`, summed over the batch dimensions that `primal_type` is broadcast along."""
    batch_shape = broadcast_batch_shapes("jaxops.spmm", ((values, csr_index, csc_index), 1), (b, 2))
    dtype = _get_summand_dtype(primal_type, 2, batch_shape)
    product = compute_spmm(None, b, values, csr_index, csc_index, dtype=dtype)
    return unbroadcast(product, primal_type)


def compute_values_cotangent(
    primal_type: ArrayType,
    u: jax.Array,
    v: jax.Array,
    csr_index: CompressedIndex,
    csc_index: CompressedIndex,
) -> jax.Array:
    """Returns `sddmm`, summed over the batch dimensions that `primal_type` is broadcast along."""
    u, v = fold_shared_axes(primal_type, csr_index, csc_index, u, v)
    dtype = _get_summand_dtype(primal_type, 1, u.shape[:-2])
    return unbroadcast(compute_sddmm(None, u, v, csr_index, csc_index, dtype=dtype), primal_type)


def _get_summand_dtype(primal_type: ArrayType, core_ndim: int, batch_shape: Sequence[int]) -> DType:
    """Avoids rounding to half precision before a sum over `batch_shape`."""
    is_summed = get_broadcast_axes(primal_type.shape[:-core_ndim], batch_shape)
    return get_accumulation_dtype(primal_type.dtype) if is_summed else primal_type.dtype


_batch_by_broadcasting = make_batching_rule(spmm_op, CORE_NDIMS)


def _batch_operands(
    axes: Arguments,
    matrix: None,
    b: jax.Array,
    values: jax.Array,
    csr_index: CompressedIndex,
    csc_index: CompressedIndex,
    *,
    dtype: DType | None,
) -> tuple[jax.Array, int]:
    # If only `b` is mapped, along one of its last two axes, merging those two needs no copy.
    is_only_b_mapped = jax.tree.leaves(axes) == [axes["b"]]
    if is_only_b_mapped and (axes["b"] or 0) >= b.ndim - 2 and not is_sharded(b):
        merged_b = jax.lax.collapse(b, b.ndim - 2)
        merged_result = spmm_op(None, merged_b, values, csr_index, csc_index, dtype=dtype)
        result = merged_result.reshape(*merged_result.shape[:-1], *b.shape[-2:])
        return result, result.ndim - b.ndim + axes["b"]
    return _batch_by_broadcasting(axes, None, b, values, csr_index, csc_index, dtype=dtype)


def _call_cpu(
    call_handler: Callable[..., jax.Array],
    matrix: None,
    b: jax.Array,
    values: jax.Array,
    csr_index: CompressedIndex,
    csc_index: CompressedIndex,
    *,
    dtype: DType | None,
) -> jax.Array:
    batch_ndim, shared_axes = _get_batch_layout(b, values, csr_index, csc_index)
    # The handler itself groups the vectors of the last batch axis, without a transposed copy.
    handler_groups_vectors = b.shape[-1] == 1 and shared_axes[-1:] == (batch_ndim - 1,)
    # XLA's CPU transposes are slow, so folding gains less unless it also saves gathering `values`.
    limit_bytes = VECTOR_BYTES // 3 if csr_index.value_indices is None else VECTOR_BYTES
    if shared_axes and is_narrow(b, limit_bytes) and not handler_groups_vectors:
        return _compute_folded(b, values, csr_index, csc_index, dtype)
    return call_handler(*csr_index.arrays, *get_column_major_index(csr_index, csc_index), values, b)


def _call_cuda(
    call_handler: Callable[..., jax.Array],
    matrix: None,
    b: jax.Array,
    values: jax.Array,
    csr_index: CompressedIndex,
    csc_index: CompressedIndex,
    *,
    dtype: DType | None,
) -> jax.Array:
    _, shared_axes = _get_batch_layout(b, values, csr_index, csc_index)
    if shared_axes and is_narrow(b):
        return _compute_folded(b, values, csr_index, csc_index, dtype)
    return call_handler(*csr_index.arrays, values, b)


def _get_batch_layout(
    b: jax.Array, values: jax.Array, csr_index: CompressedIndex, csc_index: CompressedIndex
) -> tuple[int, tuple[int, ...]]:
    """Returns the number of batch axes, and those along which only `b` varies."""
    batch_shape = broadcast_batch_shapes("jaxops.spmm", ((values, csr_index, csc_index), 1), (b, 2))
    return len(batch_shape), get_shared_axes(batch_shape, values, csr_index, csc_index)


def _compute_folded(
    b: jax.Array,
    values: jax.Array,
    csr_index: CompressedIndex,
    csc_index: CompressedIndex,
    dtype: DType | None,
) -> jax.Array:
    """Computes the product with the batch axes along which only `b` varies as extra columns."""
    batch_ndim, shared_axes = _get_batch_layout(b, values, csr_index, csc_index)
    b = jax.lax.broadcast_to_rank(b, batch_ndim + 2)
    folded_b = fold_into_width(b, shared_axes)
    folded_result = spmm_op(None, folded_b, values, csr_index, csc_index, dtype=dtype)
    return unfold_from_width(folded_result, shared_axes, b.shape)


def get_column_major_index(
    csr_index: CompressedIndex, csc_index: CompressedIndex
) -> tuple[jax.Array, jax.Array] | tuple[None, None]:
    """Returns `indptr` and `indices` of `csc_index` if `values` is stored by column.

    With them, a CPU handler reads `values` sequentially, which is faster for a narrow operand.
    """
    if csc_index.value_indices is None and csr_index.value_indices is not None:
        return csc_index.indptr, csc_index.indices
    return None, None


def make_cuda_plan(
    result_types: Sequence[ArrayType],
    indptr: ArrayType,
    indices: ArrayType,
    value_indices: ArrayType | None,
    values: ArrayType,
    b: ArrayType,
    *epilogue_buffers: ArrayType,
) -> Any:
    return make_plan("spmm", result_types[0].shape[:-2], indptr, indices, b)


spmm_op.register_abstract_eval(functools.partial(infer_spmm_type, "jaxops.spmm"))
spmm_op.register_kernel("Reference", compute_reference)
spmm_op.register_jvp(_compute_jvp)
spmm_op.register_transpose(compute_transpose)
spmm_op.register_batching(_batch_operands)
register_sharded(spmm_op, CORE_NDIMS)
register_cpu(spmm_op, _call_cpu)
register_scheduled(spmm_op, _call_cuda, make_cuda_plan)
