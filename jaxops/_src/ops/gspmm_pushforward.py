"""The JVP of `gspmm` in both of its operands, as one operator whose transpose is fused."""

import functools

import jax

from jaxops._src.library.signature import Arguments, ArrayType
from jaxops._src.ops.common.compressed_index import CompressedIndex
from jaxops._src.ops.common.decomposition import register_decomposition
from jaxops._src.ops.common.features import CORE_NDIM, get_feature_shape
from jaxops._src.ops.declarations import gspmm_pushforward_op
from jaxops._src.ops.gspmm import gspmm_op
from jaxops._src.ops.gspmm_pullback import gspmm_pullback_op


def _infer_result_type(
    x_tangent: ArrayType,
    edge_tangent: ArrayType,
    x: ArrayType,
    edge: ArrayType,
    csr_index: CompressedIndex,
    csc_index: CompressedIndex,
) -> jax.ShapeDtypeStruct:
    shape = (*x.shape[:-CORE_NDIM], csr_index.row_count, *get_feature_shape(x, edge))
    return jax.ShapeDtypeStruct(shape, x.dtype)


def _compute_decomposition(
    x_tangent: jax.Array,
    edge_tangent: jax.Array,
    x: jax.Array,
    edge: jax.Array,
    csr_index: CompressedIndex,
    csc_index: CompressedIndex,
) -> jax.Array:
    compute_term = functools.partial(
        gspmm_op,
        None,
        csr_index=csr_index,
        csc_index=csc_index,
        feature_shape=get_feature_shape(x, edge),
        dtype=x.dtype,
    )
    return compute_term(x_tangent, edge) + compute_term(x, edge_tangent)


def _compute_transpose(
    cotangent: jax.Array,
    linear_names: frozenset[str],
    x_tangent: jax.Array,
    edge_tangent: jax.Array,
    x: jax.Array,
    edge: jax.Array,
    csr_index: CompressedIndex,
    csc_index: CompressedIndex,
) -> Arguments:
    # Each term multiplies one tangent by one primal, so the operator is symmetric in the two pairs.
    if linear_names <= {"x", "edge"}:
        names, constants = ("x", "edge"), (x_tangent, edge_tangent)
    else:
        names, constants = ("x_tangent", "edge_tangent"), (x, edge)
    cotangents = gspmm_pullback_op(cotangent, *constants, csr_index, csc_index)
    return dict(zip(names, cotangents, strict=True))


gspmm_pushforward_op.register_abstract_eval(_infer_result_type)
register_decomposition(gspmm_pushforward_op, _compute_decomposition)
# Replaces the decomposition's transpose rule, which is not fused.
gspmm_pushforward_op.register_transpose(_compute_transpose)
