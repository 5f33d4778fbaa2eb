"""A matrix's values as parameters, with the real libraries."""

import pickle

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxops
from tests.support.devices import make_cpu_mesh
from tests.support.matrices import LAYOUTS, make_example_csr, make_random_example, to_float32

pytestmark = [
    pytest.mark.usefixtures("standard_promotion", "without_x64"),
    pytest.mark.filterwarnings("ignore::DeprecationWarning"),
]
X = np.random.default_rng(0).normal(size=(70, 4)).astype("float32")


@pytest.fixture
def optax():
    return pytest.importorskip("optax")


def make_matrix(layout="COO", seed=0):
    a = make_random_example(np.random.default_rng(seed), layout, (60, 70), 300, dtype="f").matrix
    return 1 * a  # Clears the padding's NaN, which would hide a comparison.


def compute_loss(a):
    return jnp.mean((a @ X - 1) ** 2)


def train(optax, optimizer, compute_loss, parameters, state, steps):
    @jax.jit
    def step(parameters, state):
        updates, state = optimizer.update(jax.grad(compute_loss)(parameters), state, parameters)
        return optax.apply_updates(parameters, updates), state

    for _ in range(steps):
        parameters, state = step(parameters, state)
    return parameters, state


def test_one_step_on_the_matrix_itself(optax):
    a = make_example_csr().with_static_pattern()
    for optimizer in (optax.adamw(0.1, weight_decay=0.5), optax.sgd(0.1)):
        trained, _ = train(
            optax, optimizer, lambda a: (a @ to_float32([1, 2])).sum(), a, optimizer.init(a), 1
        )
        assert (trained.indices.tolist(), trained.indptr.tolist()) == ([0, 1, 1], [0, 2, 3])
    np.testing.assert_allclose(trained.data, [0.9, 1.8, 2.8])


@pytest.mark.parametrize("layout", LAYOUTS)
def test_static_pattern_has_one_leaf_and_compares_by_content(layout):
    a, same, other = (make_matrix(layout, seed).with_static_pattern() for seed in (0, 0, 1))
    assert jax.tree.leaves(a) == [a.data]
    assert jax.tree.structure(a) == jax.tree.structure(-same) != jax.tree.structure(other)
    assert jax.tree.structure(pickle.loads(pickle.dumps(a))) == jax.tree.structure(a)
    assert repr(a).endswith("nnz=300, padding=3, static pattern)")
    plain = make_matrix(layout)
    expected = jax.grad(lambda data: compute_loss(plain.with_data(data)))(plain.data)
    np.testing.assert_array_equal(jax.grad(compute_loss)(a).data, expected)
    for derive in (lambda a: a.T, lambda a: a.pad((61, 70)), lambda a: a.tocsr(), jaxops.softmax):
        np.testing.assert_array_equal(derive(a).todense(), derive(plain).todense())


def test_traced_pattern_is_rejected_by_grad_optimizers_and_with_static_pattern(optax):
    a = make_matrix()
    with pytest.raises(TypeError, match="allow_int"):
        jax.grad(compute_loss)(a)
    optimizer = optax.adamw(0.1)
    with pytest.raises(TypeError, match=r"float0|not supported"):
        optimizer.update(jax.grad(compute_loss, allow_int=True)(a), optimizer.init(a), a)
    with pytest.raises(TypeError, match="outside jit"):
        jax.jit(lambda a: a.with_static_pattern())(a)


def train_with_optax(optax):
    a, optimizer = make_matrix(), optax.adamw(0.05)
    return train(
        optax, optimizer, lambda x: compute_loss(a.with_data(x)), a.data, optimizer.init(a.data), 3
    )[0]


def test_flax_nnx(optax):
    nnx = pytest.importorskip("flax.nnx")

    class Layer(nnx.Module):
        def __init__(self, a):
            self.pattern = nnx.data(a)
            self.values = nnx.Param(a.data)

    @nnx.jit
    def step(layer, optimizer):
        optimizer.update(
            layer, nnx.grad(lambda m: compute_loss(m.pattern.with_data(m.values[...])))(layer)
        )

    layer = Layer(make_matrix())
    optimizer = nnx.Optimizer(layer, optax.adamw(0.05), wrt=nnx.Param)
    for _ in range(3):
        step(layer, optimizer)
    np.testing.assert_allclose(layer.values[...], train_with_optax(optax), 1e-5)
    jax.tree.map(np.testing.assert_array_equal, layer.pattern, make_matrix())


def test_equinox(optax):
    equinox = pytest.importorskip("equinox")

    class Layer(equinox.Module):
        weight: jaxops.COO

    @equinox.filter_jit
    def step(layer, state):
        gradients = equinox.filter_grad(lambda layer: compute_loss(layer.weight))(layer)
        updates, state = optimizer.update(
            gradients, state, equinox.filter(layer, equinox.is_inexact_array)
        )
        return equinox.apply_updates(layer, updates), state

    layer, optimizer = Layer(make_matrix()), optax.adamw(0.05)
    state = optimizer.init(equinox.filter(layer, equinox.is_inexact_array))
    for _ in range(3):
        layer, state = step(layer, state)
    np.testing.assert_allclose(layer.weight.data, train_with_optax(optax), 1e-5)
    jax.tree.map(
        np.testing.assert_array_equal, layer.weight.with_data(make_matrix().data), make_matrix()
    )


@pytest.mark.cpu_kernels
def test_static_pattern_belongs_to_no_device_mesh_or_other_matrix():
    first, second = jax.devices("cpu")[:2]
    source = jax.device_put(make_example_csr(), first)
    a = jax.device_put(source.with_static_pattern(), second)
    for leaf in jax.tree.leaves(source)[1:]:
        leaf.delete()
    assert (a.T @ to_float32([1, 1])).tolist() == [1, 5]

    with jax.set_mesh(make_cpu_mesh((2,), jax.sharding.AxisType.Explicit)):
        a = make_example_csr().with_static_pattern()
        product = jax.shard_map(lambda a: a @ np.ones(2, "f"), in_specs=jax.P(), out_specs=jax.P())
        assert jax.jit(jax.grad(lambda a: product(a).sum()))(a).data.tolist() == [1, 1, 1]
