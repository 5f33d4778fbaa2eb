"""Broadcasts the trailing axes of node and edge arrays, and reshapes them for the operators."""

import itertools
import math
from collections.abc import Sequence

import jax
import jax.numpy as jnp

from jaxops._src.ops.common.features import FEATURE_NDIM, FeatureShape
from jaxops._src.ops.common.sharding import replicate_inner_axes


def broadcast_trailing_shapes(name: str, **arrays: jax.Array | None) -> FeatureShape:
    """Returns the shape that the axes of `arrays` after the first broadcast to."""
    shapes = {key: array.shape for key, array in arrays.items() if array is not None}
    try:
        return jnp.broadcast_shapes(*(shape[1:] for shape in shapes.values()))
    except ValueError:
        actual = " and ".join(f"{key}.shape == {shape}" for key, shape in shapes.items())
        raise ValueError(
            f"{name}: expected shapes that broadcast after their first axis, got {actual}"
        ) from None


def merge_feature_axes(
    arrays: Sequence[jax.Array | None], full_shape: FeatureShape, result_shape: FeatureShape
) -> tuple[list[jax.Array | None], FeatureShape]:
    """Merges adjacent axes that broadcast alike, to leave `FEATURE_NDIM` of them.

    Args:
        arrays: Node or edge arrays.
        full_shape: What their trailing axes broadcast to.
        result_shape: `full_shape`, with size 1 where the result is summed.

    Returns:
        The reshaped arrays, and the merged `result_shape`. If more axes would be left, the arrays
        are first broadcast along the leading ones. Otherwise nothing is copied.
    """

    def get_aligned_shape(array: jax.Array) -> FeatureShape:
        return (1,) * (len(full_shape) + 1 - array.ndim) + array.shape[1:]

    shapes = [result_shape, *(get_aligned_shape(x) for x in arrays if x is not None)]
    axes = [axis for axis, size in enumerate(full_shape) if size != 1]
    groups = [
        list(group)
        for _, group in itertools.groupby(axes, lambda axis: [x[axis] == 1 for x in shapes])
    ]
    copied_axis_count = 0
    if len(groups) > FEATURE_NDIM:
        copied_axis_count = groups[1 - FEATURE_NDIM][0]
        groups = [list(range(copied_axis_count)), *groups[1 - FEATURE_NDIM :]]
    groups = [[]] * (FEATURE_NDIM - len(groups)) + groups

    def merge_shape(shape: FeatureShape) -> FeatureShape:
        return tuple(math.prod(shape[axis] for axis in group) for group in groups)

    def merge_array(array: jax.Array) -> jax.Array:
        length, aligned_shape = array.shape[0], get_aligned_shape(array)
        shape = full_shape[:copied_axis_count] + aligned_shape[copied_axis_count:]
        array = replicate_inner_axes(array)
        broadcast = jnp.broadcast_to(array.reshape(length, *aligned_shape), (length, *shape))
        return broadcast.reshape(length, *merge_shape(shape))

    return [None if x is None else merge_array(x) for x in arrays], merge_shape(result_shape)
