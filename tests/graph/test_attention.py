"""Fused attention's programs, memory, shapes, errors and sharded matrices."""

import functools
import re

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxops
from jaxops.bench import generators
from jaxops.library import exclude
from tests.distributed.traffic import count_received_bytes
from tests.graph.attention_oracle import (
    FUNCTIONS,
    assert_close,
    compute_actual,
    compute_expected,
    compute_with_gradients,
    make_operands,
)
from tests.support.devices import make_cpu_mesh
from tests.support.matrices import make_random_array, make_random_example
from tests.support.programs import get_compiled_text

HANDLERS = ["attention", "attention_column_gradients", "attention_row_gradients"]


def make_graph(entry_count=20_000):
    rng = np.random.default_rng(0)
    return rng, make_random_example(rng, "COO", (500, 500), entry_count)


def compile_pullback(function, a, operands, cotangent):
    def compute_gradients(a, operands, cotangent):
        return jax.vjp(functools.partial(function, a), operands)[1](cotangent)

    return jax.jit(compute_gradients).lower(a, operands, cotangent).compile()


def assert_is_fused(compiled, node_array):
    text = compiled.as_text()
    assert sorted(re.findall(r'target="jaxops\.(?!schedule)(\w+)"', text)) == HANDLERS
    assert not re.findall(r" transpose\(| copy\(", text)
    assert compiled.memory_analysis().temp_size_in_bytes <= 2 * node_array.nbytes


@pytest.mark.cpu_kernels
@pytest.mark.parametrize("score", FUNCTIONS)
def test_gradients_take_three_calls_and_scratch_for_nodes_only(score):
    rng, example = make_graph()
    operands = make_operands(rng, example, score, (8, 16, 16), "float32", ["slots heads"] * 2)
    cotangent = np.ones((500, 8, 16), np.float32)
    compiled = compile_pullback(
        lambda a, x: FUNCTIONS[score](a, **x), example.matrix, operands, cotangent
    )
    assert_is_fused(compiled, cotangent)


def map_over_heads(score, a, operands):
    axes = {name: {"scale": None, "weights": 0}.get(name, 1) for name in operands}
    return jax.vmap(lambda x: FUNCTIONS[score](a, **x), [axes], out_axes=1)(operands)


@pytest.mark.cpu_kernels
def test_vmap_over_heads_reaches_the_same_kernel():
    rng, example = make_graph()
    operands = make_operands(rng, example, "dot", (8, 16, 16), "float32")
    function = functools.partial(map_over_heads, "dot")
    compiled = compile_pullback(function, example.matrix, operands, operands["v"])
    assert_is_fused(compiled, operands["q"])


@pytest.mark.parametrize("score", FUNCTIONS)
def test_vmap_over_heads_and_reference_match_the_oracle(score):
    rng, example = make_graph(2_000)
    operands = make_operands(rng, example, score, edge_shapes=["slots heads"] * 2)

    def differentiate(function, *args):
        partial = functools.partial(function, *args)
        return jax.jit(functools.partial(compute_with_gradients, partial))(operands)

    expected = differentiate(compute_expected, example, score)
    assert_close(differentiate(map_over_heads, score, example.matrix), expected, "float64")
    with exclude("CPU", "CUDA"):
        assert_close(differentiate(compute_actual, example, score), expected, "float64")


@pytest.mark.cpu_kernels
def test_bits_do_not_depend_on_the_thread_count():
    """A batch of 64 runs each element on one thread, and a single call runs on all of them."""
    rng, example = make_graph(4_000)
    operands = make_operands(rng, example, "gatv2", (8, 4, 4), "float32")

    def compute_results(operands):
        return compute_with_gradients(functools.partial(compute_actual, example, "gatv2"), operands)

    batch = jax.tree.map(lambda x: np.broadcast_to(x, (64, *x.shape)), operands)
    serial = jax.tree.map(lambda x: np.asarray(x)[0], jax.jit(jax.vmap(compute_results))(batch))
    jax.tree.map(np.testing.assert_array_equal, jax.jit(compute_results)(operands), serial)


