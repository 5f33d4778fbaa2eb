"""The methods and conversions of the formats."""

import copy
import functools
import pickle

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import scipy.sparse
from jax.experimental import checkify, sparse
from numpy.testing import assert_allclose, assert_array_equal

import jaxops
from jaxops import COO, CSC, CSR
from tests.support.assertions import assert_trees_close
from tests.support.devices import make_cpu_mesh
from tests.support.matrices import (
    LAYOUTS,
    make_example_csr,
    make_random_example,
    to_float32,
    to_full_precision,
)
from tests.support.programs import find_handler_calls

ROW_FACTORS, COLUMN_FACTORS = np.arange(1.0, 6), np.arange(2.0, 9)

# Each as a function of a sparse matrix and of a dense one.
METHODS = {
    "todense": (lambda a: a, lambda d: d),
    "T": (lambda a: a.T, lambda d: d.T),
    "tocsr": (lambda a: a.tocsr(), lambda d: d),
    "tocoo": (lambda a: a.tocoo(), lambda d: d),
    "neg": (lambda a: -a, lambda d: -d),
    "scalar": (lambda a: np.float64(2) * a * 3 / 4, lambda d: 1.5 * d),
    "pad": (lambda a: a.pad((6, 9)), lambda d: jnp.pad(d, ((0, 1), (0, 2)))),
    "sum": (lambda a: a.sum(), lambda d: d.sum()),
    "sum 0": (lambda a: a.sum(0), lambda d: d.sum(0)),
    "sum -1": (lambda a: a.sum(-1), lambda d: d.sum(-1)),
    "diagonal": (lambda a: a.T.diagonal(), lambda d: d.diagonal()),
    "scale": (
        lambda a: a.scale(ROW_FACTORS, COLUMN_FACTORS),
        lambda d: d * np.outer(ROW_FACTORS, COLUMN_FACTORS),
    ),
    "scale rows": (lambda a: a.scale(rows=ROW_FACTORS), lambda d: d * ROW_FACTORS[:, None]),
}


@pytest.fixture(params=LAYOUTS)
def example(request):
    return make_random_example(np.random.default_rng(0), request.param)


@pytest.mark.parametrize("name", METHODS)
def test_method_and_its_gradient_match_dense(example, name):
    method, dense_method = METHODS[name]

    def run(data):
        result = method(example.matrix.with_data(data))
        return result.todense() if isinstance(result, jaxops.SparseMatrix) else result

    def compute_with_gradient(function):
        loss = lambda data: jnp.sin(function(data)).sum()  # noqa: E731
        return jax.jit(lambda data: (function(data), jax.grad(loss)(data)))(example.matrix.data)

    expected = compute_with_gradient(lambda data: dense_method(example.to_dense(data)))
    assert_trees_close(compute_with_gradient(run), expected)


def test_padding_does_not_reach_the_gradient_of_a_factor(example):
    a, dense = example.matrix, example.to_dense()
    assert_allclose(jax.grad(lambda s: (s * a).sum())(2.0), dense.sum())
    assert_allclose(jax.grad(lambda rows: a.scale(rows).sum())(ROW_FACTORS), dense.sum(1))


def test_counts(example):
    a = example.matrix
    assert (a.shape, a.dtype, a.capacity, a.nnz) == ((5, 7), np.float64, 17, 14)
    assert type(a.nnz) is int
    assert jax.jit(lambda a: a.nnz)(a) == 14
    name = type(a).__name__
    assert repr(a) == f"{name}(shape=(5, 7), dtype=float64, nnz=14, padding=3)"


def test_transpose_shares_every_array(example):
    a = example.matrix
    assert type(a.T) is {CSR: CSC, CSC: CSR, COO: COO}[type(a)]
    assert {id(x) for x in jax.tree.leaves(a.T)} == {id(x) for x in jax.tree.leaves(a)}


def test_tocoo_keeps_the_slots(example):
    coo = example.matrix.tocoo()
    assert_array_equal(coo.mask, example.entry_mask)
    assert_array_equal(coo.data, example.matrix.data)
    assert_array_equal(coo.row[example.entry_mask], example.row)
    assert_array_equal(coo.col[example.entry_mask], example.col)


def test_tocsr_is_stable_and_keeps_duplicates():
    csr = COO(to_float32([1, 2, 3, 4]), [1, 0, 1, 1], [1, 0, 0, 1], (2, 2)).tocsr()
    arrays = [x.tolist() for x in (csr.data, csr.indices, csr.indptr)]
    assert arrays == [[2, 1, 3, 4], [0, 1, 0, 1], [0, 1, 4]]


def test_astype_and_conj():
    a = make_example_csr().astype("complex64") * 1j
    assert_array_equal(a.conj().data, np.complex64([-1j, -2j, -3j]), strict=True)
    assert_array_equal(a.T.data, a.data)


