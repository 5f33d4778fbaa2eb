"""The guard of a `CompressedIndex` reaches the kernel through every rule."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from jaxops import debug
from jaxops._src.ops.addmm import addmm_op
from jaxops._src.ops.common.guard import make_guard
from jaxops._src.ops.declarations import sddmm_op
from jaxops._src.ops.softmax import softmax_op
from jaxops._src.ops.spmm import spmm_op
from jaxops._src.ops.spmm_minmax import spmm_minmax_op
from jaxops.library import exclude
from tests.support.assertions import raises_invalid_index
from tests.support.devices import make_cpu_mesh
from tests.support.matrices import make_example_csr

pytestmark = pytest.mark.cpu_kernels

# Each takes `(values, b, csr_index, csc_index)`, and depends on both `values` and `b`.
FUNCTIONS = {
    "spmm": lambda values, b, *indices: spmm_op(None, b, values, *indices),
    "sddmm": lambda values, b, *indices: sddmm_op(None, values.sum() * b, b, *indices),
    "addmm": lambda values, b, *indices: addmm_op(b, None, b, 2.0, 3.0, values, *indices),
    "max": lambda values, b, *indices: spmm_minmax_op(None, b, values, *indices, is_max=True)[0],
    "softmax": lambda values, b, *indices: softmax_op(None, values * b.sum(), *indices),
}
A = make_example_csr("float64")
VALID_GUARD = make_guard(np.asarray(A.indptr))
INVALID_GUARD = VALID_GUARD + 1


def make_function(name):
    """Returns a function of `(b, guard)` that gives the result and the gradient of `values`."""

    def compute_result_and_gradient(b, guard):
        indices = [index._replace(guard=guard) for index in (A._csr_index, A._csc_index)]
        result, pullback = jax.vjp(lambda *args: FUNCTIONS[name](*args, *indices), A.data, b)
        return result, pullback(jnp.ones_like(result))[0]

    return compute_result_and_gradient


@pytest.mark.parametrize("name", FUNCTIONS)
def test_invalid_guard_poisons_only_its_batch_element_on_the_reference(name):
    function = jax.jit(jax.vmap(make_function(name), (None, 0)))
    with exclude("CPU"):
        arrays = function(np.ones((2, 4)), np.stack([VALID_GUARD, INVALID_GUARD]))
    for valid_element, invalid_element in arrays:
        assert np.isfinite(valid_element).all()
        assert np.isnan(invalid_element).all()


@pytest.mark.parametrize("name", FUNCTIONS)
def test_invalid_guard_in_a_batch_fails_the_native_gradient(name):
    function = jax.jit(jax.vmap(lambda *args: make_function(name)(*args)[1]))
    b = np.ones((2, 2, 4))
    assert np.isfinite(function(b, np.stack([VALID_GUARD, VALID_GUARD]))).all()
    with raises_invalid_index("index leaves"):
        function(b, np.stack([VALID_GUARD, INVALID_GUARD])).block_until_ready()


def test_invalid_guard_poisons_a_product_with_sharded_columns():
    mesh = make_cpu_mesh((2,), jax.sharding.AxisType.Explicit)
    b = jax.device_put(np.ones((2, 8)), jax.NamedSharding(mesh, jax.P(None, "x")))
    function = jax.jit(make_function("spmm"))
    assert all(np.isfinite(array).all() for array in function(b, VALID_GUARD))
    assert all(np.isnan(array).all() for array in function(b, INVALID_GUARD))
    with pytest.raises(debug.DeviceAssertionError, match="index leaves"):
        debug.check()
