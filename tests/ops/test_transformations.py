"""Each transformation of a sparse product against the same one of a dense product."""

import functools
import itertools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from numpy.testing import assert_array_equal

import jaxops
from jaxops._src import backends
from tests.support.assertions import assert_trees_close
from tests.support.matrices import (
    LAYOUTS,
    make_example_csr,
    make_random_array,
    make_random_example,
    to_float32,
)

SHAPE = (5, 7)


def make_function_pair(example, name):
    """Returns a sparse and a dense version of one function, and its argument shapes."""
    a, dense = example.matrix, example.to_dense

    def compute_dense_sddmm(u, v):
        slots = np.flatnonzero(example.entry_mask)
        return jnp.zeros(a.capacity, u.dtype).at[slots].add((u @ v.T)[example.row, example.col])

    data = (a.capacity,)
    return {
        "A @ x": (lambda d, x: a.with_data(d) @ x, lambda d, x: dense(d) @ x, [data, (7, 3)]),
        "A @ wide": (lambda d, x: a.with_data(d) @ x, lambda d, x: dense(d) @ x, [data, (7, 9)]),
        "A @ v": (lambda d, x: a.with_data(d) @ x, lambda d, x: dense(d) @ x, [data, (7,)]),
        "x @ A": (lambda d, x: x @ a.with_data(d), lambda d, x: x @ dense(d), [data, (4, 5)]),
        "sddmm": (lambda u, v: jaxops.sddmm(a, u, v).data, compute_dense_sddmm, [(5, 3), (7, 3)]),
        "addmm": (
            lambda d, x: jaxops.addmm(x[:5], a.with_data(d), x, alpha=d[1], beta=x[0, 0]),
            lambda d, x: x[0, 0] * x[:5] + d[1] * (dense(d) @ x),
            [data, (7, 3)],
        ),
        "addmv": (
            lambda d, x: jaxops.addmm(x[:5], a.with_data(d), x, alpha=d[1], beta=x[0]),
            lambda d, x: x[0] * x[:5] + d[1] * (dense(d) @ x),
            [data, (7,)],
        ),
    }[name]


FUNCTION_NAMES = ["A @ x", "A @ wide", "A @ v", "x @ A", "sddmm", "addmm", "addmv"]


def make_loss(function):
    return lambda *args: jnp.sin(function(*args)).real.sum()


def make_scanned_loss(function):
    def step(scale, _, args):
        return make_loss(function)(args[0] * scale.astype(args[0].dtype), args[1]) / 999, scale

    return lambda *args: jax.lax.scan(lambda s, x: step(s, x, args), jnp.ones(()), length=3)[0]


def make_transposes(function):
    def compute_results(first, second):
        result = function(first, second)
        return (
            jax.linear_transpose(lambda x: function(x, second), first)(result),
            jax.linear_transpose(lambda x: function(first, x), second)(result),
        )

    return compute_results


TRANSFORMATIONS = {
    "jvp": lambda f: lambda *args: jax.jvp(f, args, jax.tree.map(jnp.cos, args)),
    "grad": lambda f: jax.grad(make_loss(f), (0, 1)),
    "hessian": lambda f: jax.hessian(make_loss(f), (0, 1)),
    "reverse over reverse": lambda f: jax.jacrev(jax.grad(make_loss(f), (0, 1)), (0, 1)),
    "third order": lambda f: jax.grad(
        make_loss(jax.grad(make_loss(jax.grad(make_loss(f), 1)))), (0, 1)
    ),
    "remat": lambda f: jax.grad(jax.checkpoint(make_loss(f)), (0, 1)),
    "scan": lambda f: jax.value_and_grad(make_scanned_loss(f), (0, 1)),
    "linear_transpose": make_transposes,
}


def assert_transformed_match(transform, sparse, dense, args):
    compiled = jax.jit(transform(sparse)).lower(*args).compile()
    assert_trees_close(compiled(*args), jax.jit(transform(dense))(*args))
    return compiled.as_text()


@pytest.mark.parametrize(
    ("transformation", "name", "layout"),
    [
        (transformation, name, LAYOUTS[(i + j) % 3])
        for i, transformation in enumerate(TRANSFORMATIONS)
        for j, name in enumerate(FUNCTION_NAMES)
        if transformation != "linear_transpose" or "add" not in name
    ],
)
def test_derivatives(transformation, name, layout):
    rng = np.random.default_rng(0)
    sparse, dense, shapes = make_function_pair(make_random_example(rng, layout), name)
    dtype = "float64" if "hessian" in transformation or " " in transformation else "complex128"
    args = [make_random_array(rng, shape, dtype) for shape in shapes]
    assert_transformed_match(TRANSFORMATIONS[transformation], sparse, dense, args)


