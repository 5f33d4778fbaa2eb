"""Builds the index leaves of a matrix from validated indices.

NumPy arrays are grouped on the host, so that nothing is compiled for their size. JAX arrays and
tracers go through the operators.
"""

import os
from collections.abc import Callable
from typing import Any, cast

import jax
import numpy as np

from jaxops._src import backends
from jaxops._src.ops.common.compressed_index import CompressedIndex
from jaxops._src.ops.common.guard import make_guard
from jaxops._src.ops.compress import compress_op
from jaxops._src.ops.transpose import transpose_op
from jaxops._src.sparse import inputs
from jaxops._src.sparse.entry import entry_point
from jaxops._src.sparse.inputs import AnyArray
from jaxops._src.sparse.pytree import Shape


def build_compressed(
    name: str, indptr: AnyArray, indices: AnyArray, column_count: int
) -> tuple[CompressedIndex, CompressedIndex]:
    """Returns a pattern that is grouped by row, and the same pattern grouped by column."""
    with inputs.evaluate_eagerly_if_concrete(indptr, indices):
        indptr, indices = inputs.cast_indices(name, indptr, indices)
        if isinstance(indptr, np.ndarray) and isinstance(indices, np.ndarray):
            arguments = indptr, indices, indptr.size - 1, column_count
            transposed = _group_on_host(backends.cpu.transpose, arguments, column_count)
            arrays = indptr, indices, transposed, make_guard(indices, indptr)
            indptr, indices, transposed, guard = inputs.adopt_numpy_arrays(arrays)
        else:
            indptr, indices = inputs.adopt_array(indptr), inputs.adopt_array(indices)
            transposed, guard = transpose_pattern(indptr, indices, column_count)
    index = CompressedIndex(cast(jax.Array, indptr), cast(jax.Array, indices), None, guard)
    return index, CompressedIndex(*transposed)._replace(guard=guard)


def build_coordinates(
    row: AnyArray, col: AnyArray, mask: AnyArray, shape: Shape
) -> tuple[CompressedIndex, CompressedIndex, tuple[jax.Array, ...]]:
    """Returns the pattern grouped by row and by column, and `(row, col, mask)` as JAX arrays."""
    with inputs.evaluate_eagerly_if_concrete(row, col, mask):
        coordinates: Any = *inputs.cast_indices("COO", row, col), inputs.copy_if_numpy(mask)
        if all(isinstance(array, np.ndarray) for array in coordinates):
            row, col, mask = coordinates
            by_row = _group_on_host(backends.cpu.compress, (row, col, mask, *shape), shape[0])
            transposed = col, row, mask, shape[1], shape[0]
            by_column = _group_on_host(backends.cpu.compress, transposed, shape[1])
            arrays = coordinates, by_row, by_column, make_guard(row, col)
            coordinates, by_row, by_column, guard = inputs.adopt_numpy_arrays(arrays)
        else:
            coordinates = tuple(map(inputs.adopt_array, coordinates))
            by_row, by_column, guard = compress_pattern(*coordinates, shape)
    csr_index, csc_index = (CompressedIndex(*x)._replace(guard=guard) for x in (by_row, by_column))
    return csr_index, csc_index, coordinates


@entry_point(2)
def transpose_pattern(indptr: jax.Array, indices: jax.Array, column_count: int) -> tuple[Any, Any]:
    """Returns the arrays of the pattern grouped by column, and the guard."""
    transposed = transpose_op(indptr, indices, column_count=column_count)
    return transposed, make_guard(indices, indptr)


@entry_point(3)
def compress_pattern(
    row: jax.Array, col: jax.Array, mask: jax.Array, shape: Shape
) -> tuple[Any, Any, Any]:
    """Returns the arrays of the pattern grouped by row and by column, and the guard."""
    by_row = compress_op(row, col, mask, shape=shape)
    by_column = compress_op(row, col, mask, shape=shape, by_column=True)
    return by_row, by_column, make_guard(row, col)


def _group_on_host(
    kernel: Callable[..., bool], arguments: tuple[Any, ...], group_count: int
) -> Any:
    """Returns the three arrays that `kernel` fills. `arguments[1]` has one index for each slot."""
    sizes = group_count + 1, arguments[1].size, arguments[1].size
    out = [inputs.allocate_aligned((size,), arguments[1].dtype) for size in sizes]
    if not kernel(*arguments, out, os.process_cpu_count() or 1):
        raise ValueError("the index arrays were modified while a matrix was built from them")
    return out
