"""The CPU handlers validate their buffers, since a program can call them without Python."""

import jax
import numpy as np
import pytest

from jaxops import CSR

pytestmark = pytest.mark.cpu_kernels

ABSENT = np.zeros(0, "int32")


def call_handler(name, result_type, operands, **options):
    a = CSR.from_dense(np.eye(2, dtype="float32"))
    call = jax.ffi.ffi_call(f"jaxops.{name}", result_type, **options)
    guard = value_indices = ABSENT
    buffers = guard, a.indptr, a.indices, value_indices, *operands
    return call(*buffers, poison=False, site=0).block_until_ready()


def test_result_of_the_wrong_shape_is_rejected():
    operands = ABSENT, ABSENT, np.ones(2, "float32"), np.ones((2, 2), "float32")
    with pytest.raises(jax.errors.JaxRuntimeError, match="shape"):
        call_handler("spmm", jax.ShapeDtypeStruct((9, 2), "float32"), operands)


@pytest.mark.parametrize(("name", "aliased_index"), [("spmm", 7), ("sddmm", 4), ("sddmm", 5)])
def test_result_that_overlaps_an_operand_is_rejected(name, aliased_index):
    x = np.ones((2, 1), "float32")
    operands = (ABSENT, ABSENT, x[:, 0], x) if name == "spmm" else (x, 2 * x)
    with pytest.raises(jax.errors.JaxRuntimeError, match=r"shares memory|overlap"):
        call_handler(name, x, operands, input_output_aliases={aliased_index: 0})
