"""The workloads in JAX: on jaxops, and on a gather and `segment_sum`."""

import abc
import functools
from collections.abc import Callable, Sequence

import jax
import jax.numpy as jnp
import torch
from torch import Tensor

import jaxops
from benchmarks.attention import attend_with_segment_sum
from benchmarks.gpu.matrices import Csr
from benchmarks.gpu.timing import Program
from benchmarks.gpu.workloads import Workload

type Array = jax.Array
type Coordinates = tuple[Array, Array]


def _to_jax(tensor: Tensor) -> Array:
    torch.cuda.synchronize()
    return jax.dlpack.from_dlpack(tensor)


@functools.cache
def _get_xla_stream() -> torch.cuda.Stream:
    """The launch log has the stream of a program that is too short for a command buffer."""
    jax.block_until_ready(jaxops.CSR.from_dense(jnp.ones((1, 1))) @ jnp.ones(1))
    _, launches = jaxops.debug.snapshot()
    return torch.cuda.ExternalStream(launches[-1].stream)


class _JaxImplementation[Pattern](abc.ABC):
    """Each `compute_` method takes the pattern, and then the operands of a workload of its kind."""

    def __init__(self, matrix: Csr) -> None:
        self.shape = matrix.shape
        self.pattern = self.convert_pattern(matrix)

    @abc.abstractmethod
    def convert_pattern(self, matrix: Csr) -> Pattern: ...

    @abc.abstractmethod
    def compute_forward(self, pattern: Pattern, values: Array, x: Array) -> Array: ...

    @abc.abstractmethod
    def compute_max(self, pattern: Pattern, values: Array, x: Array) -> Array: ...

    @abc.abstractmethod
    def gspmm(self, pattern: Pattern, edge: Array, x: Array) -> Array: ...

    def compute_gspmm_gradients(self, pattern: Pattern, *operands: Array) -> Sequence[Array]:
        return _compute_with_gradients(functools.partial(self.gspmm, pattern), *operands)

    @abc.abstractmethod
    def attend(self, pattern: Pattern, q: Array, k: Array, v: Array) -> Array: ...

    def compute_attention(self, pattern: Pattern, *operands: Array) -> Sequence[Array]:
        result, pullback = jax.vjp(functools.partial(self.attend, pattern), *operands[:-1])
        return result, *pullback(operands[-1])

    def compute_gradients(self, pattern: Pattern, *operands: Array) -> Sequence[Array]:
        return _compute_with_gradients(functools.partial(self.compute_forward, pattern), *operands)

    def compute_max_gradients(self, pattern: Pattern, *operands: Array) -> Sequence[Array]:
        return _compute_with_gradients(functools.partial(self.compute_max, pattern), *operands)

    def compute_gcn_step(
        self, pattern: Pattern, values: Array, x: Array, *weights: Array
    ) -> Sequence[Array]:
        def compute_loss(weights: Sequence[Array]) -> Array:
            hidden = x
            for weight in weights[:-1]:
                hidden = jax.nn.relu(self.compute_forward(pattern, values, hidden @ weight))
            return jnp.mean(self.compute_forward(pattern, values, hidden @ weights[-1]) ** 2)

        return jax.grad(compute_loss)(weights)

    def prepare(self, workload: Workload) -> Program:
        function = getattr(self, f"compute_{workload.kind}")
        operands = [*map(_to_jax, workload.operands)]
        call_once = jax.jit(lambda pattern, operands: jax.tree.leaves(function(pattern, *operands)))
        # XLA cannot merge calls on separate arguments, though those are the same arrays.
        call_repeatedly = jax.jit(
            lambda pattern, copies: [call_once(pattern, copy) for copy in copies]
        )
        return Program(
            functools.partial(call_once, self.pattern, operands),
            functools.partial(call_repeatedly, self.pattern, [operands] * workload.call_count),
            workload.call_count,
            _get_xla_stream(),
        )


def _compute_with_gradients(
    function: Callable[[Array, Array], Array], values: Array, x: Array, cotangent: Array
) -> Sequence[Array]:
    result, pullback = jax.vjp(function, values, x)
    return result, *pullback(cotangent)


class Jaxops(_JaxImplementation[jaxops.CSR]):
    def convert_pattern(self, matrix: Csr) -> jaxops.CSR:
        arrays = map(_to_jax, (matrix.values, matrix.indices, matrix.indptr))
        return jax.jit(jaxops.CSR, static_argnums=3)(*arrays, matrix.shape)

    def compute_forward(self, pattern: jaxops.CSR, values: Array, x: Array) -> Array:
        return pattern.with_data(values) @ x

    def compute_max(self, pattern: jaxops.CSR, values: Array, x: Array) -> Array:
        return jaxops.spmm(pattern.with_data(values), x, reduce="max")

    def gspmm(self, pattern: jaxops.CSR, edge: Array, x: Array) -> Array:
        return jaxops.gspmm(pattern, x, edge)

    def attend(self, pattern: jaxops.CSR, q: Array, k: Array, v: Array) -> Array:
        return jaxops.attention(pattern, q, k, v)

    def compute_softmax(self, pattern: jaxops.CSR, values: Array) -> Array:
        return jaxops.softmax(pattern.with_data(values)).data

    def compute_building(
        self, pattern: jaxops.CSR, values: Array, x: Array, row: Array, col: Array
    ) -> Array:
        return jaxops.COO(values, row, col, self.shape) @ x


class SegmentSum(_JaxImplementation[Coordinates]):
    def convert_pattern(self, matrix: Csr) -> Coordinates:
        return _to_jax(matrix.row), _to_jax(matrix.indices)

    def _reduce(self, reduce: Callable[..., Array], terms: Array, row: Array) -> Array:
        return reduce(terms, row, self.shape[0], indices_are_sorted=True)

    def compute_forward(self, pattern: Coordinates, values: Array, x: Array) -> Array:
        row, col = pattern
        # Half precision is summed in float32, as in the other implementations.
        terms = values[:, None].astype(jnp.float32) * x[col]
        return self._reduce(jax.ops.segment_sum, terms, row).astype(x.dtype)

    def compute_max(self, pattern: Coordinates, values: Array, x: Array) -> Array:
        row, col = pattern
        maxima = self._reduce(jax.ops.segment_max, values[:, None] * x[col], row)
        return jnp.where(jnp.isneginf(maxima), 0, maxima)

    def gspmm(self, pattern: Coordinates, edge: Array, x: Array) -> Array:
        row, col = pattern
        return self._reduce(jax.ops.segment_sum, x[col] * edge, row)

    def attend(self, pattern: Coordinates, q: Array, k: Array, v: Array) -> Array:
        return attend_with_segment_sum("dot", pattern, q, k, v)

    def compute_softmax(self, pattern: Coordinates, values: Array) -> Array:
        row, _ = pattern
        exponentials = jnp.exp(values - self._reduce(jax.ops.segment_max, values, row)[row])
        return exponentials / self._reduce(jax.ops.segment_sum, exponentials, row)[row]

    def compute_building(
        self, pattern: Coordinates, values: Array, x: Array, row: Array, col: Array
    ) -> Array:
        return jax.ops.segment_sum(values[:, None] * x[col], row, self.shape[0])
