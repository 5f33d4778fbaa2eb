"""Functions that make a matrix from others, with the names and parameters of SciPy's."""

import itertools
import operator
from collections.abc import Sequence

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import ArrayLike, DTypeLike

from jaxops._src.ops.common.sharding import replicate
from jaxops._src.sparse import inputs, structure
from jaxops._src.sparse.coordinates import (
    build_matrix,
    compute_kron,
    concatenate_coordinates,
    get_coordinates,
)
from jaxops._src.sparse.formats import COO, AnyFormat
from jaxops._src.sparse.local_pytree import LocalPytree
from jaxops._src.sparse.matrix import SparseMatrix

type Block = SparseMatrix | ArrayLike


def kron(a: Block, b: Block, format: str = "coo") -> AnyFormat:
    """Computes the Kronecker product.

    Args:
        a: A matrix, or a dense array of two dimensions.
        b: Likewise.
        format: `"csr"`, `"csc"` or `"coo"`.

    Returns:
        A matrix with one entry for each pair of entries.

    Raises:
        ValueError: If it would have over 2²⁸ slots and a traced pattern, or 2³¹ rows or columns.

    Examples:
        >>> jaxops.kron(jaxops.eye_array(2), [[1.0, 2.0]]).todense().tolist()
        [[1.0, 2.0, 0.0, 0.0], [0.0, 0.0, 1.0, 2.0]]
    """
    name = "jaxops.kron"
    a, b = (_filter_entries(name, x, "coo") for x in (a, b))
    return compute_kron(name, a, b, format)


def block_array(
    blocks: Sequence[Sequence[Block | None]], *, format: str = "coo", dtype: DTypeLike | None = None
) -> AnyFormat:
    """Assembles a matrix from a grid of blocks.

    Args:
        blocks: Rows of matrices or dense arrays, with None for a block of zeros.
        format: `"csr"`, `"csc"` or `"coo"`.
        dtype: By default, the blocks' common dtype.

    Returns:
        A matrix with the entries of every block.

    Raises:
        ValueError: If blocks of one row differ in height, or blocks of one column in width.

    Examples:
        >>> identity = jaxops.eye_array(1)
        >>> jaxops.block_array([[None, identity], [2 * identity, None]]).todense().tolist()
        [[0.0, 1.0], [2.0, 0.0]]
    """
    name = "jaxops.block_array"
    if len(lengths := {len(row) for row in blocks}) != 1:
        raise ValueError(f"{name}: expected rows of blocks of one length, got {sorted(lengths)}")
    grid = {
        (i, j): block
        for i, row in enumerate(blocks)
        for j, block in enumerate(row)
        if block is not None
    }
    return _assemble_blocks(name, grid, format, dtype)


def block_diag(
    mats: Sequence[Block], format: str = "coo", dtype: DTypeLike | None = None
) -> AnyFormat:
    """Stacks matrices along the diagonal, as when graphs are batched into one.

    Args:
        mats: Matrices, or dense arrays of two dimensions.
        format: `"csr"`, `"csc"` or `"coo"`.
        dtype: By default, their common dtype.

    Returns:
        A matrix with the entries of every block.

    Examples:
        >>> jaxops.block_diag([jaxops.eye_array(1), [[2.0, 3.0]]]).todense().tolist()
        [[1.0, 0.0, 0.0], [0.0, 2.0, 3.0]]
    """
    grid = {(i, i): block for i, block in enumerate(mats)}
    return _assemble_blocks("jaxops.block_diag", grid, format, dtype)


def hstack(
    blocks: Sequence[Block], format: str | None = None, dtype: DTypeLike | None = None
) -> AnyFormat:
    """Stacks matrices horizontally.

    Args:
        blocks: Matrices or dense arrays, with one number of rows.
        format: By default, the format that all blocks have, or else `"coo"`.
        dtype: By default, their common dtype.

    Returns:
        A matrix with the entries of every block.

    Raises:
        ValueError: If the blocks differ in height.

    Examples:
        >>> jaxops.hstack([jaxops.eye_array(1), jaxops.eye_array(1)]).todense().tolist()
        [[1.0, 1.0]]
    """
    grid = {(0, j): block for j, block in enumerate(blocks)}
    return _assemble_blocks("jaxops.hstack", grid, format, dtype)


def vstack(
    blocks: Sequence[Block], format: str | None = None, dtype: DTypeLike | None = None
) -> AnyFormat:
    """Stacks matrices vertically.

    Args:
        blocks: Matrices or dense arrays, with one number of columns.
        format: By default, the format that all blocks have, or else `"coo"`.
        dtype: By default, their common dtype.

    Returns:
        A matrix with the entries of every block.

    Raises:
        ValueError: If the blocks differ in width.

    Examples:
        >>> jaxops.vstack([jaxops.eye_array(1), jaxops.eye_array(1)]).todense().tolist()
        [[1.0], [1.0]]
    """
    grid = {(i, 0): block for i, block in enumerate(blocks)}
    return _assemble_blocks("jaxops.vstack", grid, format, dtype)


