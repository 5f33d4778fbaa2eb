"""jaxops and the baselines that are installed with it, behind one interface."""

import abc
from collections.abc import Callable, Sequence

import jax
import jax.numpy as jnp
import numpy as np
from numpy.typing import ArrayLike
from scipy.sparse import csr_array
lazy from jax.experimental import sparse

from jaxops._src.bench.workload import Workload
from jaxops._src.sparse.formats import CSR

type Call = Callable[[], Sequence[ArrayLike]]
"""Returns the argument of `Workload.check_results`, perhaps asynchronously."""

type IndexArrays = tuple[jax.Array, jax.Array]

# JAX's formats take nnz × width of scratch memory, and are skipped above this limit.
MAX_SCRATCH_BYTES = 6 << 30


class Implementation(abc.ABC):
    @abc.abstractmethod
    def __init__(self, matrix: csr_array) -> None:
        """Converts `matrix` to the library's format, synchronously."""

    @abc.abstractmethod
    def prepare_forward(self, workload: Workload) -> Call | None:
        """Returns a call of the product, or None if `workload` is unsupported."""

    def prepare_gradient(self, workload: Workload) -> Call | None:
        """Returns a call of the product and both gradients, or None if it is unsupported."""
        return None

    @staticmethod  # noqa: B027 (most libraries are synchronous)
    def wait_until_ready(results: Sequence[ArrayLike]) -> None:
        """Blocks until the results of a call have been computed."""


def squeeze_column(dense: np.ndarray) -> np.ndarray:
    """Turns one column into a vector, for which libraries have separate kernels."""
    return dense[:, 0] if dense.shape[1] == 1 else dense


class JaxImplementation[Pattern](Implementation):
    """Passes the matrix as an argument of a jitted function, and differentiates with `jax.vjp`."""

    _data: jax.Array
    _pattern: Pattern

    def __init__(self, matrix: csr_array) -> None:
        self._shape = matrix.shape
        self._data, self._pattern = jax.block_until_ready(self.convert_matrix(matrix))

    @abc.abstractmethod
    def convert_matrix(self, matrix: csr_array) -> tuple[jax.Array, Pattern]:
        """Returns the values, and a pytree that holds the pattern."""

    @abc.abstractmethod
    def spmm(self, data: jax.Array, pattern: Pattern, x: jax.Array) -> jax.Array: ...

    def prepare_forward(self, workload: Workload) -> Call | None:
        return self._compile_call(lambda *args: (self.spmm(*args),), workload.x)

    def prepare_gradient(self, workload: Workload) -> Call | None:
        def compute_with_gradients(
            data: jax.Array, pattern: Pattern, x: jax.Array, cotangent: jax.Array
        ) -> Sequence[jax.Array]:
            product, pullback = jax.vjp(lambda data, x: self.spmm(data, pattern, x), data, x)
            return product, *pullback(cotangent)

        return self._compile_call(compute_with_gradients, workload.x, workload.cotangent)

    @staticmethod
    def wait_until_ready(results: Sequence[ArrayLike]) -> None:
        # `jax.block_until_ready` would add a pytree traversal to the measured time.
        for result in results:
            result.block_until_ready()  # type: ignore[union-attr]

    def _compile_call(
        self, function: Callable[..., Sequence[jax.Array]], *operands: np.ndarray
    ) -> Call | None:
        args = (self._data, self._pattern, *(jnp.array(squeeze_column(x)) for x in operands))
        jitted = jax.jit(function)
        memory_analysis = jitted.lower(*args).compile().memory_analysis()
        if memory_analysis is not None and memory_analysis.temp_size_in_bytes > MAX_SCRATCH_BYTES:
            return None
        return lambda: jitted(*args)


class Jaxops(JaxImplementation[CSR]):
    def convert_matrix(self, matrix: csr_array) -> tuple[jax.Array, CSR]:
        a = CSR.from_scipy(matrix)
        return a.data, a

    def prepare_forward(self, workload: Workload) -> Call:
        """Passes the values only inside the matrix, as a user would."""
        a, x = self._pattern, jnp.array(squeeze_column(workload.x))
        matmul = jax.jit(lambda a, x: a @ x)
        return lambda: (matmul(a, x),)

    def spmm(self, data: jax.Array, pattern: CSR, x: jax.Array) -> jax.Array:
        return pattern.with_data(data) @ x


class JaxBcoo(JaxImplementation[jax.Array]):
    def convert_matrix(self, matrix: csr_array) -> tuple[jax.Array, jax.Array]:
        return jnp.array(matrix.data), jnp.array(np.stack(matrix.tocoo().coords, axis=1))

    def spmm(self, data: jax.Array, pattern: jax.Array, x: jax.Array) -> jax.Array:
        arrays = data, pattern
        return sparse.BCOO(arrays, shape=self._shape, indices_sorted=True, unique_indices=True) @ x


class JaxBcsr(JaxImplementation[IndexArrays]):
    def convert_matrix(self, matrix: csr_array) -> tuple[jax.Array, IndexArrays]:
        return jnp.array(matrix.data), (jnp.array(matrix.indices), jnp.array(matrix.indptr))

    def spmm(self, data: jax.Array, pattern: IndexArrays, x: jax.Array) -> jax.Array:
        arrays = data, *pattern
        return sparse.BCSR(arrays, shape=self._shape, indices_sorted=True, unique_indices=True) @ x


class SegmentSum(JaxImplementation[IndexArrays]):
    def convert_matrix(self, matrix: csr_array) -> tuple[jax.Array, IndexArrays]:
        row, col = matrix.tocoo().coords
        return jnp.array(matrix.data), (jnp.array(row), jnp.array(col))

    def spmm(self, data: jax.Array, pattern: IndexArrays, x: jax.Array) -> jax.Array:
        row, col = pattern
        terms = jax.lax.broadcast_in_dim(data, (data.size, *x.shape[1:]), (0,)) * x[col]
        return jax.ops.segment_sum(terms, row, self._shape[0], indices_are_sorted=True)


class Scipy(Implementation):
    def __init__(self, matrix: csr_array) -> None:
        self._matrix = matrix

    def prepare_forward(self, workload: Workload) -> Call:
        x = squeeze_column(workload.x)
        return lambda: (self._matrix @ x,)


IMPLEMENTATIONS: dict[str, type[Implementation]] = {
    "jaxops": Jaxops,
    "JAX BCSR": JaxBcsr,
    "JAX BCOO": JaxBcoo,
    "segment_sum": SegmentSum,
    "SciPy": Scipy,
}
