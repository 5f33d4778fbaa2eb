"""Attention and messages at large scores, in half precision, on meshes and with symbolic sizes."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from numpy.testing import assert_allclose

import jaxops
from jaxops.library import exclude
from tests.support.devices import make_cpu_mesh

pytestmark = [pytest.mark.cpu_kernels, pytest.mark.usefixtures("without_x64", "standard_promotion")]


def make_graph():
    """The last row is empty."""
    return jaxops.COO.from_dense(np.float32(np.arange(64).reshape(8, 8) < 56))


def sample_nodes(*shape):
    return np.random.default_rng(0).normal(size=(3, 8, *shape)).astype("float32")


def test_forward_mode_at_large_scores():
    a, (q, k, v) = make_graph(), 1e4 * sample_nodes(64)
    _, tangent = jax.jvp(lambda v: jaxops.attention(a, q, k, v), (v,), (np.ones_like(v),))
    assert_allclose(tangent[:7], 1, rtol=1e-5)


def test_nan_in_an_isolated_node_does_not_reach_the_gradient_of_scale():
    a, (q, k, v) = make_graph(), sample_nodes(4)
    q[7] = np.nan
    gradient = jax.jit(jax.grad(lambda scale: jaxops.attention(a, q, k, v, scale=scale).sum()))
    expected = gradient(0.3)
    with exclude("CPU", "CUDA"):
        assert_allclose(gradient(0.3), expected, rtol=1e-4, equal_nan=False)


def test_boolean_bias_is_rejected():
    with pytest.raises(TypeError, match=r"jnp.where\(mask, 0, -jnp.inf\)"):
        jaxops.attention(make_graph(), *sample_nodes(4), bias=np.ones(56, bool))


def test_sharded_maximum_in_half_precision_is_not_rounded_into_a_tie():
    a = jaxops.COO([1.0, 1.0], [0, 0], [0, 7], (8, 8))
    s = jaxops.shard(a, make_cpu_mesh((2,)), "x", strategy="halo")
    edge = jnp.stack([s.shard_data([0, 0.5])] * 2, 1).astype(jnp.bfloat16)

    def compute_loss(x):
        return jaxops.gspmm(s, x, edge, op="add", reduce="max").astype("float32").sum()

    gradient = jax.jit(jax.grad(compute_loss))(jnp.full((8, 2), 256, jnp.bfloat16))
    assert np.asarray(gradient)[:, 0].tolist() == [0] * 7 + [1]


@pytest.mark.parametrize(("shape", "spec"), [((4,), (None, "y")), ((2, 4), (None, None, "y"))])
def test_attention_keeps_the_sharding_of_its_values(shape, spec):
    a, x = make_graph(), sample_nodes(*shape)[0]
    expected = jaxops.attention(a, x, x, x), jaxops.gsddmm(a, v=x)
    with jax.set_mesh(make_cpu_mesh((2, 2), jax.sharding.AxisType.Explicit)):
        x = jax.device_put(x, jax.P(*spec))
        result, gathered = jax.jit(lambda x: (jaxops.attention(a, x, x, x), jaxops.gsddmm(a, v=x)))(
            x
        )
    assert jax.typeof(result).sharding == jax.typeof(x).sharding
    assert_allclose(result, expected[0], atol=1e-5)
    assert_allclose(gathered, expected[1])


def test_symbolic_width_is_exported():
    a, x = make_graph(), sample_nodes(4)[0]

    def run(x):
        tangent = jax.jvp(lambda x: jaxops.attention(a, x, x, x), (x,), (x,))[1]
        return tangent + jaxops.gspmm(a, x, jaxops.gsddmm(a, x, x))

    names = "attention", "gspmm", "gsddmm", "gspmm_minmax"
    checks = [jax.export.DisabledSafetyCheck.custom_call(f"jaxops.{name}") for name in names]
    specs = jax.export.symbolic_args_specs((x,), ["8, width"])
    exported = jax.export.export(jax.jit(run), disabled_checks=checks)(*specs)
    assert_allclose(exported.call(x), jax.jit(run)(x), atol=1e-4)
