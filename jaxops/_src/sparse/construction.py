"""Functions that make standard matrices, with the names and parameters of SciPy's."""

import functools
import operator
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import ArrayLike, DTypeLike

from jaxops._src.library.signature import format_array_type
from jaxops._src.sparse import inputs
from jaxops._src.sparse.coordinates import Coordinates, build_matrix, to_numpy_if_concrete
from jaxops._src.sparse.formats import AnyFormat

_PERMUTATION_ROUND_COUNT = 4


def eye_array(
    m: int, n: int | None = None, *, k: int = 0, dtype: DTypeLike = float, format: str = "csr"
) -> AnyFormat:
    """Makes a matrix with ones on a diagonal.

    Args:
        m: The number of rows.
        n: The number of columns, by default `m`.
        k: The diagonal's offset: positive above the main one, and negative below.
        dtype: The dtype of the values.
        format: `"csr"`, `"csc"` or `"coo"`.

    Returns:
        A matrix with a concrete pattern.

    Examples:
        >>> jaxops.eye_array(2, 3, k=1).todense().tolist()
        [[0.0, 1.0, 0.0], [0.0, 0.0, 1.0]]
    """
    shape = inputs.check_shape("jaxops.eye_array", (m, m if n is None else n))
    return diags_array([1], offsets=[k], shape=shape, format=format, dtype=dtype)


def diags_array(
    diagonals: ArrayLike | Sequence[ArrayLike],
    /,
    *,
    offsets: int | Sequence[int] = 0,
    shape: Sequence[int] | None = None,
    format: str = "csr",
    dtype: DTypeLike | None = None,
) -> AnyFormat:
    """Makes a matrix from its diagonals.

    Args:
        diagonals: One vector for each offset, or just the vector if `offsets` is an integer. A
            scalar or a vector of length 1 is repeated.
        offsets: Distinct constants: positive above the main diagonal, and negative below.
        shape: By default, the square that the first diagonal fills.
        format: `"csr"`, `"csc"` or `"coo"`.
        dtype: By default, the diagonals' common dtype.

    Returns:
        A matrix with a concrete pattern and sorted indices.

    Raises:
        ValueError: If a diagonal has the wrong length, or an offset repeats.

    Examples:
        >>> jaxops.diags_array([-1.0, 2.0], offsets=[1, 0], shape=(2, 2)).todense().tolist()
        [[2.0, -1.0], [0.0, 2.0]]
    """
    name = "jaxops.diags_array"
    parts: Any = [diagonals] if np.ndim(offsets) == 0 else diagonals
    vectors = [inputs.to_numbers(name, inputs.as_array(part)) for part in parts]
    offsets = [operator.index(k) for k in np.atleast_1d(offsets)]
    if not len(vectors) == len(offsets) == len(set(offsets)) > 0:
        raise ValueError(
            f"{name}: expected one distinct offset for each of the {len(vectors)} diagonals, got "
            f"{offsets}"
        )
    shape = [vectors[0].size + abs(offsets[0])] * 2 if shape is None else shape
    row_count, column_count = shape = inputs.check_shape(name, shape)
    if dtype is None:
        with jax.numpy_dtype_promotion("standard"):
            dtype = jnp.result_type(*vectors)

    rows, columns, values = [], [], []
    for offset, vector in sorted(zip(offsets, vectors, strict=True), key=lambda pair: pair[0]):
        length = max(min(row_count + min(offset, 0), column_count - max(offset, 0)), 0)
        if vector.ndim > 1 or vector.size not in (1, length):
            raise ValueError(
                f"{name}: expected {length} values or one at the offset {offset} of the shape "
                f"{shape}, got {format_array_type(vector)}"
            )
        rows.append(np.arange(length) - min(offset, 0))
        columns.append(np.arange(length) + max(offset, 0))
        values.append(jnp.broadcast_to(vector.astype(dtype), length))
    row, col = (np.concatenate(x).astype(np.int32) for x in (rows, columns))
    slots = Coordinates(row, col, np.ones(row.size, bool), np.True_)
    return build_matrix("csr", shape, jnp.concatenate(values), slots).asformat(format)


def random_array(
    key: jax.Array,
    shape: Sequence[int],
    *,
    density: float = 0.01,
    format: str = "coo",
    dtype: DTypeLike = float,
) -> AnyFormat:
    """Makes a matrix with entries at distinct pseudorandom positions.

    Time and memory grow with the entries, rows and columns, and not with their product.

    Args:
        key: A key of `jax.random`, which may be traced.
        shape: `(row_count, column_count)`.
        density: The fraction of the elements that are stored, rounded to a whole count.
        format: `"csr"`, `"csc"` or `"coo"`.
        dtype: A real floating dtype. The values are uniform in [0, 1).

    Returns:
        A matrix with no padding and unsorted indices.

    Raises:
        ValueError: If `density` is outside [0, 1].

    Examples:
        >>> jaxops.random_array(jax.random.key(0), (10, 20), density=0.1).nnz
        20
    """
    name = "jaxops.random_array"
    shape = inputs.check_shape(name, shape)
    if not 0 <= density <= 1:
        raise ValueError(f"{name}: expected a density in [0, 1], got {density}")
    nnz = round(density * shape[0] * shape[1])
    value_key, position_key = jax.random.split(key)
    positions = jnp.arange(nnz, dtype=inputs.get_index_dtype(name, nnz))
    row, col = (x.astype(jnp.uint32) for x in divmod(positions, max(shape[1], 1)))
    if nnz:
        row, col = _permute_positions(position_key, row, col, shape)
    row, col = (to_numpy_if_concrete(x.astype(jnp.int32)) for x in (row, col))
    slots = Coordinates(row, col, np.ones(nnz, bool), np.True_)
    return build_matrix(format, shape, jax.random.uniform(value_key, (nnz,), dtype), slots)


@functools.partial(jax.jit, static_argnums=3)
def _permute_positions(
    key: jax.Array, row: jax.Array, col: jax.Array, shape: tuple[int, int]
) -> tuple[jax.Array, jax.Array]:
    """A Feistel network, so distinct positions stay distinct.

    Each half round shifts one coordinate by a random function of the other, and then permutes it.
    """

    def mix(key: jax.Array, target: jax.Array, source: jax.Array, axis: int) -> jax.Array:
        shift_key, permutation_key = jax.random.split(key)
        size = shape[axis]
        shifts = jax.random.randint(shift_key, (shape[1 - axis],), 0, size, jnp.uint32)
        permutation = jax.random.permutation(permutation_key, jnp.arange(size, dtype=jnp.uint32))
        return permutation[(target + shifts[source]) % size]

    def run_round(position: Any, key: jax.Array) -> tuple[Any, None]:
        row_key, column_key = jax.random.split(key)
        row = mix(row_key, position[0], position[1], 0)
        return (row, mix(column_key, position[1], row, 1)), None

    return jax.lax.scan(run_round, (row, col), jax.random.split(key, _PERMUTATION_ROUND_COUNT))[0]
