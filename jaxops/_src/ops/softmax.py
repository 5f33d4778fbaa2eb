"""Softmax over each row's entries. Padding, and an entry whose value is -inf, get 0."""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp

from jaxops._src.library.operator import define
from jaxops._src.library.signature import Arguments, ArrayType
from jaxops._src.ops.common.batching import broadcast_batch_shapes, make_batching_rule
from jaxops._src.ops.common.compressed_index import CompressedIndex, check_indices_match
from jaxops._src.ops.common.matrix import Matrix
from jaxops._src.ops.common.native import register_cpu
from jaxops._src.ops.common.schedule import make_plan, register_scheduled
from jaxops._src.ops.common.sharding import register_sharded
from jaxops._src.ops.declarations import sddmm_op, softmax_tangent_op
from jaxops._src.ops.spmm import spmm_op
from jaxops._src.ops.spmm_minmax import spmm_minmax_op

softmax_op = define(
    "jaxops::softmax(Tensor? matrix, Tensor? values=None, Tensor?[] csr_index=[],"
    " Tensor?[] csc_index=[]) -> Tensor"
)
_CORE_NDIMS = {"values": 1, "csr_index": 1, "csc_index": 1}


def infer_softmax_type(
    csr_index: CompressedIndex, csc_index: CompressedIndex, **operands: ArrayType
) -> jax.ShapeDtypeStruct:
    """Validates `operands`, which have one element per slot, and returns the result's type."""
    name = "jaxops.softmax"
    check_indices_match(name, csr_index, csc_index, **operands)
    dtypes = {operand_name: operand.dtype.name for operand_name, operand in operands.items()}
    if set(dtypes.values()) not in ({"float32"}, {"float64"}):
        raise TypeError(f"{name}: expected one dtype, float32 or float64, got {dtypes}")
    batch_shape = broadcast_batch_shapes(name, ((*operands.values(), csr_index, csc_index), 1))
    return jax.ShapeDtypeStruct((*batch_shape, csr_index.capacity), next(iter(dtypes.values())))


def _infer_result_type(
    matrix: None, values: ArrayType, csr_index: CompressedIndex, csc_index: CompressedIndex
) -> jax.ShapeDtypeStruct:
    return infer_softmax_type(csr_index, csc_index, values=values)


def _compute_reference(
    matrix: None, values: jax.Array, csr_index: CompressedIndex, csc_index: CompressedIndex
) -> jax.Array:
    reduce_rows = functools.partial(reduce_row_values, csr_index=csr_index, csc_index=csc_index)
    shape = infer_softmax_type(csr_index, csc_index, values=values).shape
    return compose_softmax(reduce_rows, jnp.broadcast_to(values, shape))


def compose_softmax(reduce_rows: Callable[..., jax.Array], values: jax.Array) -> jax.Array:
    """Computes softmax from `reduce_rows(values, is_max=False)`, as in `reduce_row_values`."""
    maxima = reduce_rows(values, is_max=True)
    exponentials = jnp.exp(values - jnp.where(jnp.isneginf(maxima), 0, maxima))
    sums = reduce_rows(exponentials)
    # The sum is 0 for padding and for a row of -inf, unless an invalid index has poisoned it.
    return jnp.where(sums == 0, 0, exponentials / jnp.where(sums == 0, 1, sums))


def reduce_row_values(
    values: jax.Array, csr_index: CompressedIndex, csc_index: CompressedIndex, is_max: bool = False
) -> jax.Array:
    """Returns, for each slot, the sum or the maximum of `values` over the slot's row."""
    ones = jnp.ones((csc_index.row_count, 1), values.dtype)
    reductions = _reduce_rows(None, ones, values, csr_index, csc_index, is_max=is_max)
    return sddmm_op(None, reductions, ones, csr_index, csc_index)


def broadcast_row_reduction(matrix: Matrix, *, is_max: bool = False) -> jax.Array:
    """Does what `reduce_row_values` does, through the layout kernels of `matrix`."""
    ones = jnp.ones((matrix.shape[1], 1), matrix.dtype)
    return sddmm_op(matrix, _reduce_rows(matrix, ones, is_max=is_max), ones)


def _reduce_rows(*spmm_arguments: object, is_max: bool) -> jax.Array:
    return spmm_minmax_op(*spmm_arguments, is_max=True)[0] if is_max else spmm_op(*spmm_arguments)


def _compute_jvp(
    tangents: Arguments,
    result: jax.Array,
    matrix: None,
    values: jax.Array,
    csr_index: CompressedIndex,
    csc_index: CompressedIndex,
) -> jax.Array:
    return softmax_tangent_op(result, tangents["values"], csr_index, csc_index)


def _call_native(
    call_handler: Callable[..., jax.Array],
    matrix: None,
    values: jax.Array,
    csr_index: CompressedIndex,
    csc_index: CompressedIndex,
) -> jax.Array:
    return call_handler(*csr_index.arrays, values, column_count=csc_index.row_count)


def make_cuda_plan(
    result_types: Sequence[ArrayType],
    indptr: ArrayType,
    indices: ArrayType,
    *other_buffers: ArrayType | None,
) -> Any:
    empty_dense_operand = jax.ShapeDtypeStruct((0, 1), result_types[0].dtype)
    return make_plan("softmax", result_types[0].shape[:-1], indptr, indices, empty_dense_operand)


softmax_op.register_abstract_eval(_infer_result_type)
softmax_op.register_kernel("Reference", _compute_reference)
softmax_op.register_jvp(_compute_jvp)
softmax_op.register_batching(make_batching_rule(softmax_op, _CORE_NDIMS))
register_sharded(softmax_op, _CORE_NDIMS)
register_cpu(softmax_op, _call_native)
register_scheduled(softmax_op, _call_native, make_cuda_plan)
