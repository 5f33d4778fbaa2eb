"""Plans have the values that TensorFlow's `CollImplDetails` would."""

import dataclasses
import types

import jax
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from jaxops.collectives import peers, plan
from jaxops.library import exclude
from tests.support.programs import find_handler_calls


@pytest.mark.parametrize(
    ("device_counts", "offset", "ring", "position"),
    [
        ([4, 4], 1, (1, 2, 3, 0, 5, 6, 7, 4), 3),
        ([4, 4], -1, (2, 1, 0, 3, 6, 5, 4, 7), 2),
        ([2, 3], -2, (1, 0, 2, 4, 3), 1),
    ],
)
def test_rings(device_counts, offset, ring, position):
    details = plan("all_reduce", devices_per_task=device_counts, subdiv_offsets=[offset])
    assert (details.subdiv_permutations, details.subdiv_rank(0)) == ((ring,), (position,))
    assert (details.collective_name, details.subdiv_source_rank) == ("RingReduce", ())


@pytest.mark.parametrize(
    ("megabytes", "limit", "offsets"),
    [
        (80, -1, (0,)),
        (80, 0, (0, -1, 2)),
        (32, 0, (0,)),
        (33, 0, (0, -2)),
        (9_999, 1, (0, -1, 2, -3)),
    ],
)
def test_automatic_offsets(megabytes, limit, offsets):
    details = plan(
        "all_reduce", devices_per_task=[4, 4], nbytes=megabytes << 20, max_subdivs_per_device=limit
    )
    assert details.subdiv_offsets == offsets


def test_trees():
    flat = plan("broadcast", devices_per_task=[6], source_rank=2)
    assert (flat.subdiv_permutations, flat.subdiv_source_rank) == (((0, 1, 2, 3, 4, 5),), (2,))
    assert set(*flat.transfers()) == {(2, 0), (2, 1), (0, 3), (1, 4), (1, 5)}

    nested = plan("broadcast", devices_per_task=[3, 2, 4], source_rank=6)
    assert nested.collective_name == "HierarchicalTreeBroadcast"
    assert nested.subdiv_permutations == ((0, 3, 6), (0, 1, 2), (3, 4), (5, 6, 7, 8))
    assert (nested.subdiv_source_rank, nested.subdiv_rank(6)) == ((2, 0, 0, 1), (2, -1, -1, 1))
    expected = {(6, 0), (6, 3), (0, 1), (0, 2), (3, 4), (6, 5), (5, 7), (5, 8)}
    assert {pair for pairs in nested.transfers() for pair in pairs} == expected


@given(device_counts=st.lists(st.integers(1, 9), min_size=1, max_size=6), data=st.data())
def test_tree_reaches_each_device_once(device_counts, data):
    source = data.draw(st.integers(0, sum(device_counts) - 1))
    transfers = plan("broadcast", devices_per_task=device_counts, source_rank=source).transfers()
    senders = {receiver: sender for pairs in transfers for sender, receiver in pairs}
    assert sum(map(len, transfers)) == len(senders) == sum(device_counts) - 1
    for rank in range(sum(device_counts)):
        for _ in senders:
            rank = senders.get(rank, rank)
        assert rank == source


def test_ranks_are_grouped_by_process():
    devices = [
        [types.SimpleNamespace(process_index=i, platform="gpu")] * 2 for i in (0, 1, 0, 1, 1)
    ]
    mesh = types.SimpleNamespace(devices=np.array(devices).T, axis_names=("y", "x"))
    ring = plan("all_reduce", mesh=mesh, axis_name="x", communication_hint="nccl")
    assert (ring.subdiv_permutations, ring.collective_name) == (((0, 2, 1, 3, 4),), "NcclReduce")
    tree = plan("broadcast", mesh=mesh, axis_name="x", source_rank=3)
    assert (tree.subdiv_permutations, tree.source_rank) == (((0, 3), (0, 2), (1, 3, 4)), 3)


def test_plan_is_hashable_and_immutable():
    first, second = (plan("all_gather", devices_per_task=[2], dependencies=["a"]) for _ in "12")
    assert {first: 1}[second] == 1
    with pytest.raises(dataclasses.FrozenInstanceError):
        first.subdiv_offsets = ()


@pytest.mark.cpu_kernels
def test_peers_of_a_traced_rank():
    tree = plan("broadcast", devices_per_task=[3, 2, 4], source_rank=6)
    ring = plan("all_reduce", devices_per_task=[2, 3], subdiv_offsets=[0, -2])
    run = jax.jit(jax.vmap(lambda rank: (peers(tree, rank), peers(ring, rank))))
    ranks = np.arange(-1, 10)
    assert find_handler_calls(run, ranks) == ["peers"] * 2
    in_tree, in_ring = jax.tree.map(lambda x: x[1:], run(ranks))
    assert in_tree.position[:9].tolist() == [list(tree.subdiv_rank(rank)) for rank in range(9)]
    assert in_tree.receive_from[5].tolist() == [-1, -1, -1, 6]
    assert in_tree.send_to[5, 3].tolist() == [7, 8, -1, -1]
    assert (in_ring.receive_from[0].tolist(), in_ring.send_to[0, :, 0].tolist()) == ([4, 1], [1, 2])
    with exclude("CPU"):
        expected = run(ranks)
    jax.tree.map(np.testing.assert_array_equal, run(ranks), expected)


@pytest.mark.parametrize(
    ("kind", "options", "message"),
    [
        ("scatter", {}, "expected kind in .* got 'scatter'"),
        ("all_reduce", {"communication_hint": "mpi"}, "communication_hint in .* got 'mpi'"),
        ("all_reduce", {"devices_per_task": None}, "devices_per_task or mesh, got neither"),
        ("all_reduce", {"devices_per_task": []}, "devices_per_task"),
        ("all_reduce", {"devices_per_task": [2, 0]}, "task"),
        ("all_reduce", {"devices_per_task": [2**62, 2**62]}, "65,?536"),
        ("all_reduce", {"max_subdivs_per_device": 0}, "nbytes"),
        ("all_reduce", {"source_rank": 0}, "expected source_rank=None .* got 0"),
        ("all_gather", {"subdiv_offsets": [1]}, r"expected subdiv_offsets=.* got \(1,\)"),
        ("broadcast", {}, "expected an integer source_rank .* got None"),
        ("broadcast", {"source_rank": 4}, r"source_rank in \[0, 4\), got 4"),
        ("broadcast", {"source_rank": -1}, r"source_rank in \[0, 4\), got -1"),
    ],
)
def test_invalid_arguments_raise(kind, options, message):
    with pytest.raises(ValueError, match=message):
        plan(kind, **{"devices_per_task": [2, 2]} | options)


def test_arguments_of_the_wrong_type_raise():
    with pytest.raises(TypeError, match=r"hashable instance_key .* got \[1\]"):
        plan("all_reduce", devices_per_task=[2], instance_key=[1])
    with pytest.raises(TypeError, match="integer rank, got float"):
        peers(plan("all_reduce", devices_per_task=[2]), 0.5)
