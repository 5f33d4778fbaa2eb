"""After any function is mapped over its leaves, a matrix is intact or its next use fails."""

import contextlib
import pickle

import hypothesis
import hypothesis.strategies as st
import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxops
from jaxops.library import exclude
from tests.support.assertions import raises_invalid_index
from tests.support.matrices import LAYOUTS, make_example_csr, make_random_example

pytestmark = [
    pytest.mark.usefixtures("standard_promotion"),
    pytest.mark.filterwarnings("ignore::DeprecationWarning"),
]
MESSAGE = "index leaves were changed .* Update only the floating-point leaves"
SIZE = 200
X = np.random.default_rng(0).normal(size=(SIZE, 2)).astype("float32")


def make_matrix(layout, seed=0):
    rng = np.random.default_rng(seed)
    return 1 * make_random_example(rng, layout, (SIZE, SIZE), 600, dtype="float32").matrix


def average_leaves(a):
    return jax.tree.map(lambda p, q: (0.9 * p + 0.1 * q).astype(p.dtype), a, a)


@jax.jit
def multiply_both_ways(a):
    return a @ X, a.T @ X


OPERATIONS = {
    "A @ x": lambda a: a @ X,
    "x @ A": lambda a: X.T @ a,
    "gradient": lambda a: jax.grad(lambda data, x: (a.with_data(data) @ x).sum(), 1)(a.data, X),
    "max": lambda a: jaxops.spmm(a, X, reduce="max"),
    "sddmm": lambda a: jaxops.sddmm(a, X, X).data,
    "addmm": lambda a: jaxops.addmm(X, a, X),
    "softmax": lambda a: jaxops.softmax(a).data,
    "todense": lambda a: a.todense(),
    "scaled": lambda a: (2 * a) @ X,
    "tocoo": lambda a: a.tocoo() @ X,
    "tocsr": lambda a: a.tocsr() @ X,
    "with_capacity": lambda a: a.with_capacity(700) @ X,
    "pad": lambda a: a.pad((SIZE + 1, SIZE)) @ X,
}


@pytest.mark.parametrize("name", OPERATIONS)
@pytest.mark.parametrize("transform", [lambda f: f, jax.jit], ids=["eager", "jit"])
def test_every_operation_fails_after_a_moving_average(name, transform):
    a = average_leaves(make_matrix("CSC"))
    with raises_on_any_backend():
        jax.block_until_ready(transform(OPERATIONS[name])(a))


@contextlib.contextmanager
def raises_on_any_backend():
    """A host check raises `ValueError` on a GPU too."""
    errors = jaxops.debug.DeviceAssertionError, jax.errors.JaxRuntimeError, ValueError
    with pytest.raises(errors, match=MESSAGE):  # noqa: PT012
        yield
        jaxops.debug.check()


@pytest.mark.parametrize("layout", LAYOUTS)
def test_host_conversions_fail_after_a_moving_average(layout):
    a = average_leaves(make_matrix(layout))
    index_name = "row" if layout == "COO" else "indices"
    for use in (a.to_scipy, a.with_static_pattern, lambda: a.nnz, lambda: getattr(a, index_name)):
        with pytest.raises(ValueError, match=MESSAGE):
            use()
    assert repr(a).endswith("with invalid indices)")
    with pytest.raises(ValueError, match=MESSAGE):
        pickle.loads(pickle.dumps(a)).to_scipy()


def test_reference_and_shard_map_give_nan():
    a = average_leaves(make_matrix("CSR"))
    with exclude("CPU", "CUDA"):
        assert np.isnan(a @ X).all()
    mesh = jax.make_mesh((1,), ("x",))
    multiply = jax.shard_map(lambda a: a @ X, mesh=mesh, in_specs=jax.P(), out_specs=jax.P())
    assert np.isnan(jax.jit(multiply)(a)).all()
    with pytest.raises(jaxops.debug.DeviceAssertionError, match=MESSAGE):
        jaxops.debug.check()


def test_one_corrupt_matrix_fails_a_batch():
    a = make_matrix("COO")
    stack = jax.tree.map(lambda *leaves: jnp.stack(leaves), a, a, average_leaves(a))
    with raises_invalid_index(MESSAGE):
        jax.vmap(lambda a: a @ X)(stack).block_until_ready()


