"""A handler's error names the buffer, the expected value and the actual one."""

import re

import jax
import numpy as np
import pytest

import jaxops  # noqa: F401  Registers the handlers.

pytestmark = pytest.mark.cpu_kernels

ABSENT = np.zeros(0, "int32")
SPMM_BUFFERS = {
    "guard": ABSENT,
    "indptr": np.arange(3, dtype="int32"),
    "indices": np.arange(2, dtype="int32"),
    "value_indices": ABSENT,
    "csc_indptr": ABSENT,
    "csc_indices": ABSENT,
    "values": np.ones(2, "float32"),
    "b": np.ones((2, 2), "float32"),
    "out": np.ones((2, 2), "float32"),
}


@pytest.mark.parametrize(
    ("name", "shape", "dtype", "message"),
    [
        ("out", (9, 2), "float32", "expected out.shape[-2:] == (2, 2), got (9, 2)"),
        ("values", (2,), "int32", "expected values.dtype == float32, got int32"),
        ("indices", (2,), "float32", "expected indices.dtype == int32 or int64, got float32"),
        ("b", (3, 2, 2), "float32", "expected the batch shape of b to broadcast to (), got (3,)"),
        ("b", (2,), "float32", "expected b.ndim >= 2, got 1"),
        ("guard", (5,), "int32", "expected 32 words in guard, got 5"),
        ("extra", (1,), "int32", "expected 8 operands, got 9"),
    ],
)
def test_invalid_spmm_buffer(name, shape, dtype, message):
    buffers = SPMM_BUFFERS | {name: np.zeros(shape, dtype)}
    call = jax.ffi.ffi_call("jaxops.spmm", buffers.pop("out"))
    with pytest.raises(jax.errors.JaxRuntimeError, match=re.escape(f"jaxops.spmm: {message}")):
        call(*buffers.values(), poison=False, site=0).block_until_ready()
