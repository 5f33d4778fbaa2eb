"""What the three primitives promise: patterns, capacities, dtypes, memory and errors."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import scipy.sparse
from numpy.testing import assert_allclose, assert_array_equal

import jaxops
from jaxops import COO, CSR
from jaxops._src import backends
from jaxops._src.ops.slots import sum_slots_op
from jaxops.library import exclude
from tests.support.assertions import raises_invalid_index
from tests.support.devices import is_on_cuda, make_cpu_mesh
from tests.support.matrices import LAYOUTS, make_example_csr, make_random_example, to_float32
from tests.support.programs import find_handler_calls

pytestmark = pytest.mark.usefixtures("standard_promotion")


def assert_same_csr(actual, expected):
    expected = expected.tocsr()
    expected.sum_duplicates()
    assert_array_equal(actual.indptr, expected.indptr)
    assert_array_equal(actual.indices, expected.indices)
    assert_allclose(actual.data, expected.data, atol=1e-11)


@pytest.mark.parametrize(("layout", "index_dtype"), [("CSR", "int32"), ("COO", "int64")])
def test_large_skewed_operands(layout, index_dtype):
    rng = np.random.default_rng(0)
    a, b = (
        make_random_example(rng, layout, (3000, 300_000), 40_000, index_dtype=dtype)
        for dtype in (index_dtype, "int32")
    )
    left, right = a.to_exact_scipy().tocsr(), b.to_exact_scipy().tocsr()
    assert_same_csr(a.matrix + b.matrix, left + right)
    assert_same_csr(a.matrix.sum_duplicates() - b.matrix.sum_duplicates(), left - right)
    assert_same_csr(a.matrix @ b.matrix.T, left @ right.T)
    rows = rng.integers(-3000, 3000, 5000)
    assert_same_csr(a.matrix[rows].tocsr().sum_duplicates(), left[rows])


def test_reference_product_takes_several_blocks():
    a = scipy.sparse.random_array((20, 40), density=0.6, rng=0, format="csr")
    with exclude("CPU", "CUDA"):
        product = jax.jit(lambda a: jaxops.spgemm(a, a.T, capacity=400))(CSR.from_scipy(a))
    assert_same_csr(product, a @ a.T)


def test_sum_with_the_transpose():
    assert ((make_example_csr() + make_example_csr().T) @ to_float32([1, 10])).tolist() == [22, 62]


def test_concrete_pattern_has_no_padding_and_costs_nothing_at_run_time():
    a = make_random_example(np.random.default_rng(0), "COO").matrix

    def compute(data):
        b = a.with_data(data)
        result = ((b + 2 * b.tocsr())[1:] @ b.T * b[1:, :5]).sum_duplicates()
        assert result.capacity == result.nnz
        return result.data

    assert set(find_handler_calls(compute, a.data)) == {
        "gather_slots",
        "spgemm_values",
        "sum_slots",
    }


def test_traced_patterns_get_their_bounds():
    a, b = make_example_csr(), make_example_csr().with_capacity(5)
    results = jax.eval_shape(lambda a, b: (a + b, a * b, a + 2 * a, a[1:], abs(b)), a, b)
    assert [result.capacity for result in results] == [8, 3, 3, 3, 5]
    assert jax.eval_shape(lambda rows: a[rows], np.zeros(4, int)).capacity == 8


@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize("transform", [lambda f: f, jax.jit], ids=["eager", "jit"])
def test_assembly(layout, transform):
    example = make_random_example(np.random.default_rng(0), layout)
    merge = transform(lambda a: a.sum_duplicates(capacity=20, return_inverse=True))
    merged, inverse = merge(example.matrix)
    assert (type(merged), merged.capacity) == (type(example.matrix), 20)
    assert_array_equal(merged.row[inverse[example.entry_mask]], example.row)
    assert_array_equal(merged.col[inverse[example.entry_mask]], example.col)
    assert_array_equal(inverse[~example.entry_mask], 20)
    assert_allclose(
        merged.assemble(3 * example.matrix.data, inverse).todense(), 3 * example.to_dense()
    )


@pytest.mark.parametrize("slot", [-1, 4, 2**40])
def test_assembly_with_an_invalid_inverse(slot):
    a, inverse = make_example_csr(), np.array([0, slot])
    with pytest.raises(ValueError, match=rf"inverse\[1\] = {slot} is outside"):
        a.assemble(to_float32([1, 1]), inverse)
    with raises_invalid_index("is outside"):
        jax.jit(a.assemble)(to_float32([1, 1]), inverse).data.block_until_ready()


def test_sorting_and_canonical_flags():
    a = CSR(to_float32([1, 2, 3, 4]), [1, 0, 1, 0], [0, 3, 4], (2, 2))
    flags = [
        (b.has_sorted_indices, b.has_canonical_format)
        for b in (a, a.sort_indices(), a.sum_duplicates(), a.T.sort_indices())
    ]
    assert flags == [(False, False), (True, False), (True, True), (True, False)]
    assert a.sort_indices().data.tolist() == [2, 1, 3, 4]


def test_with_mask_keeps_the_slots_of_a_coo():
    a = COO(to_float32([1, 2, 3]), [1, 0, 1], [0, 0, 1], (2, 2)).with_mask([True, False, True])
    assert (a.data.tolist(), a.mask.tolist(), a.nnz) == ([1, 2, 3], [True, False, True], 2)


def test_absent_entry_hides_nan_in_an_elementwise_product():
    a = CSR.from_dense(to_float32([[np.nan, 2]]))
    b = CSR.from_dense(to_float32([[0, 3]]))
    assert (a * b).todense().tolist() == [[0, 6]]
    assert jax.grad(lambda data: (a * b.with_data(data)).sum())(b.data).tolist() == [2]


@pytest.mark.parametrize("dtype", ["bool", "int8", "int64", "bfloat16", "complex64"])
def test_other_dtypes(dtype):
    dense = jnp.array([[1, 2], [0, 3]]).astype(dtype)
    a = CSR.from_dense(dense)
    for actual, expected in [
        (a + a.T, dense + dense.T),
        (a @ a, dense @ dense),
        (a[::-1], dense[::-1]),
    ]:
        assert_array_equal(actual.todense(), expected, strict=True)


def test_unsigned_matrix_is_promoted_before_it_is_negated():
    a, dense = make_example_csr("uint8"), np.ones((2, 2), "float32")
    assert (
        (dense - a).tolist() == (CSR.from_dense(dense) - a).todense().tolist() == [[0, -1], [1, -2]]
    )


@pytest.mark.parametrize(
    "call", [lambda a: a * 300, lambda a: a.maximum(-1), lambda a: a.with_diagonal(256)]
)
def test_python_integer_does_not_wrap(call):
    with pytest.raises(OverflowError, match="does not fit the matrix's uint8"):
        call(make_example_csr("uint8"))


@pytest.mark.usefixtures("without_x64")
def test_numpy_float_does_not_overflow():
    with pytest.raises(ValueError, match="does not fit float32"):
        make_example_csr() * np.float64(1e300)


def test_with_mask_can_be_a_loop_carry():
    def prune(a, threshold):
        return a.with_mask(a.data > threshold), None

    a = CSR(to_float32([1, 2, 3]), np.int64([0, 1, 1]), [0, 2, 3], (2, 2))
    assert jax.lax.scan(prune, a, to_float32([1, 2]))[0].todense().tolist() == [[0, 0], [0, 3]]


def test_broadcast_row_is_not_repeated():
    a, row = jaxops.eye_array(20_000), CSR.from_dense(np.ones((1, 20_000)))
    memory = jax.jit(lambda a, row: a * row).lower(a, row).compile().memory_analysis()
    assert memory.temp_size_in_bytes < 20 * a.data.nbytes


def test_data_of_another_length_is_rejected():
    leaves, structure = jax.tree.flatten(make_example_csr())
    with pytest.raises(ValueError, match="expected data of length 3"):
        structure.unflatten([to_float32([5, 6]), *leaves[1:]])[::-1]


def test_overflow_of_no_slots_is_not_dropped():
    with exclude("CPU", "CUDA"):
        dense = jax.jit(lambda a: jaxops.spgemm(a, a, capacity=0).todense())(make_example_csr())
    assert np.isnan(dense).all()


def test_half_precision_duplicates_are_summed_in_float32():
    a = COO(jnp.ones(4096, jnp.bfloat16), [0] * 4096, [0] * 4096, (1, 1))
    assert a.sum_duplicates().data.tolist() == [4096]


def test_second_derivative_and_shard_map_of_a_product():
    a = make_example_csr("float64")

    def compute_loss(a, multiply):
        return jnp.sum(multiply(a, a) ** 2)

    def multiply_sparse(a, b):
        return jaxops.spgemm(a, b + b.T, capacity=4).todense()

    def run_densely(data):
        return compute_loss(a.with_data(data).todense(), lambda a, b: a @ (b + b.T))

    hessian = jax.hessian(lambda data, a: compute_loss(a.with_data(data), multiply_sparse))
    mapped = jax.shard_map(
        lambda a: hessian(a.data, a),
        mesh=make_cpu_mesh((2,)),
        in_specs=jax.P("x"),
        out_specs=jax.P("x"),
    )
    pair = jax.tree.map(lambda leaf: np.concatenate([leaf, leaf]), a)
    expected = np.concatenate([jax.hessian(run_densely)(a.data)] * 2)
    assert_allclose(jax.jit(mapped)(pair), expected)
    with exclude("CPU", "CUDA"):
        assert_allclose(jax.jit(mapped)(pair), expected)


@pytest.mark.parametrize("dtype", ["float32", "complex64"])
def test_gpu_sum_of_slots_equals_the_scatter(dtype):
    values, slots = [np.arange(12).reshape(2, 6).astype(dtype)], [np.int32([2, 0, 4, 2, 9, 0])]
    expected = sum_slots_op(values, slots, capacity=4)
    assert_array_equal(sum_slots_op.kernel_for("CUDA")(values, slots, capacity=4), expected)


def test_no_float_scatter_is_lowered_for_cuda():
    def compute_loss(data, a):
        a = a.with_data(data)
        return jaxops.spgemm(a + a.T, a[::-1], capacity=4).sum()

    traced = jax.jit(jax.grad(compute_loss)).trace(make_example_csr().data, make_example_csr())
    if backends.get_cuda_unavailable_reason():
        pytest.skip("the CUDA module is not built")
    text = traced.lower(lowering_platforms=("cuda",)).as_text()
    scatters = [
        part.split("->")[1].splitlines()[0] for part in text.split('"stablehlo.scatter"')[1:]
    ]
    assert scatters
    assert [result_type for result_type in scatters if "f32" in result_type] == []


@pytest.mark.parametrize("excluded_keys", [(), ("CPU", "CUDA")])
def test_product_memory_does_not_grow_with_the_multiplications(excluded_keys):
    a = CSR.from_dense(np.ones((200, 200), "float32"))
    multiply = jax.jit(functools.partial(jaxops.spgemm, capacity=a.capacity))
    with exclude(*excluded_keys):
        memory = multiply.lower(a, a).compile().memory_analysis()
    assert memory.temp_size_in_bytes < 40 * a.data.nbytes


OVERFLOWS = {
    "sum_duplicates": lambda a: a.sum_duplicates(capacity=2),
    "take": lambda a: a.take([0, 1], 0, capacity=2),
    "spgemm": lambda a: jaxops.spgemm(a, a, capacity=2),
}


@pytest.mark.parametrize("name", OVERFLOWS)
@pytest.mark.cpu_kernels
def test_result_beyond_its_capacity(name):
    with pytest.raises(ValueError, match="3 slots do not fit the capacity 2"):
        OVERFLOWS[name](make_example_csr())
    get_data = jax.jit(lambda a: OVERFLOWS[name](a).data)
    with raises_invalid_index(r"= 3 is outside \[0, 3\): the result has more entries"):
        get_data(make_example_csr()).block_until_ready()
    with exclude("CPU", "CUDA"):
        assert np.isnan(get_data(make_example_csr())).all()


@pytest.mark.parametrize("index", [2, -3, 2**40])
@pytest.mark.parametrize(
    "select", [lambda a, i: a[i], lambda a, i: a[0, i]], ids=["row", "element"]
)
@pytest.mark.cpu_kernels
def test_index_out_of_range(select, index):
    with pytest.raises(IndexError, match=rf"the index {index} is outside \[-2, 2\)"):
        select(make_example_csr(), index)
    with raises_invalid_index(rf"= {min(index, 2**31 - 1)} is outside \[0, 2\)"):
        jax.jit(select)(make_example_csr(), index).block_until_ready()
    with exclude("CPU", "CUDA"):
        assert np.isnan(jax.jit(select)(make_example_csr(), index)).all()


def test_invalid_operand_poisons_every_result():
    @jax.jit
    def run(col):
        a, valid = COO(to_float32([1, 2]), [0, 1], col, (2, 2)), make_example_csr()
        matrices = [
            *(valid + a, valid * a, abs(a), jaxops.spgemm(valid, a, capacity=4), a[:1]),
            *(jaxops.hstack([a, valid]), jaxops.kron(valid, a), jaxops.triu(a, 2), a.reshape(1, 4)),
            *(a.with_mask([False, False]), a.with_diagonal(1)),
        ]
        return [b.sum() for b in matrices] + [a.max(), a.trace(), jaxops.norm(a)]

    with exclude("CPU", "CUDA"):
        assert np.isnan(run(np.array([0, 2]))).all()


def test_changed_index_leaves_of_either_operand_fail():
    a, corrupt = make_example_csr(), jax.tree.map(lambda leaf: leaf // 1 % 100, make_example_csr())
    for function in (lambda a, b: a + b, functools.partial(jaxops.spgemm, capacity=4)):
        with pytest.raises(ValueError, match="index leaves were changed"):
            function(a, corrupt)
        if not is_on_cuda():
            with raises_invalid_index("index leaves were changed"):
                jax.block_until_ready(jax.jit(function)(a, corrupt))


@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        (lambda a: a + a.pad((3, 2)), ValueError, r"\(2, 2\) and \(3, 2\)"),
        (lambda a: a * np.ones(3), ValueError, r"\(2, 2\) and \(3,\)"),
        (lambda a: a @ a.pad((3, 2)), ValueError, r"\(2, 2\) and \(3, 2\)"),
        (lambda a: a + 1, TypeError, "would fill the matrix"),
        (lambda a: a / a, TypeError, "absent entries"),
        (lambda a: a * scipy.sparse.eye_array(2), TypeError, "from_scipy"),
        (lambda a: a * "2", TypeError, "expected a matrix, or numbers"),
        (lambda a: a**0, ValueError, "positive constant exponent, got 0"),
        (lambda a: a @ a, TypeError, r"spgemm\(A, B, capacity="),
        (lambda a: a[[0, 0]], TypeError, r"take\(indices, axis, capacity="),
        (lambda a: a[a.data[:2] > 0], TypeError, "traced mask"),
        (lambda a: a[np.ones(3, bool)], IndexError, r"mask of shape \(2,\), got \(3,\)"),
        (lambda a: a[0.5], IndexError, "got float64"),
        (lambda a: a[None], IndexError, "got NoneType"),
        (lambda a: a[0, 0, 0], IndexError, "at most two indices, got 3"),
        (lambda a: a.__setitem__(0, 1), TypeError, "immutable"),
        (list, TypeError, "not iterable"),
        (lambda a: a.reshape(3, 1), ValueError, r"4 elements .* \(3, 1\)"),
        (lambda a: a.nonzero(), TypeError, "traced"),
        (lambda a: a[:0].max(), ValueError, "empty axis"),
        (lambda a: a.asformat("lil"), ValueError, "'lil'"),
        (lambda a: jaxops.norm(a, 2), ValueError, "got 2"),
        (lambda a: jaxops.vstack([a, a.pad((2, 3))]), ValueError, r"shape\[1\] == 2 .* \(2, 3\)"),
        (lambda a: jaxops.kron(*[a.with_capacity(2**15)] * 2), ValueError, "capacity="),
        (lambda a: jaxops.diags_array(a.data, shape=(2, 2)), ValueError, "expected 2 values"),
    ],
)
def test_invalid_arguments_raise_while_tracing(call, error, message):
    with pytest.raises(error, match=message):
        jax.eval_shape(call, make_example_csr())


def test_absurd_bound_asks_for_a_capacity():
    a = CSR.from_dense(np.ones((1, 2**15)))
    with pytest.raises(TypeError, match="capacity="):
        jax.eval_shape(lambda rows: a[rows], np.zeros(2**15, int))


@pytest.mark.cpu_kernels
@pytest.mark.parametrize("axis_type", [jax.sharding.AxisType.Auto, jax.sharding.AxisType.Explicit])
def test_sharded_matrix_supports_what_keeps_its_pattern(axis_type):
    mesh, dense = make_cpu_mesh((2,), axis_type), np.array([[1.0, 2], [0, 3]])
    with jax.set_mesh(mesh):
        s = jaxops.shard(CSR.from_dense(dense), mesh, "x")
        actual = (s + 2 * s).real * dense / np.array([2.0, 4])
        assert_allclose(actual @ np.eye(2), 3 * dense * dense / [2, 4])
        assert (s.trace(1).item(), s.mean().item()) == (2, 1.5)
        assert sorted(np.asarray(s.col)[np.asarray(s.mask)]) == [0, 1, 1]
        for call in (abs, lambda s: s + s.T, lambda s: s[0], lambda s: s @ s, lambda s: s.max()):
            with pytest.raises(NotImplementedError, match="a sharded matrix keeps its own"):
                call(s)
