"""Each operation in jaxops, as a user would write it."""

import functools
import operator
from collections.abc import Callable

import jax
import jax.numpy as jnp
import numpy as np
from scipy.sparse import csr_array

import jaxops
from benchmarks.operations import BATCH_SIZE, cast_operands, make_batch, shuffle_entries
from jaxops._src.bench.implementations import Call, Jaxops, squeeze_column
from jaxops._src.bench.workload import Workload


def _make_jitted_call(function: Callable[..., jax.Array], *args: object) -> Call:
    jitted, device_args = jax.jit(function), jax.tree.map(jnp.array, args)
    return lambda: (jitted(*device_args),)


class JaxopsOperations(Jaxops):
    def __init__(self, matrix: csr_array) -> None:
        jax.config.update("jax_enable_x64", True)
        super().__init__(matrix)
        self._a = self._pattern

    def prepare_eager(self, workload: Workload) -> Call:
        x = jnp.array(squeeze_column(workload.x))
        return lambda: (self._a @ x,)

    def prepare_transposed(self, workload: Workload) -> Call:
        return _make_jitted_call(
            lambda a, cotangent: a.T @ cotangent, self._a, squeeze_column(workload.cotangent)
        )

    def prepare_adjoint_a(self, workload: Workload) -> Call:
        return _make_jitted_call(
            functools.partial(jaxops.spmm, adjoint_a=True),
            self._a,
            squeeze_column(workload.cotangent),
        )

    def prepare_adjoint_b(self, workload: Workload) -> Call:
        return _make_jitted_call(
            functools.partial(jaxops.spmm, adjoint_b=True), self._a, workload.x.T
        )

    def prepare_from_left(self, workload: Workload) -> Call:
        return _make_jitted_call(operator.matmul, workload.cotangent.T, self._a)

    def prepare_transposed_from_left(self, workload: Workload) -> Call:
        return _make_jitted_call(lambda x, a: x @ a.T, workload.x.T, self._a)

    def prepare_unsorted(self, workload: Workload) -> Call:
        return _make_jitted_call(
            operator.matmul,
            jaxops.COO.from_scipy(shuffle_entries(workload.matrix)),
            squeeze_column(workload.x),
        )

    def prepare_sddmm(self, workload: Workload) -> Call:
        return _make_jitted_call(
            lambda *args: jaxops.sddmm(*args).data, self._a, workload.cotangent, workload.x
        )

    def prepare_addmm(self, workload: Workload) -> Call:
        return _make_jitted_call(
            jaxops.addmm, squeeze_column(workload.cotangent), self._a, squeeze_column(workload.x)
        )

    def _prepare_reduction(self, workload: Workload, reduce: str) -> Call:
        return _make_jitted_call(functools.partial(jaxops.spmm, reduce=reduce), self._a, workload.x)

    prepare_mean = functools.partialmethod(_prepare_reduction, reduce="mean")
    prepare_max = functools.partialmethod(_prepare_reduction, reduce="max")
    prepare_min = functools.partialmethod(_prepare_reduction, reduce="min")

    def prepare_max_gradient(self, workload: Workload) -> Call:
        def compute_gradient(a: jaxops.CSR, x: jax.Array, cotangent: jax.Array) -> jax.Array:
            return jax.vjp(functools.partial(jaxops.spmm, a, reduce="max"), x)[1](cotangent)[0]

        return _make_jitted_call(compute_gradient, self._a, workload.x, workload.cotangent)

    def prepare_softmax(self, workload: Workload) -> Call | None:
        """Has no dense operand, so it runs only at width 1."""
        if workload.width != 1:
            return None
        return _make_jitted_call(lambda a: jaxops.softmax(a).data, self._a)

    def prepare_attention(self, workload: Workload) -> Call:
        return _make_jitted_call(
            jaxops.attention, self._a, workload.cotangent, workload.x, -workload.x
        )

    def prepare_mapped_operand(self, workload: Workload) -> Call:
        return _make_jitted_call(
            jax.vmap(operator.matmul, (None, 0)), self._a, make_batch(squeeze_column(workload.x))
        )

    def prepare_mapped_values(self, workload: Workload) -> Call:
        mapped = jax.vmap(lambda a, data, x: a.with_data(data) @ x, (None, 0, None))
        return _make_jitted_call(
            mapped, self._a, make_batch(workload.matrix.data), squeeze_column(workload.x)
        )

    def prepare_mapped_matrix(self, workload: Workload) -> Call:
        matrices = jax.tree.map(lambda array: np.stack([array] * BATCH_SIZE), self._a)
        return _make_jitted_call(
            jax.vmap(operator.matmul), matrices, make_batch(squeeze_column(workload.x))
        )

    def prepare_bfloat16(self, workload: Workload) -> Call:
        x = squeeze_column(workload.x).astype(jnp.bfloat16)
        return _make_jitted_call(operator.matmul, self._a.astype(jnp.bfloat16), x)

    def _prepare_in_dtype(self, workload: Workload, dtype: str) -> Call:
        matrix, x = cast_operands(workload, dtype)
        return _make_jitted_call(operator.matmul, jaxops.CSR.from_scipy(matrix), squeeze_column(x))

    prepare_float64 = functools.partialmethod(_prepare_in_dtype, dtype="float64")
    prepare_complex64 = functools.partialmethod(_prepare_in_dtype, dtype="complex64")