@pytest.mark.parametrize(
    ("score", "strategy"), [("dot", "halo"), ("gat", "ring"), ("gatv2", "gather")]
)
def test_sharded_matrix_matches_the_oracle(score, strategy):
    rng = np.random.default_rng(0)
    example = make_random_example(rng, "COO", (8, 8), 30)
    operands = make_operands(rng, example, score, edge_shapes=["heads", ""])
    sharded = jaxops.shard(example.matrix, make_cpu_mesh((2,)), "x", strategy=strategy)

    def attend(a, operands):
        return compute_with_gradients(lambda x: FUNCTIONS[score](a, **x), operands)

    expected = jax.jit(attend)(example.matrix, operands)
    assert_close(jax.jit(attend)(sharded, operands), expected, "float64")


def test_halo_moves_a_tenth_of_the_bytes_of_gather():
    a = jaxops.CSR.from_scipy(generators.stencil(32))
    mesh = make_cpu_mesh((8,))
    x = jax.ShapeDtypeStruct(
        (a.shape[0], 8, 16), np.float32, sharding=jax.NamedSharding(mesh, jax.P("x"))
    )

    def count_bytes(strategy):
        sharded = jaxops.shard(a, mesh, "x", strategy=strategy)
        return count_received_bytes(get_compiled_text(jaxops.attention, sharded, x, x, x), 8)

    assert 0 < 10 * count_bytes("halo") <= count_bytes("gather")


@pytest.mark.parametrize(
    ("score", "replacement", "error", "message"),
    [
        ("dot", {"v": (7, 3, 4)}, ValueError, r"v.shape == \(7, 2, value_width\).*\(7, 3, 4\)"),
        ("dot", {"v": (7, 2)}, ValueError, r"v.shape == \(7, 2, value_width\)"),
        ("dot", {"bias": (17,)}, ValueError, r"bias to broadcast to .* \(17, 2\), got \(17,\)"),
        ("dot", {"dropout_scale": (17, 2, 1)}, ValueError, r"dropout_scale .* \(17, 2, 1\)"),
        ("dot", {"bias": 1j * np.ones(2)}, TypeError, "expected real values"),
        ("gat", {"u": (5, 2, 1)}, ValueError, r"u.shape == \(5, heads\) or \(5,\)"),
        ("gat", {"v": (7, 1)}, ValueError, r"v.shape == .* \(7, 2\), got \(7, 1\)"),
        ("gat", {"negative_slope": (2,)}, ValueError, "real scalar for negative_slope"),
        ("gatv2", {"weights": (3,)}, ValueError, r"weights.shape == .* \(2, 3\), got \(3,\)"),
        ("gatv2", {"values": 1j * np.ones((7, 2, 4))}, TypeError, "expected real values"),
    ],
)
def test_invalid_operand_is_rejected(score, replacement, error, message):
    rng = np.random.default_rng(0)
    example = make_random_example(rng)
    arrays = {name: jnp.ones(x) if isinstance(x, tuple) else x for name, x in replacement.items()}
    with pytest.raises(error, match=message):
        compute_actual(example, score, make_operands(rng, example, score) | arrays)


@pytest.mark.parametrize("spec", [jax.P("x"), jax.P(None, None, "x")], ids=["batch", "heads"])
def test_operands_on_an_explicit_mesh(spec):
    rng = np.random.default_rng(0)
    a = make_random_example(rng, "CSR", (5, 5)).matrix
    x = make_random_array(rng, (2, 5, 2, 3))

    @jax.jit
    def compute_gradient(a, x):
        return jax.grad(lambda x: jax.vmap(lambda y: jaxops.attention(a, y, y, y))(x).sum())(x)

    expected = compute_gradient(a, x)
    with jax.set_mesh(make_cpu_mesh((2,), jax.sharding.AxisType.Explicit)):
        assert_close(compute_gradient(a, jax.device_put(x, spec)), expected, "float64")