IN_AXES = [(0, None), (None, 0), (None, -1), (-1, 1)]


@pytest.mark.parametrize(
    ("name", "inner", "outer"),
    [
        (name, inner, outer)
        for i, name in enumerate(FUNCTION_NAMES)
        for j, (inner, outer) in enumerate(itertools.product(IN_AXES, IN_AXES))
        if name == "A @ x" or (i + j) % 3 == 0
    ],
    ids=str,
)
def test_nested_vmap_and_its_gradient_are_loop_free(name, inner, outer):
    rng = np.random.default_rng(0)
    layout = LAYOUTS[(IN_AXES.index(inner) + IN_AXES.index(outer)) % 3]
    sparse, dense, shapes = make_function_pair(make_random_example(rng, layout), name)
    args = [make_random_array(rng, shape) for shape in shapes]
    for axes, size in ((inner, 2), (outer, 3)):
        for i, axis in enumerate(axes):
            if axis is not None:
                args[i] = np.stack([args[i] + n for n in range(size)], axis)

    def transform(function):
        mapped = jax.vmap(jax.vmap(function, inner), outer)
        return lambda *args: (mapped(*args), jax.grad(make_loss(mapped), (0, 1))(*args))

    text = assert_transformed_match(transform, sparse, dense, args)
    assert "jaxops." in text
    assert " while(" not in text


@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize("x_axis", [None, 0])
def test_vmap_over_whole_matrices(layout, x_axis):
    rng = np.random.default_rng(0)
    examples = [make_random_example(rng, layout, SHAPE, n, 12 - n) for n in (12, 0, 5)]
    batched_matrix = jax.tree.map(lambda *leaves: jnp.stack(leaves), *(e.matrix for e in examples))
    xs = make_random_array(rng, (2, 7, 3) if x_axis is None else (3, 2, 7, 3))

    def compute_sparse(data, xs):
        def multiply_batch(a, data, xs):
            return jax.vmap(lambda x: a.with_data(data) @ x)(xs)

        return jax.vmap(multiply_batch, (0, 0, x_axis))(batched_matrix, data, xs)

    def compute_dense(data, xs):
        matrices = jnp.stack([e.to_dense(d) for e, d in zip(examples, data, strict=True)])
        return jax.vmap(lambda a, xs: jnp.einsum("ij,bjk->bik", a, xs), (0, x_axis))(matrices, xs)

    assert_transformed_match(
        lambda f: jax.value_and_grad(make_loss(f), (0, 1)),
        compute_sparse,
        compute_dense,
        [batched_matrix.data, xs],
    )


def test_building_under_jit_grad_and_vmap():
    rng = np.random.default_rng(0)
    row, col = rng.integers(0, 5, (2, 3, 11))
    mask, data, x = rng.random((3, 11)) < 0.7, rng.random((3, 11)), rng.random((5, 2))

    def compute_sparse(data, row, col, mask):
        a = jaxops.COO(data, row, col, (5, 5), mask).tocsr()
        return jaxops.CSR(a.data, a.indices, a.indptr, a.shape).T @ x

    def compute_dense(data, row, col, mask):
        return jnp.zeros((5, 5)).at[row, col].add(jnp.where(mask, data, 0)).T @ x

    def transform(function):
        return jax.vmap(jax.value_and_grad(make_loss(function)), (0, 0, None, 0))

    assert_transformed_match(transform, compute_sparse, compute_dense, [data, row, col[0], mask])


@pytest.mark.parametrize("layout", LAYOUTS)
def test_grad_of_the_matrix_itself(layout):
    rng = np.random.default_rng(0)
    example = make_random_example(rng, layout)
    x = make_random_array(rng, (7, 2))
    gradient = jax.grad(make_loss(lambda a: a @ x), allow_int=True)(example.matrix)
    expected = jax.grad(make_loss(lambda data: example.to_dense(data) @ x))(example.matrix.data)
    assert_trees_close(gradient.data, expected)


def test_eager_without_jit():
    with jax.disable_jit():
        gradient = jax.grad(lambda x: (make_example_csr("float64") @ x).sum())(jnp.ones(2))
    np.testing.assert_array_equal(gradient, [1, 5])


