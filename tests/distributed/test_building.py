import jax
import numpy as np
import pytest

import jaxops
from tests.distributed.helpers import make_banded_matrix
from tests.support.devices import make_cpu_mesh

pytestmark = pytest.mark.cpu_kernels


@pytest.mark.parametrize("layout", ["CSR", "CSC"])
def test_local_rows_of_a_single_process_keep_the_scipy_order(layout):
    a = make_banded_matrix(layout)
    sharded = jaxops.shard_local_rows(a.to_scipy(), make_cpu_mesh((3,)), "x", shape=a.shape)
    np.testing.assert_array_equal(sharded.unshard_data(sharded.data), a.data[: a.nnz])
    np.testing.assert_array_equal(sharded.unshard_data(sharded.data > 0), a.data[: a.nnz] > 0)
    assert repr(sharded).startswith(
        "ShardedMatrix(shape=(48, 72), dtype=float64, nnz=150, devices=3"
    )


@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        (
            lambda a, mesh: jaxops.shard(a.pad((49, 73)), mesh, "x"),
            ValueError,
            r"2 devices of 'x', got \(49, 73\). Use A.pad\(\(50, 74\)\)",
        ),
        (lambda a, mesh: jaxops.shard(a, mesh, "y"), ValueError, "axis among .* got 'y'"),
        (
            lambda a, _: jaxops.shard(a, make_cpu_mesh((2, 2)), ("y", "x")),
            ValueError,
            "in that order",
        ),
        (lambda a, mesh: jaxops.shard(a, mesh, "x", strategy="star"), ValueError, "got 'star'"),
        (lambda a, mesh: jaxops.shard(np.eye(2), mesh, "x"), TypeError, "CSR.* a, got ndarray"),
        (lambda a, mesh: jaxops.shard(a, None, "x"), TypeError, "for mesh, got NoneType"),
        (
            lambda a, mesh: jax.jit(lambda a: jaxops.shard(a, mesh, "x"))(a),
            TypeError,
            "outside jit",
        ),
        (
            lambda a, mesh: jaxops.shard_local_rows(a, mesh, "x", shape=(96, 72)),
            ValueError,
            r"expected rows.shape == \(96, 72\), got \(48, 72\)",
        ),
    ],
)
def test_invalid_arguments_raise(call, error, message):
    with pytest.raises(error, match=message):
        call(make_banded_matrix(), make_cpu_mesh((2,)))
