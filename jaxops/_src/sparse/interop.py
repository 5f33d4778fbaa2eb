"""Reads other libraries' matrices: dense arrays, SciPy's and those of JAX's sparse module."""

import functools
import operator
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import scipy.sparse
lazy from jax.experimental import sparse

from jaxops._src.library.signature import format_array_type
from jaxops._src.ops.common.dtypes import DType
from jaxops._src.ops.common.sharding import replicate
from jaxops._src.ops.common.sizes import is_statically_less
from jaxops._src.sparse import inputs
from jaxops._src.sparse.inputs import AnyArray
from jaxops._src.sparse.pytree import Shape


def validate_scipy(name: str, matrix: Any) -> Any:
    """Returns `matrix`, or a COO copy of it, once its indices are known to be valid."""
    if not scipy.sparse.issparse(matrix):
        raise TypeError(f"{name}: expected a SciPy sparse matrix, got {type(matrix).__name__}")
    if matrix.ndim != 2:
        raise ValueError(f"{name}: expected two dimensions, got the shape {matrix.shape}")
    # SciPy's conversions trust their indices, and would write out of bounds.
    if not hasattr(matrix, "check_format"):
        return scipy.sparse.coo_array(matrix)
    type(matrix)(matrix).check_format(full_check=True)
    return matrix


def check_jax_sparse(name: str, matrix: Any, format_name: str) -> None:
    if not isinstance(matrix, getattr(sparse, format_name)):
        raise TypeError(f"{name}: expected a {format_name}, got {type(matrix).__name__}")
    if matrix.ndim != 2 or matrix.n_batch or matrix.n_dense:
        raise ValueError(f"{name}: expected two sparse dimensions and no others, got {matrix}")


def widen_indices(indices: jax.Array) -> jax.Array:
    """Casts to a dtype that holds any dimension, which would otherwise wrap in a comparison."""
    return indices.astype(jnp.int32) if indices.dtype.itemsize < 4 else indices


def find_nonzeros(
    name: str, dense: Any, capacity: Any, axis: int
) -> tuple[AnyArray, AnyArray, AnyArray, Shape]:
    """Returns the data, indices, indptr and shape of `dense`, compressed along `axis`.

    They are NumPy arrays unless `dense` is a JAX array. `capacity` may be None or symbolic.
    """
    if scipy.sparse.issparse(dense):
        raise TypeError(f"{name} got a SciPy sparse matrix. Use from_scipy.")
    dense = inputs.as_array(dense)
    if not (jnp.issubdtype(dense.dtype, np.number) or dense.dtype == bool):
        raise TypeError(f"{name}: expected numbers, got {format_array_type(dense)}")
    if dense.ndim != 2:
        raise ValueError(f"{name}: expected a matrix, got {format_array_type(dense)}")
    with inputs.evaluate_eagerly_if_concrete(dense):
        grouped = inputs.cast_numbers(name, dense.T if axis else dense)
        grouped = replicate(grouped) if isinstance(grouped, jax.Array) else grouped
        is_nonzero = grouped != np.zeros((), grouped.dtype)
        is_concrete = inputs.is_concrete(is_nonzero)
        nnz = int(np.count_nonzero(np.asarray(is_nonzero))) if is_concrete else None
        capacity = nnz if capacity is None else capacity
        if capacity is None:
            raise TypeError(f"{name} needs a capacity for a traced matrix")
        if not jax.export.is_symbolic_dim(capacity):
            capacity = operator.index(capacity)
        if is_statically_less(capacity, nnz or 0):
            raise ValueError(f"{name}: {nnz or 0} entries do not fit the capacity {capacity}")
        if not is_concrete or not isinstance(capacity, int):
            return *_gather_values(grouped, *_locate_nonzeros(is_nonzero, capacity)), dense.shape
        row, col, indptr = _locate_nonzeros_on_host(np.asarray(is_nonzero), capacity)
        if isinstance(grouped, jax.Array):
            return *_gather_values(grouped, row, col, indptr), dense.shape
        (data,) = inputs.pad_slots(name, capacity, grouped[is_nonzero])
        return data, col, indptr, dense.shape


def _get_index_dtype(dense: AnyArray) -> DType:
    return np.dtype(np.int32 if dense.size <= inputs.MAX_DIMENSION else np.int64)


def _locate_nonzeros_on_host(is_nonzero: np.ndarray, capacity: int) -> tuple[np.ndarray, ...]:
    """`jnp.nonzero` compiles for each capacity, and takes 16 bytes for each element."""
    (row_count, column_count), dtype = is_nonzero.shape, _get_index_dtype(is_nonzero)
    positions = np.flatnonzero(is_nonzero)
    row, col = np.full(capacity, row_count, dtype), np.zeros(capacity, dtype)
    row[: positions.size], col[: positions.size] = np.divmod(positions, column_count)
    indptr = np.searchsorted(positions, np.arange(row_count + 1) * column_count)
    return row, col, indptr.astype(dtype)


@functools.partial(jax.jit, static_argnums=1)
def _locate_nonzeros(is_nonzero: jax.Array, capacity: int) -> tuple[jax.Array, ...]:
    """Entries beyond the capacity still count in indptr, where the kernels will find them."""
    dtype = _get_index_dtype(is_nonzero)
    row, col = jnp.nonzero(is_nonzero, size=capacity, fill_value=(is_nonzero.shape[0], 0))
    indptr = jnp.cumulative_sum(is_nonzero.sum(1, dtype=dtype), dtype=dtype, include_initial=True)
    return row.astype(dtype), col.astype(dtype), indptr


@jax.jit
def _gather_values(
    dense: jax.Array, row: jax.Array, col: jax.Array, indptr: jax.Array
) -> tuple[jax.Array, jax.Array, jax.Array]:
    """`col` and `indptr` pass through, which brings them to the device of `dense`."""
    if dense.size == 0:
        return jnp.zeros(row.shape, dense.dtype), col, indptr
    return dense.at[row, col].get(mode="fill", fill_value=0), col, indptr
