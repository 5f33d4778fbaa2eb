import jax
import jax.numpy as jnp
import numpy as np
import pytest
from numpy.testing import assert_array_equal

from jaxops.library import define, opcheck
from tests.support.matrices import to_float32


@pytest.fixture(scope="module")
def add_in_place(get_capsule):
    op = define("test::add_in_place(Tensor(a!)[] xs, *, float amount=1) -> Tensor(a!)[]")
    op.register_abstract_eval(lambda xs, amount: xs)
    op.register_handler("CPU", get_capsule("add_in_place"))
    op.register_kernel("Reference", lambda xs, amount: [x + amount for x in xs])
    op.register_jvp(lambda tangents, result, xs, amount: tangents["xs"])
    return op


def test_each_array_of_a_written_list_is_aliased(add_in_place):
    xs = [to_float32([1, 2]), to_float32([[3, 4, 5]])]
    addresses = [x.unsafe_buffer_pointer() for x in xs]
    results = jax.jit(lambda xs: add_in_place(xs, amount=2), donate_argnums=0)(xs)
    assert [x.tolist() for x in results] == [[3, 4], [[5, 6, 7]]]
    assert [x.unsafe_buffer_pointer() for x in results] == addresses
    opcheck(add_in_place, [results])


def test_undonated_input_is_unchanged_even_when_passed_twice(add_in_place):
    x = to_float32([1, 2])
    for function in (lambda x: add_in_place([x, x]), jax.jit(lambda x: add_in_place([x, x]))):
        assert_array_equal(function(x), [[2, 3], [2, 3]])
    assert_array_equal(x, [1, 2])


@pytest.mark.parametrize("result", [((3,), "float32"), ((2,), "int32")])
def test_aliased_pair_must_agree(result):
    op = define("test::mismatch(Tensor(a!) x) -> Tensor(a!)")
    op.register_abstract_eval(lambda x: jax.ShapeDtypeStruct(*result))
    with pytest.raises(TypeError, match=r"aliases 'x' to be float32\[2\], got"):
        jax.eval_shape(op, to_float32([1, 2]))


def test_forward_replaces_the_operator_only_under_differentiation():
    op = define("test::sine(Tensor x) -> Tensor")
    op.register_abstract_eval(lambda x: x)
    op.register_kernel("Reference", jnp.sin)
    op.register_jvp(
        lambda tangents, cosine, x: cosine * tangents["x"],
        forward=lambda x: (jnp.sin(x), jnp.cos(x)),
    )
    opcheck(op, [to_float32([1, 2])])
    assert "test::sine" in str(jax.make_jaxpr(op)(1.0))
    assert "test::sine" not in str(jax.make_jaxpr(jax.value_and_grad(op))(1.0))


@pytest.fixture
def split():
    op = define("test::split(Tensor x, Tensor? bias=None, int factor=1) -> (Tensor, Tensor)")
    op.register_abstract_eval(lambda x, bias, factor: (x, jax.ShapeDtypeStruct(x.shape, bool)))
    op.register_kernel(
        "Reference", lambda x, bias, factor: (factor * x + (0 if bias is None else bias), x > 0)
    )
    return op


def test_defaults_optional_tensors_and_several_results(split):
    assert [x.item() for x in split(2.0)] == [2, True]
    assert [x.item() for x in split(-2.0, factor=3, bias=1.0)] == [-5, False]


def test_vmap_loops_without_a_rule(split):
    values, signs = jax.vmap(split, (1, None))(to_float32([[1, -2]]), to_float32([10]))
    assert (values.tolist(), signs.tolist()) == ([[11], [8]], [[True], [False]])


