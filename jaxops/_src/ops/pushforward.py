"""The JVP of `spmm` in both of its operands.

JAX transposes one equation at a time. With both terms of the tangent in this one operator, the
transpose can be the fused `pullback`.
"""

import jax

from jaxops._src.library.signature import Arguments, ArrayType
from jaxops._src.ops.common.compressed_index import CompressedIndex
from jaxops._src.ops.common.decomposition import register_decomposition
from jaxops._src.ops.declarations import pushforward_op
from jaxops._src.ops.pullback import pullback_op
from jaxops._src.ops.spmm import spmm_op


def _infer_result_type(
    values_tangent: ArrayType,
    b_tangent: ArrayType,
    values: ArrayType,
    b: ArrayType,
    csr_index: CompressedIndex,
    csc_index: CompressedIndex,
) -> jax.ShapeDtypeStruct:
    return jax.ShapeDtypeStruct((*b.shape[:-2], csr_index.row_count, b.shape[-1]), b.dtype)


def _compute_decomposition(
    values_tangent: jax.Array,
    b_tangent: jax.Array,
    values: jax.Array,
    b: jax.Array,
    csr_index: CompressedIndex,
    csc_index: CompressedIndex,
) -> jax.Array:
    values_term = spmm_op(None, b, values_tangent, csr_index, csc_index)
    return values_term + spmm_op(None, b_tangent, values, csr_index, csc_index)


def _compute_transpose(
    cotangent: jax.Array,
    linear_names: frozenset[str],
    values_tangent: jax.Array,
    b_tangent: jax.Array,
    values: jax.Array,
    b: jax.Array,
    csr_index: CompressedIndex,
    csc_index: CompressedIndex,
) -> Arguments:
    # Each term multiplies one tangent by one primal, so the operator is symmetric in the two pairs.
    if linear_names <= {"values", "b"}:
        names, constants = ("values", "b"), (values_tangent, b_tangent)
    else:
        names, constants = ("values_tangent", "b_tangent"), (values, b)
    return dict(zip(names, pullback_op(cotangent, *constants, csr_index, csc_index), strict=True))


pushforward_op.register_abstract_eval(_infer_result_type)
register_decomposition(pushforward_op, _compute_decomposition)
# Replaces the decomposition's transpose rule, which is not fused.
pushforward_op.register_transpose(_compute_transpose)
