"""After a change to its leaves or a restore, a sharded matrix is intact or its next use fails."""

import pickle
import re
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.sharding import AxisType

import jaxops
from tests.distributed.helpers import STRATEGIES, make_banded_matrix, make_permutation_matrix
from tests.support.assertions import assert_trees_close
from tests.support.devices import make_cpu_mesh

pytestmark = [pytest.mark.cpu_kernels, pytest.mark.usefixtures("standard_promotion")]

MESSAGE = "index leaves were changed"
X, Y = np.ones((72, 2)), np.ones((48, 2))
# Each gives results that must be poisoned in every element.
OPERATIONS = {
    "products": lambda a: (a @ X, a.T @ Y, jaxops.sddmm(a, Y, X).data),
    "gradients": lambda a: jax.grad(lambda d, x: (a.with_data(d) @ x).sum(), (0, 1))(a.data, X),
    "max": lambda a: (jaxops.spmm(a, X, reduce="max"), jaxops.spmm(a.T, Y, reduce="min")),
    "max gradient": lambda a: jax.grad(lambda x: jaxops.spmm(a, x, reduce="max").sum())(X),
    "softmax": lambda a: jaxops.softmax(a).data,
    "integers": lambda a: (
        a.astype("int32") @ X.astype("int32"),
        a.astype("int8").sum(),
        jaxops.addmm(Y.astype("int32"), a.astype("int32"), X.astype("int32"), alpha=2),
    ),
    "shard_data": lambda a: a.shard_data(np.ones(154)),
    "unshard_data": lambda a: a.unshard_data(a.data),
}


def average_leaves(a):
    def average(leaf):
        mean = 0.9 * np.asarray(leaf) + 0.1 * np.asarray(leaf)
        return jax.device_put(mean.astype(leaf.dtype), leaf.sharding)

    return jax.tree.map(average, a)


def assert_poisoned(function, a):
    for result in jax.tree.leaves(jax.jit(function)(a)):
        is_float = result.dtype.kind == "f"
        np.testing.assert_array_equal(result, np.nan if is_float else np.iinfo(result.dtype).min)
    with pytest.raises(jaxops.debug.DeviceAssertionError, match=MESSAGE):
        jaxops.debug.check()


@pytest.mark.parametrize(
    ("name", "strategy"),
    [*((name, "halo") for name in OPERATIONS), ("products", "ring"), ("products", "gather")],
)
def test_every_operation_fails_after_a_moving_average(name, strategy):
    mesh = make_cpu_mesh((3,), AxisType.Explicit)
    a = jaxops.shard(make_banded_matrix(), mesh, "x", strategy=strategy)
    assert_poisoned(OPERATIONS[name], average_leaves(a))


@pytest.mark.parametrize("name", ["shard_data", "unshard_data"])
def test_eager_conversion_raises_after_a_moving_average(name):
    a = average_leaves(jaxops.shard(make_banded_matrix(), make_cpu_mesh((3,)), "x"))
    with pytest.raises(ValueError, match=f"{name}: .*{MESSAGE}"):
        OPERATIONS[name](a)


@pytest.mark.parametrize("name", ["products", "unshard_data"])
def test_cast_of_every_leaf_raises(name):
    a = jaxops.shard(make_banded_matrix(), make_cpu_mesh((3,)), "x")
    with pytest.raises(TypeError, match=MESSAGE):
        OPERATIONS[name](jax.tree.map(lambda leaf: np.asarray(leaf, "float64"), a))


def test_replacing_one_index_leaf_fails_unless_it_is_equal():
    a = jaxops.shard(make_permutation_matrix([1, 0, 3, 2]), make_cpu_mesh((2,)), "x")

    def multiply_dense(a):
        return a @ np.arange(4.0)

    leaves, structure = jax.tree.flatten(a)
    for index in range(1, len(leaves)):
        before, leaf, after = leaves[:index], leaves[index], leaves[index + 1 :]
        assert_poisoned(multiply_dense, structure.unflatten([*before, leaf ^ 1, *after]))
    equal = structure.unflatten([*before, leaf ^ 0, *after])
    assert_trees_close(multiply_dense(equal), multiply_dense(a))


def test_leaves_from_the_host_are_usable():
    a = jaxops.shard(
        make_permutation_matrix([1, 0, 3, 2]), make_cpu_mesh((2,), AxisType.Explicit), "x"
    )
    on_host = jax.device_get(a)
    assert (on_host @ np.ones(4)).tolist() == on_host.unshard_data(on_host.data).tolist()


