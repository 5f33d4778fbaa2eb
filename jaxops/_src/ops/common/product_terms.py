"""Enumerates the multiplications of sparse × sparse in plain JAX, a bounded number at a time."""

from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp

from jaxops._src.ops.common.compressed_index import CompressedIndex, decompress_index, take_rows

# Two counts of this size still add up within int32.
_MAX_BLOCK_SIZE = 2**29
_MIN_BLOCK_SIZE = 2**10


class ProductTerms(NamedTuple):
    """A block of multiplications `a[row, k] * b[k, col]`. Padding has the row `row_count`."""

    row: jax.Array
    col: jax.Array
    a_entries: jax.Array
    b_entries: jax.Array


def fold_product_terms[State](
    a_index: CompressedIndex,
    b_index: CompressedIndex,
    column_count: int,
    result_capacity: int,
    update: Callable[[State, ProductTerms], State],
    state: State,
) -> tuple[State, jax.Array]:
    """Calls `state = update(state, terms)` for each block of terms, in order.

    A block is about as large as the operands and the result, so memory does not grow with the
    number of terms.

    Returns:
        The last state, and whether the unbatched indices `a_index` and `b_index` are valid.
    """
    a = decompress_index(a_index, b_index.row_count)
    is_valid = a.is_valid & decompress_index(b_index, column_count).is_valid
    if a_index.capacity == 0 or b_index.capacity == 0:
        return state, is_valid
    block_size = max(a_index.capacity, b_index.capacity, result_capacity, _MIN_BLOCK_SIZE)
    block_size = min(block_size, _MAX_BLOCK_SIZE)
    positions = jnp.arange(block_size, dtype=a.row.dtype)
    b_starts, b_ends = (take_rows(x, a.col) for x in (b_index.indptr[:-1], b_index.indptr[1:]))

    # `remaining` counts the terms that are left for each entry of `a_index`.
    def process_block(carry: tuple[jax.Array, State]) -> tuple[jax.Array, State]:
        remaining, state = carry
        ends = jax.lax.associative_scan(
            lambda x, y: jnp.minimum(x + y, block_size), jnp.minimum(remaining, block_size)
        )
        starts = jnp.pad(ends[:-1], (1, 0))
        a_entries = jnp.searchsorted(ends, positions, side="right").astype(positions.dtype)
        b_entries = positions + take_rows(b_ends - remaining - starts, a_entries)
        row = jnp.where(positions < ends[-1], take_rows(a.row, a_entries), a_index.row_count)
        terms = ProductTerms(row, take_rows(b_index.indices, b_entries), a_entries, b_entries)
        return remaining - (ends - starts), update(state, terms)

    remaining = jnp.where(a.entry_mask & is_valid, b_ends - b_starts, 0)
    _, state = jax.lax.while_loop(lambda x: jnp.any(x[0] > 0), process_block, (remaining, state))
    return state, is_valid
