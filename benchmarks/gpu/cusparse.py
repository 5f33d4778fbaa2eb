"""cuSPARSE, called directly, preprocessed, and replayed from a CUDA graph.

Each product tries every algorithm that takes a row-major CSR problem, and keeps the fastest. The
transpose is given with its values already in order.
"""

import contextlib
import ctypes
import dataclasses
import functools
from collections.abc import Callable, Iterator, Sequence

import torch
from torch import Tensor

from benchmarks.gpu.matrices import Csr
from benchmarks.gpu.timing import Program, measure_device_seconds
from benchmarks.gpu.workloads import Workload

_NON_TRANSPOSE, _TRANSPOSE = 0, 1
_INT32, _FLOAT32, _INDEX_BASE_ZERO, _ROW_MAJOR = 2, 0, 0, 2
_DATA_TYPES = {torch.float32: _FLOAT32, torch.bfloat16: 14}
_ALGORITHMS = {"SpMV": (2, 3), "SpMM": (4, 6, 12), "SDDMM": (0,), "SpMVOp": (1, 2)}
_FLAGS = {
    "SpMV": [_NON_TRANSPOSE],
    "SpMM": [_NON_TRANSPOSE, _NON_TRANSPOSE],
    "SDDMM": [_NON_TRANSPOSE, _TRANSPOSE],
}
_ONE, _ZERO = (ctypes.pointer(ctypes.c_float(x)) for x in (1, 0))
# Earlier releases lack cusparseSpMVOp, or give it other parameters.
_MIN_SPMV_OP_VERSION = 12_800

type Product = Callable[[Tensor], None]
"""Writes a product into its argument."""


class CusparseError(RuntimeError):
    pass


@functools.cache
def _load_library() -> ctypes.CDLL:
    """The copy that importing PyTorch has loaded."""
    return ctypes.CDLL("libcusparse.so.12")


def _get_version() -> int:
    version = ctypes.c_int()
    _call_cusparse("GetVersion", _get_handle(), ctypes.byref(version))
    return version.value


@functools.cache
def _print_version() -> None:
    print(f"cuSPARSE {_get_version()}", flush=True)


def _call_cusparse(name: str, *arguments: object) -> None:
    if status := getattr(_load_library(), f"cusparse{name}")(*arguments):
        raise CusparseError(f"cusparse{name} returned status {status}")


def _create_descriptor(name: str, *arguments: object) -> ctypes.c_void_p:
    descriptor = ctypes.c_void_p()
    _call_cusparse(f"Create{name}", ctypes.byref(descriptor), *arguments)
    return descriptor


@functools.cache
def _get_handle() -> ctypes.c_void_p:
    handle = _create_descriptor("")
    _call_cusparse("SetStream", handle, ctypes.c_void_p(torch.cuda.current_stream().cuda_stream))
    return handle


def _get_address(tensor: Tensor) -> ctypes.c_void_p:
    return ctypes.c_void_p(tensor.data_ptr())


def _describe_operand(operand: Csr | Tensor) -> ctypes.c_void_p:
    shape = [*map(ctypes.c_int64, operand.shape)]
    if isinstance(operand, Csr):
        arrays = map(_get_address, (operand.indptr, operand.indices, operand.values))
        types = _INT32, _INT32, _INDEX_BASE_ZERO, _DATA_TYPES[operand.values.dtype]
        return _create_descriptor("Csr", *shape, ctypes.c_int64(operand.nnz), *arrays, *types)
    address, data_type = _get_address(operand), _DATA_TYPES[operand.dtype]
    if operand.ndim == 1:
        return _create_descriptor("DnVec", *shape, address, data_type)
    return _create_descriptor("DnMat", *shape, shape[1], address, data_type, _ROW_MAJOR)


def _allocate_scratch(name: str, *arguments: object) -> Tensor:
    size = ctypes.c_size_t()
    _call_cusparse(f"{name}_bufferSize", *arguments, ctypes.byref(size))
    return torch.empty(size.value + 1, dtype=torch.uint8)


