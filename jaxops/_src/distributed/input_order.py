"""Converts values between input order and shard order.

`input_indices` has each slot's index in input order. The -1 of padding selects an appended zero.
"""

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import PartitionSpec

from jaxops._src.distributed.layout import Layout
from jaxops._src.ops.common.compressed_index import CompressedIndex, poison_if_invalid
from jaxops._src.ops.declarations import sddmm_op
from jaxops._src.sparse.entry import entry_point
from jaxops._src.sparse.inputs import AnyArray


@entry_point(0)
def convert_to_shard_order(
    layout: Layout, guard: jax.Array, input_indices: jax.Array, values: jax.Array
) -> jax.Array:
    def gather_shard(guard: jax.Array, input_indices: jax.Array, values: jax.Array) -> jax.Array:
        shard_values = jnp.append(values, jnp.zeros(1, values.dtype))[input_indices]
        return poison_if_invalid(_check_guard_natively(guard), shard_values)

    arguments = (guard, layout.spec), (input_indices, layout.spec), (values, PartitionSpec())
    return layout.map_shards(gather_shard, *arguments, out_spec=layout.spec)


@entry_point(0)
def convert_to_input_order(
    layout: Layout, guard: jax.Array, input_indices: jax.Array, values: jax.Array
) -> jax.Array:
    def scatter_shard(guard: jax.Array, input_indices: jax.Array, values: jax.Array) -> jax.Array:
        zeros = jnp.zeros(layout.input_slot_count + 1, values.dtype)
        terms = zeros.at[input_indices].set(values)[:-1], ~_check_guard_natively(guard)
        total, invalid_count = jax.lax.psum(terms, layout.axis)
        return poison_if_invalid(invalid_count == 0, total.astype(values.dtype))

    arguments = [(array, layout.spec) for array in (guard, input_indices, values)]
    return layout.map_shards(scatter_shard, *arguments, out_spec=PartitionSpec())


def convert_local_to_shard_order(
    layout: Layout, input_indices: jax.Array, values: jax.Array
) -> jax.Array:
    """Converts this process's `values` on the host."""
    padded = np.append(values, np.zeros(1, values.dtype))
    shards = [
        jax.device_put(padded[np.asarray(shard.data)], shard.device)
        for shard in input_indices.addressable_shards
    ]
    return jax.make_array_from_single_device_arrays(input_indices.shape, layout.sharding, shards)


def convert_to_local_input_order(
    layout: Layout, input_indices: jax.Array, values: AnyArray
) -> jax.Array:
    """Converts this process's shards of `values` on the host."""
    result = np.zeros(layout.input_slot_count + 1, values.dtype)
    index_shards, value_shards = (
        jax.device_put(array, layout.sharding).addressable_shards
        for array in (input_indices, values)
    )
    for index_shard, value_shard in zip(index_shards, value_shards, strict=True):
        result[np.asarray(index_shard.data)] = value_shard.data
    return jax.device_put(result[:-1], layout.mesh.local_devices[0])


def _check_guard_natively(guard: jax.Array) -> jax.Array:
    """As `is_guard_valid`, but a kernel on a 1 × 1 pattern also records the failed assertion."""
    indptr, ones = jnp.arange(2, dtype=jnp.int32), jnp.ones((1, 1), jnp.float32)
    index = CompressedIndex(indptr, indptr[:1], None, guard)
    return sddmm_op(None, ones, ones, index, index)[0] == 1
