"""`jaxops.graph`."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxops
from jaxops import graph
from tests.support.assertions import raises_invalid_index
from tests.support.devices import make_cpu_mesh
from tests.support.matrices import LAYOUTS, make_example_csr, make_random_example


def test_from_edges_keeps_the_order_and_ignores_padding_under_jit():
    def build(senders, receivers, weights, mask):
        return graph.from_edges(senders, receivers, 3, weights=weights, mask=mask)

    arrays = [2, 9, 0], [1, -1, 1], [3.0, np.nan, 4.0], [True, False, True]
    for a in (build(*arrays), jax.jit(build)(*map(np.array, arrays))):
        np.testing.assert_array_equal(a.todense(), [[0, 0, 0], [4, 0, 3], [0, 0, 0]])
        np.testing.assert_array_equal(jaxops.gsddmm(a, v=np.array([5.0, 6.0, 7.0])), [7, 0, 5])


@pytest.mark.parametrize("layout", LAYOUTS)
def test_self_loops_are_added_only_where_the_diagonal_has_no_entry(layout):
    example = make_random_example(np.random.default_rng(0), layout, (6, 6))
    values, expected = np.arange(1.0, 7), np.array(example.to_dense())
    new_nodes = np.setdiff1d(np.arange(6), example.row[example.row == example.col])
    assert 0 < new_nodes.size < 6
    expected[new_nodes, new_nodes] = values[new_nodes]
    for add_self_loops in (graph.add_self_loops, jax.jit(graph.add_self_loops)):
        result = add_self_loops(example.matrix, values)
        assert result.capacity == example.matrix.capacity + 6
        np.testing.assert_allclose(result.todense(), expected)


def test_self_loops_keep_a_traced_index_invalid():
    @jax.jit
    def compute_degrees(senders):
        return graph.add_self_loops(graph.from_edges(senders, [0], 2)).sum(1)

    with raises_invalid_index("7"):
        jax.block_until_ready(compute_degrees(jnp.array([7])))


@pytest.mark.parametrize("norm", ["symmetric", "row"])
def test_normalize_with_zero_degrees_and_padding(norm):
    weights = np.array([1.0, 3.0, 0.0, 2.0, np.nan])
    a = graph.from_edges([0, 1, 2, 1, 0], [0, 0, 1, 3, 0], 4, weights=weights, mask=weights >= 0)
    expected = {
        "row": [1 / 4, 3 / 4, 0, 1, 0],
        "symmetric": [1 / 2, 3 / 20**0.5, 0, 2 / 10**0.5, 0],
    }
    normalized, pull_back = jax.vjp(lambda x: graph.normalize(a.with_data(x), norm).data, a.data)
    np.testing.assert_allclose(normalized, expected[norm])
    (gradient,) = pull_back(np.arange(5.0))
    assert np.isfinite(gradient).all()
    assert gradient[-1] == 0

    sharded = jaxops.shard(a, make_cpu_mesh((2,), jax.sharding.AxisType.Explicit), "x")
    np.testing.assert_allclose(
        sharded.unshard_data(graph.normalize(sharded, norm).data), normalized
    )


@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        (lambda: graph.from_edges([3], [0], 3), ValueError, r"senders\[0\] = 3 is outside"),
        (lambda: graph.from_edges([0], [0, 1], 3), ValueError, "receivers must be .* length 1"),
        (lambda: graph.add_self_loops(make_example_csr().pad((2, 3))), ValueError, r"\(2, 3\)"),
        (lambda: graph.add_self_loops(make_example_csr(), [1.0]), ValueError, r"got \(1,\)"),
        (lambda: graph.normalize(make_example_csr(), "both"), ValueError, "got 'both'"),
        (lambda: graph.normalize(make_example_csr("complex64")), TypeError, "got complex64"),
    ],
)
def test_invalid_arguments(call, error, message):
    with pytest.raises(error, match=message):
        call()
