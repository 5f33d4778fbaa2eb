"""What release 0.1.0 stored still opens."""

import pickle

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxops
from tests.support.matrices import make_example_csr

pytestmark = [
    pytest.mark.usefixtures("standard_promotion", "without_x64"),
    pytest.mark.filterwarnings("ignore::DeprecationWarning"),
]


@pytest.fixture
def generate():
    for name in ("equinox", "optax", "orbax.checkpoint"):
        pytest.importorskip(name, exc_type=ModuleNotFoundError)
    from tests.io.version1 import generate

    return generate


def assert_trees_equal(actual, expected):
    assert jax.tree.structure(actual) == jax.tree.structure(expected)
    jax.tree.map(lambda x, y: np.testing.assert_array_equal(x, y, strict=True), actual, expected)


@pytest.mark.parametrize("name", ["CSR.npz", "CSC.npz", "COO.npz", "COO.mtx"])
def test_file_opens(generate, name):
    loaded, expected = jaxops.load(generate.DIRECTORY / name), generate.make_matrix(name[:3])
    assert type(loaded) is type(expected)
    np.testing.assert_array_equal(loaded.todense(), expected.todense())


def test_pickle_opens(generate):
    loaded = pickle.loads((generate.DIRECTORY / "trees.pickle").read_bytes())
    weight = generate.make_matrix("CSR").with_static_pattern()
    factored = generate.optax.adafactor(0.1).init(weight)
    assert_trees_equal(loaded, generate.make_trees() | {"factored": factored})


def restore_with_orbax(generate, target):
    with generate.orbax.checkpoint.StandardCheckpointer() as checkpointer:
        return checkpointer.restore(generate.DIRECTORY / "orbax", target)


def restore_with_equinox(generate, target):
    return generate.equinox.tree_deserialise_leaves(generate.DIRECTORY / "trees.eqx", target)


@pytest.mark.parametrize("restore", [restore_with_orbax, restore_with_equinox])
def test_checkpoint_opens_through_the_upgrade_step(generate, restore):
    expected = generate.make_trees()
    template = jax.tree.map(jnp.zeros_like, expected)
    restored = jaxops.restore_version1(lambda target: restore(generate, target), template)
    assert_trees_equal(restored, expected)
    with pytest.raises((ValueError, RuntimeError)):
        restore(generate, template)


def test_upgrade_rejects_indices_that_were_corrupted_before_saving():
    def restore(target):
        indptr, indices, _ = target.rows
        target.rows = indptr, 1 - indices, None
        return target

    restored = jaxops.restore_version1(restore, make_example_csr())
    with pytest.raises(ValueError, match="index leaves were changed"):
        restored.to_scipy()