def test_matrix_built_in_a_branch_that_is_not_taken_is_no_false_alarm():
    def compute_loss(x, col):
        def multiply():
            return (jaxops.COO([2.0], [0], col, (1, 2)) @ x).sum()

        return jax.lax.cond(x[0] > 0, multiply, lambda: 0.0)

    x, col = np.array([[1.0, 1], [-1, 1]]), np.array([[1], [0]])
    assert jax.vmap(jax.grad(compute_loss))(x, col).tolist() == [[0, 2], [0, 0]]


def test_optimizer_step_on_every_leaf_fails():
    optax = pytest.importorskip("optax")
    a, optimizer = make_matrix("CSR"), optax.sgd(0.1)
    updates, _ = optimizer.update(a.with_data(0 * a.data), optimizer.init(a))
    with raises_invalid_index(MESSAGE):
        (optax.apply_updates(a, updates) @ X).block_until_ready()


@pytest.mark.parametrize("layout", [jaxops.CSR, jaxops.COO])
def test_integer_average_of_nearly_equal_patterns_fails(layout):
    source = make_matrix("CSR").to_scipy()
    a = layout.from_scipy(source)
    source.indices[301] = (source.indices[301] + 100) % SIZE
    average = jax.tree.map(
        lambda p, q: p + (0.1 * (q * 1.0 - p)).astype(p.dtype), a, layout.from_scipy(source)
    )
    with raises_invalid_index(MESSAGE):
        (average @ X).block_until_ready()


def test_cast_of_every_leaf_fails_while_tracing():
    a = jax.tree.map(lambda leaf: leaf.astype(jnp.bfloat16), make_matrix("CSR"))
    with pytest.raises(TypeError, match=MESSAGE):
        jax.eval_shape(lambda a: a @ X, a)


@pytest.mark.parametrize("layout", LAYOUTS)
def test_maps_that_keep_the_indices_keep_the_matrix(layout):
    a = make_matrix(layout)
    expected = a @ X
    functions = [
        np.asarray,
        lambda leaf: leaf + jnp.zeros_like(leaf),
        lambda leaf: jnp.stack([leaf, leaf])[1],
        lambda leaf: leaf.astype("int32") if leaf.dtype.kind == "i" else leaf,
        lambda leaf: jnp.copy(leaf) if leaf.size % 2 else leaf,
    ]
    for function in functions:
        np.testing.assert_array_equal(jax.tree.map(function, a) @ X, expected)
    # A square COO and its transpose have one structure, and share their mask and guard.
    coo = a.tocoo()
    np.testing.assert_array_equal(jax.tree.map(lambda p, q: q, coo, coo.T) @ X, coo.T @ X)


scalars = st.sampled_from([-1, 1, 2, 3, 7, 100, 150, 0.1, 0.5, 0.9, 0.999, 1e-8])
STEPS = [
    lambda xp, p, q, c: p + c,
    lambda xp, p, q, c: p * c,
    lambda xp, p, q, c: p / c * c,
    lambda xp, p, q, c: p // c,
    lambda xp, p, q, c: p % c,
    lambda xp, p, q, c: p - c * q,
    lambda xp, p, q, c: c * p + (1 - c) * q,
    lambda xp, p, q, c: p + (q - p) // 2,
    lambda xp, p, q, c: 2 * p - q,
    lambda xp, p, q, c: xp.maximum(p, q),
    lambda xp, p, q, c: xp.maximum(p, c),
    lambda xp, p, q, c: xp.clip(p, -abs(c), abs(c)),
    lambda xp, p, q, c: xp.where(abs(p) < c, 0, p),
    lambda xp, p, q, c: xp.round(p / 8) * 8,
    lambda xp, p, q, c: xp.sqrt(p * p),
    lambda xp, p, q, c: p.astype(jnp.bfloat16).astype("float32"),
    lambda xp, p, q, c: p[::-1],
]


