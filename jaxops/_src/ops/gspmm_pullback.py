"""Both cotangents of `gspmm` in one pass, since each reads the same rows of `cotangent`."""

from collections.abc import Callable

import jax

from jaxops._src.library.operator import define
from jaxops._src.library.signature import ArrayType
from jaxops._src.ops.common import features
from jaxops._src.ops.common.compressed_index import CompressedIndex
from jaxops._src.ops.common.decomposition import register_decomposition
from jaxops._src.ops.declarations import gsddmm_op
from jaxops._src.ops.gspmm import gspmm_op

gspmm_pullback_op = define(
    "jaxops::gspmm_pullback(Tensor cotangent, Tensor x, Tensor edge, Tensor?[] csr_index,"
    " Tensor?[] csc_index) -> (Tensor x_cotangent, Tensor edge_cotangent)"
)

type _Cotangents = tuple[jax.Array, jax.Array]


def _infer_result_types(
    cotangent: ArrayType,
    x: ArrayType,
    edge: ArrayType,
    csr_index: CompressedIndex,
    csc_index: CompressedIndex,
) -> tuple[ArrayType, ArrayType]:
    return x, edge


def _compute_decomposition(
    cotangent: jax.Array,
    x: jax.Array,
    edge: jax.Array,
    csr_index: CompressedIndex,
    csc_index: CompressedIndex,
) -> _Cotangents:
    return (
        features.compute_cotangent(x, gspmm_op, cotangent, edge, None, csc_index, csr_index),
        features.compute_cotangent(edge, gsddmm_op, cotangent, x, None, csr_index, csc_index),
    )


def _call_native(
    call_handler: Callable[..., _Cotangents],
    cotangent: jax.Array,
    x: jax.Array,
    edge: jax.Array,
    csr_index: CompressedIndex,
    csc_index: CompressedIndex,
) -> _Cotangents:
    return call_handler(*csc_index.arrays, cotangent, x, edge)


gspmm_pullback_op.register_abstract_eval(_infer_result_types)
register_decomposition(gspmm_pullback_op, _compute_decomposition)
gspmm_pullback_op.register_core_ndims(features.make_core_ndims("cotangent", "x", "edge"))
features.register_native(gspmm_pullback_op, _call_native)
