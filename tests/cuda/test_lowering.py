"""The handler calls in programs that are lowered for CUDA."""

import json
import os
import re
from pathlib import Path

import jax
import numpy as np
import pytest

import jaxops
from jaxops._src import backends
from tests.library import programs
from tests.support.matrices import LAYOUTS, make_example_csr, make_random_example
from tests.support.programs import run_python

needs_cuda_module = pytest.mark.skipif(not backends.cuda, reason="jaxops was built without nvcc")


def lower_for_cuda(function, *args):
    return jax.jit(function).trace(*args).lower(lowering_platforms=("cuda",)).as_text()


def list_handler_calls(text):
    """Returns the names of the handlers that `text` calls, except `schedule`."""
    return sorted(re.findall(r"custom_call @jaxops\.(?!schedule)(\w+)", text))


def add_gradients(function):
    def compute_with_gradients(a, x):
        result, pullback = jax.vjp(lambda data, x: function(a.with_data(data), x), a.data, x)
        return result, pullback(result)

    return compute_with_gradients


def call_every_operator(a, x):
    coo = jaxops.COO(x[0, :2], a.indices[:2], a.indices[1:], a.shape)
    csr = jaxops.CSR(a.data, a.indices, a.indptr, a.shape)
    return (
        add_gradients(lambda a, x: jaxops.spmm(a, x, reduce="max"))(a, x),
        add_gradients(lambda a, x: jaxops.softmax(a) @ x)(a, x),
        add_gradients(lambda a, x: jaxops.attention(a, x, x, x))(a, x),
        coo @ x,
        csr.T @ x,
        jaxops.sddmm(a, x, x).data,
        jaxops.addmm(x, a, x),
        add_gradients(lambda a, x: jaxops.gspmm(a, x, jaxops.gsddmm(a, x, x)))(a, x),
        jaxops.edge_softmax(a, jaxops.gsddmm(a, v=x)),
        jaxops.gspmm(a, edge=jaxops.gsddmm(a, x), reduce="max"),
    )


@needs_cuda_module
def test_every_handler_is_called_with_a_site_and_scratch():
    text = lower_for_cuda(call_every_operator, make_example_csr(), np.ones((2, 8), "float32"))
    calls = re.findall(r"custom_call @jaxops\.(\w+)\(.*?\)(.*) -> \((.*)\)", text)
    assert {name for name, _, _ in calls} == set(backends.cuda.HANDLERS)
    for _, attributes, results in calls:
        assert ("site" in attributes, "poison" in attributes) == (True, False)
        assert results.endswith("xui8>")


@needs_cuda_module
@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize("dtype", ["float16", "bfloat16", "float32", "float64"])
@pytest.mark.parametrize(
    ("function", "expected"),
    [
        (jaxops.spmm, ["pullback", "spmm"]),
        (lambda a, x: jaxops.softmax(a).data, ["softmax", "softmax_tangent"]),
        (
            lambda a, x: jaxops.spmm(a, x, reduce="max"),
            ["scatter_arg_cotangent", "scatter_arg_cotangent", "spmm_minmax"],
        ),
    ],
    ids=["product", "softmax", "max"],
)
def test_gradients_are_native_and_have_no_scatter(layout, dtype, function, expected):
    a = make_random_example(np.random.default_rng(0), layout, dtype=dtype).matrix
    text = lower_for_cuda(add_gradients(function), a, np.ones((a.shape[1], 128), a.dtype))
    assert list_handler_calls(text) == expected
    assert "stablehlo.scatter" not in text


@pytest.mark.skipif(
    not backends.cuda or "JAXOPS_CUDA_PLUGIN" not in os.environ,
    reason="jaxops was built without nvcc, or JAXOPS_CUDA_PLUGIN is not set",
)
def test_gpu_compiler_merges_schedules_and_preserves_buffers_and_aliases():
    script = Path(__file__).with_name("compile_for_gpu.py")
    path = os.pathsep.join([os.environ["JAXOPS_CUDA_PLUGIN"], os.environ.get("PYTHONPATH", "")])
    process = run_python(script, JAX_PLATFORMS="cpu", PYTHONPATH=path)
    assert process.returncode == 0, process.stderr
    violations = json.loads(process.stdout)
    assert violations
    assert not any(violations.values()), violations


def test_without_the_module_the_reference_runs_and_warns_once():
    process = run_python(programs.DIRECTORY / "lower_without_cuda_module.py", JAX_PLATFORMS="cpu")
    assert process.returncode == 0, process.stderr
    assert (
        len(re.findall("RuntimeWarning: .* did not load .* JAXOPS_FETCH_NVCC", process.stderr)) == 1
    )
    assert re.search(
        "CUDA kernels: +not in use, because its CUDA module did not load", process.stdout
    )
