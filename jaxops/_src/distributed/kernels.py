"""The operators' kernels for the dispatch key `ShardedMatrix`."""

import jax
import jax.numpy as jnp
from jax.sharding import PartitionSpec

from jaxops._src.collectives.plans import get_axis_names
from jaxops._src.distributed.exchange import exchange_op
from jaxops._src.distributed.extrema import Extrema, compute_extrema
from jaxops._src.distributed.matrix import DISPATCH_KEY, ShardedMatrix
from jaxops._src.ops.addmm import addmm_op, apply_epilogue
from jaxops._src.ops.attention import attention_op, compose_attention
from jaxops._src.ops.common.compressed_index import CompressedIndex
from jaxops._src.ops.common.dtypes import DType, get_accumulation_dtype
from jaxops._src.ops.declarations import sddmm_op
from jaxops._src.ops.softmax import broadcast_row_reduction, compose_softmax, softmax_op
from jaxops._src.ops.spmm import spmm_op
from jaxops._src.ops.spmm_minmax import spmm_minmax_op

# In each kernel, `unused` takes the operator's `values`, `csr_index` and `csc_index`.


def _compute_spmm(
    a: ShardedMatrix, b: jax.Array, *unused: object, dtype: DType | None
) -> jax.Array:
    return _run_exchange(a, a._get_checked_data(), None, b, dtype or a.dtype, _get_row_spec(a, b))


def _compute_sddmm(
    a: ShardedMatrix, u: jax.Array, v: jax.Array, *unused: object, dtype: DType | None
) -> jax.Array:
    return _run_exchange(a, None, u, v, dtype or u.dtype, PartitionSpec(a.axis, None))


def _compute_addmm(
    c: jax.Array, a: ShardedMatrix, b: jax.Array, alpha: jax.Array, beta: jax.Array, *unused: object
) -> jax.Array:
    product = _compute_spmm(a, b, dtype=alpha.dtype)
    spec = a._layout.spec if c.ndim == 1 else _get_row_spec(a, b)
    arguments = (c, spec), (product, spec), (alpha, PartitionSpec()), (beta, PartitionSpec())
    return a._propagate_poison(a._layout.map_shards(apply_epilogue, *arguments, out_spec=spec))


def _compute_minmax(
    a: ShardedMatrix,
    b: jax.Array,
    *unused: object,
    is_max: bool,
    is_partial: bool,
    dtype: DType | None,
    return_arg_indices: bool,
) -> Extrema:
    def reduce_block(b: jax.Array, values: jax.Array, *indices: CompressedIndex) -> Extrema:
        statics = {"dtype": get_accumulation_dtype(b.dtype), "return_arg_indices": True}
        return spmm_minmax_op(None, b, values, *indices, is_max=is_max, is_partial=True, **statics)

    spec = _get_row_spec(a, b)
    operands = (b, spec), (a._get_checked_data(), a._layout.spec)
    extrema, arg_indices = compute_extrema(
        a, reduce_block, *operands, out_spec=spec, row_axis=-2, slot_axis=-1, is_max=is_max
    )
    if not return_arg_indices:
        arg_indices = jnp.zeros((*extrema.shape[:-2], 0, extrema.shape[-1]), jnp.int32)
    return a._propagate_poison(extrema).astype(dtype or b.dtype), arg_indices


def _compute_softmax(a: ShardedMatrix, *unused: object) -> jax.Array:
    # With a `custom_jvp`, JAX would mistype the gradient under a `vmap` over a sharded axis.
    def reduce_rows(values: jax.Array, is_max: bool = False) -> jax.Array:
        # The shift by the maximum cancels, and so does its derivative.
        values = jax.lax.stop_gradient(values) if is_max else values
        return a._reshard_values(broadcast_row_reduction(a._replace_data(values), is_max=is_max))

    return compose_softmax(reduce_rows, a._mask_values(a._get_entry_mask(), a._get_checked_data()))


def _get_row_spec(a: ShardedMatrix, dense: jax.Array) -> PartitionSpec:
    """Shards the rows of `dense` as those of `a`, and keeps its sharding over other mesh axes."""
    matrix_axes = set(get_axis_names(a.axis))
    entries = [
        axes if axes and matrix_axes.isdisjoint(get_axis_names(axes)) else None
        for axes in jax.typeof(dense).sharding.spec
    ]
    return PartitionSpec(*entries[:-2], a.axis, entries[-1])


def _run_exchange(
    a: ShardedMatrix,
    values: jax.Array | None,
    u: jax.Array | None,
    v: jax.Array,
    dtype: DType,
    dense_spec: PartitionSpec,
) -> jax.Array:
    layout = a._layout

    def run_on_shard(*arguments: object) -> jax.Array:
        return exchange_op(*arguments, partition=layout.partition, axis=a.axis, dtype=dtype)

    return layout.map_shards(
        run_on_shard,
        (values, layout.spec),
        *((dense, dense_spec) for dense in ((v, u) if layout.is_transposed else (u, v))),
        (a._get_guard(), layout.spec),
        (a._shard_index_leaves, layout.spec),
        out_spec=layout.spec if values is None else dense_spec,
    )


spmm_op.register_kernel(DISPATCH_KEY, _compute_spmm)
sddmm_op.register_kernel(DISPATCH_KEY, _compute_sddmm)
addmm_op.register_kernel(DISPATCH_KEY, _compute_addmm)
spmm_minmax_op.register_kernel(DISPATCH_KEY, _compute_minmax)
softmax_op.register_kernel(DISPATCH_KEY, _compute_softmax)
attention_op.register_kernel(DISPATCH_KEY, compose_attention)
