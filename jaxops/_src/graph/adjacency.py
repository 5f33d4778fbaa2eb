"""The adjacency matrix of a graph, in which a row is a receiver and a column is a sender."""

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import ArrayLike

from jaxops._src.graph.arguments import check_choice, get_real_dtype
from jaxops._src.ops.common.dtypes import get_accumulation_dtype, get_native_dtype
from jaxops._src.sparse import derived, inputs
from jaxops._src.sparse.entry import entry_point
from jaxops._src.sparse.formats import COO, CSC, CSR
from jaxops._src.sparse.matrix import SparseMatrix, check_matrix


def from_edges(
    senders: ArrayLike,
    receivers: ArrayLike,
    node_count: int,
    *,
    weights: ArrayLike | None = None,
    mask: ArrayLike | None = None,
) -> COO:
    """Builds a square matrix whose slot `e` is at `(receivers[e], senders[e])`.

    Edge arrays keep the order of `senders`, so nothing needs sorting.

    Args:
        senders: The source node of each edge.
        receivers: The target node of each edge.
        node_count: The number of nodes, as a constant.
        weights: One value for each edge. By default, float32 ones.
        mask: False for each edge that is padding. By default none is.

    Returns:
        A matrix with one slot for each edge.

    Raises:
        ValueError: If the lengths differ, or for a concrete index outside `[0, node_count)`. An
            invalid traced index fails when the matrix is used.
        TypeError: If the indices are not integers, or if `node_count` is traced.

    Examples:
        >>> a = jaxops.graph.from_edges(senders=[0, 0], receivers=[1, 2], node_count=3)
        >>> (a @ jnp.array([5.0, 6.0, 7.0])).tolist()
        [0.0, 5.0, 5.0]
    """
    name = "jaxops.graph.from_edges"
    shape = inputs.check_shape(name, (node_count, node_count))
    col = inputs.as_vector(name, "senders", senders, np.integer)
    row = inputs.as_vector(name, "receivers", receivers, np.integer, col.size)
    entry_mask = None if mask is None else inputs.as_vector(name, "mask", mask, np.bool_, col.size)
    is_checked = True if entry_mask is None else entry_mask
    inputs.check_indices(name, "senders", col, shape[1], is_checked)
    inputs.check_indices(name, "receivers", row, shape[0], is_checked)
    if weights is None:
        weights = (jnp if jax.export.is_symbolic_dim(col.size) else np).ones(col.size, np.float32)
    data = inputs.as_vector(name, "weights", weights, np.number, col.size)
    return COO(data, row, col, shape, entry_mask)


def add_self_loops(a: CSR | CSC | COO, value: ArrayLike = 1) -> COO:
    """Adds an entry on the diagonal of each row that has none.

    Args:
        a: A square matrix that is not sharded.
        value: The value of the new entries: a scalar, or one for each node.

    Returns:
        A matrix with the slots of `a`, followed by one slot for each node. That slot is padding if
        the node already has a self loop.

    Raises:
        ValueError: If `a` is not square, or if `value` has another shape.
        TypeError: If `a` is sharded.

    Examples:
        >>> a = jaxops.CSR.from_dense([[5.0, 2.0], [0.0, 0.0]])
        >>> jaxops.graph.add_self_loops(a).todense().tolist()
        [[5.0, 2.0], [0.0, 1.0]]
    """
    name = "jaxops.graph.add_self_loops"
    check_matrix(name, a)
    if not isinstance(a, CSR | CSC | COO):
        raise TypeError(
            f"{name}: expected a CSR, CSC or COO for a, got {type(a).__name__}. Add the self loops "
            "before sharding."
        )
    a._check_unbatched(name)
    node_count = a.shape[0]
    if a.shape[1] != node_count:
        raise ValueError(f"{name}: expected a square matrix, got a.shape == {a.shape}")
    if (value_shape := inputs.as_array(value).shape) not in ((), (node_count,)):
        raise ValueError(
            f"{name}: expected value.shape == () or ({node_count},), got {value_shape}"
        )

    coo, loop_values = a.tocoo(), jnp.asarray(inputs.narrow_integers(name, value))
    dtype = jnp.result_type(coo.data, loop_values)
    loop_values = jnp.broadcast_to(loop_values.astype(dtype), (node_count,))
    row, col, mask = coo.row, coo.col, coo.mask
    with inputs.evaluate_eagerly_if_concrete(row, col, mask):
        row, col, mask = _append_loop_coordinates(row, col, mask, node_count)
    return COO(jnp.concatenate([coo.data.astype(dtype), loop_values]), row, col, a.shape, mask)


def normalize[Matrix: SparseMatrix](a: Matrix, norm: str = "symmetric") -> Matrix:
    """Divides each value by the degrees of its nodes. A degree is a sum of values.

    Args:
        a: The adjacency matrix.
        norm: `"row"` divides by the row's sum. `"symmetric"` divides by the square roots of the
            row's sum and of the column's sum, which must not be negative.

    Returns:
        A floating-point matrix with the pattern of `a`. A zero degree gives 0, with a finite
        gradient.

    Raises:
        ValueError: If `norm` is unknown.
        TypeError: If `a` is complex.

    Examples:
        >>> a = jaxops.CSR.from_dense([[1.0, 3.0], [0.0, 0.0]])
        >>> jaxops.graph.normalize(a, "row").todense().tolist()
        [[0.25, 0.75], [0.0, 0.0]]
    """
    name = "jaxops.graph.normalize"
    check_matrix(name, a)
    check_choice(name, "norm", norm, ("symmetric", "row"))
    a._check_unbatched(name)
    return a._replace_data(_normalize_data(a, norm))


@entry_point(3)
def _append_loop_coordinates(
    row: jax.Array, col: jax.Array, mask: jax.Array, node_count: int
) -> tuple[jax.Array, jax.Array, jax.Array]:
    nodes = jnp.arange(node_count, dtype=row.dtype)
    loop_nodes = jnp.where(mask & (row == col), row, node_count)
    needs_loop = jnp.ones(node_count, bool).at[loop_nodes].set(False, mode="drop")
    return jnp.append(row, nodes), jnp.append(col, nodes), jnp.append(mask, needs_loop)


@entry_point(1)
def _normalize_data(a: SparseMatrix, norm: str) -> jax.Array:
    dtype = get_real_dtype("jaxops.graph.normalize", a.data)
    a = a.astype(get_accumulation_dtype(get_native_dtype(dtype)))
    invert = jnp.reciprocal if norm == "row" else jax.lax.rsqrt

    def compute_row_factors(matrix: SparseMatrix) -> jax.Array:
        degrees = derived.sum_rows(matrix, a.dtype)
        return jnp.where(degrees == 0, 0, invert(jnp.where(degrees == 0, 1, degrees)))

    column_factors = jnp.ones(a.shape[1], a.dtype) if norm == "row" else compute_row_factors(a.T)
    masked = a._replace_data(a._mask_values(a._get_entry_mask(), a.data))
    return derived.scale_data(masked, compute_row_factors(a), column_factors).astype(dtype)
