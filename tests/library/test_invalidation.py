"""A registration reaches compiled functions, and clears JAX's caches only if it must."""

import jax
import jax.numpy as jnp
import pytest

from jaxops.library import define


@pytest.fixture
def op():
    op = define("test::double(Tensor x) -> Tensor")
    op.register_abstract_eval(lambda x: x)
    op.register_kernel("CPU", lambda x: 2 * x)
    return op


def register_derivatives(op, jvp_factor=1, transpose_factor=1):
    op.register_jvp(lambda tangents, result, x: jvp_factor * op(tangents["x"]))
    op.register_transpose(lambda cotangent, names, x: {"x": transpose_factor * op(cotangent)})


def test_registering_what_no_trace_has_used_retraces_nothing(op):
    traces = []
    unrelated = jax.jit(lambda x: traces.append("unrelated") or x + 1)
    caller = jax.jit(lambda x: traces.append("caller") or op(x))
    assert (unrelated(1.0), caller(1.0), op(1.0)) == (2, 2, 2)
    with pytest.raises(NotImplementedError, match="no jvp rule"):
        jax.grad(caller)(1.0)

    register_derivatives(op, jvp_factor=10)
    register_derivatives(op)
    op.register_batching(lambda axes, x: (op(x), axes["x"]))
    op.register_varying_axes(lambda x: ())
    op.register_core_ndims({"x": 0})
    for key in ("Reference", "CUDA", "Sharded", "SparseCsr"):
        op.register_kernel(key, lambda x: x + x)
    op.register_kernel("CPU", op.kernel_for("CPU"))

    assert (unrelated(1.0), caller(1.0), jax.grad(caller)(1.0)) == (2, 2, 2)
    assert traces == ["unrelated", "caller"]


@pytest.mark.parametrize("name", ["jvp", "transpose"])
def test_replaced_derivative_rule_reaches_a_compiled_function(op, name):
    register_derivatives(op)
    gradient = jax.jit(jax.grad(op))
    assert gradient(1.0) == 2
    if name == "jvp":
        op.register_jvp(lambda tangents, result, x: 10 * op(tangents["x"]))
    else:
        op.register_transpose(lambda cotangent, names, x: {"x": 10 * op(cotangent)})
    assert gradient(1.0) == 20


def test_batching_rule_replaces_a_compiled_loop(op):
    mapped = jax.jit(jax.vmap(op))
    assert mapped(jnp.ones(1)) == 2
    op.register_batching(lambda axes, x: (10 * op(x), 0))
    assert mapped(jnp.ones(1)) == 20


def test_kernel_for_a_skipped_key_reaches_a_compiled_function(op):
    x = jax.device_put(jnp.ones(2), jax.NamedSharding(make_explicit_mesh(), jax.P("x")))
    compiled = jax.jit(op)
    assert compiled(x).tolist() == [2, 2]
    op.register_kernel("Sharded", lambda x: 10 * x)
    assert compiled(x).tolist() == [10, 10]


def make_explicit_mesh():
    return jax.make_mesh((2,), ("x",), devices=jax.devices("cpu")[:2])
