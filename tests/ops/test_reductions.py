"""`spmm` with a mean, maximum or minimum, against a dense reduction of each row's entries."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import jaxops
from jaxops._src.ops.spmm_minmax import spmm_minmax_op
from jaxops.library import exclude
from tests.ops.helpers import (
    apply_transformations,
    get_row_membership,
    make_example_and_values,
)
from tests.support.assertions import assert_trees_close
from tests.support.devices import make_cpu_mesh
from tests.support.matrices import (
    DTYPES,
    LAYOUTS,
    make_example_csr,
    make_example_from,
    make_random_array,
    make_random_example,
    to_float32,
    to_full_precision,
)
from tests.support.programs import find_handler_calls

REAL_DTYPES = [dtype for dtype in DTYPES if "complex" not in dtype]


def compute_dense_reduction(example, reduce, data, b):
    terms = data[np.flatnonzero(example.entry_mask), None] * b[example.col]
    is_in_row = get_row_membership(example)[..., None]
    counts = is_in_row.sum(1)
    if reduce == "mean":
        return jnp.where(is_in_row, terms[None], 0).sum(1) / np.maximum(counts, 1.0)
    sign = 1 if reduce == "max" else -1
    return jnp.where(
        counts > 0, sign * jnp.where(is_in_row, sign * terms[None], -jnp.inf).max(1), 0
    )


@pytest.mark.parametrize(("layout", "reduce"), [("CSR", "max"), ("COO", "min"), ("CSC", "mean")])
def test_reduction_under_transformations(layout, reduce):
    example, data, rng = make_example_and_values(layout)
    b = make_random_array(rng, (2, 4, 3))
    actual = apply_transformations(
        lambda data, b: jaxops.spmm(example.matrix.with_data(data), b, reduce=reduce), data, b
    )
    assert_trees_close(
        actual,
        apply_transformations(functools.partial(compute_dense_reduction, example, reduce), data, b),
    )


def compute_max_and_min(a, b):
    return [spmm_minmax_op(a, b, is_max=flag, return_arg_indices=True) for flag in (True, False)]


@pytest.mark.parametrize("dtype", REAL_DTYPES)
def test_extrema_and_arg_indices_equal_the_reference_in_long_and_empty_rows(each_isa, dtype):
    rng = np.random.default_rng(0)
    row = np.concatenate([np.full(13_000, 5), np.full(4_097, 6), rng.integers(8, 40, 300)])
    layout = LAYOUTS[REAL_DTYPES.index(dtype) % 3]
    col = rng.integers(0, 300, row.size)
    a = make_example_from(rng, layout, (44, 300), row, col, dtype, padding_count=3).matrix
    operands = [make_random_array(rng, (300, width), dtype) for width in (1, 3, 16, 70)]
    if dtype[0] != "i":
        for b in operands:
            b[[7, 9], 0] = np.nan
    compute_results = jax.jit(lambda a, operands: [compute_max_and_min(a, b) for b in operands])
    with exclude("CPU", "CUDA"):
        expected = jax.tree.map(to_full_precision, compute_results(a, operands))
    for _ in each_isa():
        jax.tree.map(
            assert_array_equal,
            jax.tree.map(to_full_precision, compute_results(a, operands)),
            expected,
        )


@pytest.mark.parametrize("reduce", ["max", "min", "mean"])
def test_empty_row_gives_zero_and_infinity_is_preserved(reduce):
    a = jaxops.COO(to_float32([1]), [0], [0], (2, 1))
    reduce_rows = functools.partial(jaxops.spmm, reduce=reduce)
    assert reduce_rows(a, to_float32([-5])).tolist() == [-5, 0]
    assert [reduce_rows(a, to_float32([x])).tolist() for x in (np.inf, -np.inf)] == [
        [np.inf, 0],
        [-np.inf, 0],
    ]
    gradients = jax.grad(lambda data, x: reduce_rows(a.with_data(data), x).sum(), (0, 1))(
        a.data, to_float32([-5])
    )
    assert [gradient.tolist() for gradient in gradients] == [[-5], [1]]


@pytest.mark.parametrize("adjoint", [False, True])
def test_first_maximum_in_input_order_gets_the_gradient(adjoint):
    coordinates = [0, 0, 0, 0], [1, 2, 0, 2]
    a = jaxops.COO(to_float32([1, 2, 2, 2]), *coordinates, (1, 3))

    def compute_max(data):
        matrix = a.with_data(data).T if adjoint else a.with_data(data)
        return jaxops.spmm(matrix, to_float32([1, 1, 1]), adjoint_a=adjoint, reduce="max")[0]

    assert jax.grad(compute_max)(a.data).tolist() == [0, 1, 0, 0]


def compute_max_and_gradients(a, b, cotangent):
    def reduce_max(data, b):
        return jaxops.spmm(a.with_data(data), b, reduce="max")

    result, pullback = jax.vjp(reduce_max, a.data, b)
    return result, *pullback(cotangent)


@pytest.mark.parametrize(
    ("layout", "dtype", "index_dtype", "width"),
    [
        ("CSR", "float32", "int32", 70),
        ("COO", "float64", "int64", 9),
        ("CSC", "float32", "int64", 1),
    ],
)
def test_gradients_of_max_equal_the_reference_across_threads(layout, dtype, index_dtype, width):
    rng = np.random.default_rng(0)
    a = make_random_example(
        rng, layout, (3_000, 500), 7_000, dtype=dtype, index_dtype=index_dtype
    ).matrix
    b, cotangent = (make_random_array(rng, (size, width), dtype) for size in (500, 3_000))
    with exclude("CPU", "CUDA"):
        expected = jax.jit(compute_max_and_gradients)(a, b, cotangent)
    for actual, expected_result in zip(
        jax.jit(compute_max_and_gradients)(a, b, cotangent), expected, strict=True
    ):
        assert_allclose(actual, expected_result, atol=500 * np.finfo(dtype).eps)


@pytest.mark.cpu_kernels
def test_gradients_of_max_reuse_arg_indices_as_the_only_residual():
    a, x = (
        make_random_example(np.random.default_rng(0), dtype="float32").matrix,
        to_float32(np.ones((7, 512))),
    )
    calls = find_handler_calls(compute_max_and_gradients, a, x, x[:5])
    compiled = jax.jit(compute_max_and_gradients).lower(a, x, x[:5]).compile()
    assert sorted(calls) == ["scatter_arg_cotangent", "scatter_arg_cotangent", "spmm_minmax"]
    assert compiled.memory_analysis().temp_size_in_bytes < 1.1 * x[:5].nbytes


@pytest.mark.cpu_kernels
def test_invalid_index_on_a_shard_poisons_the_gradients_of_max():
    @jax.jit
    @jax.shard_map(mesh=make_cpu_mesh((2,)), in_specs=jax.P("x"), out_specs=jax.P("x"))
    def compute_results(x, indices):
        return compute_max_and_gradients(jaxops.CSR(x, indices, [0, 1, 2], (2, 2)), x, x)

    results = compute_results(np.ones(4, "float32"), np.array([0, 1, 0, 7]))
    assert np.isnan(results).tolist() == [[False, False, True, True]] * 3
    with pytest.raises(jaxops.debug.DeviceAssertionError, match=r"indices\[1\] = 7"):
        jaxops.debug.check()


@pytest.mark.parametrize("shape", [(3, 3), (3, 0), (0, 3)])
def test_second_derivatives_of_max_without_entries(shape):
    a = make_random_example(np.random.default_rng(0), "CSR", shape, 0, 0).matrix

    def compute_loss(data, b):
        return jnp.sum(jaxops.spmm(a.with_data(data), b, reduce="max") ** 2)

    hessian = jax.jacrev(jax.grad(compute_loss, (0, 1)), (0, 1))(a.data, np.ones((shape[1], 2)))
    assert [x.any() for x in jax.tree.leaves(hessian)] == [False] * 4


@pytest.mark.cpu_kernels
@pytest.mark.parametrize("layout", ["CSR", "COO"])
@pytest.mark.parametrize("spec", [jax.P("x"), jax.P("x", None, "y")], ids=str)
def test_derivatives_of_max_mapped_over_a_sharded_batch(layout, spec):
    rng = np.random.default_rng(0)
    a = make_random_example(rng, layout).matrix
    batches = make_random_array(rng, (2, 7, 4)), make_random_array(rng, (2, 5, 4))

    @jax.jit
    @jax.vmap
    def compute_results(b, cotangent):
        reduce_max = functools.partial(jaxops.spmm, a, reduce="max")
        return compute_max_and_gradients(a, b, cotangent), jax.jvp(reduce_max, [b], [b * b])

    expected = compute_results(*batches)
    mesh = make_cpu_mesh((2, 2), jax.sharding.AxisType.Explicit)
    sharded_batches = jax.device_put(batches, jax.NamedSharding(mesh, spec))
    assert_trees_close(compute_results(*sharded_batches), expected)
    with jax.set_mesh(mesh):
        assert_trees_close(compute_results(*sharded_batches), expected)


@pytest.mark.cpu_kernels
@pytest.mark.parametrize("width", [1, 20])
@pytest.mark.parametrize("axes", [(None, 0), (0, None), (0, 0)], ids=str)
def test_gradients_of_max_over_a_batch_equal_those_of_its_elements(axes, width):
    rng = np.random.default_rng(0)
    a = make_random_example(rng, "COO").matrix
    shapes = [a.data.shape, (7, width)]
    operands = [
        make_random_array(rng, (3,) * (axis == 0) + shape)
        for axis, shape in zip(axes, shapes, strict=True)
    ]

    def compute_loss(data, b):
        return jnp.sum(jaxops.spmm(a.with_data(data), b, reduce="max") ** 2)

    def compute_unbatched_loss(*operands):
        pairs = list(zip(operands, axes, strict=True))
        return sum(compute_loss(*(x[i] if axis == 0 else x for x, axis in pairs)) for i in range(3))

    compute_batched_gradients = jax.grad(
        lambda *operands: jax.vmap(compute_loss, axes)(*operands).sum(), (0, 1)
    )
    expected = jax.jit(jax.grad(compute_unbatched_loss, (0, 1)))(*operands)
    assert_trees_close(jax.jit(compute_batched_gradients)(*operands), expected)
    assert (
        find_handler_calls(compute_batched_gradients, *operands).count("scatter_arg_cotangent") == 2
    )


@pytest.mark.cpu_kernels
def test_gradient_of_max_for_sharded_values():
    with jax.set_mesh(make_cpu_mesh((2,), jax.sharding.AxisType.Explicit)):
        a = jaxops.COO(to_float32([1, 2]), [0, 0], [0, 1], (1, 2))
        gradient = jax.grad(
            lambda x: jaxops.spmm(a.with_data(x), to_float32([1, 3]), reduce="max").sum()
        )
        assert gradient(jax.device_put(a.data, jax.P("x"))).tolist() == [0, 3]


@pytest.mark.parametrize(("dtype", "reduce"), [("complex64", "max"), ("uint32", "min")])
def test_unsupported_dtype_is_rejected(dtype, reduce):
    with pytest.raises(TypeError, match=dtype):
        jaxops.spmm(make_example_csr(dtype), np.ones((2, 2), dtype), reduce=reduce)
