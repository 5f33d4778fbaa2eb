"""The JVP of attention, as one operator so that its transpose can be the two fused passes.

`tangents` is like `operands`, with None for zero. That of `negative_slope` must be None.
"""

from typing import Any

import jax
import jax.numpy as jnp

from jaxops._src.library.operator import define
from jaxops._src.library.signature import Arguments, ArrayType
from jaxops._src.ops.attention_composition import Composition, Operands, Pattern, compute_deltas
from jaxops._src.ops.attention_gradients import (
    column_gradients_op,
    infer_attention_types,
    register_fused_rules,
    row_gradients_op,
)
from jaxops._src.ops.common.batching import unbroadcast
from jaxops._src.ops.common.compressed_index import CompressedIndex

attention_pushforward_op = define(
    "jaxops::attention_pushforward(Tensor?[] tangents, Tensor?[] operands, Tensor statistics,"
    " Tensor out, Tensor?[] csr_index, Tensor?[] csc_index, *, bool is_additive) -> Tensor"
)


def _infer_result_type(
    tangents: Operands,
    operands: Operands,
    statistics: ArrayType,
    out: ArrayType,
    csr_index: CompressedIndex,
    csc_index: CompressedIndex,
    *,
    is_additive: bool,
) -> jax.ShapeDtypeStruct:
    def infer_type(arrays: Operands) -> jax.ShapeDtypeStruct:
        others = {"statistics": statistics, "out": out}
        shapes = [(csr_index.row_count, operands.values.shape[-1])]
        return infer_attention_types(shapes, arrays, csr_index, csc_index, is_additive, **others)[0]

    primal_type = infer_type(operands)
    tangent_type = infer_type(operands._replace(**_select_nonzero(tangents)))
    return primal_type.update(shape=jnp.broadcast_shapes(primal_type.shape, tangent_type.shape))


def compose_pushforward(
    tangents: Operands,
    operands: Operands,
    statistics: jax.Array,
    out: jax.Array,
    csr_index: CompressedIndex,
    csc_index: CompressedIndex,
    *,
    is_additive: bool,
) -> jax.Array:
    def compute_linearization(primals: Arguments) -> jax.Array:
        pattern = Pattern(None, csr_index, csc_index)
        composition = Composition(pattern, operands._replace(**primals), is_additive)
        return composition.compute_linearization(statistics, out)

    # Under `vmap`, only one of a primal and its tangent may have a batch dimension.
    primals, nonzero_tangents = {}, _select_nonzero(tangents)
    for name, tangent in nonzero_tangents.items():
        primals[name], nonzero_tangents[name] = jnp.broadcast_arrays(
            getattr(operands, name), tangent
        )
    return jax.jvp(compute_linearization, [primals], [nonzero_tangents])[1]


def _compute_decomposition(*args: Any, **kwargs: Any) -> jax.Array:
    result_type = _infer_result_type(*args, **kwargs)
    return jnp.broadcast_to(compose_pushforward(*args, **kwargs), result_type.shape)


def _select_nonzero(tangents: Operands) -> Arguments:
    return {name: x for name, x in tangents._asdict().items() if x is not None}


def _compute_transpose(
    cotangent: jax.Array,
    linear_names: frozenset[str],
    tangents: Operands,
    operands: Operands,
    statistics: jax.Array,
    out: jax.Array,
    csr_index: CompressedIndex,
    csc_index: CompressedIndex,
    *,
    is_additive: bool,
) -> Arguments:
    types = _select_nonzero(tangents)
    cotangents = {}
    if types.keys() <= {"v", "values"}:
        deltas = compute_deltas(operands, cotangent, out)
    else:
        cotangents["u"], row_terms, deltas, cotangents["bias"], cotangents["dropout_scale"] = (
            row_gradients_op(
                *(operands, statistics, cotangent, out, csr_index, csc_index),
                is_additive=is_additive,
                return_weight_terms="weights" in types,
                return_bias_cotangent="bias" in types,
                return_dropout_cotangent="dropout_scale" in types,
            )
        )
    needs_column_terms = is_additive and "weights" in types
    if needs_column_terms or types.keys() & {"v", "values"}:
        cotangents["v"], column_terms, cotangents["values"] = column_gradients_op(
            *(operands, statistics, cotangent, deltas, csr_index, csc_index),
            is_additive=is_additive,
            return_weight_terms=needs_column_terms,
        )
    if "weights" in types:
        cotangents["weights"] = row_terms + column_terms if is_additive else row_terms
    return {
        "tangents": [
            unbroadcast(cotangents[name], types[name]) if name in types else None
            for name in Operands._fields
        ]
    }


attention_pushforward_op.register_abstract_eval(_infer_result_type)
register_fused_rules(attention_pushforward_op, _compute_decomposition)
# Replaces the decomposition's transpose rule, which is not fused.
attention_pushforward_op.register_transpose(_compute_transpose)
