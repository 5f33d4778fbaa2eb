"""Softmax over each row's entries, and attention. Both compute in float32 or wider."""

import math
from collections.abc import Sequence

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import ArrayLike

from jaxops._src.graph.arguments import get_real_dtype
from jaxops._src.library.signature import format_array_type
from jaxops._src.ops.attention import attention_op
from jaxops._src.ops.common.dtypes import DType, get_accumulation_dtype, get_native_dtype
from jaxops._src.ops.common.sharding import replicate_inner_axes, shard_features_like
from jaxops._src.ops.softmax import softmax_op
from jaxops._src.sparse.entry import entry_point
from jaxops._src.sparse.inputs import as_dense_operand, narrow_integers
from jaxops._src.sparse.matrix import SparseMatrix, check_matrix

type _EdgeOperands = dict[str, ArrayLike | None]


def softmax[Matrix: SparseMatrix](a: Matrix) -> Matrix:
    """Computes the softmax of each row's stored entries.

    Args:
        a: The scores. Duplicates count apart, and a score of -inf removes its entry.

    Returns:
        A matrix with the pattern of `a`. Padding and removed entries get 0, even in a row that has
        no other entry.

    Raises:
        TypeError: If `a` is complex.

    Examples:
        >>> scores = jaxops.COO([1.0, 1.0, -jnp.inf], [0, 0, 1], [0, 1, 1], (2, 2))
        >>> jaxops.softmax(scores).data.tolist()
        [0.5, 0.5, 0.0]
    """
    check_matrix("jaxops.softmax", a)
    return a._replace_data(_compute_softmax(a))


def attention(
    a: SparseMatrix,
    q: ArrayLike,
    k: ArrayLike,
    v: ArrayLike,
    *,
    scale: ArrayLike | None = None,
    bias: ArrayLike | None = None,
    dropout_scale: ArrayLike | None = None,
) -> jax.Array:
    """Computes dot-product attention, in which each row attends to its own columns.

    An entry's score is `scale * (q[row] · k[col])`, for each head. The result is the sum of
    `v[col]` over each row, weighted by the softmax of the row's scores.

    Args:
        a: The pattern. Its values are not read.
        q: The queries, of shape `(row_count, heads, width)`, or `(row_count, width)` for one head.
        k: The keys, of shape `(column_count, *q.shape[1:])`.
        v: The values, of shape `(column_count, heads, value_width)`. Without a head axis, of shape
            `(column_count, value_width)` or `(column_count,)`.
        scale: A real scalar, by default `1 / sqrt(width)`.
        bias: Added to the scores. It broadcasts to `(capacity, heads)`, in the order of `a.data`,
            or to `(capacity,)` without a head axis. A score of -inf removes its entry.
        dropout_scale: Multiplies the softmax's result, and broadcasts as `bias` does.

    Returns:
        An array of shape `(row_count, *v.shape[1:])`. It is 0 where a row is empty or all of its
        scores are -inf.

    Raises:
        ValueError: If an operand has the wrong shape.
        TypeError: If an operand is complex.

    Examples:
        >>> a = jaxops.COO.from_dense([[1.0, 1.0], [0.0, 1.0]])
        >>> q = k = jnp.zeros((2, 4))
        >>> jaxops.attention(a, q, k, jnp.array([2.0, 4.0])).tolist()
        [3.0, 4.0]
        >>> q = k = v = jnp.ones((2, 8, 16))
        >>> jaxops.attention(a, q, k, v).shape
        (2, 8, 16)
    """
    name = "jaxops.attention"
    check_matrix(name, a)
    operands = (as_dense_operand(name, x) for x in (q, k, v))
    edge_operands = _as_edge_operands(name, bias=bias, dropout_scale=dropout_scale)
    return _compute_attention(a, *operands, narrow_integers(name, scale), edge_operands)


