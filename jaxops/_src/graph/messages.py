"""Message passing. A row is a receiver, a column is a sender, and `a.data` is never read."""

import math
from collections.abc import Sequence

import jax
import jax.numpy as jnp
from jax.typing import ArrayLike

from jaxops._src.graph.arguments import check_choice, get_real_dtype
from jaxops._src.graph.broadcasting import broadcast_trailing_shapes, merge_feature_axes
from jaxops._src.ops.common.dtypes import DType, get_accumulation_dtype, get_native_dtype
from jaxops._src.ops.common.features import CORE_NDIM, FeatureShape
from jaxops._src.ops.common.sharding import replicate_inner_axes
from jaxops._src.ops.edge_softmax import edge_softmax_op
from jaxops._src.ops.gsddmm import compute_gsddmm
from jaxops._src.ops.gspmm import compute_gspmm
from jaxops._src.ops.gspmm_minmax import gspmm_minmax_op
from jaxops._src.ops.softmax import softmax_op
from jaxops._src.sparse import products
from jaxops._src.sparse.entry import entry_point
from jaxops._src.sparse.inputs import as_dense_operand
from jaxops._src.sparse.matrix import SparseMatrix, check_matrix


def gspmm(
    a: SparseMatrix,
    x: ArrayLike | None = None,
    edge: ArrayLike | None = None,
    *,
    op: str = "mul",
    reduce: str = "sum",
) -> jax.Array:
    """Reduces the messages `op(x[col], edge[slot])` over each row's entries.

    The axes after the first broadcast as in NumPy. With only `x` or only `edge`, that array is the
    message. The messages are never stored.

    Args:
        a: The graph. Its values are not read.
        x: The senders' features, of shape `(column_count, ...)`.
        edge: The edges' features, of shape `(capacity, ...)`, in the order of `a.data`.
        op: `"mul"` or `"add"`.
        reduce: `"sum"`, `"mean"`, `"max"` or `"min"`. In a tie, the first entry gets the gradient.

    Returns:
        A floating-point array of shape `(row_count, ...)`. An empty row gives 0.

    Raises:
        ValueError: If `op` or `reduce` is unknown, if a first axis has the wrong length, or if the
            other axes do not broadcast.
        TypeError: If both operands are None, or if one is complex.

    Examples:
        >>> a = jaxops.COO([1.0, 1.0, 1.0], row=[0, 0, 1], col=[0, 1, 1], shape=(2, 2))
        >>> x, edge = jnp.array([[1.0, 2.0], [3.0, 4.0]]), jnp.array([[1.0], [10.0], [100.0]])
        >>> jaxops.gspmm(a, x, edge).tolist()
        [[31.0, 42.0], [300.0, 400.0]]
        >>> jaxops.gspmm(a, edge=edge, reduce="max").tolist()
        [[10.0], [100.0]]
    """
    name = "jaxops.gspmm"
    check_matrix(name, a)
    check_choice(name, "op", op, ("mul", "add"))
    check_choice(name, "reduce", reduce, tuple(products.REDUCTIONS))
    return _compute_gspmm(a, *_as_optional_operands(name, x=x, edge=edge), op, reduce)


def gsddmm(
    a: SparseMatrix, u: ArrayLike | None = None, v: ArrayLike | None = None, *, op: str = "add"
) -> jax.Array:
    """Computes `op(u[row], v[col])` for each entry.

    The axes after the first broadcast as in NumPy. With only `u` or only `v`, this is a gather, and
    `op` has no effect.

    Args:
        a: The graph. Its values are not read.
        u: The receivers' features, of shape `(row_count, ...)`.
        v: The senders' features, of shape `(column_count, ...)`.
        op: `"add"`, `"sub"`, `"mul"`, or `"dot"`, which sums the product over its last axis.

    Returns:
        A floating-point array of shape `(capacity, ...)`, in the order of `a.data`. Padding gets 0.

    Raises:
        ValueError: If `op` is unknown, if a first axis has the wrong length, if the other axes do
            not broadcast, or if `"dot"` has no axis to sum over.
        TypeError: If both operands are None, or if one is complex.

    Examples:
        >>> a = jaxops.COO([1.0, 1.0], row=[0, 1], col=[1, 0], shape=(2, 2))
        >>> positions = jnp.array([[0.0, 0.0], [3.0, 4.0]])
        >>> jaxops.gsddmm(a, positions, positions, op="sub").tolist()
        [[-3.0, -4.0], [3.0, 4.0]]
        >>> jaxops.gsddmm(a, v=positions).tolist()
        [[3.0, 4.0], [0.0, 0.0]]
    """
    name = "jaxops.gsddmm"
    check_matrix(name, a)
    check_choice(name, "op", op, ("add", "sub", "mul", "dot"))
    return _compute_gsddmm(a, *_as_optional_operands(name, u=u, v=v), op)


def edge_softmax(a: SparseMatrix, scores: ArrayLike) -> jax.Array:
    """Computes the softmax over each row's entries, for every index of the trailing axes.

    Args:
        a: The graph. Its values are not read.
        scores: An array of shape `(capacity, ...)`, in the order of `a.data`. A score of -inf
            removes its entry.

    Returns:
        A floating-point array with the shape of `scores`. Padding and removed entries get 0.

    Raises:
        ValueError: If the first axis of `scores` has the wrong length.
        TypeError: If `scores` is complex.

    Examples:
        >>> a = jaxops.COO([1.0, 1.0], row=[0, 0], col=[0, 1], shape=(1, 2))
        >>> jaxops.edge_softmax(a, jnp.array([[3.0, 0.0], [3.0, -jnp.inf]])).tolist()
        [[0.5, 1.0], [0.5, 0.0]]
    """
    name = "jaxops.edge_softmax"
    check_matrix(name, a)
    return _compute_edge_softmax(a, as_dense_operand(name, scores))


