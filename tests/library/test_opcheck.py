import jax
import jax.numpy as jnp
import numpy as np
import pytest

from jaxops.library import OpCheckError, define, opcheck
from tests.support.matrices import to_float32

X = np.array([[1, 2, 3], [4, 5, 6]], np.float32)


def get_failed_checks(op, *args):
    with pytest.raises(OpCheckError) as caught:
        opcheck(op, args)
    return set(caught.value.failures)


@pytest.fixture
def double():
    op = define("test::double(Tensor x) -> Tensor")
    op.register_abstract_eval(lambda x: x)
    op.register_kernel("Reference", lambda x: 2 * x)
    op.register_kernel("CPU", lambda x: x + x)
    op.register_jvp(lambda tangents, result, x: op(tangents["x"]))
    op.register_transpose(lambda cotangent, linear_names, x: {"x": op(cotangent)})
    op.register_batching(lambda axes, x: (op(x), axes["x"]))
    opcheck(op, [X])
    return op


@pytest.mark.parametrize("result_type", [((3, 2), "float32"), ((2, 3), "float16")])
def test_incorrect_abstract_eval(double, result_type):
    double.register_abstract_eval(lambda x: jax.ShapeDtypeStruct(*result_type))
    assert get_failed_checks(double, X) == {"abstract_eval"}


def test_kernel_that_disagrees_with_the_reference(double):
    double.register_kernel("CPU", lambda x: 2.01 * x)
    assert get_failed_checks(double, X) == {"kernels"}


def test_incorrect_jvp(double):
    double.register_jvp(lambda tangents, result, x: 3 * tangents["x"])
    assert get_failed_checks(double, X) == {"derivatives"}


def test_incorrect_transpose(double):
    double.register_transpose(lambda cotangent, linear_names, x: {"x": double(cotangent)[::-1]})
    assert get_failed_checks(double, X) == {"derivatives"}


def test_batching_rule_that_ignores_the_axis(double):
    double.register_batching(lambda axes, x: (double(x), 0))
    assert get_failed_checks(double, X) == {"batching"}


def test_undeclared_write(get_capsule):
    op = define("test::clobber(Tensor x) -> Tensor")
    op.register_abstract_eval(lambda x: x)
    op.register_handler("CPU", get_capsule("clobber"))
    example = to_float32(X)
    assert "mutation" in get_failed_checks(op, example)
    np.testing.assert_array_equal(example, X)


def test_declared_alias_that_is_copied():
    op = define("test::flip(Tensor(a!) x) -> Tensor(a!)")
    op.register_abstract_eval(lambda x: x)
    op.register_kernel("CPU", jnp.flip)
    assert get_failed_checks(op, X) == {"aliasing"}


def define_elementwise(function, slope):
    op = define("test::elementwise(Tensor x) -> Tensor")
    op.register_abstract_eval(lambda x: x)
    op.register_kernel("Reference", function)
    op.register_jvp(lambda tangents, result, x: slope(x) * tangents["x"])
    return op


@pytest.mark.parametrize("x", [X * 1e6, X * 1e-6, X.astype(jnp.bfloat16)])
def test_incorrect_jvp_at_any_scale_and_precision(x):
    assert get_failed_checks(define_elementwise(lambda x: 2 * x, lambda x: 2.2), x) == {
        "derivatives"
    }


def test_slope_below_the_rounding_error_fails():
    op = define_elementwise(lambda x: x + 1e7, lambda x: 3)
    with pytest.raises(OpCheckError, match="rounding error exceeds the slope"):
        opcheck(op, [X])
    opcheck(op, [X], skip=["derivatives"])


@pytest.mark.parametrize(
    ("function", "slope", "x"),
    [
        (jax.nn.relu, lambda x: (x > 0).astype(x.dtype), to_float32([1e-4, -1e-4, 3])),
        (jnp.log, lambda x: 1 / x, to_float32([1e-5, 2])),
        (jnp.sin, jnp.cos, to_float32([300, 1])),
    ],
)
def test_correct_jvp_passes_near_discontinuities_and_large_slopes(function, slope, x):
    assert opcheck(define_elementwise(function, slope), [x]) is None


def test_batching_rule_that_reads_only_the_first_indices():
    op = define("test::take(Tensor i) -> Tensor")
    op.register_abstract_eval(lambda i: i)
    op.register_kernel("Reference", lambda i: i + 1)

    @op.register_batching
    def batch(axes, i):
        elements = jnp.moveaxis(i, axes["i"], 0)
        return jnp.broadcast_to(op(elements[0]), elements.shape), 0

    assert get_failed_checks(op, np.arange(4)) == {"batching"}


@pytest.mark.parametrize("x", [X, X[:0]])
def test_copy_of_another_argument_passes(x):
    op = define("test::bump(Tensor(a!) x, Tensor y) -> (Tensor(a!), Tensor)")
    op.register_abstract_eval(lambda x, y: (x, y))
    op.register_kernel("Reference", lambda x, y: (x + 1, y))
    assert opcheck(op, [x, x]) is None
