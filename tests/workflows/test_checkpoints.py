"""Whole models are saved and restored by the real libraries."""

import pickle
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxops
from tests.support.matrices import LAYOUTS, make_example_csr
from tests.support.programs import run_python

pytestmark = [
    pytest.mark.usefixtures("standard_promotion", "without_x64"),
    pytest.mark.filterwarnings("ignore::DeprecationWarning"),
]


@pytest.fixture
def resume():
    for name in ("equinox", "flax", "optax", "orbax.checkpoint"):
        pytest.importorskip(name, exc_type=ModuleNotFoundError)
    from tests.workflows import resume

    return resume


def assert_trees_equal(actual, expected):
    assert jax.tree.structure(actual) == jax.tree.structure(expected)
    jax.tree.map(lambda x, y: np.testing.assert_array_equal(x, y, strict=True), actual, expected)


def test_training_continues_bit_for_bit_in_a_new_process(resume, tmp_path):
    expected = {}
    for job_type in resume.JOBS:
        job = job_type(seed=0)
        job.train()
        job.save(tmp_path / job_type.__name__)
        expected[job_type.__name__] = job.train()

    root = Path(__file__).parents[2]
    process = run_python("-m", "tests.workflows.resume", tmp_path, cwd=root)
    assert process.returncode == 0, process.stderr
    for name, leaves in expected.items():
        with np.load(tmp_path / f"{name}.npz") as archive:
            assert_trees_equal([*archive.values()], leaves)


@pytest.mark.parametrize("name", ["adam", "adafactor", "lbfgs", "novograd"])
def test_optimizer_state_is_pickled(resume, name):
    a, optimizer = make_example_csr(), getattr(resume.optax, name)(1e-3)
    filtered = resume.equinox.filter(a, resume.equinox.is_inexact_array)
    for parameters in (filtered, a.with_static_pattern(), a):
        state = optimizer.init(parameters)
        assert_trees_equal(pickle.loads(pickle.dumps(state)), state)


@pytest.mark.parametrize("layout", LAYOUTS)
def test_partitions_and_stacks_are_pickled(resume, layout):
    a = getattr(jaxops, layout).from_dense(make_example_csr().todense())
    halves = resume.equinox.partition(a, resume.equinox.is_inexact_array)
    assert_trees_equal(resume.equinox.combine(*pickle.loads(pickle.dumps(halves))), a)
    stack = jax.tree.map(lambda *leaves: jnp.stack(leaves), a, 2 * a)
    assert_trees_equal(pickle.loads(pickle.dumps(stack)), stack)


def make_templates():
    """Matrices whose leaves all have three elements, so that no shape tells them apart."""
    dense = np.array([[1, 0], [2, 3]], "float32")
    plain = [getattr(jaxops, layout).from_dense(dense) for layout in LAYOUTS]
    return plain, [a.with_static_pattern() for a in plain]


@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize("is_static", [False, True])
def test_orbax_restores_the_saved_matrix_or_raises(resume, tmp_path, layout, is_static):
    a = getattr(jaxops, layout).from_dense(make_example_csr().todense())
    a = a.with_static_pattern() if is_static else a
    resume.save_with_orbax(tmp_path / "model", {"weight": a})
    plain, static = make_templates()
    for template in [*plain, *static, 0 * a]:
        if jax.tree.structure(template) == jax.tree.structure(a):
            assert_trees_equal(
                resume.restore_with_orbax(tmp_path / "model", {"weight": template})["weight"], a
            )
            continue
        with pytest.raises(ValueError, match="do not match"):
            resume.restore_with_orbax(tmp_path / "model", {"weight": template})


@pytest.mark.parametrize("layout", LAYOUTS)
def test_equinox_restores_the_saved_matrix_or_raises(resume, tmp_path, layout):
    a, path = (
        getattr(jaxops, layout).from_dense(make_example_csr().todense()),
        tmp_path / "model.eqx",
    )
    resume.equinox.tree_serialise_leaves(path, a)
    for template in make_templates()[0]:
        if type(template) is type(a):
            assert_trees_equal(resume.equinox.tree_deserialise_leaves(path, template), a)
            continue
        with pytest.raises(RuntimeError):
            resume.equinox.tree_deserialise_leaves(path, template)


def test_flax_restores_into_an_abstract_module(resume, tmp_path):
    nnx, layer = resume.nnx, resume.FlaxLayer(resume.make_matrix(0, 0))
    nnx.update(layer, nnx.state(layer))
    resume.save_with_orbax(tmp_path / "model", nnx.state(layer))
    graph, abstract = nnx.split(nnx.eval_shape(lambda: resume.FlaxLayer(resume.make_matrix(1, 1))))
    restored = nnx.merge(graph, resume.restore_with_orbax(tmp_path / "model", abstract))
    assert_trees_equal(restored.get_weight(), layer.get_weight())