def gat_attention(
    a: SparseMatrix,
    u: ArrayLike,
    v: ArrayLike,
    values: ArrayLike,
    *,
    negative_slope: ArrayLike = 0.2,
    bias: ArrayLike | None = None,
    dropout_scale: ArrayLike | None = None,
) -> jax.Array:
    """Computes the attention of GAT, whose score is `leaky_relu(u[row] + v[col])`.

    Args:
        a: The pattern. Its values are not read.
        u: The receivers' terms, of shape `(row_count, heads)`, or `(row_count,)` for one head.
        v: The senders' terms, of shape `(column_count, *u.shape[1:])`.
        values: The messages, of shape `(column_count, heads, value_width)`. Without a head axis, of
            shape `(column_count, value_width)` or `(column_count,)`.
        negative_slope: The slope of `leaky_relu` below 0, a real scalar.
        bias: Added to the scores. It broadcasts to `(capacity, heads)`, in the order of `a.data`,
            or to `(capacity,)` without a head axis. A score of -inf removes its entry.
        dropout_scale: Multiplies the softmax's result, and broadcasts as `bias` does.

    Returns:
        An array of shape `(row_count, *values.shape[1:])`. It is 0 where a row is empty or all of
        its scores are -inf.

    Raises:
        ValueError: If an operand has the wrong shape.
        TypeError: If an operand is complex.

    Examples:
        >>> a = jaxops.COO.from_dense([[1.0, 1.0], [0.0, 1.0]])
        >>> u = v = jnp.zeros((2, 1))
        >>> jaxops.gat_attention(a, u, v, jnp.array([[[2.0]], [[4.0]]])).tolist()
        [[[3.0]], [[4.0]]]
    """
    name = "jaxops.gat_attention"
    check_matrix(name, a)
    operands = (as_dense_operand(name, x) for x in (u, v, values))
    edge_operands = _as_edge_operands(name, bias=bias, dropout_scale=dropout_scale)
    return _compute_gat(a, *operands, narrow_integers(name, negative_slope), edge_operands)


def gatv2_attention(
    a: SparseMatrix,
    u: ArrayLike,
    v: ArrayLike,
    weights: ArrayLike,
    values: ArrayLike,
    *,
    negative_slope: ArrayLike = 0.2,
    bias: ArrayLike | None = None,
    dropout_scale: ArrayLike | None = None,
) -> jax.Array:
    """Computes the attention of GATv2, whose score is `weights · leaky_relu(u[row] + v[col])`.

    Args:
        a: The pattern. Its values are not read.
        u: The receivers' features, of shape `(row_count, heads, width)`, or `(row_count, width)`
            for one head.
        v: The senders' features, of shape `(column_count, *u.shape[1:])`.
        weights: An array of shape `u.shape[1:]`.
        values: The messages, of shape `(column_count, heads, value_width)`. Without a head axis, of
            shape `(column_count, value_width)` or `(column_count,)`.
        negative_slope: The slope of `leaky_relu` below 0, a real scalar.
        bias: Added to the scores. It broadcasts to `(capacity, heads)`, in the order of `a.data`,
            or to `(capacity,)` without a head axis. A score of -inf removes its entry.
        dropout_scale: Multiplies the softmax's result, and broadcasts as `bias` does.

    Returns:
        An array of shape `(row_count, *values.shape[1:])`. It is 0 where a row is empty or all of
        its scores are -inf.

    Raises:
        ValueError: If an operand has the wrong shape.
        TypeError: If an operand is complex.

    Examples:
        >>> a = jaxops.COO.from_dense([[1.0, 1.0], [0.0, 1.0]])
        >>> u = v = jnp.zeros((2, 4))
        >>> bias = jnp.array([0.0, -jnp.inf, 0.0])
        >>> jaxops.gatv2_attention(a, u, v, jnp.ones(4), jnp.array([2.0, 4.0]), bias=bias).tolist()
        [2.0, 4.0]
    """
    name = "jaxops.gatv2_attention"
    check_matrix(name, a)
    operands = (as_dense_operand(name, x) for x in (u, v, weights, values))
    edge_operands = _as_edge_operands(name, bias=bias, dropout_scale=dropout_scale)
    return _compute_gatv2(a, *operands, narrow_integers(name, negative_slope), edge_operands)


