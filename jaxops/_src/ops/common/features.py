"""What the message-passing operators share: node and edge arrays whose features broadcast.

Such an array has the shape `(*batch, length, *feature_shape)`. `feature_shape` always has
`FEATURE_NDIM` axes, so that the number of batch dimensions follows from `ndim`.
"""

import math
from collections.abc import Callable, Mapping, Sequence

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import DTypeLike

from jaxops._src.library.handler import Adapter
from jaxops._src.library.operator import Operator
from jaxops._src.library.signature import ArrayType, format_array_type
from jaxops._src.ops.common.batching import broadcast_batch_shapes, get_broadcast_axes, unbroadcast
from jaxops._src.ops.common.compressed_index import (
    CompressedIndex,
    Entries,
    take_rows,
)
from jaxops._src.ops.common.dtypes import (
    check_kernel_dtypes,
    get_accumulation_dtype,
    get_kernel_dtypes,
    promote_dtypes,
)
from jaxops._src.ops.common.native import register_cpu
from jaxops._src.ops.common.schedule import Plan, make_plan, register_scheduled

FEATURE_NDIM = 3
CORE_NDIM = 1 + FEATURE_NDIM

type FeatureShape = tuple[int, ...]
type SizedOperand = tuple[ArrayType | None, int]
"""An optional operand, and its expected number of nodes or slots."""


def make_core_ndims(*operand_names: str) -> dict[str, int]:
    return dict.fromkeys(operand_names, CORE_NDIM) | {"csr_index": 1, "csc_index": 1}


def get_feature_shape(*arrays: ArrayType | None) -> FeatureShape:
    """Returns the feature shape that `arrays` broadcast to."""
    return jnp.broadcast_shapes(*(x.shape[-FEATURE_NDIM:] for x in arrays if x is not None))


def add_feature_axes(matrix: jax.Array) -> jax.Array:
    """Reshapes `(*batch, length, width)` into a node or edge array."""
    return jnp.expand_dims(matrix, range(-FEATURE_NDIM, -1))


def remove_feature_axes(array: jax.Array) -> jax.Array:
    """Inverts `add_feature_axes`."""
    return array.squeeze(tuple(range(-FEATURE_NDIM, -1)))


def infer_message_type(
    name: str,
    indices: tuple[CompressedIndex, CompressedIndex],
    operands: Mapping[str, SizedOperand],
    core_shape: Sequence[int],
    dtype: DTypeLike | None,
) -> jax.ShapeDtypeStruct:
    """Validates `operands`, and returns the type of a result with the given `core_shape`."""
    arrays = {key: array for key, (array, _) in operands.items() if array is not None}
    batch_shape = broadcast_batch_shapes(name, (indices, 1), (arrays, CORE_NDIM))
    for key, array in arrays.items():
        if array.shape[-CORE_NDIM] != (length := operands[key][1]):
            raise ValueError(
                f"{name}: expected {key}.shape[{-CORE_NDIM}] == {length}, got {array.shape}"
            )
    feature_shapes = [array.shape[-FEATURE_NDIM:] for array in arrays.values()]
    sizes_by_axis = zip(*feature_shapes, core_shape[1:], strict=False)
    if len(core_shape) != CORE_NDIM or any(len({*sizes} - {1}) > 1 for sizes in sizes_by_axis):
        raise ValueError(
            f"{name}: expected feature shapes of {FEATURE_NDIM} axes that broadcast, got "
            f"{feature_shapes} and {tuple(core_shape[1:])} for the result"
        )
    selection = arrays.pop("selection", None)
    if selection is not None and selection.dtype != np.int32:
        raise TypeError(f"{name}: expected an int32 selection, got {format_array_type(selection)}")
    if not arrays or not all(jnp.issubdtype(x.dtype, jnp.floating) for x in arrays.values()):
        actual = {key: format_array_type(array) for key, array in arrays.items()}
        raise TypeError(f"{name}: expected one or two real floating operands, got {actual}")
    dtype = check_kernel_dtypes(name, arrays, dtype)
    return jax.ShapeDtypeStruct((*batch_shape, *core_shape), dtype)


