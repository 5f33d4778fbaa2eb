"""Values in input order are never accepted as shard order, nor the reverse."""

import jax
import numpy as np
import pytest

import jaxops
from tests.distributed.helpers import STRATEGIES
from tests.support.assertions import assert_trees_close
from tests.support.devices import make_cpu_mesh

pytestmark = pytest.mark.cpu_kernels


def make_regular_graph():
    """Returns 64 nodes of in-degree 6 as an unsorted `COO`, so shards need no padding."""
    rng = np.random.default_rng(0)
    row = rng.permutation(np.repeat(np.arange(64), 6))
    return jaxops.COO(rng.normal(size=row.size), row, rng.integers(0, 64, row.size), (64, 64))


@pytest.mark.parametrize("strategy", ["auto", *STRATEGIES])
@pytest.mark.parametrize("transform", [lambda f: f, jax.jit], ids=["eager", "jit"])
def test_values_in_the_wrong_order_raise(strategy, transform):
    a = make_regular_graph()
    sharded = jaxops.shard(a, make_cpu_mesh((8,)), "x", strategy=strategy)
    in_input_order = r"in shard order.* got float64\[384\].* with shard_data"
    with pytest.raises(ValueError, match=in_input_order):
        transform(lambda matrix, values: matrix.T.with_data(values))(sharded, a.data)
    with pytest.raises(ValueError, match=in_input_order):
        transform(jaxops.ShardedMatrix.unshard_data)(sharded, a.data)
    with pytest.raises(ValueError, match="in input order, a vector of length 384"):
        transform(jaxops.ShardedMatrix.shard_data)(sharded, sharded.data)


def test_conversions_round_trip_under_jit():
    a = make_regular_graph()
    sharded = jaxops.shard(a, make_cpu_mesh((8,)), "x")

    @jax.jit
    def convert_both_ways(matrix, values):
        return matrix.shard_data(values), matrix.unshard_data(matrix.data)

    assert_trees_close(convert_both_ways(sharded, a.data), (sharded.data, a.data))


@pytest.mark.parametrize("capacity", [384, 392])
def test_entries_without_the_input_padding_are_rejected(capacity):
    a = make_regular_graph()
    sharded = jaxops.shard(a.with_capacity(capacity), make_cpu_mesh((8,)), "x", strategy="gather")
    assert sharded.capacity == capacity + 8


@pytest.mark.parametrize("reduce", ["sum", "max"])
def test_data_leaf_in_input_order_raises(reduce):
    a = make_regular_graph()
    leaves, structure = jax.tree.flatten(jaxops.shard(a, make_cpu_mesh((8,)), "x"))
    with pytest.raises(ValueError, match="with shard_data"):
        jaxops.spmm(structure.unflatten([a.data, *leaves[1:]]), np.ones(64), reduce=reduce)