@pytest.mark.parametrize("width", [(), (2,)])
def test_linear_transpose_of_addmm(width):
    rng = np.random.default_rng(0)
    example = make_random_example(rng, dtype="complex128")
    c, x = (make_random_array(rng, (size, *width), "complex128") for size in SHAPE)
    sparse = jax.linear_transpose(
        lambda c, x: jaxops.addmm(c, example.matrix, x, alpha=2j, beta=3), c, x
    )
    dense = jax.linear_transpose(lambda c, x: 3 * c + 2j * (example.to_dense() @ x), c, x)
    assert_trees_close(sparse(c), dense(c))


def test_platform_without_a_handler_gets_the_reference():
    traced = jax.jit(lambda a, x: a @ x).trace(make_example_csr(), to_float32([1, 1]))
    assert "jaxops.spmm" in traced.lower(lowering_platforms=("cpu",)).as_text()
    assert "custom_call" not in traced.lower(lowering_platforms=("tpu",)).as_text()


def export_function(function, *shapes, platforms=("cpu",)):
    disable_check = jax.export.DisabledSafetyCheck.custom_call
    checks = [disable_check(f"jaxops.{name}") for name in backends.cpu.HANDLERS]
    return jax.export.export(jax.jit(function), platforms=platforms, disabled_checks=checks)(
        *shapes
    )


@pytest.mark.cpu_kernels
def test_export_with_a_symbolic_batch_and_width():
    a = make_example_csr()
    shape = jax.ShapeDtypeStruct(jax.export.symbolic_shape("2, n"), "float32")
    exported = export_function(lambda x: jax.vmap(lambda x: a @ x, 1, 1)(x) + a @ x, shape)
    x = jax.device_put(np.ones((2, 3), "float32"), jax.devices("cpu")[0])
    assert exported.call(x).tolist() == [[6] * 3] * 2


@pytest.mark.cpu_kernels
@pytest.mark.parametrize("sizes", ["capacity, 20", "40, width", "capacity, width"])
def test_export_of_gradients_with_a_symbolic_capacity_or_width(sizes):
    @jax.jit
    @functools.partial(jax.grad, argnums=(0, 1))
    def compute_results(xs, data, row, col):
        a = jaxops.COO(data, row, col, (3, 3))
        products = a.tocsr() @ xs + jaxops.spmm(a, xs, reduce="max")
        return jnp.sin(jaxops.attention(a, *products, xs[0])).sum()

    rng = np.random.default_rng(0)
    arrays = (
        rng.normal(size=(2, 3, 20)),
        rng.normal(size=40),
        *rng.integers(3, size=(2, 40)),
    )
    capacity, width = sizes.split(",")
    shapes = jax.export.symbolic_args_specs(arrays, [f"2, 3, {width}", *[capacity] * 3])
    assert_trees_close(
        export_function(compute_results, *shapes).call(*arrays), compute_results(*arrays)
    )


@pytest.mark.cpu_kernels
def test_export_of_constructors_with_a_symbolic_capacity():
    def compute_results(data, indices, dense):
        from_dense = jaxops.CSR.from_dense(dense, data.size)
        return jaxops.CSR(data, indices, [0, 2, 3], (2, 2)).todense(), from_dense.todense()

    arrays = to_float32([1, 2, 3, 9]), np.array([0, 1, 1, 0]), to_float32([[1, 2], [0, 3]])
    shapes = jax.export.symbolic_args_specs(arrays, ["capacity", "capacity", "2, 2"])
    assert [x.tolist() for x in export_function(compute_results, *shapes).call(*arrays)] == [
        [[1, 2], [0, 3]]
    ] * 2


@pytest.mark.cpu_kernels
def test_export_for_several_platforms():
    x = to_float32([1, 1])
    exported = export_function(lambda x: make_example_csr() @ x, x, platforms=["tpu", "cpu"])
    assert "jaxops.spmm" in exported.mlir_module()
    assert "scatter" in exported.mlir_module()
    assert exported.call(x).tolist() == [3, 3]


@pytest.mark.parametrize(
    ("reduce", "expected"), [("sum", [1, 5]), ("max", [0, 5]), ("min", [1, 3])]
)
def test_gradients_of_a_branch_that_only_some_batch_elements_take(reduce, expected):
    def compute_loss(x, is_taken):
        product = functools.partial(jaxops.spmm, make_example_csr(), reduce=reduce)
        return jax.lax.cond(is_taken, product, lambda x: x, x).sum()

    gradients = jax.vmap(jax.grad(compute_loss))(
        np.ones((2, 2), "float32"), np.array([True, False])
    )
    assert gradients.tolist() == [expected, [1, 1]]


