"""Batch dimensions: broadcasting them, adding one for `vmap`, and summing over them."""

import functools
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import jax
import jax.numpy as jnp

from jaxops._src.library.operator import Operator
from jaxops._src.library.signature import Arguments, ArrayType, format_array_type

type CoreNdims = Mapping[str, int]
"""For each tensor argument, the number of its trailing dimensions that are not batch dimensions."""

type BatchedOperand = tuple[object, int]
"""A pytree of arrays, and the `core_ndim` that they share."""


def broadcast_batch_shapes(name: str, *operands: BatchedOperand) -> tuple[int, ...]:
    """Returns the batch shape that all `operands` broadcast to. Errors start with `name`."""
    leaves = _flatten_operands(operands)
    for array, core_ndim in leaves:
        if array.ndim < core_ndim:
            raise ValueError(
                f"{name}: expected an operand with ndim >= {core_ndim}, "
                f"got {format_array_type(array)}"
            )
    batch_shapes = [x.shape[: x.ndim - core_ndim] for x, core_ndim in leaves]
    try:
        return jnp.broadcast_shapes(*batch_shapes)
    except ValueError:
        raise ValueError(
            f"{name} cannot broadcast the operands {[format_array_type(x) for x, _ in leaves]}: "
            f"expected compatible batch shapes, got {batch_shapes}"
        ) from None


def get_broadcast_axes(shape: Sequence[int], broadcast_shape: Sequence[int]) -> tuple[int, ...]:
    """Returns the axes of `broadcast_shape` along which an array of `shape` is repeated."""
    padded_shape = (1,) * (len(broadcast_shape) - len(shape)) + tuple(shape)
    return tuple(axis for axis, size in enumerate(broadcast_shape) if padded_shape[axis] != size)


def unbroadcast(cotangent: jax.Array, primal_type: ArrayType) -> jax.Array:
    """Sums `cotangent` to the shape and dtype of `primal_type`: the transpose of broadcasting."""
    axes = get_broadcast_axes(primal_type.shape, cotangent.shape)
    sums = cotangent.sum(axes, dtype=cotangent.dtype, keepdims=True)
    return sums.reshape(primal_type.shape).astype(primal_type.dtype)


def add_batch_dimension(core_ndims: CoreNdims, axes: Arguments, arguments: Arguments) -> Arguments:
    """Moves each mapped axis in `axes` ahead of the batch dimensions of every operand."""

    def get_batch_ndim(core_ndim: int, array: jax.Array, axis: int | None) -> int:
        return array.ndim - core_ndim - (axis is not None)

    def move_to_front(core_ndim: int, array: jax.Array, axis: int | None) -> jax.Array:
        if axis is None:
            return array
        missing_axes = range(1, 1 + max_batch_ndim - get_batch_ndim(core_ndim, array, axis))
        return jnp.expand_dims(jnp.moveaxis(array, axis, 0), tuple(missing_axes))

    def map_arrays(function: Callable[[int, jax.Array, int | None], object]) -> Arguments:
        return {
            name: jax.tree.map(functools.partial(function, core_ndim), arguments[name], axes[name])
            for name, core_ndim in core_ndims.items()
        }

    max_batch_ndim = max(jax.tree.leaves(map_arrays(get_batch_ndim)))
    return arguments | map_arrays(move_to_front)


def make_batching_rule(op: Operator, core_ndims: CoreNdims) -> Callable[..., Any]:
    """Returns the rule for an `op` whose kernels broadcast the arguments in `core_ndims`."""

    def batch_operands(axes: Arguments, *args: Any, **kwargs: Any) -> Any:
        if jax.tree.leaves([axis for name, axis in axes.items() if name not in core_ndims]):
            return NotImplemented
        return op(**add_batch_dimension(core_ndims, axes, op.signature.bind(args, kwargs))), 0

    return batch_operands


def map_over_batch[Result](function: Callable[..., Result], *operands: BatchedOperand) -> Result:
    """Applies `function`, which takes unbatched arguments, to each batch element of `operands`."""
    batch_shape = broadcast_batch_shapes(function.__name__, *operands)
    leaves = _flatten_operands(operands)
    structure = jax.tree.structure([tree for tree, _ in operands])

    def call_with_leaves(*arrays: jax.Array) -> Result:
        return function(*jax.tree.unflatten(structure, arrays))

    # An array is not repeated along its broadcast axes, since that would repeat its gradient too.
    broadcast_axes = [
        get_broadcast_axes(x.shape[: x.ndim - core_ndim], batch_shape) for x, core_ndim in leaves
    ]
    mapped_function = call_with_leaves
    for axis, size in reversed(list(enumerate(batch_shape))):
        in_axes = tuple(None if axis in axes else 0 for axes in broadcast_axes)
        mapped_function = jax.vmap(mapped_function, in_axes, axis_size=size)
    return mapped_function(
        *(
            jax.lax.broadcast_to_rank(x, len(batch_shape) + core_ndim).squeeze(axes)
            for (x, core_ndim), axes in zip(leaves, broadcast_axes, strict=True)
        )
    )


def _flatten_operands(operands: Sequence[BatchedOperand]) -> list[tuple[jax.Array, int]]:
    return [(x, core_ndim) for tree, core_ndim in operands for x in jax.tree.leaves(tree)]