def test_missing_rules_are_named(split):
    with pytest.raises(NotImplementedError, match="test::split has no jvp rule"):
        jax.grad(lambda x: split(x)[0])(1.0)
    split.register_jvp(lambda tangents, result, x, bias, factor: (split(tangents["x"])[0], None))
    with pytest.raises(NotImplementedError, match="no transpose rule"):
        jax.grad(lambda x: split(x)[0])(1.0)
    with pytest.raises(NotImplementedError, match="no abstract eval"):
        define("test::bare(Tensor x) -> Tensor")(1.0)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda op: op(), "missing a required argument: 'x'"),
        (lambda op: op("text"), "expected arrays for 'Tensor x', got str"),
        (lambda op: op(1.0, factor=1.5), "expected a constant for 'int factor=1'"),
        (lambda op: jax.jit(lambda n: op(1.0, factor=n))(1), "Only Tensor arguments can be traced"),
    ],
)
def test_invalid_arguments(split, call, message):
    with pytest.raises(TypeError, match=message):
        call(split)


def test_replicated_operand_gets_a_summed_gradient_under_shard_map(split):
    split.register_jvp(lambda tangents, result, *args: (tangents["bias"], None))
    mesh = jax.make_mesh((4,), ("x",), (jax.sharding.AxisType.Auto,), devices=jax.devices("cpu"))
    sharded = jax.shard_map(split, mesh=mesh, in_specs=(jax.P("x"), jax.P()), out_specs=jax.P("x"))
    gradient = jax.grad(lambda bias: sharded(jnp.ones(8), bias)[0].sum())(np.ones(2))
    assert_array_equal(gradient, [4, 4])


def test_equal_statics_of_different_types_get_their_own_kernels():
    op = define("test::fill(Tensor x, Scalar value) -> Tensor")
    op.register_abstract_eval(lambda x, value: x)
    op.register_kernel("Reference", lambda x, value: x + len(repr(value)))
    assert [op(0, value).item() for value in (4, 4.0, 0.0, -0.0)] == [1, 3, 3, 4]


def test_any_name_and_nested_list_that_a_schema_allows():
    op = define("test::unusual(Tensor self, int from, int[][] a, int?[] b, int[2] c) -> Tensor")
    received = []
    op.register_abstract_eval(lambda x, *statics: x)
    op.register_kernel("Reference", lambda x, *statics: received.append(statics) or x)
    op(self=1.0, a=[[1], [2, 3]], b=[None, 4], c=5, **{"from": 6})
    assert received == [(6, ((1,), (2, 3)), (None, 4), (5, 5))]


def test_empty_list_attribute_has_its_declared_type(get_capsule):
    op = define("test::weights(Tensor x, float[] weights) -> Tensor")
    op.register_abstract_eval(lambda x, weights: x)
    op.register_handler("CPU", get_capsule("clobber"))
    assert "weights = dense<> : tensor<0xf64>" in jax.jit(lambda x: op(x, [])).lower(1.0).as_text()


def test_operator_can_be_defined_again_with_another_handler(get_capsule):
    for handler, expected in [("clobber", 0), ("add_in_place", 3)]:
        op = define("test::again(Tensor(a!) x, float amount=2) -> Tensor(a!)")
        op.register_abstract_eval(lambda x, amount: x)
        op.register_handler("CPU", get_capsule(handler))
        assert op(to_float32([1])).item() == expected


def test_fallthrough_reaches_a_compiled_function(split):
    split.register_kernel("CPU", lambda x, bias, factor: (-x, x > 0))
    function = jax.jit(lambda x: split(x)[0])
    assert function(1.0) == -1
    split.extractor.set_operator_has_fallthrough_for_key("CPU", True)
    assert function(1.0) == 1


def test_batching_rule_may_count_axes_from_the_end(split):
    split.register_batching(lambda axes, x, *rest: (split(jnp.moveaxis(x, axes["x"], -1)), -1))
    assert jax.vmap(split)(to_float32([[1, 2, 3], [4, 5, 6]]))[0].tolist() == [[1, 2, 3], [4, 5, 6]]


def test_tangent_of_the_wrong_shape_is_rejected(split):
    split.register_jvp(lambda tangents, result, *args: (tangents["x"][None], None))
    with pytest.raises(TypeError, match=r"tangent of shape \(1,\), got \(1, 1\)"):
        jax.jvp(split, [to_float32([1])], [to_float32([1])])
