"""`gspmm`, `gsddmm` and `edge_softmax` against a float64 oracle, on the CPU and on CUDA."""

import functools
import itertools

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxops
from tests.graph import message_oracle
from tests.graph.message_oracle import assert_derivatives_match, make_edges, make_nodes
from tests.support.assertions import assert_trees_close
from tests.support.devices import make_cpu_mesh
from tests.support.matrices import LAYOUTS, make_example_csr, make_random_array, make_random_example

# Pairs of feature shapes. The last one has more groups of axes than a kernel takes.
BROADCASTS = [
    ((9,), (9,)),
    ((3, 4), (3, 1)),
    ((1,), (2, 3)),
    ((2, 1), (4,)),
    ((2, 3, 1), (2, 1, 2)),
    ((2, 1, 2, 1), (3, 1, 2)),
]
GSPMM_CASES = [
    *(("mul", "sum", *shapes) for shapes in [*BROADCASTS, ((5,), ())]),
    *(("mul", reduce, None, (2, 3)) for reduce in ("sum", "min")),
    *(("add", reduce, (3,), None) for reduce in ("mean", "max")),
    *(
        (op, reduce, *shapes)
        for (op, reduce), shapes in zip(
            itertools.product(["add", "mul"], ["sum", "mean", "max", "min"]),
            itertools.cycle(BROADCASTS[:5]),
        )
    ),
]
GSDDMM_CASES = [
    ("add", (4,), None),
    ("dot", None, (2, 3)),
    ("sub", (), ()),
    ("dot", (5,), (5,)),
    ("dot", (3, 6), (3, 6)),
    *(("dot", *shapes) for shapes in BROADCASTS[3:]),
    *((op, *shapes) for op, shapes in zip(itertools.cycle(["add", "mul", "sub"]), BROADCASTS)),
]


def make_example(seed, **options):
    rng = np.random.default_rng(seed)
    index_dtype = "int64" if seed % 4 == 3 else "int32"
    return rng, make_random_example(rng, LAYOUTS[seed % 3], index_dtype=index_dtype, **options)


@pytest.mark.parametrize(("seed", "case"), list(enumerate(GSPMM_CASES)), ids=str)
def test_gspmm_to_second_order(seed, case):
    (rng, example), (op, reduce, x_shape, edge_shape) = make_example(seed), case
    assert_derivatives_match(
        functools.partial(jaxops.gspmm, example.matrix, op=op, reduce=reduce),
        functools.partial(message_oracle.compute_gspmm, example, op=op, reduce=reduce),
        make_nodes(rng, 7, x_shape),
        make_edges(rng, example, edge_shape),
    )


@pytest.mark.parametrize(("seed", "case"), list(enumerate(GSDDMM_CASES)), ids=str)
def test_gsddmm_to_second_order(seed, case):
    (rng, example), (op, u_shape, v_shape) = make_example(seed), case
    assert_derivatives_match(
        functools.partial(jaxops.gsddmm, example.matrix, op=op),
        functools.partial(message_oracle.compute_gsddmm, example, op=op),
        make_nodes(rng, 5, u_shape),
        make_nodes(rng, 7, v_shape),
    )


@pytest.mark.parametrize(("seed", "shape"), list(enumerate([(), (2, 3), (8,)])), ids=str)
def test_edge_softmax_to_second_order(seed, shape):
    rng, example = make_example(seed)
    assert_derivatives_match(
        functools.partial(jaxops.edge_softmax, example.matrix),
        functools.partial(message_oracle.compute_edge_softmax, example),
        make_edges(rng, example, shape),
    )


def test_dtypes_are_promoted_and_half_precision_is_rounded_once(standard_promotion):
    a = jaxops.COO([1] * 3, [0, 0, 0], [0, 0, 0], (1, 1))
    x, edge = jnp.full((1, 2), 2.0**14, "float16"), jnp.full((3, 2), 2.0**15, "float16")
    np.testing.assert_array_equal(jaxops.gspmm(a, x, edge, op="add", reduce="mean"), 3 * x)
    assert jaxops.gspmm(a, x, edge.astype("float32")).dtype == "float32"
    assert jaxops.gsddmm(a, np.ones((1, 2), "int32")).dtype == "float32"
    assert jaxops.edge_softmax(a, edge.astype("float8_e5m2")).dtype == "float8_e5m2"


def test_batches_are_independent_under_shard_map():
    rng, example = make_example(0)
    a, xs = example.matrix, make_random_array(rng, (2, 7, 3))

    def compute_loss(x):
        weights = jaxops.edge_softmax(a, jaxops.gsddmm(a, v=x))
        return jnp.sum(jaxops.gspmm(a, x, weights) + jaxops.gspmm(a, x, weights, reduce="max"))

    function, spec = jax.vmap(jax.grad(compute_loss)), jax.P("x")
    sharded = jax.shard_map(function, mesh=make_cpu_mesh((2,)), in_specs=spec, out_specs=spec)
    assert_trees_close(jax.jit(sharded)(xs), jax.jit(function)(xs))


@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        (lambda a, x: jaxops.gspmm(a, x, np.ones((3, 5))), ValueError, r"\(2, 4\) and .* \(3, 5\)"),
        (lambda a, x: jaxops.gsddmm(a, x, x[:, :3]), ValueError, r"\(2, 4\) and .* \(2, 3\)"),
        (lambda a, x: jaxops.gspmm(a, edge=x), ValueError, r"a.capacity == 3, got .* \(2, 4\)"),
        (lambda a, x: jaxops.edge_softmax(a, x[0, 0]), ValueError, r"scores.shape == \(\)"),
        (lambda a, x: jaxops.gsddmm(a, x[:, 0], x[:, 0], op="dot"), ValueError, "an axis after"),
        (lambda a, x: jaxops.gspmm(a, x, op="sub"), ValueError, "expected op in .* got 'sub'"),
        (lambda a, x: jaxops.gspmm(a, x, reduce="prod"), ValueError, "got 'prod'"),
        (lambda a, x: jaxops.gsddmm(a), TypeError, "u or v, got None"),
        (lambda a, x: jaxops.gspmm(a, x.astype(complex)), TypeError, "got complex128"),
    ],
)
def test_invalid_arguments_raise_while_tracing(call, error, message):
    with pytest.raises(error, match=message):
        jax.eval_shape(call, make_example_csr(), np.ones((2, 4)))
