"""The backward pass of attention: one operator by row and one by column.

Both recompute the softmax from `statistics`. `weight_terms`, of shape `(head_count, width)`, is the
node's share of the cotangent of `weights`: the additive score needs the sum of both operators'
terms, and the dot product the sum of either one's along the width. A result that is not requested
has no rows.
"""

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp

from jaxops._src import backends
from jaxops._src.library.operator import Operator, define
from jaxops._src.library.signature import Arguments, ArrayType
from jaxops._src.ops.attention_composition import Composition, Operands, Pattern
from jaxops._src.ops.common.batching import broadcast_batch_shapes, make_batching_rule
from jaxops._src.ops.common.compressed_index import CompressedIndex, check_indices_match
from jaxops._src.ops.common.decomposition import register_decomposition
from jaxops._src.ops.common.native import register_cpu
from jaxops._src.ops.common.schedule import Plan, register_scheduled
from jaxops._src.ops.common.sharding import register_sharded

row_gradients_op = define(
    "jaxops::attention_row_gradients(Tensor?[] operands, Tensor statistics, Tensor cotangent,"
    " Tensor out, Tensor?[] csr_index, Tensor?[] csc_index, *, bool is_additive,"
    " bool return_weight_terms=True, bool return_bias_cotangent=True,"
    " bool return_dropout_cotangent=True) -> (Tensor u_cotangent, Tensor weight_terms,"
    " Tensor deltas, Tensor bias_cotangent, Tensor dropout_cotangent)"
)
column_gradients_op = define(
    "jaxops::attention_column_gradients(Tensor?[] operands, Tensor statistics, Tensor cotangent,"
    " Tensor deltas, Tensor?[] csr_index, Tensor?[] csc_index, *, bool is_additive,"
    " bool return_weight_terms=True) -> (Tensor v_cotangent, Tensor weight_terms,"
    " Tensor values_cotangent)"
)

type ResultTypes = tuple[jax.ShapeDtypeStruct, ...]


def infer_attention_types(
    core_shapes: Sequence[tuple[int, int]],
    operands: Operands,
    csr_index: CompressedIndex,
    csc_index: CompressedIndex,
    is_additive: bool,
    **others: ArrayType,
) -> ResultTypes:
    """Validates the arguments of an attention operator, and returns types with `core_shapes`."""
    name = "jaxops.attention"
    check_indices_match(name, csr_index, csc_index)
    batch_shape = broadcast_batch_shapes(name, ((csr_index, csc_index), 1), ((operands, others), 2))
    row_count, column_count, head_count = (
        csr_index.row_count,
        csc_index.row_count,
        operands.head_count,
    )
    width, value_width = map(operands.get_head_width, (operands.u, operands.values))
    edge_shapes = [(length, size) for length in (csr_index.capacity, 1) for size in (head_count, 1)]
    expected_shapes = {
        "u": [(row_count, head_count * width)],
        "v": [(column_count, head_count * width)],
        "weights": [(head_count, width if is_additive else 1)],
        "negative_slope": [(1, 1)],
        "values": [(column_count, head_count * value_width)],
        "bias": edge_shapes,
        "dropout_scale": edge_shapes,
        "statistics": [(row_count, 2 * head_count)],
        "cotangent": [(row_count, head_count * value_width)],
        "out": [(row_count, head_count * value_width)],
        "deltas": [(row_count, head_count)],
    }
    arrays = {key: x for key, x in (operands._asdict() | others).items() if x is not None}
    for key, array in arrays.items():
        if array.shape[-2:] not in expected_shapes[key]:
            raise ValueError(
                f"{name}: expected {key}.shape[-2:] in {expected_shapes[key]}, got {array.shape}"
            )
    dtypes = {key: array.dtype.name for key, array in arrays.items()}
    if set(dtypes.values()) not in ({"float32"}, {"float64"}):
        raise TypeError(f"{name}: expected one dtype, float32 or float64, got {dtypes}")
    return tuple(jax.ShapeDtypeStruct((*batch_shape, *x), operands.u.dtype) for x in core_shapes)


def conform_results(results: Sequence[jax.Array], types: ResultTypes) -> tuple[jax.Array, ...]:
    """Broadcasts the batch of each result, and removes the rows of one that is not requested."""
    return tuple(
        jnp.broadcast_to(result[..., : result_type.shape[-2], :], result_type.shape)
        for result, result_type in zip(results, types, strict=True)
    )