@entry_point()
def _compute_softmax(a: SparseMatrix) -> jax.Array:
    a._check_unbatched("jaxops.softmax")
    dtype = get_real_dtype("jaxops.softmax", a.data)
    return softmax_op(a.astype(get_accumulation_dtype(get_native_dtype(dtype)))).astype(dtype)


@entry_point()
def _compute_attention(
    a: SparseMatrix,
    q: jax.Array,
    k: jax.Array,
    v: jax.Array,
    scale: jax.Array | None,
    edge_operands: _EdgeOperands,
) -> jax.Array:
    name = "jaxops.attention"
    head_shape = _check_node_arrays(name, a, {"q": q, "k": k, "v": v}, has_width=True)
    dtype, kernel_dtype = _get_dtypes(name, q, k, v)
    if scale is None:
        scale = 1 / jnp.sqrt(jnp.asarray(q.shape[-1] or 1, kernel_dtype))
    _check_scalar(name, "scale", scale)
    weights = jnp.broadcast_to(jnp.asarray(scale, kernel_dtype), (*head_shape, 1))
    return _attend(name, a, q, k, weights, None, v, edge_operands).astype(dtype)


@entry_point()
def _compute_gat(
    a: SparseMatrix,
    u: jax.Array,
    v: jax.Array,
    values: jax.Array,
    negative_slope: jax.Array,
    edge_operands: _EdgeOperands,
) -> jax.Array:
    name = "jaxops.gat_attention"
    head_shape = _check_node_arrays(name, a, {"u": u, "v": v, "values": values}, has_width=False)
    _check_scalar(name, "negative_slope", negative_slope)
    dtype, kernel_dtype = _get_dtypes(name, u, v, values)
    weights = jnp.ones((*head_shape, 1), kernel_dtype)
    return _attend(name, a, u, v, weights, negative_slope, values, edge_operands).astype(dtype)


@entry_point()
def _compute_gatv2(
    a: SparseMatrix,
    u: jax.Array,
    v: jax.Array,
    weights: jax.Array,
    values: jax.Array,
    negative_slope: jax.Array,
    edge_operands: _EdgeOperands,
) -> jax.Array:
    name = "jaxops.gatv2_attention"
    _check_node_arrays(name, a, {"u": u, "v": v, "values": values}, has_width=True)
    _check_scalar(name, "negative_slope", negative_slope)
    if weights.shape != u.shape[1:]:
        raise ValueError(
            f"{name}: expected weights.shape == u.shape[1:] == {u.shape[1:]}, got {weights.shape}"
        )
    dtype, kernel_dtype = _get_dtypes(name, u, v, weights, values)
    weights = weights.astype(kernel_dtype)
    return _attend(name, a, u, v, weights, negative_slope, values, edge_operands).astype(dtype)


def _attend(
    name: str,
    a: SparseMatrix,
    u: jax.Array,
    v: jax.Array,
    weights: jax.Array,
    negative_slope: jax.Array | None,
    values: jax.Array,
    edge_operands: _EdgeOperands,
) -> jax.Array:
    """Computes in the dtype of `weights`. Without `negative_slope`, the score is a dot product."""
    dtype, head_shape = weights.dtype, weights.shape[:-1]
    edge_arrays = {
        key: _as_edge_matrix(name, key, array, (a.capacity, *head_shape)).astype(dtype)
        for key, array in edge_operands.items()
        if array is not None
    }
    out, _ = attention_op(
        a,
        _flatten_heads(u).astype(dtype),
        _flatten_heads(v).astype(dtype),
        jnp.atleast_2d(weights),
        jnp.full((1, 1), 0 if negative_slope is None else negative_slope, dtype),
        _flatten_heads(values).astype(dtype),
        **edge_arrays,
        is_additive=negative_slope is not None,
    )
    return shard_features_like(out.reshape(a.shape[0], *values.shape[1:]), values)


