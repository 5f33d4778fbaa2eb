"""The guard: a small integer leaf that reveals arithmetic on a matrix's index leaves.

A function that is mapped over a model reaches the guard as it does the indices, and every kernel
checks the guard in constant time. Its words are chosen so that what changes an index changes them:

| Words | Reveal |
| --- | --- |
| 0 and 1 | Shifts, and thresholds on small magnitudes |
| The seed, a checksum of the pattern | Exact integer arithmetic between two patterns |
| Hashes of the seed, too large for a float | Rounding, scaling, clipping and reordering |

The words are part of the stored format. `xla_ffi/common/guard.h` checks them natively.
"""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

GUARD_LENGTH = 32
CORRUPTION_MESSAGE = (
    "the matrix's index leaves were changed after it was built, as by arithmetic on every leaf of "
    "a model. Update only the floating-point leaves, or use with_data or with_static_pattern. For "
    "other indices, build a new matrix"
)

type _Array = Any
"""A JAX or NumPy array. Each result is in the library of the arguments."""

_SEED_INDEX = 2
_WORD_INDICES = np.arange(GUARD_LENGTH, dtype=np.uint32)


def make_guard(*index_arrays: _Array) -> _Array:
    """Returns a guard seeded by `index_arrays`. Derived ones would no longer be dead code."""
    first, *others = map(_compute_checksum, index_arrays)
    words = _compute_words(sum(others, first)).astype(np.int32)
    if jax.dtypes.canonicalize_dtype(np.int64) != np.int64:
        return words
    # With x64 on, arithmetic runs in float64, which holds every 32-bit word exactly.
    factors = np.where(_WORD_INDICES > _SEED_INDEX, 2**32 + 1, 1)
    return words.astype(np.int64) * _align_rank(factors, words)


def is_guard_valid(guard: _Array) -> _Array:
    """Returns whether every guard in the batch is intact, as a boolean scalar."""
    words = guard.astype(np.uint32)
    return (words == _compute_words(words[..., _SEED_INDEX, None])).all()


def has_guard_type(guard: _Array) -> bool:
    return guard.shape[-1:] == (GUARD_LENGTH,) and guard.dtype in (jnp.int32, jnp.int64)


def _compute_checksum(indices: _Array) -> _Array:
    """Two sums that wrap, of which the second depends on the order. Neither needs a temporary."""
    products = indices.__array_namespace__().vecdot(indices[..., 1:], indices[..., :-1])
    sums = products[..., None], indices.sum(-1, dtype=indices.dtype, keepdims=True)
    return sums[0].astype(np.uint32) * np.uint32(0x9E3779B9) + sums[1].astype(np.uint32)


def _compute_words(seed: _Array) -> _Array:
    where = seed.__array_namespace__().where
    indices = _align_rank(_WORD_INDICES, seed)
    prefix = where(indices == _SEED_INDEX, seed, indices)
    return where(indices > _SEED_INDEX, _hash_words(seed, indices), prefix)


def _align_rank(vector: np.ndarray, batched: _Array) -> np.ndarray:
    return np.expand_dims(vector, tuple(range(batched.ndim - 1)))


def _hash_words(words: _Array, indices: np.ndarray) -> _Array:
    mixed = (words + indices * np.uint32(0x9E3779B9)) * np.uint32(0x85EBCA6B)
    return (mixed ^ mixed >> 15) * np.uint32(0xC2B2AE35)