def test_valid_matrix_produces_no_intermediate_nan():
    with jax.debug_nans(True), jax.disable_jit():
        assert make_example_csr().todense().tolist() == [[1, 2], [0, 3]]


@pytest.mark.parametrize("layout", ["CSR", "COO"])
def test_both_gradients_of_a_wide_product_under_further_transformations(layout):
    rng = np.random.default_rng(0)
    example = make_random_example(rng, layout, (3, 2), 4, 1)
    data, x, cotangent = (make_random_array(rng, shape) for shape in [(2, 5), (2, 2, 16), (3, 16)])

    def compute_derivatives(make_matrix):
        def multiply(data, x):
            return make_matrix(data) @ x

        def compute_loss(data, x):
            return jnp.sum(jnp.sin(multiply(data, x)))

        def compute_tangent(*primals):
            return jax.jvp(multiply, primals, (data[1], x[1]))[1]

        pullback = jax.vjp(multiply, data[0], x[0])[1]
        gradient = jax.grad(compute_loss, (0, 1))
        return [
            jax.hessian(compute_loss, (0, 1))(data[0], x[0]),
            jax.grad(lambda *args: sum(map(jnp.sum, gradient(*args))), (0, 1))(data[0], x[0]),
            jax.vmap(gradient)(data, x),
            jax.vmap(gradient, (None, 0))(data[0], x),
            jax.grad(lambda *args: jax.vmap(compute_loss)(*args).sum(), (0, 1))(data, x),
            jax.linear_transpose(pullback, cotangent)((data[1], x[1])),
            jax.linear_transpose(compute_tangent, data[0], x[0])(cotangent),
        ]

    actual, expected = (
        jax.jit(lambda f=f: compute_derivatives(f))()
        for f in (example.matrix.with_data, example.to_dense)
    )
    assert_trees_close(actual, expected)


@pytest.mark.parametrize("layout", LAYOUTS)
def test_custom_vjp_with_a_matrix_as_argument_and_residual(layout):
    rng = np.random.default_rng(0)
    example = make_random_example(rng, layout, SHAPE)
    xs = make_random_array(rng, (3, SHAPE[1], 8))

    @jax.custom_vjp
    def multiply(a, x):
        return a @ x

    def compute_cotangents(residuals, cotangent):
        a, x = residuals
        zeros = jax.tree.map(lambda leaf: np.zeros(leaf.shape, jax.dtypes.float0), a)
        leaves, structure = jax.tree.flatten(zeros)
        data = jaxops.sddmm(a, cotangent, x).data
        return structure.unflatten([data, *leaves[1:]]), a.T @ cotangent

    multiply.defvjp(lambda a, x: (a @ x, (a, x)), compute_cotangents)

    def compute_gradients(product):
        def compute_loss(data, xs):
            return jnp.sum(jax.vmap(product, (None, 0))(data, xs) ** 2)

        return jax.jit(jax.grad(compute_loss, (0, 1)))(example.matrix.data, xs)

    assert_trees_close(
        compute_gradients(lambda data, x: multiply(example.matrix.with_data(data), x)),
        compute_gradients(lambda data, x: example.to_dense(data) @ x),
    )


def test_heads_on_one_pattern():
    multiply_heads = jax.vmap(lambda data: make_example_csr().with_data(data) @ to_float32([1, 1]))
    assert_array_equal(multiply_heads(to_float32([[1, 2, 3], [4, 5, 6]])), [[3, 3], [9, 6]])


@pytest.mark.parametrize("transform", [lambda a: a, lambda a: a.T.T])
def test_gradient_keeps_the_order_of_entries(transform):
    a = jaxops.COO(to_float32([1, 2, 3, 4]), [0, 1, 0, 1], [0, 0, 1, 1], (2, 2))
    gradient = jax.grad(
        lambda data: to_float32([1, 10]) @ (transform(a.with_data(data)) @ to_float32([2, 3]))
    )
    assert_array_equal(gradient(a.data), [2, 20, 3, 30])


def test_second_derivative():
    hessian = jax.hessian(lambda x: ((make_example_csr() @ x) ** 2).sum() / 2)
    assert_array_equal(hessian(to_float32([1, 1])), [[1, 2], [2, 13]])