def _flatten_heads(array: jax.Array) -> jax.Array:
    # Under `vmap`, a reshape would move the mapped axis to the front.
    return (
        array
        if array.ndim == 2
        else replicate_inner_axes(array).reshape(len(array), math.prod(array.shape[1:]))
    )


def _as_edge_operands(name: str, **operands: ArrayLike | None) -> _EdgeOperands:
    return {
        key: x
        if x is None or isinstance(x, int | float | np.generic)
        else as_dense_operand(name, x)
        for key, x in operands.items()
    }


def _as_edge_matrix(
    name: str, parameter: str, operand: ArrayLike, shape: Sequence[int]
) -> jax.Array:
    """Checks that `operand` broadcasts to `shape`, and returns it with a slot and a head axis."""
    array = jnp.asarray(operand)
    get_real_dtype(name, array)
    if parameter == "bias" and array.dtype == bool:
        raise TypeError(
            f"{name}: expected numbers for bias, got booleans. For a mask, pass "
            "jnp.where(mask, 0, -jnp.inf)."
        )
    is_vector = len(shape) == 1 and array.ndim < 2
    matrix = array.reshape(array.size, 1) if is_vector else jnp.atleast_2d(array)
    sizes = zip(matrix.shape, (*shape, 1), strict=False)
    if matrix.ndim > 2 or any(size not in (1, expected) for size, expected in sizes):
        raise ValueError(
            f"{name}: expected {parameter} to broadcast to "
            f"{'(a.capacity,)' if len(shape) == 1 else '(a.capacity, heads)'} == {tuple(shape)}, "
            f"got {array.shape}"
        )
    return matrix


def _check_node_arrays(
    name: str, a: SparseMatrix, arrays: dict[str, jax.Array], has_width: bool
) -> tuple[int, ...]:
    """Checks the receivers', senders' and values' shapes. Returns `(heads,)`, or `()` for none."""
    a._check_unbatched(name)
    (u_name, u), (v_name, v), (values_name, values) = arrays.items()
    row_count, column_count = a.shape
    if u.ndim - has_width not in (1, 2) or len(u) != row_count:
        shapes = "({0}, heads, width) or ({0}, width)" if has_width else "({0}, heads) or ({0},)"
        raise ValueError(
            f"{name}: expected {u_name}.shape == {shapes.format(row_count)} for a.shape == "
            f"{a.shape}, got {u.shape}. For a batch, use jax.vmap."
        )
    if v.shape != (expected := (column_count, *u.shape[1:])):
        raise ValueError(
            f"{name}: expected {v_name}.shape == (a.shape[1], *{u_name}.shape[1:]) == {expected}, "
            f"got {v.shape}"
        )
    head_shape = u.shape[1 : u.ndim - has_width]
    leading_shape = (column_count, *head_shape)
    if values.shape[:-1] != leading_shape and (head_shape or values.shape != leading_shape):
        raise ValueError(
            f"{name}: expected {values_name}.shape == ({', '.join(map(str, leading_shape))}, "
            f"value_width) for a.shape == {a.shape} and {u_name}.shape == {u.shape}, got "
            f"{values.shape}"
        )
    return head_shape


def _check_scalar(name: str, parameter: str, value: jax.Array | None) -> None:
    if value is None or jnp.ndim(value) or jnp.iscomplexobj(value):
        actual = None if value is None else format_array_type(value)
        raise ValueError(f"{name}: expected a real scalar for {parameter}, got {actual}")


def _get_dtypes(name: str, *operands: jax.Array) -> tuple[DType, DType]:
    """Returns the dtype of the result, and the dtype that the kernels compute in."""
    dtype = get_real_dtype(name, *operands)
    return dtype, get_accumulation_dtype(get_native_dtype(dtype))