@hypothesis.settings(max_examples=200)
@hypothesis.given(
    layout=st.sampled_from(LAYOUTS),
    steps=st.lists(st.tuples(st.sampled_from(STEPS), scalars), min_size=1, max_size=2),
    other_seed=st.integers(0, 1),
    selected_kinds=st.sampled_from(["fib", "fib", "i", "b"]),
)
@pytest.mark.parametrize("is_x64", [False, True])
def test_random_arithmetic_never_gives_a_finite_wrong_product(
    is_x64, layout, steps, other_seed, selected_kinds
):
    # NumPy does the arithmetic, in the float dtype that JAX would, so that nothing compiles.
    def apply_steps(leaf, other):
        if leaf.dtype.kind not in selected_kinds:
            return leaf
        p, q = (
            np.asarray(x).astype("int32" if x.dtype == bool else x.dtype) for x in (leaf, other)
        )
        for step, scalar in steps:
            if isinstance(scalar, float) and not is_x64:
                p, q = p.astype("float32"), q.astype("float32")
            p = step(np, p, q, scalar)
        return p.astype(leaf.dtype)

    with jax.enable_x64(is_x64), np.errstate(all="ignore"):
        a = make_matrix(layout)
        mapped = jax.tree.map(apply_steps, a, make_matrix(layout, other_seed))
        try:
            actual = jax.block_until_ready(multiply_both_ways(mapped))
            jaxops.debug.check()
        except (ValueError, RuntimeError) as error:
            assert "index leaves were changed" in str(error)  # noqa: PT017
            return
        # Arithmetic that is exact can also turn the pattern into the other matrix's.
        candidates = (make_matrix(layout, seed).with_data(mapped.data) for seed in (0, other_seed))
        assert any(
            np.array_equal(actual, multiply_both_ways(b), equal_nan=True) for b in candidates
        )


@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize("transform", [lambda f: f, jax.jit], ids=["eager", "jit"])
def test_one_replaced_leaf_fails(layout, transform):
    a, other = make_matrix(layout), make_matrix(layout, seed=1)

    @transform
    def replace_and_multiply(a, other, is_replaced):
        leaves, structure = jax.tree.flatten(a)
        pairs = zip(leaves, jax.tree.leaves(other), is_replaced, strict=True)
        return structure.unflatten(old if flag is None else new for old, new, flag in pairs) @ X

    paths = [path for path, _ in jax.tree.leaves_with_path(a)]
    for path in paths[1:]:
        is_replaced = [() if candidate == path else None for candidate in paths]
        if path[0].name == "guard":
            assert np.array_equal(replace_and_multiply(a, other, is_replaced), a @ X)
            continue
        with raises_invalid_index(MESSAGE):
            replace_and_multiply(a, other, is_replaced).block_until_ready()


def test_mask_replaced_by_equinox_fails():
    equinox = pytest.importorskip("equinox")
    identity = jaxops.COO([1.0, 1.0], [0, 1], [0, 1], (2, 2))
    a = equinox.tree_at(lambda a: a.mask, identity, jnp.array([True, False]))
    for b in (a, 2 * a):
        with raises_invalid_index(MESSAGE):
            (b @ jnp.ones(2)).block_until_ready()
    doubled = equinox.tree_at(lambda a: a.data, identity, 2 * identity.data)
    assert (doubled @ jnp.ones(2)).tolist() == [2, 2]


def test_leaves_of_another_shape_fail():
    a, larger = make_example_csr(), make_example_csr().pad((3, 2))
    with pytest.raises(TypeError, match=r"The shape \(2, 2\) has"):
        jax.tree.structure(a).unflatten(jax.tree.leaves(larger)) @ jnp.ones(2, "float32")


def test_key_paths_are_those_of_format_version_2():
    def list_keys(a):
        return " ".join(path[0].name for path, _ in jax.tree.leaves_with_path(a))

    a = make_example_csr()
    csr, csc = (f"{x}_indptr {x}_indices {x}_value_indices" for x in ("csr", "csc"))
    assert list_keys(a) == f"data indices indptr guard {csc}"
    assert list_keys(a.T) == f"data guard indices indptr {csr}"
    assert list_keys(a.tocoo()) == f"data row col mask {csr} {csc} guard"
    assert list_keys(a.with_static_pattern()) == "data_feac63c61cb669838e02ea5047e1be28"
    guard = jax.tree.leaves(a)[3].astype("int32")
    assert guard[np.array([0, 1, 2, 4])].tolist() == [0, 1, 1401181206, -92809319]


@pytest.mark.parametrize("layout", LAYOUTS)
def test_exported_function_is_serialized(layout):
    pytest.importorskip("flatbuffers")
    a, static = make_matrix(layout), make_matrix(layout, seed=1).with_static_pattern()
    function = jax.jit(lambda a, static: (a @ X, 2 * a, -static))
    checks = [*map(jax.export.DisabledSafetyCheck.custom_call, ["jaxops.spmm", "jaxops.schedule"])]
    exported = jax.export.export(function, disabled_checks=checks)(a, static)
    product, doubled, negated = jax.export.deserialize(exported.serialize()).call(a, static)
    np.testing.assert_array_equal(product, a @ X)
    np.testing.assert_array_equal(doubled @ X, (2 * a) @ X)
    np.testing.assert_array_equal(negated @ X, -static @ X)