def triu(a: Block, k: int = 0, format: str = "coo") -> AnyFormat:
    """Keeps the entries on and above a diagonal.

    Args:
        a: A matrix, or a dense array of two dimensions.
        k: The diagonal's offset: positive above the main one, and negative below.
        format: `"csr"`, `"csc"` or `"coo"`.

    Returns:
        A matrix of the same shape.

    Examples:
        >>> jaxops.triu([[1.0, 2.0], [3.0, 4.0]], 1).todense().tolist()
        [[0.0, 2.0], [0.0, 0.0]]
    """
    return _filter_entries("jaxops.triu", a, format, min_offset=operator.index(k))


def tril(a: Block, k: int = 0, format: str = "coo") -> AnyFormat:
    """Keeps the entries on and below a diagonal.

    Args:
        a: A matrix, or a dense array of two dimensions.
        k: The diagonal's offset: positive above the main one, and negative below.
        format: `"csr"`, `"csc"` or `"coo"`.

    Returns:
        A matrix of the same shape.

    Examples:
        >>> jaxops.tril([[1.0, 2.0], [3.0, 4.0]]).todense().tolist()
        [[1.0, 0.0], [3.0, 4.0]]
    """
    return _filter_entries("jaxops.tril", a, format, max_offset=operator.index(k))


def _as_matrix(block: Block) -> SparseMatrix:
    """Stores the nonzeros of a concrete dense array, or every element of a traced one."""
    if isinstance(block, SparseMatrix):
        return block
    if not isinstance(block, jax.Array) or inputs.is_concrete(block) or block.ndim != 2:
        return COO.from_dense(block)
    row, col = np.indices(block.shape, np.int32).reshape(2, -1)
    return COO(block.ravel(), row, col, block.shape)


def _filter_entries(
    name: str,
    block: Block,
    format_name: str,
    min_offset: int = -inputs.MAX_DIMENSION,
    max_offset: int = inputs.MAX_DIMENSION,
) -> AnyFormat:
    """Keeps the entries whose `col - row` is in [min_offset, max_offset]."""
    a = _as_matrix(block)
    slots = get_coordinates(name, a)
    low, high = (min(max(k, -a.shape[0]), a.shape[1]) for k in (min_offset, max_offset))
    offsets = slots.col - slots.row
    mask = slots.mask & (offsets >= low) & (offsets <= high)
    return build_matrix(format_name, a.shape, a.data, slots._replace(mask=mask))


def _assemble_blocks(
    name: str, grid: dict[tuple[int, int], Block], format_name: str | None, dtype: DTypeLike | None
) -> AnyFormat:
    if not grid:
        raise ValueError(f"{name}: expected at least one block, got none")
    blocks = {key: structure.check_local(name, _as_matrix(block)) for key, block in grid.items()}
    (row_count, row_starts), (column_count, column_starts) = (
        _lay_out_axis(name, blocks, axis) for axis in (0, 1)
    )
    shape = inputs.check_shape(name, (row_count, column_count))
    parts = []
    for (i, j), block in blocks.items():
        slots = get_coordinates(name, block)
        parts.append(
            slots._replace(row=slots.row + row_starts[i], col=slots.col + column_starts[j])
        )
    if format_name is None:
        format_names = {block.format for block in blocks.values()}
        format_name = format_names.pop() if len(format_names) == 1 else "coo"
    values = [
        block.data if dtype is None else block.data.astype(dtype) for block in blocks.values()
    ]
    data = jnp.concatenate([replicate(x) for x in values])
    return build_matrix(format_name, shape, data, concatenate_coordinates(parts))


def _lay_out_axis(
    name: str, blocks: dict[tuple[int, int], LocalPytree], axis: int
) -> tuple[int, dict[int, int]]:
    """Returns the size of the result's `axis`, and where each row or column of blocks starts."""
    sizes: dict[int, int] = {}
    for key, block in sorted(blocks.items(), key=lambda item: item[0][axis]):
        if (expected := sizes.setdefault(key[axis], block.shape[axis])) != block.shape[axis]:
            raise ValueError(
                f"{name}: expected shape[{axis}] == {expected} for the block at {key}, got the "
                f"shape {block.shape}"
            )
    starts = list(itertools.accumulate(sizes.values(), initial=0))
    return starts[-1], dict(zip(sizes, starts[:-1], strict=True))
