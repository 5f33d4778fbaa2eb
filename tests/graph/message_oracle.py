"""Message passing on gathers and segment reductions, and comparisons to second derivatives."""

import functools
import operator

import jax
import jax.numpy as jnp
import numpy as np

from tests.support.assertions import assert_trees_close
from tests.support.matrices import make_random_array

OPS = {"add": operator.add, "sub": operator.sub, "mul": operator.mul, "dot": operator.mul}


def combine_messages(op, left, right):
    if left is None or right is None:
        return right if left is None else left
    ndim = max(left.ndim, right.ndim)
    left, right = (jnp.expand_dims(x, range(1, 1 + ndim - x.ndim)) for x in (left, right))
    return OPS[op](left, right).sum(-1) if op == "dot" else OPS[op](left, right)


def take_rows(array, indices):
    return None if array is None else array[indices]


def compute_gspmm(example, x=None, edge=None, op="mul", reduce="sum"):
    slots, row_count = np.flatnonzero(example.entry_mask), example.matrix.shape[0]
    messages = combine_messages(op, take_rows(x, example.col), take_rows(edge, slots))
    counts = np.bincount(example.row, minlength=row_count).astype(float)
    counts = np.expand_dims(counts, tuple(range(1, messages.ndim)))
    if reduce in ("sum", "mean"):
        sums = jax.ops.segment_sum(messages, example.row, row_count)
        return sums / np.maximum(counts, 1) if reduce == "mean" else sums
    constants = jax.lax.stop_gradient(messages)
    extrema = getattr(jax.ops, f"segment_{reduce}")(constants, example.row, row_count)
    positions = jax.lax.broadcasted_iota(int, messages.shape, 0)
    candidates = jnp.where(constants == extrema[example.row], positions, len(messages))
    first_positions = jax.ops.segment_min(candidates, example.row, row_count)
    selected = jnp.where(positions == first_positions[example.row], messages, 0)
    return jax.ops.segment_sum(selected, example.row, row_count)


def scatter_to_slots(example, messages):
    zeros = jnp.zeros((example.entry_mask.size, *messages.shape[1:]), messages.dtype)
    return zeros.at[np.flatnonzero(example.entry_mask)].set(messages)


def compute_gsddmm(example, u=None, v=None, op="add"):
    messages = combine_messages(op, take_rows(u, example.row), take_rows(v, example.col))
    return scatter_to_slots(example, messages)


def compute_edge_softmax(example, scores):
    exponentials = jnp.exp(scores[np.flatnonzero(example.entry_mask)])
    sums = jax.ops.segment_sum(exponentials, example.row, example.matrix.shape[0])
    return scatter_to_slots(example, exponentials / sums[example.row])


def make_nodes(rng, node_count, feature_shape, dtype="float64"):
    if feature_shape is None:
        return None
    return make_random_array(rng, (node_count, *feature_shape), dtype)


def make_edges(rng, example, feature_shape, dtype="float64"):
    """Padding holds NaN."""
    edge = make_nodes(rng, example.entry_mask.size, feature_shape, dtype)
    if edge is not None:
        edge[~example.entry_mask] = np.nan
    return edge


def compute_derivatives(function, *operands):
    """Returns the result, a gradient, and their tangents. Tangents have NaN where `operands` do."""

    def compute_first_order(*operands):
        result, pull_back = jax.vjp(function, *operands)
        return result, pull_back(jnp.cos(result))

    return jax.jvp(compute_first_order, operands, jax.tree.map(jnp.sin, operands))


def assert_derivatives_match(function, oracle_function, *operands):
    actual, expected = (
        jax.jit(functools.partial(compute_derivatives, f))(*operands)
        for f in (function, oracle_function)
    )
    assert_trees_close(actual, expected)
