"""Half precision accumulates in float32 and is rounded once."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxops
from jaxops import CSR
from tests.ops.helpers import compute_sum_gradients


@pytest.mark.parametrize("dtype", [jnp.float16, jnp.bfloat16])
def test_half_precision_sums_in_float32(dtype):
    ones = jnp.ones(4_096, dtype)
    row, column = CSR.from_dense(ones[None]), CSR.from_dense(ones[:, None])
    scalar_matrix = CSR.from_dense(ones[:1, None])

    def sum_over_batch(data):
        return jax.vmap(lambda x: scalar_matrix.with_data(data) @ x)(
            jnp.ones((4_096, 1, 32), dtype)
        ).sum()

    sums = [
        row @ ones,
        column.T @ ones,
        ones @ column,
        row.sum(1),
        jaxops.sddmm(scalar_matrix, ones[None], ones[None]).data,
        compute_sum_gradients(column, ones[:1])[1],
        jax.grad(lambda data: sum_over_batch(data) / 32)(scalar_matrix.data),
    ]
    assert [(total.dtype, float(total[0])) for total in sums] == [(dtype, 4_096)] * len(sums)


@pytest.mark.parametrize("dtype", ["float16", "bfloat16"])
def test_half_precision_is_rounded_once(dtype):
    nnz = 3_000
    a = jaxops.CSR(jnp.ones(nnz, dtype), np.arange(nnz), [0, nnz], (1, nnz))
    x = jnp.full((nnz, 1), 100, dtype)
    mean, attention = jaxops.spmm(a, x, reduce="mean"), jaxops.attention(a, x[:1], x, x, scale=9)
    assert [(y.dtype, y.item()) for y in (mean, attention)] == [(dtype, 100)] * 2
