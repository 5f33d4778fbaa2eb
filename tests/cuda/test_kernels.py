"""Shapes that reach each path of the CUDA kernels, on a GPU or emulated."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxops
from jaxops import debug
from jaxops._src.ops.compress import compress_op
from jaxops._src.ops.spmm_minmax import spmm_minmax_op
from jaxops._src.ops.transpose import transpose_op
from jaxops.library import exclude
from tests.support.assertions import (
    assert_product,
    assert_rounded,
    assert_sampled,
    assert_trees_close,
    raises_invalid_index,
)
from tests.support.devices import is_on_cuda
from tests.support.matrices import (
    DTYPES,
    make_example_from,
    make_random_array,
    make_random_example,
    replace_leaf_undetected,
    to_full_precision,
)

pytestmark = pytest.mark.skipif(not is_on_cuda(), reason="test_emulated.py runs these")

REAL_FLOATING = ["float16", "bfloat16", "float32", "float64"]

# One shape and capacity for every pattern keeps compilation short.
SHAPE, CAPACITY = (1_100, 90), 9_000
ROW_GENERATORS = {
    "skewed": lambda rng: (rng.random(8_000) ** 6 * 1_100).astype(int),
    "one long row": lambda rng: np.concatenate([np.full(8_900, 77), np.arange(100) * 11]),
    "mostly empty rows": lambda rng: rng.integers(1_000, 1_100, 60),
    "lengths around each power of two": lambda rng: np.repeat(
        np.arange(33), [2**power + extra for power in range(11) for extra in (-1, 0, 1)]
    ),
    "only padding": lambda rng: np.zeros(0, int),
}


def make_example(rng, layout, row_distribution="skewed", dtype="float32", index_dtype="int32"):
    row = ROW_GENERATORS[row_distribution](rng)
    col = rng.integers(0, SHAPE[1], row.size)
    return make_example_from(rng, layout, SHAPE, row, col, dtype, index_dtype, CAPACITY - row.size)


def make_small_example(rng, layout, dtype, index_dtype, size=40):
    """Has long rows and columns of several lengths. With a large `size`, no operand is padded."""
    groups = np.repeat([0, 1, 2], [1_100, 150, 33])
    row, col = (np.append(rng.permutation(groups), rng.integers(3, size, 120)) for _ in range(2))
    return make_example_from(
        rng, layout, (size, size), row, col, dtype, index_dtype, padding_count=4
    )


def make_operands(rng, a, width):
    return tuple(make_random_array(rng, (size, width), a.dtype) for size in a.shape[::-1])


def compute_gradients(function, a, b, cotangent):
    return jax.vjp(lambda data, b: function(a.with_data(data), b), a.data, b)[1](cotangent)


def reduce_max(a, b):
    return jaxops.spmm(a, b, reduce="max")


@jax.jit
def compute_products(a, b, c):
    products = a @ b, a.T @ c, jaxops.sddmm(a, c, b).data, jaxops.addmm(c, a, b, alpha=2, beta=-3)
    is_inexact = jnp.issubdtype(a.dtype, jnp.inexact)
    return products, compute_gradients(jaxops.spmm, a, b, c) if is_inexact else None


def assert_products_match(rng, example, width):
    b, c = make_operands(rng, example.matrix, width)
    results = jax.tree.map(np.asarray, compute_products(example.matrix, b, c))
    (product, transposed, sddmm_result, addmm_result), gradients = results
    assert_product(product, example, b)
    for values_gradient, b_gradient in filter(None, [(sddmm_result, transposed), gradients]):
        assert_sampled(values_gradient, example, c, b)
        assert_product(b_gradient, example, c, lambda a: a.T)
    b, c = to_full_precision(b), to_full_precision(c)
    exact, magnitude = example.to_exact_scipy() @ b, example.to_exact_scipy(abs) @ abs(b)
    assert_rounded(addmm_result, 2 * exact - 3 * c, 2 * magnitude + 3 * abs(c))


def assert_matches_reference(function, *arguments, tolerance=0.0):
    with exclude("CUDA", "CPU"):
        expected = function(*arguments)
    jax.tree.map(
        lambda x, y: np.testing.assert_allclose(
            to_full_precision(x), to_full_precision(y), tolerance, tolerance
        ),
        function(*arguments),
        expected,
    )


@pytest.mark.parametrize("layout", ["CSR", "COO"])
@pytest.mark.parametrize("width", [1, 12])
def test_edge_case_patterns(layout, width):
    rng = np.random.default_rng(0)
    for row_distribution in ROW_GENERATORS:
        assert_products_match(rng, make_example(rng, layout, row_distribution), width)


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("width", [1, 17])
def test_each_dtype_without_vector_loads(dtype, width):
    rng = np.random.default_rng(0)
    for layout, index_dtype in [("CSR", "int32"), ("COO", "int64")][: 2 if width == 1 else 1]:
        assert_products_match(
            rng, make_small_example(rng, layout, dtype, index_dtype, size=500), width
        )


@pytest.mark.parametrize("dtype", REAL_FLOATING)
@pytest.mark.parametrize("index_dtype", ["int32", "int64"])
@pytest.mark.parametrize("vector_count", [3, 17])
def test_each_dtype_with_vector_loads(dtype, index_dtype, vector_count):
    rng = np.random.default_rng(0)
    # One element short of a multiple of the vector length makes the gathered operand a padded copy.
    width = vector_count * 16 // jnp.dtype(dtype).itemsize - (index_dtype == "int64")
    assert_products_match(rng, make_small_example(rng, "CSC", dtype, index_dtype), width)


@pytest.mark.parametrize(
    ("dtype", "width"), [("bfloat16", 1_031), ("float32", 1_160), ("int32", 300)]
)
def test_rows_of_many_tiles(dtype, width):
    rng = np.random.default_rng(0)
    assert_products_match(rng, make_random_example(rng, "COO", (9, 7), 200, dtype=dtype), width)


@pytest.mark.parametrize("dtype", ["float16", "bfloat16", "float32", "float64"])
def test_batch_of_single_columns(dtype):
    rng = np.random.default_rng(0)
    # Vector loads need aligned values in each batch element, which depends on the capacity.
    for padding in (0, 1):
        example = make_random_example(rng, "CSR", (9, 7), 200, padding, dtype=dtype)
        data, b = (
            make_random_array(rng, (2, 200 + padding), dtype),
            make_random_array(rng, 7, dtype),
        )
        multiply = jax.vmap(lambda a, data, b: a.with_data(data) @ b, (None, 0, None))
        for values, actual in zip(data, multiply(example.matrix, data, b), strict=True):
            example.matrix = example.matrix.with_data(values)
            assert_product(actual, example, b)


@pytest.mark.parametrize("dtype", [dtype for dtype in DTYPES if "complex" not in dtype])
@pytest.mark.parametrize("index_dtype", ["int32", "int64"])
def test_extrema_and_arg_indices_equal_the_reference(dtype, index_dtype):
    rng = np.random.default_rng(0)
    a = make_small_example(rng, "COO", dtype, index_dtype, size=500).matrix
    operands = [make_random_array(rng, (500, width), dtype) for width in (1, 3, 8)]

    @jax.jit
    def compute_results(a, operands):
        pairs = zip(operands, (index_dtype == "int32", False, True), strict=True)
        return [spmm_minmax_op(a, b, is_max=is_max, return_arg_indices=True) for b, is_max in pairs]

    assert_matches_reference(compute_results, a, operands)


@pytest.mark.parametrize("dtype", ["float32", "float64"])
@pytest.mark.parametrize(("layout", "index_dtype"), [("CSR", "int32"), ("COO", "int64")])
def test_gradients_of_max_match_the_reference(dtype, layout, index_dtype):
    rng = np.random.default_rng(0)
    a = make_small_example(rng, layout, dtype, index_dtype).matrix
    operands = [make_operands(rng, a, width) for width in (3, 132)]

    @jax.jit
    def compute_results(a, operands):
        return [compute_gradients(reduce_max, a, *pair) for pair in operands]

    assert_matches_reference(compute_results, a, operands, tolerance=100 * np.finfo(dtype).eps)


@pytest.mark.parametrize("dtype", ["float32", "float64"])
@pytest.mark.parametrize(("layout", "index_dtype"), [("CSR", "int32"), ("COO", "int64")])
def test_softmax_and_its_derivative_match_the_reference(dtype, layout, index_dtype):
    rng = np.random.default_rng(0)

    @jax.jit
    def compute_results(a, tangent):
        return jax.jvp(lambda data: jaxops.softmax(a.with_data(data)).data, [a.data], [tangent])

    for row_distribution in ROW_GENERATORS:
        a = 30 * make_example(rng, layout, row_distribution, dtype, index_dtype).matrix
        tangent = make_random_array(rng, CAPACITY, dtype)
        assert_matches_reference(compute_results, a, tangent, tolerance=20 * np.finfo(dtype).eps)


def test_softmax_of_extreme_scores():
    rows = [[-np.inf, 3], [np.inf, -np.inf], [np.nan, -np.inf], [-3e38, -3e38], [3e38, -3e38]]
    expected = [[0, 1], [np.nan, np.nan], [np.nan, np.nan], [0.5, 0.5], [1, 0]]
    rows, expected = [*rows, [-np.inf, -np.inf]], [*expected, [0, 0]]
    a = jaxops.CSR(np.array(rows, "float32").ravel(), [0, 1] * 6, np.arange(0, 13, 2), (6, 2))
    np.testing.assert_array_equal(jaxops.softmax(a).data, np.ravel(expected))


def generate_corruptions(a):
    """Yields `a` with one invalid index, for each index array and each kind of violation."""
    bounds = {id(a._csr_index.indices): a.shape[1], id(a._csc_index.indices): a.shape[0]}
    for leaf in jax.tree.leaves((a._csr_index.arrays, a._csc_index.arrays)):
        bound = bounds.get(id(leaf), a.capacity + (leaf.size != a.capacity))
        # An int64 of 2**32 is valid in its low word.
        large = 2**32 if leaf.dtype == np.int64 else 2**31 - 1
        for index, value in [(leaf.size // 2, bound), (0, -1), (leaf.size // 3, large)]:
            corrupt = np.array(leaf)
            corrupt[index] = value
            yield replace_leaf_undetected(a, leaf, corrupt), leaf, value


@pytest.mark.parametrize(
    ("layout", "index_dtype", "width"),
    [("CSR", "int32", 1), ("CSR", "int32", 8), ("COO", "int64", 8)],
)
def test_corrupt_index_poisons_each_result_that_reads_it(layout, index_dtype, width):
    rng = np.random.default_rng(0)
    a = make_small_example(rng, layout, "float32", index_dtype).matrix
    b, c = make_operands(rng, a, width)

    @jax.jit
    def compute_results(a):
        (product, transposed, sddmm_result, addmm_result), (_, b_gradient) = compute_products(
            a, b, c
        )
        values_of_max, b_of_max = compute_gradients(reduce_max, a, b, c)
        by_row = (
            product,
            sddmm_result,
            addmm_result,
            reduce_max(a, b),
            values_of_max,
            jaxops.softmax(a).data,
        )
        return by_row, (transposed, b_gradient), b_of_max

    expected = compute_results(a)
    for corrupt, leaf, value in generate_corruptions(a):
        by_row, by_column, by_both = jax.tree.map(
            lambda x: np.isnan(x).all(), compute_results(corrupt)
        )
        is_in_rows = any(leaf is array for array in a._csr_index.arrays)
        assert (set(by_row), set(by_column), by_both) == ({is_in_rows}, {not is_in_rows}, True)
        with pytest.raises(debug.DeviceAssertionError) as caught:
            debug.check()
        for assertion in caught.value.assertions:
            assert assertion.file.endswith("failure.cuh")
            # A pointer that is too large also makes the next one too small.
            assert value in (assertion.value, assertion.bounds[0])
    # The same program reuses the scratch memory in which the failures were flagged.
    jax.tree.map(np.testing.assert_array_equal, compute_results(a), expected)


def test_corrupt_guard_poisons_every_result():
    rng = np.random.default_rng(0)
    a = make_random_example(rng, "CSR", dtype="float32").matrix
    b, c = make_operands(rng, a, 8)

    @jax.jit
    def compute_results(a):
        softmax = jaxops.softmax(a).data
        return compute_products(a, b, c), compute_gradients(reduce_max, a, b, c), softmax

    guard = a._csr_index.guard
    with raises_invalid_index("guard|index leaves"):
        results = compute_results(replace_leaf_undetected(a, guard, guard + 1))
        assert all(np.isnan(result).all() for result in jax.tree.leaves(results))


def test_corrupt_slot_of_the_padding_poisons_a_result_by_slot():
    a = make_random_example(np.random.default_rng(0), "COO", dtype="float32").matrix
    value_indices = a._csr_index.value_indices
    corrupt = replace_leaf_undetected(a, value_indices, value_indices.at[-1].set(a.capacity))
    with raises_invalid_index(r"value_indices\[16\] = 17 is outside"):
        assert np.isnan(jaxops.softmax(corrupt).data).all()


@pytest.mark.parametrize("length", [200, 4_000])
def test_corrupt_indptr_with_overlapping_long_rows(length):
    a = jaxops.CSR(np.ones(4_000, "float32"), np.zeros(4_000, int), [0] + [4_000] * 600, (600, 1))
    indptr = np.resize([0, length], 601)
    corrupt = replace_leaf_undetected(a, a._csr_index.indptr, indptr)
    with raises_invalid_index(r"indptr\[\d+\] = 0 is outside"):
        assert np.isnan(corrupt @ np.ones(1, "float32")).all()


@pytest.mark.parametrize("element", [0, 10])
def test_corrupt_batch_element_poisons_the_whole_batch(element):
    a = make_random_example(np.random.default_rng(0), "CSR", dtype="int32").matrix
    batch = jax.tree.map(lambda x: np.stack([x] * 11), a)
    batch._csr_index.indices[element, 3] = 7
    with raises_invalid_index(r"indices\[3\] = 7 is outside"):
        assert (jax.vmap(lambda a: a @ np.ones((7, 2), "int32"))(batch) == -(2**31)).all()


@pytest.mark.parametrize(
    ("layout", "first", "second", "message"),
    [
        (jaxops.COO, [0, 2], [0, 1], r"row\[1\] = 2 is outside \[0, 2\)"),
        (jaxops.COO, [0, 1], [-1, 1], r"col\[0\] = -1 is outside \[0, 2\)"),
        (jaxops.CSR, [0, 2**40], [0, 1, 2], r"indices\[1\] = 1099511627776 is outside \[0, 2\)"),
        (jaxops.CSR, [0, 1], [0, 1, 3], r"indptr\[2\] = 3 is outside \[1, 3\)"),
    ],
)
def test_invalid_index_while_building(layout, first, second, message):
    x = np.ones(2, "float32")
    compute_results = jax.jit(lambda first, second: layout(x, first, second, (2, 2)).T @ x)
    assert np.isnan(compute_results(np.array(first), np.array(second))).all()
    with pytest.raises(debug.DeviceAssertionError, match=message) as caught:
        debug.check()
    launch = caught.value.assertions[0].launch
    assert (launch.backend, launch.kernel in ("compress", "transpose")) == ("CUDA", True)
    assert any(__file__ in site for site in launch.call_sites)


@pytest.mark.parametrize("index_dtype", ["int32", "int64"])
def test_compressed_indices_equal_the_reference(index_dtype):
    rng = np.random.default_rng(0)
    coo, csr = (
        jax.tree.map(
            lambda *leaves: np.stack(leaves),
            *(
                make_example(rng, layout, row_distribution, index_dtype=index_dtype).matrix
                for row_distribution in ROW_GENERATORS
            ),
        )
        for layout in ("COO", "CSR")
    )

    @jax.jit
    def build_indices(coo, csr):
        edges = coo.row, coo.col, coo.mask
        compressed = [compress_op(*edges, shape=SHAPE, by_column=flag) for flag in (False, True)]
        return compressed, transpose_op(csr.indptr, csr.indices, column_count=SHAPE[1])

    with exclude("CUDA", "CPU"):
        expected = build_indices(coo, csr)
    jax.tree.map(np.testing.assert_array_equal, build_indices(coo, csr), expected)


def test_batch_beyond_the_grid_with_broadcast_operands():
    rng = np.random.default_rng(0)
    example = make_random_example(rng, "COO", (9, 6), 150)
    data, b = make_random_array(rng, (11, 153)), make_random_array(rng, (3, 6, 15))

    def compute_loss_gradients(make_matrix):
        def multiply(data, b):
            return jax.vmap(lambda data: jax.vmap(lambda b: make_matrix(data) @ b)(b))(data)

        return jax.jit(jax.value_and_grad(lambda *x: jnp.sum(multiply(*x) ** 2), (0, 1)))(data, b)

    actual, expected = map(compute_loss_gradients, (example.matrix.with_data, example.to_dense))
    assert_trees_close(actual, expected)


def test_unrounded_half_result_and_zero_beta():
    rng = np.random.default_rng(0)
    example = make_example(rng, "CSR", dtype="bfloat16")
    b = make_random_array(rng, (SHAPE[1], 8), "bfloat16")
    assert_product(jaxops.spmm(example.matrix, b, preferred_element_type="float32"), example, b)
    c = np.full((SHAPE[0], 8), np.nan, b.dtype)
    assert_product(jaxops.addmm(c, example.matrix, b, beta=0), example, b)


@pytest.mark.parametrize(("shape", "width"), [((0, 3), 8), ((3, 0), 8), ((3, 3), 0), ((3, 3), 1)])
def test_empty_operands(shape, width):
    rng = np.random.default_rng(0)
    for padding in (0, 2):
        assert_products_match(rng, make_random_example(rng, "COO", shape, 0, padding), width)


def test_repeated_calls_are_bitwise_equal():
    rng = np.random.default_rng(0)
    a = make_example(rng, "COO").matrix
    b, c = make_operands(rng, a, 8)

    @jax.jit
    def compute_results(a, b, c):
        softmax = jaxops.softmax(a).data
        return compute_products(a, b, c), compute_gradients(reduce_max, a, b, c), softmax

    jax.tree.map(np.testing.assert_array_equal, compute_results(a, b, c), compute_results(a, b, c))


def test_a_product_may_replace_part_of_its_own_operand():
    rng = np.random.default_rng(0)
    example = make_random_example(rng, "CSR", (2_048, 4_096), 16_000, dtype="float32")
    b = make_random_array(rng, (4_096, 8), "float32")
    actual = jax.jit(lambda a, b: b.at[:2_048].set(a @ b), donate_argnums=1)(example.matrix, b)
    assert_product(actual[:2_048], example, b)