def make_cuda_plan(
    result_types: Sequence[ArrayType],
    indptr: ArrayType,
    indices: ArrayType,
    value_indices: ArrayType | None,
    *buffers: Any,
) -> Plan:
    operands = Operands(*buffers[: len(Operands._fields)])
    return backends.cuda.make_attention_plan(
        batch_size=math.prod(result_types[0].shape[:-2]),
        row_count=indptr.shape[-1] - 1,
        capacity=indices.shape[-1],
        head_count=operands.head_count,
        head_width=max(map(operands.get_head_width, (operands.u, operands.values))),
        dtype=backends.cuda.DType[operands.u.dtype.name],
    )


def register_fused_rules(op: Operator, decomposition: Callable[..., Any]) -> None:
    """Derives the reference and the derivatives from `decomposition`. Batches stay fused."""
    core_ndims = {x.name: 1 if x.name.endswith("_index") else 2 for x in op.signature.tensors}
    register_decomposition(op, decomposition)
    op.register_batching(make_batching_rule(op, core_ndims))
    register_sharded(op, core_ndims, shards_columns=False)


def _get_weight_terms_shape(operands: Operands, is_requested: bool) -> tuple[int, int]:
    return operands.head_count * is_requested, operands.get_head_width(operands.u)


def _infer_row_types(
    operands: Operands,
    statistics: ArrayType,
    cotangent: ArrayType,
    out: ArrayType,
    csr_index: CompressedIndex,
    csc_index: CompressedIndex,
    *,
    is_additive: bool,
    return_weight_terms: bool,
    return_bias_cotangent: bool,
    return_dropout_cotangent: bool,
) -> ResultTypes:
    shapes = [
        (csr_index.row_count, operands.u.shape[-1]),
        _get_weight_terms_shape(operands, return_weight_terms),
        (csr_index.row_count, operands.head_count),
        (csr_index.capacity if return_bias_cotangent else 0, operands.head_count),
        (csr_index.capacity if return_dropout_cotangent else 0, operands.head_count),
    ]
    others = {"statistics": statistics, "cotangent": cotangent, "out": out}
    return infer_attention_types(shapes, operands, csr_index, csc_index, is_additive, **others)


def _infer_column_types(
    operands: Operands,
    statistics: ArrayType,
    cotangent: ArrayType,
    deltas: ArrayType,
    csr_index: CompressedIndex,
    csc_index: CompressedIndex,
    *,
    is_additive: bool,
    return_weight_terms: bool,
) -> ResultTypes:
    shapes = [
        (csc_index.row_count, operands.v.shape[-1]),
        _get_weight_terms_shape(operands, return_weight_terms),
        (csc_index.row_count, operands.values.shape[-1]),
    ]
    others = {"statistics": statistics, "cotangent": cotangent, "deltas": deltas}
    return infer_attention_types(shapes, operands, csr_index, csc_index, is_additive, **others)


def _compose_row_gradients(*args: Any, **kwargs: Any) -> tuple[jax.Array, ...]:
    arguments = row_gradients_op.signature.bind(args, kwargs)
    arrays = (arguments[name] for name in ("statistics", "cotangent", "out"))
    results = make_composition(arguments).compute_row_gradients(*arrays)
    return conform_results(results, _infer_row_types(**arguments))


def _compose_column_gradients(*args: Any, **kwargs: Any) -> tuple[jax.Array, ...]:
    arguments = column_gradients_op.signature.bind(args, kwargs)
    arrays = (arguments[name] for name in ("statistics", "cotangent", "deltas"))
    results = make_composition(arguments).compute_column_gradients(*arrays)
    return conform_results(results, _infer_column_types(**arguments))


def make_composition(arguments: Arguments) -> Composition:
    pattern = Pattern(None, arguments["csr_index"], arguments["csc_index"])
    return Composition(pattern, arguments["operands"], arguments["is_additive"])


def _call_native(
    is_by_column: bool,
    call_handler: Callable[..., Any],
    operands: Operands,
    statistics: jax.Array,
    cotangent: jax.Array,
    out_or_deltas: jax.Array,
    csr_index: CompressedIndex,
    csc_index: CompressedIndex,
    *,
    is_additive: bool,
    **requested_results: bool,
) -> Any:
    index = csc_index if is_by_column else csr_index
    buffers = *index.arrays, *operands, statistics, cotangent, out_or_deltas
    return call_handler(*buffers, is_additive=is_additive)


row_gradients_op.register_abstract_eval(_infer_row_types)
column_gradients_op.register_abstract_eval(_infer_column_types)
register_fused_rules(row_gradients_op, _compose_row_gradients)
register_fused_rules(column_gradients_op, _compose_column_gradients)
for _op in (row_gradients_op, column_gradients_op):
    _adapter = functools.partial(_call_native, _op is column_gradients_op)
    register_cpu(_op, _adapter)
    register_scheduled(_op, _adapter, make_cuda_plan)
