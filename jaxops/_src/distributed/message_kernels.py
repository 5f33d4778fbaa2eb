"""The message-passing operators' kernels for the dispatch key `ShardedMatrix`.

Their arrays have no batch dimensions: `vmap` adds those inside `shard_map`.
"""

import functools

import jax
import jax.numpy as jnp

from jaxops._src.distributed.extrema import Extrema, compute_extrema
from jaxops._src.distributed.matrix import DISPATCH_KEY, ShardedMatrix
from jaxops._src.distributed.message_exchange import message_exchange_op
from jaxops._src.ops.common.dtypes import get_accumulation_dtype
from jaxops._src.ops.common.features import CORE_NDIM
from jaxops._src.ops.declarations import gsddmm_op
from jaxops._src.ops.edge_softmax import compose_edge_softmax, edge_softmax_op
from jaxops._src.ops.gspmm import gspmm_op
from jaxops._src.ops.gspmm_minmax import gspmm_minmax_op

type _Operand = jax.Array | None

# In each kernel, `unused` takes the operator's `selection`, `csr_index` and `csc_index`.


def _compute_gspmm(
    a: ShardedMatrix,
    x: _Operand,
    edge: _Operand,
    *unused: object,
    selects_by_column: bool,
    **statics: object,
) -> jax.Array:
    target = "v" if a._layout.is_transposed else "u"
    return _run_exchange(a, None, edge, x, target=target, is_add=False, **statics)


def _compute_gsddmm(
    a: ShardedMatrix,
    u: _Operand,
    v: _Operand,
    *unused: object,
    selects_by_column: bool,
    **statics: object,
) -> jax.Array:
    return _run_exchange(a, u, None, v, target="edge", **statics)


def _compute_minmax(
    a: ShardedMatrix,
    x: _Operand,
    edge: _Operand,
    *unused: object,
    is_max: bool,
    is_partial: bool,
    is_add: bool,
) -> Extrema:
    reduce_block = functools.partial(
        gspmm_minmax_op, None, is_max=is_max, is_partial=True, is_add=is_add
    )
    spec = a._layout.spec
    axes = {"row_axis": -CORE_NDIM, "slot_axis": -CORE_NDIM}
    # Rounding the blocks' extrema to half precision would make ties of them.
    dtype = jax.tree.leaves((x, edge))[0].dtype
    x, edge = jax.tree.map(lambda array: array.astype(get_accumulation_dtype(dtype)), (x, edge))
    extrema, arg_indices = compute_extrema(
        a, reduce_block, (x, spec), (edge, spec), out_spec=spec, is_max=is_max, **axes
    )
    return extrema.astype(dtype), arg_indices


def _compute_edge_softmax(a: ShardedMatrix, scores: jax.Array, *unused: object) -> jax.Array:
    entry_mask = a._reshard_values(a._get_entry_mask())
    return compose_edge_softmax(a, jnp.where(entry_mask[:, None], a._reshard_values(scores), 0))


def _run_exchange(
    a: ShardedMatrix, u: _Operand, edge: _Operand, v: _Operand, **statics: object
) -> jax.Array:
    layout = a._layout
    run_on_shard = functools.partial(
        message_exchange_op, partition=layout.partition, axis=a.axis, **statics
    )
    factors = (v, edge, u) if layout.is_transposed else (u, edge, v)
    arguments = *factors, a._get_guard(), a._shard_index_leaves
    return layout.map_shards(
        run_on_shard, *((arrays, layout.spec) for arrays in arguments), out_spec=layout.spec
    )


gspmm_op.register_kernel(DISPATCH_KEY, _compute_gspmm)
gsddmm_op.register_kernel(DISPATCH_KEY, _compute_gsddmm)
gspmm_minmax_op.register_kernel(DISPATCH_KEY, _compute_minmax)
edge_softmax_op.register_kernel(DISPATCH_KEY, _compute_edge_softmax)
