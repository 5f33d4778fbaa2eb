"""The JVP of `softmax`: `weights * (values_tangent - row_sum(weights * values_tangent))`.

Its only residual is `weights`, the result of `softmax`. Differentiating each step of `softmax`
would store every intermediate array.
"""

import functools
from collections.abc import Callable

import jax
import jax.numpy as jnp

from jaxops._src.library.signature import Arguments, ArrayType
from jaxops._src.ops import softmax
from jaxops._src.ops.common.batching import make_batching_rule, unbroadcast
from jaxops._src.ops.common.compressed_index import CompressedIndex
from jaxops._src.ops.common.native import register_cpu
from jaxops._src.ops.common.schedule import register_scheduled
from jaxops._src.ops.common.sharding import register_sharded
from jaxops._src.ops.declarations import sddmm_op, softmax_tangent_op

_CORE_NDIMS = {"weights": 1, "values_tangent": 1, "csr_index": 1, "csc_index": 1}


def _infer_result_type(
    weights: ArrayType,
    values_tangent: ArrayType,
    csr_index: CompressedIndex,
    csc_index: CompressedIndex,
) -> jax.ShapeDtypeStruct:
    return softmax.infer_softmax_type(
        csr_index, csc_index, weights=weights, values_tangent=values_tangent
    )


def _compute_reference(
    weights: jax.Array,
    values_tangent: jax.Array,
    csr_index: CompressedIndex,
    csc_index: CompressedIndex,
) -> jax.Array:
    u, v = (jnp.ones((index.row_count, 1), weights.dtype) for index in (csr_index, csc_index))
    entry_mask = sddmm_op(None, u, v, csr_index, csc_index) != 0
    weights, values_tangent, entry_mask = jnp.broadcast_arrays(weights, values_tangent, entry_mask)
    terms = weights * jnp.where(entry_mask, values_tangent, 0)
    return terms - weights * softmax.reduce_row_values(terms, csr_index, csc_index)


def _compute_jvp(
    tangents: Arguments,
    result: jax.Array,
    weights: jax.Array,
    values_tangent: jax.Array,
    csr_index: CompressedIndex,
    csc_index: CompressedIndex,
) -> jax.Array:
    terms: list[jax.Array] = []
    if "values_tangent" in tangents:
        terms.append(softmax_tangent_op(weights, tangents["values_tangent"], csr_index, csc_index))
    if "weights" in tangents:
        compute_from_weights = functools.partial(
            _compute_reference,
            values_tangent=values_tangent,
            csr_index=csr_index,
            csc_index=csc_index,
        )
        terms.append(jax.jvp(compute_from_weights, [weights], [tangents["weights"]])[1])
    return sum(terms[1:], terms[0])


def _compute_transpose(
    cotangent: jax.Array,
    linear_names: frozenset[str],
    weights: jax.Array,
    values_tangent: ArrayType,
    csr_index: CompressedIndex,
    csc_index: CompressedIndex,
) -> Arguments:
    if "weights" in linear_names:
        raise ValueError(
            "jaxops::softmax_tangent is not linear in weights: expected a transpose in "
            f"values_tangent only, got {sorted(linear_names)}"
        )
    # The Jacobian of softmax is symmetric.
    transposed = softmax_tangent_op(weights, cotangent, csr_index, csc_index)
    return {"values_tangent": unbroadcast(transposed, values_tangent)}


def _call_native(
    call_handler: Callable[..., jax.Array],
    weights: jax.Array,
    values_tangent: jax.Array,
    csr_index: CompressedIndex,
    csc_index: CompressedIndex,
) -> jax.Array:
    return call_handler(
        *csr_index.arrays, weights, values_tangent, column_count=csc_index.row_count
    )


softmax_tangent_op.register_abstract_eval(_infer_result_type)
softmax_tangent_op.register_kernel("Reference", _compute_reference)
softmax_tangent_op.register_jvp(_compute_jvp)
softmax_tangent_op.register_transpose(_compute_transpose)
softmax_tangent_op.register_batching(make_batching_rule(softmax_tangent_op, _CORE_NDIMS))
register_sharded(softmax_tangent_op, _CORE_NDIMS)
register_cpu(softmax_tangent_op, _call_native)
register_scheduled(softmax_tangent_op, _call_native, softmax.make_cuda_plan)
