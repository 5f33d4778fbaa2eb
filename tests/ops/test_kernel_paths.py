"""Shapes and patterns that reach each code path of the CPU kernels."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxops
from jaxops._src.ops.pullback import pullback_op
from jaxops._src.ops.swap_axes import swap_axes
from tests.support.assertions import assert_product, assert_rounded, assert_sampled
from tests.support.matrices import (
    DTYPES,
    make_example_from,
    make_random_array,
    make_random_example,
    to_full_precision,
)


@jax.jit
def compute_all_products(a, b, c):
    addmm_result = jaxops.addmm(c, a, b, alpha=2, beta=-3)
    sddmm_result = jaxops.sddmm(a, c, b).data
    return (
        a @ b,
        a.T @ c,
        b.T @ a.T,
        c.T @ a,
        sddmm_result,
        addmm_result,
        *compute_pullback(a, b, c),
    )


def compute_pullback(a, b, c):
    return pullback_op(c, a.data, b, a._csr_index, a._csc_index)


def assert_products_match(example, results, b, c):
    (
        product,
        transposed,
        left_transposed,
        left,
        sddmm_result,
        addmm_result,
        data_gradient,
        b_gradient,
    ) = map(np.asarray, results)
    for actual in (product, left_transposed.T):
        assert_product(actual, example, b)
    for actual in (transposed, left.T, b_gradient):
        assert_product(actual, example, c, lambda a: a.T)
    for actual in (sddmm_result, data_gradient):
        assert_sampled(actual, example, c, b)
    b, c = to_full_precision(b), to_full_precision(c)
    exact, magnitude = (
        (f(example.to_exact_scipy(f)) @ f(b)).reshape(c.shape) for f in (lambda x: x, abs)
    )
    assert_rounded(addmm_result, 2 * exact - 3 * c, 2 * magnitude + 3 * abs(c))


def make_operands(rng, a, width):
    return [make_random_array(rng, (size, width), a.dtype) for size in a.shape[::-1]]


@pytest.mark.parametrize("dtype", DTYPES)
def test_every_width(each_isa, dtype):
    rng = np.random.default_rng(0)
    example = make_random_example(rng, "CSR", (19, 11), 120, dtype=dtype)
    # Each vector count of each instruction set, with and without a remainder.
    widths = [*range(1, 20), *range(24, 136, 8), *range(21, 290, 15), 256]
    if dtype not in ("float32", "bfloat16", "complex64"):
        widths = widths[DTYPES.index(dtype) % 3 :: 3]
    arrays = [make_operands(rng, example.matrix, width) for width in widths]

    @jax.jit
    def compute_results(a, arrays):
        return [(a @ b, jaxops.sddmm(a, c, b).data) for b, c in arrays]

    for _ in each_isa():
        for (b, c), (product, sddmm_result) in zip(
            arrays, compute_results(example.matrix, arrays), strict=True
        ):
            assert_product(product, example, b)
            assert_sampled(sddmm_result, example, c, b)


@pytest.mark.parametrize("dtype", ["float32", "float64"])
@pytest.mark.parametrize("layout", ["CSR", "CSC"])
def test_every_width_of_inodes_and_of_fused_gradients(each_isa, layout, dtype):
    rng = np.random.default_rng(0)
    example = make_example_from(rng, layout, *make_inodes(rng), dtype, padding_count=2)
    widths = [1, 2, 3, 5, 8, 11, 16, *range(23, 230, 15)]
    arrays = [make_operands(rng, example.matrix, width) for width in widths]
    compute_results = jax.jit(
        lambda a, arrays: [(a @ b, *compute_pullback(a, b, c)) for b, c in arrays]
    )
    for _ in each_isa():
        for (b, c), (product, data_gradient, b_gradient) in zip(
            arrays, compute_results(example.matrix, arrays), strict=True
        ):
            assert_product(product, example, b)
            assert_sampled(data_gradient, example, c, b)
            assert_product(b_gradient, example, c, lambda a: a.T)


@pytest.mark.parametrize("dtype", ["float32", "float64"])
def test_every_width_of_an_operand_that_is_prefetched(each_isa, dtype):
    rng = np.random.default_rng(0)
    for width in [3, 4, 7, *range(8, 104, 7)]:
        # `b` exceeds L2 and fits in L3.
        column_count = (3 << 20) // (width * np.dtype(dtype).itemsize)
        # The last block is not prefetched, so the matrix needs several.
        example = make_random_example(rng, "CSR", (900, column_count), 9_000, dtype=dtype)
        b = make_random_array(rng, (column_count, width), dtype)
        c = make_random_array(rng, (900, width), dtype)
        for _ in each_isa():
            assert_product(example.matrix @ b, example, b)
            data_gradient, c_gradient = compute_pullback(example.matrix.T, c, b)
            assert_sampled(data_gradient, example, c, b)
            assert_product(c_gradient, example, b)


def test_inodes_with_a_wide_operand_that_exceeds_l2(each_isa):
    rng = np.random.default_rng(0)
    size = 3_000
    row = np.repeat(np.arange(size), 30)
    col = (row // 3 * 3 + np.arange(row.size) % 30) % size
    example = make_example_from(rng, "CSR", (size, size), row, col, "float32")
    b = make_random_array(rng, (size, 723), "float32")
    for _ in each_isa():
        assert_product(example.matrix @ b, example, b)


@pytest.mark.parametrize("dtype", ["float32", "bfloat16", "complex128", "int32"])
@pytest.mark.parametrize(("layout", "index_dtype"), [("CSR", "int32"), ("COO", "int64")])
def test_dot_products_that_span_several_panels(each_isa, layout, index_dtype, dtype):
    rng = np.random.default_rng(0)
    example = make_random_example(
        rng, layout, (300, 150), 9_000, dtype=dtype, index_dtype=index_dtype
    )
    # The last panel is narrower than a vector, ends inside a vector, or is full.
    for width in (449, 493, 512):
        b, c = make_operands(rng, example.matrix, width)
        for _ in each_isa():
            assert_sampled(jaxops.sddmm(example.matrix, c, b).data, example, c, b)


@pytest.mark.parametrize(
    ("layout", "dtype", "index_dtype"),
    [("CSR", "float32", "int32"), ("CSC", "float64", "int32"), ("COO", "float32", "int64")],
)
def test_both_gradients_from_several_panels(each_isa, layout, dtype, index_dtype):
    rng = np.random.default_rng(0)
    shape, row, col = make_long_columns(rng)
    example = make_example_from(rng, layout, shape, row, col, dtype, index_dtype, padding_count=70)
    for width in (449, 493, 512):
        b, c = make_operands(rng, example.matrix, width)
        for _ in each_isa():
            data_gradient, b_gradient = compute_pullback(example.matrix, b, c)
            assert_sampled(data_gradient, example, c, b)
            assert_product(b_gradient, example, c, lambda a: a.T)


@pytest.mark.parametrize("dtype", ["float32", "float64"])
def test_narrow_products_of_values_stored_by_column(each_isa, dtype):
    rng = np.random.default_rng(0)
    # With this many values, reading them by column is faster than gathering them first.
    row, col = rng.integers(0, 700, 200_000), rng.integers(0, 900, 200_000)
    example = make_example_from(rng, "CSC", (700, 900), row, col, dtype, padding_count=2)
    arrays = [make_random_array(rng, (900, width), dtype) for width in (1, 2, 3, 4, 7, 8, 13, 16)]
    compute_results = jax.jit(lambda a, arrays: [(a @ b, (b.T @ a.T).T) for b in arrays])
    for _ in each_isa():
        for b, products in zip(arrays, compute_results(example.matrix, arrays), strict=True):
            for product in products:
                assert_product(product, example, b)


def test_rounding_error_does_not_accumulate_in_a_long_row_stored_by_column():
    size = 2**17
    indptr = np.arange(0, 8 * size + 1, 8)
    a = jaxops.CSC(np.full(8 * size, 0.1, "float32"), np.zeros(8 * size, int), indptr, (1, size))
    np.testing.assert_allclose(a @ np.ones(size, "float32"), [0.8 * size], rtol=2e-5)


@pytest.mark.parametrize("width", [1, 2, 3, 100, 200])
def test_sum_of_negative_zeros_is_positive_zero_in_every_position(each_isa, width):
    a = jaxops.CSR(
        np.full(20, -1, "float32"), np.arange(20) % 4, [*range(0, 21, 4), 20, 20], (7, 4)
    )
    for _ in each_isa():
        zeros = np.zeros((4, width), "float32")
        assert not np.signbit(a @ zeros).any()
        assert not np.signbit(jaxops.sddmm(a, np.full((7, width), -1, "float32"), zeros).data).any()


def make_long_rows(rng):
    row = np.concatenate([np.full(30_000, 5), np.full(4_097, 6), rng.integers(0, 40, 500)])
    return (40, 300), row, rng.integers(0, 300, row.size)


def make_mostly_empty_rows(rng):
    return (9_000, 50), rng.integers(0, 9_000, 700), rng.integers(0, 50, 700)


def make_high_reuse(rng):
    return (700, 900), rng.integers(0, 700, 60_000), rng.integers(0, 900, 60_000)


def make_operand_exceeding_l2(rng):
    return (3_000, 20_000), rng.integers(0, 3_000, 30_000), rng.integers(0, 20_000, 30_000)


def make_inodes(rng):
    """Consecutive rows have the same columns, as with several unknowns per finite-element node."""
    node = np.repeat(np.arange(150), rng.integers(1, 8, 150))
    neighbours = [np.sort(rng.choice(400, rng.integers(0, 60), False)) for _ in range(150)]
    row = np.repeat(np.arange(node.size), [neighbours[n].size for n in node])
    col = np.concatenate([neighbours[n] for n in node])
    col[::499] = 7  # Some rows of an i-node differ in one column.
    return (node.size, 400), row, col


def make_long_columns(rng):
    shape, row, col = make_long_rows(rng)
    return shape[::-1], col, row


PATTERN_GENERATORS = [
    make_long_rows,
    make_long_columns,
    make_mostly_empty_rows,
    make_high_reuse,
    make_operand_exceeding_l2,
    make_inodes,
]


@pytest.mark.parametrize("make_pattern", PATTERN_GENERATORS)
@pytest.mark.parametrize(
    ("layout", "dtype", "index_dtype", "width"),
    [
        ("CSR", "float32", "int32", 1),
        ("CSR", "float32", "int32", 16),
        ("CSR", "float32", "int64", 41),
        ("COO", "float32", "int32", 300),
        ("COO", "bfloat16", "int64", 100),
        ("CSC", "complex64", "int32", 35),
        ("CSR", "float64", "int32", 64),
        ("COO", "int32", "int32", 5),
    ],
)
def test_edge_case_patterns(each_isa, make_pattern, layout, dtype, index_dtype, width):
    rng = np.random.default_rng(0)
    example = make_example_from(
        rng, layout, *make_pattern(rng), dtype, index_dtype, padding_count=5
    )
    b, c = make_operands(rng, example.matrix, width)
    for _ in each_isa():
        assert_products_match(example, compute_all_products(example.matrix, b, c), b, c)


@pytest.mark.parametrize("dtype", ["float16", "float32", "int64", "complex128"])
@pytest.mark.parametrize("shape", [(1, 9), (3, 200), (2, 131, 70), (37, 1_000), (0, 4)], ids=str)
def test_swap_axes(each_isa, dtype, shape):
    x = make_random_array(np.random.default_rng(0), shape, dtype)
    for _ in each_isa():
        np.testing.assert_array_equal(swap_axes(jnp.array(x)), x.mT, strict=True)


@pytest.mark.parametrize("dtype", ["float16", "bfloat16"])
@pytest.mark.parametrize("width", [1, 64])
def test_every_half_value_is_read_and_rounded_exactly(each_isa, dtype, width):
    values = np.arange(2**16, dtype=np.uint16).view(jnp.dtype(dtype)).reshape(-1, width)
    size = len(values)
    factor = np.array(1.375, jnp.dtype(dtype))
    a = jaxops.CSR(np.full(size, factor), np.arange(size), np.arange(size + 1), (size, size))
    with np.errstate(all="ignore"):
        exact = values.astype(np.float32)
        expected = (exact * np.float32(factor)).astype(values.dtype).astype(np.float32)
        is_normal = ~(abs(exact) < np.finfo(np.float32).tiny)
    for _ in each_isa():
        actual = np.asarray(a @ values).astype(np.float32)
        np.testing.assert_array_equal(actual[is_normal], expected[is_normal])


@pytest.mark.parametrize("width", [3, 20, 41, 100])
def test_infinity_stays_in_its_column(each_isa, width):
    rng = np.random.default_rng(0)
    a = make_example_from(rng, "CSR", *make_high_reuse(rng), "float32").matrix
    a = a.with_data(abs(a.data) + 1)
    b, c = (np.ones((size, width), np.float32) for size in a.shape[::-1])
    b[:, -2] = np.inf
    for _ in each_isa():
        assert np.array_equal(np.isposinf(a @ b).all(0), np.arange(width) == width - 2)
        assert np.isposinf(jaxops.sddmm(a, c, b).data).all()
        data_gradient, c_gradient = compute_pullback(a.T, c, b)
        assert np.isposinf(data_gradient).all()
        assert np.array_equal(np.isposinf(c_gradient).all(0), np.arange(width) == width - 2)


@pytest.mark.parametrize("dtype", ["float32", "float64"])
@pytest.mark.parametrize("max_row_length", [5, 16, 90])
@pytest.mark.parametrize("inode_size", [1, 3])
def test_nan_stays_in_its_row_when_vector_loads_span_several_rows(
    each_isa, dtype, max_row_length, inode_size
):
    rng = np.random.default_rng(0)
    lengths = np.repeat([1, 0, 2, *rng.integers(0, max_row_length, 60)], inode_size)
    indptr = np.cumsum([0, *lengths])
    indices = np.concatenate([np.arange(length) for length in lengths])
    row = np.repeat(np.arange(lengths.size), lengths)
    for nan_row_parity in (0, 1):
        data = np.where(row % 2 == nan_row_parity, np.nan, 1).astype(dtype)
        a = jaxops.CSR(data, indices, indptr, (lengths.size, max_row_length))
        for _ in each_isa():
            for width in (1, 2):
                actual = a @ np.ones((max_row_length, width), dtype)
                np.testing.assert_array_equal(actual[:, -1], np.bincount(row, data, lengths.size))