@pytest.mark.parametrize("layout", [CSR, CSC, COO])
@pytest.mark.parametrize("dtype", ["bool", "int8", "uint32", "bfloat16", "complex64"])
def test_every_conversion_keeps_other_dtypes(layout, dtype):
    dense = jnp.array([[1, 2], [0, 3]]).astype(dtype)
    a = layout.from_dense(dense, capacity=5)
    for actual in (a.todense(), a.tocsr().todense(), COO.from_bcoo(a.tocoo().to_bcoo()).todense()):
        assert_array_equal(actual, dense, strict=True)
    assert_array_equal(a.diagonal(), dense.diagonal(), strict=True)
    assert_array_equal(a.sum(0), dense.sum(0), strict=True)
    assert_array_equal(a.to_scipy().toarray(), to_full_precision(dense))


def test_scipy_round_trip(example):
    exported = example.matrix.to_scipy()
    assert exported.format == type(example.matrix).__name__.lower()
    assert exported.nnz == 14
    for layout in (CSR, CSC, COO):
        assert_allclose(layout.from_scipy(exported).todense(), example.to_dense())


@pytest.mark.parametrize("format", ["bsr", "coo", "csc", "csr", "dia", "dok", "lil"])
def test_from_any_scipy_format(format):
    matrix = scipy.sparse.csr_matrix([[1.0, 2], [0, 3]]).asformat(format)
    for layout in (CSR, COO):
        assert_array_equal(layout.from_scipy(matrix).todense(), [[1, 2], [0, 3]])


def test_later_writes_to_numpy_do_not_reach_the_matrix():
    data, indices = np.ones(2**12, np.float32), np.zeros(2**12, np.int32)
    a = CSR(data, indices, [0, 2**12], (1, 2))
    data[:], indices[:] = 5, 1
    assert_array_equal(a.todense(), [[2**12, 0]])


def test_jax_sparse_round_trip(example):
    a, dense = example.matrix, example.to_dense()
    bcoo, bcsr = a.tocoo().to_bcoo(), a.tocsr().to_bcsr()
    for converted in (bcoo, bcsr, COO.from_bcoo(bcoo), jax.jit(CSR.from_bcsr)(bcsr)):
        assert_allclose(converted.todense(), dense)
    assert COO.from_bcoo(bcoo).nnz == CSR.from_bcsr(bcsr).nnz == 14


def test_jax_padding_becomes_padding():
    dense = to_float32([[1, 2], [0, 3]])
    coo = COO.from_bcoo(sparse.BCOO.fromdense(dense, nse=6))
    csr = CSR.from_bcsr(sparse.BCSR.fromdense(dense, nse=6))
    for a in (coo, csr):
        assert (a.capacity, a.nnz) == (6, 3)
        assert_array_equal(a.todense(), dense)


@pytest.mark.parametrize("layout", [CSR, CSC, COO])
def test_from_dense_under_jit_is_differentiable(layout):
    def loss(dense):
        return (layout.from_dense(dense, capacity=4) @ to_float32([5, 7])).sum()

    assert_array_equal(jax.jit(jax.grad(loss))(to_float32([[1, 2], [0, 3]])), [[5, 7], [0, 7]])


@pytest.mark.parametrize("layout", [CSR, CSC, COO])
@pytest.mark.parametrize("shape", [(5, 7), (0, 3), (3, 0)])
def test_from_dense_is_the_same_eagerly_and_stays_on_its_device(layout, shape):
    values = np.random.default_rng(0).choice([0, 0, -0.0, 2, np.nan], shape)
    dense = jax.device_put(values, jax.devices("cpu")[1])
    build = functools.partial(layout.from_dense, capacity=dense.size + 2)
    built = build(dense)
    jax.tree.map(functools.partial(assert_array_equal, strict=True), built, jax.jit(build)(dense))
    assert all(leaf.device == dense.device for leaf in jax.tree.leaves(built) if dense.size)


def test_constant_pattern_is_converted_outside_the_trace():
    a = CSR.from_dense(np.eye(2))
    assert "sddmm" not in str(jax.make_jaxpr(lambda data: a.with_data(data).tocoo())(a.data))


@pytest.mark.cpu_kernels
def test_unused_index_of_a_traced_pattern_is_not_built():
    def multiply(layout, *indices):
        return layout(to_float32([1, 2]), *indices, (2, 2)) @ to_float32([1, 2])

    indices = np.array([0, 1])
    assert find_handler_calls(functools.partial(multiply, CSR), indices, np.arange(3)) == ["spmm"]
    calls = find_handler_calls(functools.partial(multiply, COO), indices, indices)
    assert sorted(calls) == ["compress", "spmm"]


@pytest.mark.parametrize("has_mesh", [False, True])
def test_constant_pattern_is_built_under_a_named_vmap(has_mesh):
    def multiply(data):
        return CSR(data, [0, 1, 1], [0, 2, 3], (2, 2)) @ np.ones(2)

    mesh = make_cpu_mesh((2,), jax.sharding.AxisType.Explicit)
    with jax.set_mesh(mesh if has_mesh else None):
        assert jax.vmap(multiply, axis_name="batch")(np.ones((2, 3))).tolist() == [[2, 1]] * 2


