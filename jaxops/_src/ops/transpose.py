"""Builds the CSC index of a pattern from its CSR index."""

import jax

from jaxops._src.library.operator import define
from jaxops._src.library.signature import ArrayType
from jaxops._src.ops.common.batching import (
    broadcast_batch_shapes,
    make_batching_rule,
    map_over_batch,
)
from jaxops._src.ops.common.compressed_index import CompressedIndex, decompress_index
from jaxops._src.ops.common.dtypes import check_index_dtypes
from jaxops._src.ops.common.native import get_sort_scratch_bytes, register_cpu, register_cuda
from jaxops._src.ops.compress import make_index_types, sort_by_row

transpose_op = define(
    "jaxops::transpose(Tensor indptr, Tensor indices, *, int column_count)"
    " -> (Tensor indptr, Tensor indices, Tensor value_indices)"
)
_CORE_NDIMS = {"indptr": 1, "indices": 1}


def _infer_result_types(
    indptr: ArrayType, indices: ArrayType, *, column_count: int
) -> tuple[jax.ShapeDtypeStruct, ...]:
    check_index_dtypes("jaxops.transpose", indptr=indptr, indices=indices)
    batch_shape = broadcast_batch_shapes("jaxops.transpose", ((indptr, indices), 1))
    return make_index_types(batch_shape, column_count, indices)


def _compute_reference(
    indptr: jax.Array, indices: jax.Array, *, column_count: int
) -> tuple[jax.Array, ...]:
    def compute_unbatched(csr_index: CompressedIndex) -> tuple[jax.Array, ...]:
        row, col, entry_mask, is_valid = decompress_index(csr_index, column_count)
        return sort_by_row(col, row, entry_mask, is_valid, column_count)

    return map_over_batch(compute_unbatched, (CompressedIndex(indptr, indices), 1))


transpose_op.register_abstract_eval(_infer_result_types)
transpose_op.register_kernel("Reference", _compute_reference)
transpose_op.register_batching(make_batching_rule(transpose_op, _CORE_NDIMS))
transpose_op.register_core_ndims(_CORE_NDIMS)
register_cpu(transpose_op)
register_cuda(transpose_op, scratch=get_sort_scratch_bytes)
