"""What a product compiles to, and when it recompiles."""

import re

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from numpy.testing import assert_array_equal

from jaxops import COO, CSR
from tests.support.matrices import make_example_csr, to_float32
from tests.support.programs import find_handler_calls


def test_vmap_of_the_operand_is_one_handler_call():
    multiply_batch = jax.vmap(lambda x: make_example_csr() @ x)
    assert_array_equal(multiply_batch(to_float32([[1, 0], [0, 1]])), [[1, 0], [2, 3]])
    assert find_handler_calls(multiply_batch, to_float32([[1, 0], [0, 1]])) == ["spmm"]


@pytest.mark.parametrize("layout", [CSR, COO])
def test_vmap_of_the_matrix_is_one_handler_call(layout):
    identity = layout.from_dense(to_float32(np.eye(2)))
    batched_matrix = jax.tree.map(lambda *leaves: jnp.stack(leaves), identity, 2 * identity)
    multiply_batch = jax.vmap(lambda a: a @ to_float32([1, 2]))
    assert_array_equal(multiply_batch(batched_matrix), [[1, 2], [2, 4]])
    assert find_handler_calls(multiply_batch, batched_matrix) == ["spmm"]


@pytest.mark.parametrize("layout", [CSR, COO])
def test_new_pattern_does_not_recompile(layout):
    traces = []

    @jax.jit
    def multiply(a):
        traces.append(a)
        return a @ to_float32([1, 1])

    assert_array_equal(multiply(layout.from_dense(to_float32(np.eye(2)), capacity=4)), [1, 1])
    assert_array_equal(
        multiply(layout.from_dense(to_float32([[1, 2], [0, 3]]), capacity=4)), [3, 3]
    )
    assert len(traces) == 1


def test_captured_matrix_needs_no_constant_folding():
    size = 10**7
    index = np.arange(size + 1, dtype=np.int32)
    identity = CSR(np.ones(size, np.float32), index[:-1], index, (size, size))
    x = jnp.arange(size, dtype=jnp.float32)
    lowered = jax.jit(lambda x: identity @ x).lower(x)
    operations = set(re.findall(r"stablehlo\.(\w+)", lowered.as_text()))
    allowed_operations = {
        "constant",
        "custom_call",
        "reshape",
        "broadcast_in_dim",
        "optimization_barrier",
    }
    assert operations <= allowed_operations
    assert_array_equal(lowered.compile()(x), x)