@pytest.mark.parametrize("transform", [lambda f: f, jax.jit], ids=["eager", "jit"])
def test_matrix_on_a_mesh_multiplies_sharded_columns(transform):
    def multiply(a, x):
        return a @ x, jaxops.addmm(x, a, x), jaxops.spmm(a, x, reduce="max")

    with jax.set_mesh(make_cpu_mesh((2,), jax.sharding.AxisType.Explicit)):
        x = jax.device_put(np.ones((2, 2), "float32"), jax.P(None, "x"))
        results = transform(multiply)(make_example_csr(), x)
    assert [np.asarray(x)[:, 0].tolist() for x in results] == [[3, 3], [4, 4], [2, 3]]


def test_constant_pattern_is_built_once_outside_the_trace():
    def multiply(data):
        return COO(data, [0, 1], [1, 0], (2, 2)) @ data

    assert find_handler_calls(multiply, to_float32([1, 2])) == ["spmm"]


@pytest.mark.parametrize(
    "clone", [copy.copy, copy.deepcopy, lambda a: pickle.loads(pickle.dumps(a))]
)
def test_copies_are_equal(example, clone):
    assert jax.tree.structure(clone(example.matrix)) == jax.tree.structure(example.matrix)
    jax.tree.map(assert_array_equal, clone(example.matrix), example.matrix)


def test_pickle_holds_public_names_and_no_derived_leaves(example):
    stored = pickle.dumps(example.matrix)
    assert b"jaxops." not in stored
    assert b"value_indices" not in stored


@pytest.mark.parametrize(("dtype", "size"), [("uint8", 300), ("int16", 70_000)])
def test_jax_matrix_with_indices_narrower_than_its_shape(dtype, size):
    data, col = jnp.array([5.0]), jnp.array([100], dtype)
    bcoo = sparse.BCOO((data, jnp.stack([col * 0, col], 1)), shape=(1, size))
    bcsr = sparse.BCSR((data, col, jnp.array([0, 1], dtype)), shape=(1, size))
    for a in (jaxops.COO.from_bcoo(bcoo), jaxops.CSR.from_bcsr(bcsr)):
        assert a.todense()[0, 100] == 5


def test_infinite_part_of_a_complex_value_stays_apart():
    a = jaxops.COO([complex(np.inf, 1)], [0], [0], (1, 1))
    for result in (a.sum(), a.sum(0), a.diagonal()):
        assert result.item() == complex(np.inf, 1)


def test_padding_trips_no_index_check():
    a = jaxops.COO([1.0, 2.0], [1, 9], [0, 9], (2, 1), [True, False])
    error, dense = checkify.checkify(lambda a: a.todense(), checkify.index_checks)(a)
    assert (error.get(), dense.tolist()) == (None, [[0], [1]])


@pytest.mark.parametrize("layout", [CSR, COO])
def test_matrix_from_the_host_lies_on_the_whole_mesh(layout):
    devices = jax.devices("cpu")[:2]
    with jax.set_mesh(jax.make_mesh((2,), ("x",), devices=devices)):
        built = layout.from_scipy(scipy.sparse.eye_array(4)), layout.from_dense(np.eye(4))
    assert all(leaf.devices() == {*devices} for leaf in jax.tree.leaves(built))


@pytest.mark.parametrize("layout", [CSR, CSC, COO])
def test_from_dense_of_a_sharded_array_needs_no_mesh(layout):
    mesh = jax.make_mesh((2,), ("x",), devices=jax.devices("cpu")[:2])
    dense = jax.device_put(to_float32([[1, 2], [0, 3]]), jax.NamedSharding(mesh, jax.P("x")))
    assert_array_equal(layout.from_dense(dense).to_scipy().toarray(), dense)


def test_tocoo_of_a_sharded_stack_needs_no_mesh_and_no_transfer():
    mesh = jax.make_mesh((2,), ("x",), devices=jax.devices("cpu")[:2])
    a = CSR.from_dense(np.eye(3))
    stack = jax.tree.map(lambda x: jnp.stack([x, x]), a)
    stack = jax.device_put(stack, jax.NamedSharding(mesh, jax.P("x")))
    with jax.transfer_guard("disallow"):
        converted, single = jax.vmap(CSR.tocoo)(stack), a.tocoo()
    assert converted.row.tolist() == [single.row.tolist()] * 2 == [[0, 1, 2]] * 2


@pytest.mark.parametrize("layout", ["CSR", "COO"])
def test_values_sharded_over_an_explicit_mesh(layout):
    mesh = jax.make_mesh((2,), ("x",), devices=jax.devices("cpu")[:2])
    dense = np.array([[1.0, 2.0], [3.0, 4.0]])
    with jax.set_mesh(mesh):
        a = getattr(jaxops, layout).from_dense(jax.device_put(dense, jax.P("x")))
        a = a.with_data(jax.device_put(a.data, jax.P("x")))
        assert jaxops.hstack([a.with_diagonal(0), a]).sum().item() == 15
        same = [a, (2 * a) / 2, a.T.tocsr().T, a.scale(np.ones(2)), a.tocoo().to_bcoo()]
        assert [b.todense().tolist() for b in same[:-1]] == [dense.tolist()] * 4
        assert same[-1].data.tolist() == [1, 2, 3, 4]
        assert (a.diagonal().tolist(), a.sum().item()) == ([1, 4], 10)
