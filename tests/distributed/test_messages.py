"""Message passing on a sharded matrix equals that on a local one, and follows its strategy."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxops
from jaxops.bench import generators
from tests.distributed.helpers import assert_matches_local, make_banded_matrix
from tests.distributed.traffic import count_received_bytes
from tests.support.assertions import assert_trees_close
from tests.support.devices import make_cpu_mesh
from tests.support.matrices import make_random_array
from tests.support.programs import get_compiled_text

AUTO, EXPLICIT = jax.sharding.AxisType.Auto, jax.sharding.AxisType.Explicit


def pass_messages(a, x, y):
    """The edge arrays have NaN in the padding of a local matrix."""
    edge = jaxops.gsddmm(a, y, x, op="sub") + a.data[:, None, None]
    weights = jaxops.edge_softmax(a, edge[..., :1])
    return (
        jaxops.gsddmm(a, y, x, op="dot").sum(1),
        jaxops.gspmm(a, x, weights, reduce="mean"),
        jaxops.gspmm(a, x, edge, op="add", reduce="min"),
    )


@pytest.mark.parametrize(
    ("strategy", "is_transposed", "axis_type"),
    [
        ("halo", False, EXPLICIT),
        ("halo", True, AUTO),
        ("ring", False, AUTO),
        ("ring", True, EXPLICIT),
        ("gather", True, EXPLICIT),
    ],
)
def test_results_and_gradients(strategy, is_transposed, axis_type):
    a = make_banded_matrix()
    sharded = jaxops.shard(a, make_cpu_mesh((3,), axis_type), "x", strategy=strategy)
    a, sharded = (a.T, sharded.T) if is_transposed else (a, sharded)
    rng = np.random.default_rng(0)
    x, y = (make_random_array(rng, (size, 2, 3)) for size in a.shape[::-1])
    assert_matches_local(pass_messages, a, sharded, x, y)


@pytest.mark.parametrize("strategy", ["halo", "ring", "gather"])
def test_ties_go_to_the_first_entry_in_input_order(strategy):
    a = make_banded_matrix()
    a = a.with_data(np.ones(a.capacity))
    sharded = jaxops.shard(a, make_cpu_mesh((4,)), "x", strategy=strategy)

    def compute_maxima(a, x, y):
        return a.data * 0, jaxops.spmm(a, x, reduce="max"), jaxops.spmm(a.T, y, reduce="max")

    assert_matches_local(compute_maxima, a, sharded, np.ones((72, 1)), np.ones((48, 1)))


def test_vmap_of_a_second_derivative():
    a = make_banded_matrix()
    sharded = jaxops.shard(a, make_cpu_mesh((2,)), "x", strategy="halo")

    @jax.jit
    def compute_curvatures(a, xs):
        def compute_loss(x):
            return jnp.sum(jaxops.gspmm(a, x, jnp.sin(jaxops.gsddmm(a, v=x))) ** 2)

        return jax.vmap(jax.grad(lambda x: jnp.sum(jax.grad(compute_loss)(x) ** 2)))(xs)

    xs = make_random_array(np.random.default_rng(0), (2, 72, 3))
    assert_trees_close(compute_curvatures(sharded, xs), compute_curvatures(a, xs))


def test_a_halo_transfers_a_tenth_of_the_bytes_of_a_gather():
    mesh, matrix = make_cpu_mesh((8,), EXPLICIT), generators.stencil(24)
    x = jax.device_put(np.ones((24**3, 4), matrix.dtype), jax.NamedSharding(mesh, jax.P("x")))

    def compute_loss(x, a):
        weights = jaxops.edge_softmax(a, jaxops.gsddmm(a, x, x))
        return jnp.sum(
            jaxops.gspmm(a, x, weights) + jaxops.spmm(jaxops.softmax(a), x, reduce="max")
        )

    halo_bytes, gather_bytes = (
        count_received_bytes(get_compiled_text(jax.grad(compute_loss), x, a), 8)
        for a in (jaxops.shard(matrix, mesh, "x", strategy=name) for name in ("halo", "gather"))
    )
    assert 0 < 10 * halo_bytes <= gather_bytes
