"""Invalid indices, shapes and values fail with their cause."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import scipy.sparse
from jax import P

import jaxops
from jaxops import COO, CSC, CSR
from jaxops.library import exclude
from tests.support.assertions import raises_invalid_index
from tests.support.matrices import (
    make_example_csr,
    make_random_example,
    replace_leaf_undetected,
    to_float32,
)

INVALID_PATTERNS = [
    (CSR, [0, 2], [0, 1, 2], r"indices\[1\] = 2 is outside \[0, 2\)"),
    (CSR, [-1, 0], [0, 1, 2], r"indices\[0\] = -1 is outside \[0, 2\)"),
    (CSC, [0, 2**32], [0, 1, 2], r"indices\[1\] = 4294967296 is outside \[0, 2\)"),
    (CSR, [0, 1], [0, 2, 1], r"indptr\[2\] = 1 is outside \[2, 3\)"),
    (CSR, [0, 1], [1, 1, 2], r"indptr\[0\] = 1 is outside \[0, 1\)"),
    (CSC, [0, 1], [0, 1, 3], r"indptr\[2\] = 3 is outside \[1, 3\)"),
    (CSR, [0, 1], [0, -(2**63), 2], r"indptr\[1\] = -9223372036854775808"),
    (COO, [0, 0], [0, 2], r"col\[1\] = 2 is outside \[0, 2\)"),
    (COO, [-1, 0], [0, 1], r"row\[0\] = -1 is outside \[0, 2\)"),
]
invalid_patterns = pytest.mark.parametrize(
    ("layout", "first", "second", "message"), INVALID_PATTERNS
)


def compute_all_operations(layout, data, first, second):
    a, x = layout(data, first, second, (2, 2)), jnp.outer(data, data)
    gradients = jax.grad(lambda data, x: (a.with_data(data) @ x).sum(), (0, 1))(data, x)
    products = a @ x, x @ a, jaxops.addmm(x, a, x), jaxops.sddmm(a, x, x).data
    derived = a.todense(), a.sum(), a.diagonal(), a.tocsr() @ x, a.tocoo() @ x
    return *products, *gradients, *derived


@invalid_patterns
def test_concrete_index_raises_at_once(layout, first, second, message):
    for convert in (list, np.array, jnp.array):
        with pytest.raises(ValueError, match=message):
            layout(to_float32([1, 1]), convert(first), convert(second), (2, 2))


@invalid_patterns
@pytest.mark.parametrize("result_index", [0, 1, 3, 5])
def test_traced_index_raises_the_same_message(layout, first, second, message, result_index):
    run = jax.jit(lambda *arrays: compute_all_operations(layout, *arrays)[result_index])
    with raises_invalid_index(message):
        run(to_float32([1, 1]), jnp.array(first), jnp.array(second)).block_until_ready()


@invalid_patterns
def test_reference_gives_nan(layout, first, second, message):
    with exclude("CPU", "CUDA"):
        results = jax.jit(compute_all_operations, static_argnums=0)(
            layout, to_float32([1, 1]), jnp.array(first), jnp.array(second)
        )
    assert [bool(np.isnan(result).all()) for result in results] == [True] * len(results)


@invalid_patterns
def test_one_invalid_shard_gives_nan_and_does_not_hang(layout, first, second, message):
    mesh = jax.make_mesh((2,), ("x",), devices=jax.devices("cpu")[:2])
    valid = ([0, 1], [0, 1]) if layout is COO else ([0, 1], [0, 1, 2])

    @jax.jit
    @jax.shard_map(mesh=mesh, in_specs=P("x"), out_specs=(P("x"), P()))
    def run(data, first, second):
        results = compute_all_operations(layout, data, first, second)
        return [result[None] for result in results], jax.lax.psum(results[0], "x")

    arrays = to_float32([1] * 4), jnp.array(valid[0] + first), jnp.array(valid[1] + second)
    results, total = run(*jax.device_put(arrays, jax.NamedSharding(mesh, P("x"))))
    assert np.isnan(total).all()
    for valid_shard, invalid_shard in map(np.asarray, results):
        assert np.isfinite(valid_shard).all()
        assert np.isnan(invalid_shard).all()
    with pytest.raises(jaxops.debug.DeviceAssertionError, match=message):
        jaxops.debug.check()


def test_repr_reports_invalid_indices():
    with exclude("CPU", "CUDA"):
        a = jax.jit(lambda col: COO([1.0], [0], col, (2, 2)))(jnp.array([7]))
    assert repr(a) == "COO(shape=(2, 2), dtype=float64, capacity=1, with invalid indices)"


@pytest.mark.cpu_kernels
def test_error_names_the_batch_element():
    run = jax.vmap(lambda col: COO(to_float32([1]), [0], col, (2, 2)) @ to_float32([1, 1]))
    with pytest.raises(jax.errors.JaxRuntimeError, match=r"col\[0\] = 5 .* (item|element) 1"):
        run(jnp.array([[0], [5]])).block_until_ready()


@pytest.mark.parametrize("layout", ["CSR", "COO"])
@pytest.mark.parametrize("width", [1, 24, 200])
@pytest.mark.cpu_kernels
def test_corrupt_compressed_indices_are_detected(layout, width):
    rng = np.random.default_rng(0)
    a = make_random_example(rng, layout, (300, 200), 20_000, 0, dtype="float32").matrix
    x, y = jnp.ones((200, width), "float32"), jnp.ones((300, width), "float32")

    @jax.jit
    def run(a):
        # A narrow sum may not read the derived index, which a maximum always reads.
        maxima = jaxops.spmm(a.T, y, reduce="max")
        return a @ x, a.T @ y, x.T @ a.T, y.T @ a, jaxops.sddmm(a, y, x).data, maxima

    for leaf in jax.tree.leaves((a._csr_index.arrays, a._csc_index.arrays)):
        for value in (-1, 2**31 - 1, -(2**31), 20_001):
            corrupt = np.array(leaf)
            corrupt[rng.integers(leaf.size)] = value
            corrupted = replace_leaf_undetected(a, leaf, corrupt)
            with pytest.raises(jax.errors.JaxRuntimeError, match=f"= {value} is outside"):
                jax.block_until_ready(run(corrupted))


@pytest.mark.parametrize("layout", [CSR, CSC, COO])
def test_more_entries_than_capacity(layout):
    dense = to_float32([[1, 2], [0, 3]])
    with pytest.raises(ValueError, match="3 entries do not fit the capacity 2"):
        layout.from_dense(dense, capacity=2)
    with raises_invalid_index("= 3 is outside .* within the capacity"):
        jax.jit(lambda x: layout.from_dense(x, capacity=2) @ x)(dense).block_until_ready()


@pytest.mark.usefixtures("without_x64")
def test_nothing_is_narrowed_without_x64():
    with pytest.raises(ValueError, match=r"col\[0\] = 4294967296"):
        COO([1.0], [0], np.array([2**32]), (2, 2))
    with pytest.raises(ValueError, match="does not fit int32"):
        COO([2**40], [0], [0], (2, 2))
    with pytest.raises(ValueError, match="does not fit int32"):
        CSR.from_dense(np.array([[2**32]]))
    with pytest.raises(ValueError, match="does not fit float32"):
        COO([1e300], [0], [0], (2, 2))
    with pytest.raises(ValueError, match="does not fit complex64"):
        COO([complex(np.inf, 1e300)], [0], [0], (2, 2))


@pytest.mark.parametrize(
    ("format", "field"), [("csr", "indices"), ("bsr", "indices"), ("coo", "row"), ("coo", "col")]
)
def test_corrupt_scipy_matrix(format, field):
    matrix = scipy.sparse.eye_array(2, format="csr").asformat(format)
    getattr(matrix, field)[-1] = 10**8
    for layout in (CSR, CSC, COO):
        with pytest.raises(ValueError, match=r"indices|index"):
            layout.from_scipy(matrix)


def stack_twice(a):
    return jax.tree.map(lambda leaf: jnp.stack([leaf, leaf]), a)


X = np.ones((2, 2), np.float32)


@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        (lambda a: a @ to_float32([1, 2, 3]), ValueError, r"A @ x: .* \(2, 2\), got float32\[3\]"),
        (lambda a: to_float32([[1, 2, 3]]) @ a, ValueError, r"x @ A: .* float32\[1,3\]"),
        (lambda a: a @ to_float32(1), ValueError, r"A @ x: .* float32\[\]"),
        (lambda a: a @ [1, 2], TypeError, "got list"),
        (lambda a: stack_twice(a) @ X, ValueError, "jax.vmap"),
        (lambda a: jax.tree.map(lambda x: x.astype("f"), a) @ X, TypeError, "with_data"),
        (lambda a: jaxops.spmm(X, X), TypeError, "jaxops.spmm: expected a jaxops matrix"),
        (lambda a: jaxops.spmm(a, X, reduce="prod"), ValueError, "'prod'"),
        (lambda a: jaxops.spmm(a, X, preferred_element_type=int), TypeError, "cannot hold"),
        (lambda a: jaxops.sddmm(a, X, X[:, :1]), ValueError, r"sddmm.* float32\[2,1\]"),
        (lambda a: jaxops.sddmm(a, X, X[0]), ValueError, "two vectors or two matrices"),
        (
            lambda a: jaxops.addmm(to_float32([1, 2, 3]), a, X),
            ValueError,
            r"expected c .* got float32\[3\]",
        ),
        (lambda a: jaxops.addmm(X, a, X, alpha=X), ValueError, "scalars"),
        (lambda a: a.with_data(to_float32([1])), ValueError, "length 3"),
        (lambda a: a.pad((1, 5)), ValueError, "cannot shrink"),
        (lambda a: a.sum(2), ValueError, "axis .* got 2"),
        (lambda a: a.scale(rows=to_float32([1])), ValueError, "rows must be a vector of length 2"),
        (lambda a: CSR([1], [0], [0, 1], (2, 2)), ValueError, "indptr .* length 3"),
        (lambda a: COO([1], [0.0], [0], (2, 2)), TypeError, "row must be of integer"),
        (lambda a: COO([1], [0], [0], (2, 2), mask=[1]), TypeError, "mask must be of bool"),
        (lambda a: COO(["a"], [0], [0], (2, 2)), TypeError, "data must be of number"),
        (lambda a: COO([], [], [], (2, -1)), ValueError, "each dimension"),
        (lambda a: COO([], [], [], (2, 2**31)), ValueError, "each dimension"),
        (lambda a: COO([], [], [], (2.0, 2)), TypeError, "two constant integers"),
        (lambda a: CSR.from_scipy(X), TypeError, "got ndarray"),
        (lambda a: CSR.from_dense(scipy.sparse.eye_array(2)), TypeError, "Use from_scipy"),
        (lambda a: CSR.from_dense([[None]]), TypeError, "expected numbers"),
        (lambda a: CSR.from_bcsr(a), TypeError, "expected a BCSR"),
        (lambda a: jax.jit(CSR.from_dense)(X), TypeError, "needs a capacity"),
        (
            lambda a: jaxops.sparse_tensor_dense_matmul([0], [1], (2, 2), X),
            ValueError,
            "nnz, 2",
        ),
    ],
)
def test_wrong_shapes_and_types_raise_at_trace_time(call, error, message):
    with pytest.raises(error, match=message):
        jax.eval_shape(call, make_example_csr())


@pytest.mark.usefixtures("without_x64")
def test_int64_index_beside_a_traced_mask_does_not_wrap():
    run = jax.jit(lambda mask: COO([1.0], [0], np.array([2**32]), (2, 2), mask) @ X)
    assert not run(np.array([False])).any()
    with raises_invalid_index(r"col\[0\] = 2147483647 is outside"):
        run(np.array([True])).block_until_ready()


@pytest.mark.usefixtures("without_x64")
def test_int64_operands_do_not_wrap():
    a, large = make_example_csr("int32"), np.array([2**32, 1])
    for call in (lambda: a @ large, lambda: large @ a, lambda: a.scale(rows=large)):
        with pytest.raises(ValueError, match="4294967296 does not fit int32"):
            call()


@pytest.mark.parametrize("layout", [CSR, CSC])
def test_padding_the_shape_keeps_an_index_invalid(layout):
    run = jax.jit(
        lambda i: layout(to_float32([1]), i, [0, 1, 1], (2, 2)).pad((3, 3)) @ to_float32([1, 1, 1])
    )
    with raises_invalid_index(r"indices\[0\] = 2 is outside \[0, 2\)"):
        run(np.array([2])).block_until_ready()


@pytest.mark.parametrize("dtype", ["int8", "uint16", "uint32", "int32"])
def test_poisoned_integers_survive_casts_and_sums(dtype):
    def compute_results(indices):
        a, x = CSR(np.ones(2, dtype), indices, [0, 1, 2], (2, 2)), np.ones(2, dtype)
        products = a @ x, jaxops.sddmm(a, x, x).data, jaxops.addmm(x, a, x)
        return *products, a.sum(), a.sum(1), a.todense(), a.diagonal(), a.scale(x).data

    with exclude("CPU", "CUDA"):
        for result in jax.jit(compute_results)(np.array([0, 2])):
            limits = np.iinfo(result.dtype)
            assert np.all(result == np.array(limits.min or limits.max, result.dtype))


@pytest.mark.usefixtures("without_x64", "standard_promotion")
@pytest.mark.parametrize("to_scalar", [np.int64, np.uint64, np.array])
@pytest.mark.parametrize(
    "function",
    [
        lambda a, x, scalar: (a * scalar).data,
        lambda a, x, scalar: (scalar * a).data,
        lambda a, x, scalar: (a / scalar).data,
        lambda a, x, scalar: jaxops.addmm(x, a, x, alpha=scalar),
        lambda a, x, scalar: jaxops.addmm(x, a, x, beta=scalar),
        lambda a, x, scalar: jaxops.attention(a, x, x, x, scale=scalar),
    ],
)
def test_numpy_scalar_does_not_wrap(function, to_scalar):
    a, x = make_example_csr(), to_float32([[1], [2]])
    np.testing.assert_array_equal(function(a, x, to_scalar(2)), function(a, x, 2))
    with pytest.raises(ValueError, match="4294967298 does not fit"):
        function(a, x, to_scalar(2**32 + 2))