def _prepare_generic(name: str, algorithm: int, *operands: Csr | Tensor) -> Product:
    left, right, out = map(_describe_operand, operands)
    arguments = _get_handle(), *_FLAGS[name], _ONE, left, right, _ZERO, out, _FLOAT32, algorithm
    scratch = _allocate_scratch(name, *arguments)
    _call_cusparse(f"{name}_preprocess", *arguments, _get_address(scratch))
    result_type = {"SpMV": "DnVec", "SpMM": "DnMat", "SDDMM": "SpMat"}[name]

    def run(result: Tensor) -> None:
        _call_cusparse(f"{result_type}SetValues", out, _get_address(result))
        _call_cusparse(name, *arguments, _get_address(scratch))

    return run


def _prepare_spmv_op(name: str, algorithm: int, *operands: Csr | Tensor) -> Product:
    matrix, x, out = map(_describe_operand, operands)
    handle, descriptor, plan = _get_handle(), ctypes.c_void_p(), ctypes.c_void_p()
    problem = _NON_TRANSPOSE, matrix, x, out, out, _FLOAT32, algorithm
    scratch = _allocate_scratch(name, handle, *problem)
    _call_cusparse(
        f"{name}_createDescr", handle, ctypes.byref(descriptor), *problem, _get_address(scratch)
    )
    _call_cusparse(
        f"{name}_createPlan", handle, descriptor, ctypes.byref(plan), None, ctypes.c_size_t(0)
    )

    def run(result: Tensor, keep_alive: Tensor = scratch) -> None:
        _call_cusparse("DnVecSetValues", out, _get_address(result))
        _call_cusparse(name, handle, plan, _ONE, _ZERO, x, out, out)

    return run


def _generate_candidates(name: str, result: Tensor, *operands: Csr | Tensor) -> Iterator[Product]:
    methods = [(name, _prepare_generic)]
    if name == "SpMV" and _get_version() >= _MIN_SPMV_OP_VERSION:
        methods.append(("SpMVOp", _prepare_spmv_op))
    for method, prepare in methods:
        for algorithm in _ALGORITHMS[method]:
            # Not every algorithm takes every dtype.
            with contextlib.suppress(CusparseError):
                product = prepare(method, algorithm, *operands)
                product(result)
                yield product


def _make_program(steps: Sequence[tuple[Product, Tensor]], call_count: int) -> Program:
    """Like a JAX program, each call writes its own results."""
    results = [[torch.zeros_like(example) for _, example in steps] for _ in range(call_count)]

    def call_once(index: int = 0) -> Sequence[Tensor]:
        for (product, _), result in zip(steps, results[index], strict=True):
            product(result)
        return results[index]

    call_once()
    graph = torch.cuda.CUDAGraph()
    graph.capture_begin(capture_error_mode="relaxed")
    try:
        for index in range(call_count):
            call_once(index)
    finally:
        graph.capture_end()
    return Program(call_once, graph.replay, call_count, torch.cuda.current_stream())


class Cusparse:
    def __init__(self, matrix: Csr) -> None:
        self._matrix = matrix
        _print_version()

    def prepare(self, workload: Workload) -> Program:
        if workload.kind not in ("forward", "gradients"):
            raise NotImplementedError(workload.kind)
        values, x, *cotangents = workload.operands

        def select_fastest(
            name: str, result: Tensor, *operands: Csr | Tensor
        ) -> tuple[Product, Tensor]:
            def measure(product: Product) -> float:
                return measure_device_seconds(_make_program([(product, result)], count))

            count = max(workload.call_count // 2, 1)
            products = [*_generate_candidates(name, result, *operands)]
            fastest = products[0] if len(products) == 1 else min(products, key=measure)
            return fastest, result

        def prepare_spmm(matrix: Csr, dense: Tensor) -> tuple[Product, Tensor]:
            result = dense.new_zeros((matrix.shape[0], *dense.shape[1:]))
            name = "SpMV" if dense.ndim == 1 else "SpMM"
            return select_fastest(name, result, matrix, dense, result)

        matrix = dataclasses.replace(self._matrix, values=values)
        steps = [prepare_spmm(matrix, x)]
        for cotangent in cotangents:
            sampled = dataclasses.replace(matrix, values=torch.zeros_like(values))
            transpose = self._matrix.transpose
            # Descriptors hold only addresses, so this keeps the values alive.
            self._transpose = dataclasses.replace(transpose, values=transpose.values.to(x.dtype))
            steps.append(select_fastest("SDDMM", sampled.values, cotangent, x, sampled))
            steps.append(prepare_spmm(self._transpose, cotangent))
        return _make_program(steps, workload.call_count)
