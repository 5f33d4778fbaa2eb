"""Moves values between two patterns. The two operators are each other's transposes.

A slot from the capacity on is padding: it reads 0, and what is sent to it is dropped. A negative
slot is invalid, so the slots of a poisoned pattern poison its values.
"""

from collections.abc import Callable, Sequence

import jax
import jax.numpy as jnp

from jaxops._src.library.operator import define
from jaxops._src.library.signature import Arguments, ArrayType
from jaxops._src.ops.common.batching import (
    broadcast_batch_shapes,
    make_batching_rule,
    map_over_batch,
    unbroadcast,
)
from jaxops._src.ops.common.compressed_index import CompressedIndex, poison_if_invalid
from jaxops._src.ops.common.dtypes import get_accumulation_dtype, get_native_dtype
from jaxops._src.ops.common.multilinear import make_multilinear_jvp
from jaxops._src.ops.common.native import register_cpu
from jaxops._src.ops.common.sharding import register_sharded
from jaxops._src.ops.compress import compress_op
from jaxops._src.ops.spmm import compute_spmm

# out[i] = values[slots[i]]
gather_slots_op = define("jaxops::gather_slots(Tensor values, Tensor slots) -> Tensor")
# out[slots[k][i]] += values[k][i], for one or two vectors of values of at least 32 bits.
sum_slots_op = define(
    "jaxops::sum_slots(Tensor[] values, Tensor[] slots, *, int capacity) -> Tensor"
)
_CORE_NDIMS = {"values": 1, "slots": 1}

type _Arrays = Sequence[jax.Array]


def gather_slots(values: jax.Array, slots: jax.Array) -> jax.Array:
    """The operator, for values of any dtype."""
    native_values = values.astype(get_native_dtype(values.dtype))
    return gather_slots_op(native_values, slots).astype(values.dtype)


def sum_slots(values: _Arrays, slots: _Arrays, capacity: int) -> jax.Array:
    """The operator, for values of any dtypes. Half precision is rounded once."""
    dtype = jnp.result_type(*values)
    accumulation_dtype = get_accumulation_dtype(get_native_dtype(dtype))
    terms = [x.astype(dtype).astype(accumulation_dtype) for x in values]
    return sum_slots_op(terms, list(slots), capacity=capacity).astype(dtype)


def _infer_gather_type(values: ArrayType, slots: ArrayType) -> jax.ShapeDtypeStruct:
    batch_shape = broadcast_batch_shapes("jaxops.gather_slots", ((values, slots), 1))
    return jax.ShapeDtypeStruct((*batch_shape, slots.shape[-1]), values.dtype)


def _infer_sum_type(
    values: Sequence[ArrayType], slots: Sequence[ArrayType], *, capacity: int
) -> jax.ShapeDtypeStruct:
    batch_shape = broadcast_batch_shapes("jaxops.sum_slots", ((values, slots), 1))
    return jax.ShapeDtypeStruct((*batch_shape, capacity), values[0].dtype)


def _compute_gather(values: jax.Array, slots: jax.Array) -> jax.Array:
    def gather_unbatched(values: jax.Array, slots: jax.Array) -> jax.Array:
        padded = jnp.pad(values, (0, 1))
        return poison_if_invalid(jnp.all(slots >= 0), jnp.take(padded, slots, mode="clip"))

    return map_over_batch(gather_unbatched, (values, 1), (slots, 1))


def _compute_sum_by_scatter(values: _Arrays, slots: _Arrays, *, capacity: int) -> jax.Array:
    def sum_unbatched(values: _Arrays, slots: _Arrays) -> jax.Array:
        terms, targets = jnp.concatenate(values), jnp.concatenate(slots)
        sums = jnp.zeros(capacity + 1, terms.dtype).at[targets].add(terms, mode="drop")
        return poison_if_invalid(jnp.all(targets >= 0), sums[:capacity])

    return map_over_batch(sum_unbatched, (values, 1), (slots, 1))


def _compute_sum_by_product(values: _Arrays, slots: _Arrays, *, capacity: int) -> jax.Array:
    """Sums the rows of a matrix with one column. XLA's scatter would add with atomics on a GPU."""
    if jnp.iscomplexobj(values[0]):
        # A product with 1 + 0j would turn an infinite part into NaN.
        parts = [x.real for x in values], [x.imag for x in values]
        return jax.lax.complex(*(sum_slots_op(x, slots, capacity=capacity) for x in parts))

    def sum_unbatched(values: _Arrays, slots: _Arrays) -> jax.Array:
        terms, targets = jnp.concatenate(values), jnp.concatenate(slots)
        coordinates = targets, jnp.zeros_like(targets), targets < capacity
        csr_index, csc_index = (
            CompressedIndex(*compress_op(*coordinates, shape=(capacity, 1), by_column=by_column))
            for by_column in (False, True)
        )
        one = jnp.ones((1, 1), terms.dtype)
        return compute_spmm(None, one, terms, csr_index, csc_index, dtype=terms.dtype).squeeze(-1)

    return map_over_batch(sum_unbatched, (values, 1), (slots, 1))


def _transpose_gather(
    cotangent: jax.Array, linear_names: frozenset[str], values: ArrayType, slots: jax.Array
) -> Arguments:
    return {"values": unbroadcast(sum_slots([cotangent], [slots], values.shape[-1]), values)}


def _transpose_sum(
    cotangent: jax.Array,
    linear_names: frozenset[str],
    values: Sequence[ArrayType],
    slots: _Arrays,
    *,
    capacity: int,
) -> Arguments:
    pairs = zip(values, slots, strict=True)
    return {"values": [unbroadcast(gather_slots_op(cotangent, y), x) for x, y in pairs]}


def _call_sum_on_cpu(
    call_handler: Callable[..., jax.Array], values: _Arrays, slots: _Arrays, *, capacity: int
) -> jax.Array:
    if len(values) == 1:
        return call_handler(values[0], slots[0], values[0][..., :0], slots[0][..., :0])
    return call_handler(values[0], slots[0], values[1], slots[1])


gather_slots_op.register_abstract_eval(_infer_gather_type)
gather_slots_op.register_kernel("Reference", _compute_gather)
gather_slots_op.register_transpose(_transpose_gather)
register_cpu(gather_slots_op)

sum_slots_op.register_abstract_eval(_infer_sum_type)
sum_slots_op.register_kernel("Reference", _compute_sum_by_scatter)
sum_slots_op.register_kernel("CUDA", _compute_sum_by_product)
sum_slots_op.register_transpose(_transpose_sum)
register_cpu(sum_slots_op, _call_sum_on_cpu)

for _op in (gather_slots_op, sum_slots_op):
    _op.register_jvp(make_multilinear_jvp(_op))
    _op.register_batching(make_batching_rule(_op, _CORE_NDIMS))
    register_sharded(_op, _CORE_NDIMS)
