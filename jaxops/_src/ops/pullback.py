"""Both cotangents of `spmm` in one pass, since each reads the same rows of `cotangent`."""

from collections.abc import Callable, Sequence
from typing import Any

import jax

from jaxops._src import backends
from jaxops._src.library.operator import define
from jaxops._src.library.signature import ArrayType
from jaxops._src.ops import spmm
from jaxops._src.ops.common.compressed_index import CompressedIndex
from jaxops._src.ops.common.decomposition import register_decomposition
from jaxops._src.ops.common.native import register_cpu
from jaxops._src.ops.common.schedule import get_problem_size, make_plan, register_scheduled

pullback_op = define(
    "jaxops::pullback(Tensor cotangent, Tensor values, Tensor b, Tensor?[] csr_index,"
    " Tensor?[] csc_index) -> (Tensor values_cotangent, Tensor b_cotangent)"
)
_CORE_NDIMS = {**spmm.CORE_NDIMS, "cotangent": 2}

type _Cotangents = tuple[jax.Array, jax.Array]


def _infer_result_types(
    cotangent: ArrayType,
    values: ArrayType,
    b: ArrayType,
    csr_index: CompressedIndex,
    csc_index: CompressedIndex,
) -> tuple[ArrayType, ArrayType]:
    return values, b


def _compute_decomposition(
    cotangent: jax.Array,
    values: jax.Array,
    b: jax.Array,
    csr_index: CompressedIndex,
    csc_index: CompressedIndex,
) -> _Cotangents:
    return (
        spmm.compute_values_cotangent(values, cotangent, b, csr_index, csc_index),
        spmm.compute_dense_cotangent(b, cotangent, values, csc_index, csr_index),
    )


def _call_cpu(
    call_handler: Callable[..., _Cotangents],
    cotangent: jax.Array,
    values: jax.Array,
    b: jax.Array,
    csr_index: CompressedIndex,
    csc_index: CompressedIndex,
) -> _Cotangents:
    # The handler iterates over the transposed matrix, so the two indices are swapped.
    column_major_index = spmm.get_column_major_index(csc_index, csr_index)
    return call_handler(*csc_index.arrays, *column_major_index, values, cotangent, b)


def _call_cuda(
    call_handler: Callable[..., _Cotangents],
    cotangent: jax.Array,
    values: jax.Array,
    b: jax.Array,
    csr_index: CompressedIndex,
    csc_index: CompressedIndex,
) -> _Cotangents:
    size = get_problem_size(b.shape[:-2], csc_index.indptr, csc_index.indices, cotangent)
    if backends.cuda.should_fuse_gradients(size, csc_index.value_indices is not None):
        return call_handler(*csc_index.arrays, values, cotangent, b)
    return _compute_decomposition(cotangent, values, b, csr_index, csc_index)


def _make_cuda_plan(
    result_types: Sequence[ArrayType],
    indptr: ArrayType,
    indices: ArrayType,
    value_indices: ArrayType | None,
    values: ArrayType,
    cotangent: ArrayType,
    b: ArrayType,
) -> Any:
    return make_plan("spmm_backward", b.shape[:-2], indptr, indices, cotangent)


pullback_op.register_abstract_eval(_infer_result_types)
register_decomposition(pullback_op, _compute_decomposition)
pullback_op.register_core_ndims(_CORE_NDIMS)
register_cpu(pullback_op, _call_cpu)
register_scheduled(pullback_op, _call_cuda, _make_cuda_plan)