@entry_point(3, 4)
def _compute_gspmm(
    a: SparseMatrix, x: jax.Array | None, edge: jax.Array | None, op: str, reduce: str
) -> jax.Array:
    name = "jaxops.gspmm"
    a._check_unbatched(name)
    _check_length(name, "x", x, "a.shape[1]", a.shape[1])
    _check_length(name, "edge", edge, "a.capacity", a.capacity)
    shape, dtype = broadcast_trailing_shapes(name, x=x, edge=edge), get_real_dtype(name, x, edge)
    x, edge = (None if y is None else y.astype(dtype) for y in (x, edge))
    is_add = op == "add" and x is not None and edge is not None
    if x is not None and not is_add and (edge is None or math.prod(edge.shape[1:]) == 1):
        # One number for each edge is a sparse matrix, which has specialized kernels.
        values = jnp.ones_like(a.data, dtype) if edge is None else edge.ravel()
        weighted = a._replace_data(values)
        result = products.compute_product(weighted, _flatten_features(x), name, reduce)
    else:
        operands, merged_shape = merge_feature_axes([x, edge], shape, shape)
        result = _reduce_messages(a, operands, merged_shape, dtype, is_add, reduce)
    return result.astype(dtype).reshape(a.shape[0], *shape)


def _reduce_messages(
    a: SparseMatrix,
    operands: Sequence[jax.Array | None],
    shape: FeatureShape,
    dtype: DType,
    is_add: bool,
    reduce: str,
) -> jax.Array:
    if reduce in ("max", "min"):
        x, edge = (None if y is None else y.astype(get_native_dtype(dtype)) for y in operands)
        return gspmm_minmax_op(a, x, edge, is_max=reduce == "max", is_add=is_add)[0]
    if is_add or reduce == "mean":
        dtype = get_accumulation_dtype(get_native_dtype(dtype))
    x, edge = operands
    if is_add and x is not None and edge is not None:
        sums = compute_gspmm(a, x, None, feature_shape=x.shape[1:], dtype=dtype)
        sums += compute_gspmm(a, None, edge, feature_shape=edge.shape[1:], dtype=dtype)
    else:
        sums = compute_gspmm(a, x, edge, feature_shape=shape, dtype=dtype)
    if reduce == "sum":
        return sums
    counts = jnp.maximum(a._count_row_entries(), 1).astype(dtype)
    return sums / jnp.expand_dims(counts, range(1, CORE_NDIM))


@entry_point(3)
def _compute_gsddmm(
    a: SparseMatrix, u: jax.Array | None, v: jax.Array | None, op: str
) -> jax.Array:
    name = "jaxops.gsddmm"
    a._check_unbatched(name)
    _check_length(name, "u", u, "a.shape[0]", a.shape[0])
    _check_length(name, "v", v, "a.shape[1]", a.shape[1])
    shape, dtype = broadcast_trailing_shapes(name, u=u, v=v), get_real_dtype(name, u, v)
    u, v = (None if y is None else y.astype(dtype) for y in (u, v))
    is_dot = op == "dot" and u is not None and v is not None
    if u is not None and v is not None:
        if is_dot and not shape:
            raise ValueError(
                f"{name}: with op='dot', expected an axis after the first, got u.shape == "
                f"{u.shape} and v.shape == {v.shape}"
            )
        if is_dot and math.prod(shape[:-1]) == 1 and u.shape[1:] == v.shape[1:]:
            dots = products.sample_product(a, _flatten_features(u), _flatten_features(v), dtype)
            return dots.reshape(a.capacity, *shape[:-1])
        v = -v if op == "sub" else v
    (u, v), merged_shape = merge_feature_axes([u, v], shape, (*shape[:-1], 1) if is_dot else shape)
    is_add = op in ("add", "sub")
    result = compute_gsddmm(a, u, v, feature_shape=merged_shape, dtype=dtype, is_add=is_add)
    return result.reshape(a.capacity, *(shape[:-1] if is_dot else shape))


@entry_point()
def _compute_edge_softmax(a: SparseMatrix, scores: jax.Array) -> jax.Array:
    name = "jaxops.edge_softmax"
    a._check_unbatched(name)
    _check_length(name, "scores", scores, "a.capacity", a.capacity)
    dtype = get_real_dtype(name, scores)
    columns = _flatten_features(scores).astype(get_accumulation_dtype(get_native_dtype(dtype)))
    if columns.shape[1] == 1:
        weights = softmax_op(a._replace_data(columns.squeeze(1)))
    else:
        weights = edge_softmax_op(a, columns)
    return weights.astype(dtype).reshape(scores.shape)


def _flatten_features(array: jax.Array) -> jax.Array:
    return replicate_inner_axes(array).reshape(array.shape[0], math.prod(array.shape[1:]))


def _as_optional_operands(name: str, **operands: ArrayLike | None) -> list[jax.Array | None]:
    if all(operand is None for operand in operands.values()):
        raise TypeError(f"{name}: expected an array for {' or '.join(operands)}, got None for both")
    return [None if x is None else as_dense_operand(name, x) for x in operands.values()]


def _check_length(
    name: str, parameter: str, array: jax.Array | None, length_name: str, length: int
) -> None:
    if array is not None and jnp.shape(array)[:1] != (length,):
        raise ValueError(
            f"{name}: expected {parameter}.shape[0] == {length_name} == {length}, got "
            f"{parameter}.shape == {jnp.shape(array)}"
        )