def test_leaves_restored_by_position_into_another_layout_fail():
    a, shifted = (
        jaxops.shard(
            make_permutation_matrix(np.roll(np.arange(4), shift)),
            make_cpu_mesh((4,)),
            "x",
            strategy="halo",
        )
        for shift in (1, 2)
    )
    for template in (a.T, shifted):
        restored = jax.tree.structure(template).unflatten(jax.tree.leaves(jax.device_get(a)))
        assert_poisoned(lambda a: a @ np.ones(4), restored)


def test_key_paths_are_those_of_format_version_2():
    a = jaxops.shard(make_banded_matrix(), make_cpu_mesh((3,)), "x", strategy="halo")
    arrays = ["csr_indptr", "csr_indices", "csc_indptr", "csc_indices", "csc_value_indices"]
    names = [
        *("data", "guard", "fingerprint", "transposed_fingerprint"),
        "input_indices",
        *(f"block{index}_{name}" for index in (0, 1) for name in arrays),
        *("block1_nonempty_rows", "send_indices"),
    ]
    for matrix, suffix in ((a, "1289e913eb38fdad"), (a.T, "1289e913eb38fdad_transposed")):
        keys = [key.name for (key,), _ in jax.tree.leaves_with_path(matrix)]
        assert keys == [f"{name}_{suffix}" for name in names]


@pytest.fixture
def checkpointer():
    orbax = pytest.importorskip("orbax.checkpoint", exc_type=ModuleNotFoundError)
    with orbax.StandardCheckpointer() as checkpointer:
        yield checkpointer


@pytest.mark.filterwarnings("ignore::DeprecationWarning")
@pytest.mark.parametrize("strategy", STRATEGIES)
def test_orbax_restores_the_saved_matrix_or_raises(checkpointer, tmp_path, strategy):
    def shard_pattern(columns, device_count=2, strategy=strategy):
        mesh = make_cpu_mesh((device_count,))
        return jaxops.shard(make_permutation_matrix(columns), mesh, "x", strategy=strategy)

    columns, x = [3, 2, 0, 1], np.arange(4.0)
    saved = -shard_pattern(columns)
    checkpointer.save(tmp_path / "model", {"weight": saved})
    checkpointer.wait_until_finished()

    template = shard_pattern([2, 3, 1, 0])
    restored = checkpointer.restore(tmp_path / "model", {"weight": template})["weight"]
    assert_trees_close(restored @ x, saved @ x)
    assert restored.unshard_data(restored.data).tolist() == [-1, -2, -3, -4]

    other_strategy = STRATEGIES[STRATEGIES.index(strategy) - 1]
    for template in (
        saved.T,
        shard_pattern(columns, device_count=4),
        shard_pattern(columns, strategy=other_strategy),
        shard_pattern([0, 1, 2, 3, 4, 5]),
    ):
        with pytest.raises(ValueError, match="do not match"):
            checkpointer.restore(tmp_path / "model", {"weight": template})


@pytest.mark.filterwarnings("ignore::DeprecationWarning")
def test_values_of_a_version_1_checkpoint_are_recoverable(checkpointer):
    """jaxops 0.1.0 saved `{"weight": shard(-a, mesh, "x", strategy="halo")}` on two devices."""
    a = make_permutation_matrix([3, 0, 1, 2]).T
    path = Path(__file__).parent / "version1"
    metadata = checkpointer.metadata(path).item_metadata.tree
    target = jax.tree.map(lambda leaf: np.zeros(leaf.shape, leaf.dtype), metadata)
    stored = checkpointer.restore(path, target)["weight"]
    data, origin = stored["data"], stored["_origin"]
    values = np.zeros(a.capacity, data.dtype)
    values[origin[origin >= 0]] = data[origin >= 0]
    np.testing.assert_array_equal(values, -a.data)


def test_pickling_raises():
    with pytest.raises(TypeError, match=re.escape("S.unshard_data(S.data)")):
        pickle.dumps(jaxops.shard(make_banded_matrix(), make_cpu_mesh((2,)), "x"))


@pytest.mark.parametrize("strategy", ["halo", "ring"])
def test_export_round_trip(strategy):
    pytest.importorskip("flatbuffers", exc_type=ModuleNotFoundError)
    a = jaxops.shard(make_banded_matrix(), make_cpu_mesh((3,)), "x", strategy=strategy).T
    checks = [jax.export.DisabledSafetyCheck.custom_call(f"jaxops.{x}") for x in ("spmm", "after")]
    export = jax.export.export(jax.jit(lambda a, y: a @ y), disabled_checks=checks)
    y = jax.device_put(jnp.asarray(Y), a.data.sharding)
    assert_trees_close(jax.export.deserialize(export(a, y).serialize()).call(a, y), a @ y)