def call_with_kernel_dtypes(
    op: Callable[..., jax.Array],
    matrix: object,
    left: jax.Array | None,
    right: jax.Array | None,
    *args: object,
    dtype: DTypeLike,
    **statics: object,
) -> jax.Array:
    """Calls `gspmm_op` or `gsddmm_op` on operands of any dtypes. The result has `dtype`."""
    operand_dtype = promote_dtypes(*(x.dtype for x in (left, right) if x is not None))
    input_dtype, output_dtype = get_kernel_dtypes(operand_dtype, dtype)
    left, right = (None if x is None else x.astype(input_dtype) for x in (left, right))
    return op(matrix, left, right, *args, dtype=output_dtype, **statics).astype(dtype)


def compute_cotangent(
    primal_type: ArrayType, op: Callable[..., jax.Array], *args: object, **statics: object
) -> jax.Array:
    """Returns `op(None, *args)`, summed to `primal_type` before it is rounded."""
    left, right, selection, *indices = args
    batch_shape = broadcast_batch_shapes(
        "jaxops.gspmm", ((left, right, selection), CORE_NDIM), (indices, 1)
    )
    is_summed = get_broadcast_axes(primal_type.shape[:-CORE_NDIM], batch_shape)
    dtype = get_accumulation_dtype(primal_type.dtype) if is_summed else primal_type.dtype
    statics |= {"feature_shape": get_feature_shape(primal_type), "dtype": dtype}
    compute: Callable[..., jax.Array] = call_with_kernel_dtypes
    return unbroadcast(compute(op, None, *args, **statics), primal_type)


def register_native(op: Operator, adapter: Adapter, cuda_operation: str = "spmm") -> None:
    """Registers the CPU and CUDA handlers, whose buffers start with a compressed index."""

    def make_cuda_plan(
        result_types: Sequence[ArrayType],
        indptr: ArrayType,
        indices: ArrayType,
        value_indices: ArrayType | None,
        *operands: ArrayType | None,
    ) -> Plan:
        shape = result_types[0].shape
        dtype = next(x.dtype for x in operands if x is not None and x.dtype != bool)
        empty_operand = jax.ShapeDtypeStruct((0, math.prod(shape[-FEATURE_NDIM:])), dtype)
        return make_plan(cuda_operation, shape[:-CORE_NDIM], indptr, indices, empty_operand)

    register_cpu(op, adapter)
    register_scheduled(op, adapter, make_cuda_plan)


def get_entry_slots(index: CompressedIndex) -> jax.Array:
    """Returns the slot of each entry of an unbatched `index`."""
    if index.value_indices is not None:
        return index.value_indices
    return jnp.arange(index.capacity, dtype=index.indices.dtype)


def compute_messages(
    factors: Sequence[tuple[jax.Array | None, jax.Array]],
    entries: Entries,
    is_add: bool = False,
) -> jax.Array:
    """Returns the product or sum of each unbatched `array[indices]`, with 0 for padding."""
    first, *others = (
        mask_entries(entries, take_rows(array, indices).astype(get_accumulation_dtype(array.dtype)))
        for array, indices in factors
        if array is not None
    )
    if not others:
        return first
    return first + others[0] if is_add else first * others[0]


def select_messages(
    messages: jax.Array,
    selection: jax.Array | None,
    nodes: jax.Array,
    slots: jax.Array,
) -> jax.Array:
    """Keeps the elements for which `selection[node] == slot + 1`, and replaces the rest with 0."""
    if selection is None:
        return messages
    slot_numbers = _expand_to_features(slots + 1).astype(selection.dtype)
    return jnp.where(take_rows(selection, nodes) == slot_numbers, messages, 0)


def sum_features(messages: jax.Array, feature_shape: FeatureShape) -> jax.Array:
    """Broadcasts unbatched `messages` to `feature_shape`, and sums over its axes of size 1."""
    result_type = jax.ShapeDtypeStruct((len(messages), *feature_shape), messages.dtype)
    full_shape = jnp.broadcast_shapes(messages.shape, result_type.shape)
    return unbroadcast(jnp.broadcast_to(messages, full_shape), result_type)


def mask_entries(entries: Entries, messages: jax.Array) -> jax.Array:
    return jnp.where(_expand_to_features(entries.entry_mask), messages, 0)


def _expand_to_features(vector: jax.Array) -> jax.Array:
    return jnp.expand_dims(vector, range(1, CORE_NDIM))
