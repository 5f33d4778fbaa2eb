"""Fused attention: `out[row] = Σ softmax(score + bias) * dropout_scale * values[col]`, by head.

The score is `weights * (u[row] · v[col])`, or `weights · leaky_relu(u[row] + v[col])` if
`is_additive`. `attention_composition.Operands` has the shapes.

`statistics` holds each row's log-sum-exp for the backward pass, as the heads' maximum scores
followed by the reciprocals of their sums. It has no rows unless `return_statistics` is set. The
maxima count as constants in derivatives, since they cancel.
"""

from collections.abc import Callable, Set
from typing import Any

import jax
import jax.numpy as jnp

from jaxops._src.library.operator import define
from jaxops._src.library.partitioning import find_batch_groups
from jaxops._src.library.signature import Arguments
from jaxops._src.ops.attention_composition import Composition, Operands, Pattern
from jaxops._src.ops.attention_gradients import (
    ResultTypes,
    conform_results,
    infer_attention_types,
    make_cuda_plan,
)
from jaxops._src.ops.attention_pushforward import attention_pushforward_op, compose_pushforward
from jaxops._src.ops.common.batching import make_batching_rule
from jaxops._src.ops.common.native import register_cpu
from jaxops._src.ops.common.schedule import register_scheduled
from jaxops._src.ops.common.sharding import is_sharded, register_sharded

attention_op = define(
    "jaxops::attention(Tensor? matrix, Tensor u, Tensor v, Tensor weights, Tensor negative_slope,"
    " Tensor values, Tensor? bias=None, Tensor? dropout_scale=None, Tensor?[] csr_index=[],"
    " Tensor?[] csc_index=[], *, bool is_additive, bool return_statistics=False)"
    " -> (Tensor, Tensor statistics)"
)
_CORE_NDIMS = dict.fromkeys(Operands._fields, 2) | {"csr_index": 1, "csc_index": 1}

type _Results = tuple[jax.Array, ...]


def _bind_arguments(args: tuple[Any, ...], kwargs: Arguments) -> tuple[Operands, Arguments]:
    arguments = attention_op.signature.bind(args, kwargs)
    return Operands(*(arguments[name] for name in Operands._fields)), arguments


def _infer_result_types(*args: Any, **kwargs: Any) -> ResultTypes:
    operands, arguments = _bind_arguments(args, kwargs)
    indices = arguments["csr_index"], arguments["csc_index"]
    row_count = operands.u.shape[-2]
    shapes = [
        (row_count, operands.values.shape[-1]),
        (row_count if arguments["return_statistics"] else 0, 2 * operands.head_count),
    ]
    return infer_attention_types(shapes, operands, *indices, arguments["is_additive"])


def compose_attention(*args: Any, **kwargs: Any) -> _Results:
    """Computes the operator from `gspmm` and `gsddmm`, through the layout kernels of `matrix`."""
    operands, arguments = _bind_arguments(args, kwargs)
    pattern = Pattern(arguments["matrix"], arguments["csr_index"], arguments["csc_index"])
    return Composition(pattern, operands, arguments["is_additive"]).compute_attention()


def _compute_reference(*args: Any, **kwargs: Any) -> _Results:
    return conform_results(compose_attention(*args, **kwargs), _infer_result_types(*args, **kwargs))


def _compute_forward(
    *args: Any, return_statistics: bool, **statics: Any
) -> tuple[_Results, _Results]:
    out, statistics = attention_op(*args, **statics, return_statistics=True)
    return (out, statistics if return_statistics else statistics[..., :0, :]), (statistics, out)


def _compute_jvp(
    tangents: Arguments, residuals: _Results, *args: Any, **kwargs: Any
) -> tuple[jax.Array | None, ...]:
    operands, arguments = _bind_arguments(args, kwargs)
    if arguments["return_statistics"]:
        # Only a higher derivative differentiates the residuals.
        primals = {name: arguments[name] for name in tangents}
        return jax.jvp(lambda x: _compute_reference(**arguments | x), [primals], [tangents])[1]

    def compute_term(function: Callable[..., jax.Array], names: Set[str]) -> jax.Array:
        selected = Operands._make(tangents[x] if x in names else None for x in Operands._fields)
        indices = arguments["csr_index"], arguments["csc_index"]
        is_additive = arguments["is_additive"]
        return function(selected, operands, *residuals, *indices, is_additive=is_additive)

    terms = []
    if fused_names := tangents.keys() - {"negative_slope"}:
        terms.append(compute_term(attention_pushforward_op, fused_names))
    if "negative_slope" in tangents:
        terms.append(compute_term(compose_pushforward, {"negative_slope"}))
    return sum(terms[1:], terms[0]), None


_add_batch_dimension = make_batching_rule(attention_op, _CORE_NDIMS)


def _batch_operands(axes: Arguments, *args: Any, **kwargs: Any) -> Any:
    """Makes a mapped axis that follows the node axis a part of the heads, which needs no copy."""
    operands, arguments = _bind_arguments(args, kwargs)
    if not _is_mapped_over_heads(axes, operands) or arguments["return_statistics"]:
        return _add_batch_dimension(axes, *args, **kwargs)
    size = operands.values.shape[-2]

    def merge_axis(name: str, position: int, inner_size: int | None = None) -> jax.Array:
        """Merges the mapped axis of an argument with the core axis that follows `position`."""
        array, axis = arguments[name], axes[name]
        array = jnp.expand_dims(array, position) if axis is None else array
        array = jnp.moveaxis(array, position if axis is None else axis, position)
        shape = list(array.shape)
        shape[position] = size
        shape[position + 1] = shape[position + 1] if inner_size is None else inner_size
        array = jnp.broadcast_to(array, shape)
        return jax.lax.collapse(array, array.ndim + position, array.ndim + position + 2)

    merged = {name: merge_axis(name, -2) for name in ("u", "v", "values")}
    merged["weights"] = merge_axis("weights", -3)
    for name in ("bias", "dropout_scale"):
        array = arguments[name]
        if array is not None and (axes[name] is not None or array.shape[-1] != 1):
            merged[name] = merge_axis(name, -2, merged["weights"].shape[-2] // size)
    out, statistics = attention_op(**arguments | merged)
    out, statistics = (
        x.reshape(*x.shape[:-1], size, x.shape[-1] // size) for x in (out, statistics)
    )
    return (out, statistics), -2


def _is_mapped_over_heads(axes: Arguments, operands: Operands) -> bool:
    if axes["values"] != operands.values.ndim - 2 or None in (axes["u"], axes["v"]):
        return False
    if jax.tree.leaves([axes[name] for name in ("negative_slope", "csr_index", "csc_index")]):
        return False
    # As a batch dimension, the axis can stay sharded.
    size = operands.values.shape[-2]
    is_partitioned = any(map(is_sharded, operands)) or find_batch_groups((size,), operands)
    return size != 0 and not is_partitioned


def _call_native(call_handler: Callable[..., _Results], *args: Any, **kwargs: Any) -> _Results:
    operands, arguments = _bind_arguments(args, kwargs)
    buffers = *arguments["csr_index"].arrays, *operands
    return call_handler(*buffers, is_additive=arguments["is_additive"])


attention_op.register_abstract_eval(_infer_result_types)
attention_op.register_kernel("Reference", _compute_reference)
attention_op.register_jvp(_compute_jvp, forward=_compute_forward)
attention_op.register_batching(_batch_operands)
register_sharded(attention_op, _CORE_NDIMS, shards_columns=False)
register_cpu(attention_op, _call_native)
register_scheduled(attention_op, _call_native, make_cuda_plan)
