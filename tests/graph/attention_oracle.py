"""Attention on gathers and `segment_sum`, and random operands for each score."""

import jax
import jax.numpy as jnp
import numpy as np

import jaxops
from tests.support.matrices import make_random_array

FUNCTIONS = {
    "dot": jaxops.attention,
    "gat": jaxops.gat_attention,
    "gatv2": jaxops.gatv2_attention,
}


def make_operands(rng, example, score, shape=(2, 3, 4), dtype="float64", edge_shapes=()):
    """Returns keyword arguments. `shape` is `(heads, width, value_width)`. Padding holds NaN."""
    head_count, width, value_width = shape
    row_count, column_count = example.matrix.shape
    score_shape = (head_count,) if score == "gat" else (head_count, width)
    names = ("q", "k", "v") if score == "dot" else ("u", "v", "values")
    shapes = [(row_count, *score_shape), (column_count, *score_shape)]
    shapes = dict(zip(names, [*shapes, (column_count, head_count, value_width)], strict=True))
    shapes |= {"dot": {"scale": ()}, "gat": {}, "gatv2": {"weights": score_shape}}[score]
    operands = {name: make_random_array(rng, shape, dtype) for name, shape in shapes.items()}
    for name, axes in zip(("bias", "dropout_scale"), edge_shapes, strict=False):
        sizes = {"slots": example.entry_mask.size, "heads": head_count, "1": 1}
        operands[name] = np.array(make_random_array(rng, [sizes[x] for x in axes.split()], dtype))
        if axes.startswith("slots"):
            operands[name][~example.entry_mask] = np.nan
    return operands


def compute_expected(example, score, operands):
    row, col, slots = example.row, example.col, np.flatnonzero(example.entry_mask)
    row_count = example.matrix.shape[0]
    if score == "dot":
        values = operands["v"]
        scores = operands["scale"] * (operands["q"][row] * operands["k"][col]).sum(-1)
    else:
        values = operands["values"]
        sums = operands["u"][row] + operands["v"][col]
        scores = jax.nn.leaky_relu(sums, operands.get("negative_slope", 0.2))
        scores = (scores * operands["weights"][None]).sum(-1) if score == "gatv2" else scores

    def select_entries(name, default):
        shape = (example.entry_mask.size, values.shape[1])
        return jnp.broadcast_to(operands.get(name, default), shape)[slots]

    scores += select_entries("bias", 0.0)
    maxima = jax.ops.segment_max(jax.lax.stop_gradient(scores), row, row_count)
    exponentials = jnp.exp(scores - maxima[row])
    weights = exponentials / jax.ops.segment_sum(exponentials, row, row_count)[row]
    weights *= select_entries("dropout_scale", 1.0)
    return jax.ops.segment_sum(weights[..., None] * values[col], row, row_count)


def compute_actual(example, score, operands):
    return FUNCTIONS[score](example.matrix, **operands)


def compute_with_gradients(function, operands):
    """Returns the result and its pullback of a fixed cotangent."""
    result, pullback = jax.vjp(function, operands)
    cotangent = (np.arange(result.size).reshape(result.shape) % 7 - 3) / 4
    return result, *pullback(cotangent.astype(result.dtype))


def assert_close(actual, expected, dtype):
    """The tolerance is relative to the largest element of each array, or to 1."""
    tolerance = {"float64": 1e-12, "float32": 2e-5}.get(dtype) or float(jnp.finfo(dtype).eps)
    assert jax.tree.structure(actual) == jax.tree.structure(expected)
    for (path, left), right in zip(
        jax.tree.leaves_with_path(actual), jax.tree.leaves(expected), strict=True
    ):
        assert (left.shape, left.dtype) == (right.shape, jnp.dtype(dtype))
        np.testing.assert_allclose(
            np.asarray(left).astype(np.float64),
            np.asarray(right),
            rtol=0,
            atol=tolerance * np.abs(np.asarray(right)).max(initial=1),
            equal_nan=False,
            err_msg=jax.tree_util.keystr(path),
        )
