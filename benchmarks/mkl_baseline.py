"""MKL's inspector-executor, optimised for each width and writing to a preallocated result."""

import ctypes
import functools
import importlib.metadata
import weakref
from collections.abc import Callable, Sequence

import numpy as np
from numpy.typing import ArrayLike
from scipy.sparse import csr_array

from benchmarks.operations import cast_operands, make_batch
from jaxops._src.bench.implementations import Call, Implementation
from jaxops._src.bench.workload import Workload

# From mkl_spblas.h.
_NON_TRANSPOSE = 10
_TRANSPOSE = 11
_ROW_MAJOR = 101
_ZERO_BASED = 0
_NOT_SUPPORTED = 6
_EXPECTED_CALLS = 100_000


class _MatrixDescriptor(ctypes.Structure):
    _fields_ = [(name, ctypes.c_int) for name in ("type", "mode", "diag")]


class _Complex(ctypes.Structure):
    _fields_ = [(name, ctypes.c_float) for name in ("real", "imag")]


_GENERAL = _MatrixDescriptor(type=20, mode=42, diag=50)
# Each dtype's prefix in function names, and its scalar type.
_SCALAR_TYPES: dict[str, tuple[str, type[ctypes.c_float | ctypes.c_double | _Complex]]] = {
    "float32": ("s", ctypes.c_float),
    "float64": ("d", ctypes.c_double),
    "complex64": ("c", _Complex),
}

_files = importlib.metadata.files("mkl") or []
_mkl = ctypes.CDLL(str(next(file for file in _files if "libmkl_rt" in file.name).locate()))


class Mkl(Implementation):
    """Runs a batch as a loop over its elements."""

    def __init__(self, matrix: csr_array) -> None:
        self._matrix = matrix
        # The construction time includes one inspection. Each width repeats it, untimed.
        _InspectedMatrix(matrix, width=64)

    def prepare_forward(self, workload: Workload) -> Call:
        return _InspectedMatrix(self._matrix, workload.width).prepare_product(
            workload.x, workload.cotangent
        )

    def prepare_transposed(self, workload: Workload) -> Call:
        return _InspectedMatrix(self._matrix, workload.width, _TRANSPOSE).prepare_product(
            workload.cotangent, workload.x
        )

    prepare_eager = prepare_unsorted = prepare_forward
    prepare_adjoint_a = prepare_transposed

    def prepare_addmm(self, workload: Workload) -> Call:
        add = _InspectedMatrix(self._matrix, workload.width).prepare_product(
            workload.x, workload.cotangent, beta=1
        )
        out = np.asarray(add()[0])

        def reset_and_add() -> Sequence[ArrayLike]:
            np.copyto(out, workload.cotangent)
            return add()

        return reset_and_add

    def prepare_mapped_operand(self, workload: Workload) -> Call:
        matrix = _InspectedMatrix(self._matrix, workload.width)
        return _chain_calls(
            [matrix.prepare_product(x, workload.cotangent) for x in make_batch(workload.x)]
        )

    def prepare_mapped_values(self, workload: Workload) -> Call:
        a, width = self._matrix, workload.width
        matrices = (
            type(a)((values, a.indices, a.indptr), a.shape) for values in make_batch(a.data)
        )
        return _chain_calls(
            [
                _InspectedMatrix(matrix, width).prepare_product(workload.x, workload.cotangent)
                for matrix in matrices
            ]
        )

    def prepare_mapped_matrix(self, workload: Workload) -> Call:
        a, width = self._matrix, workload.width
        return _chain_calls(
            [
                _InspectedMatrix(a.copy(), width).prepare_product(x, workload.cotangent)
                for x in make_batch(workload.x)
            ]
        )

    def _prepare_in_dtype(self, workload: Workload, dtype: str) -> Call:
        matrix, x = cast_operands(workload, dtype)
        return _InspectedMatrix(matrix, x.shape[1]).prepare_product(
            x, workload.cotangent.astype(dtype)
        )

    prepare_float64 = functools.partialmethod(_prepare_in_dtype, dtype="float64")
    prepare_complex64 = functools.partialmethod(_prepare_in_dtype, dtype="complex64")


class _InspectedMatrix:
    """A matrix that MKL has inspected for one operation and width."""

    def __init__(self, matrix: csr_array, width: int, operation: int = _NON_TRANSPOSE) -> None:
        self._matrix = matrix  # MKL keeps pointers to its arrays.
        self._width, self._operation = width, operation
        self._prefix, self._scalar_type = _SCALAR_TYPES[matrix.dtype.name]
        self._handle = handle = ctypes.c_void_p()
        arrays = map(_get_pointer, (matrix.indptr, matrix.indptr[1:], matrix.indices, matrix.data))
        create = self._get_function("create_csr")
        _check_status(create(ctypes.byref(handle), _ZERO_BASED, *matrix.shape, *arrays))
        weakref.finalize(self, _mkl.mkl_sparse_destroy, handle)
        common_args = (handle, operation, _GENERAL)
        if width == 1:
            status = _mkl.mkl_sparse_set_mv_hint(*common_args, _EXPECTED_CALLS)
        else:
            status = _mkl.mkl_sparse_set_mm_hint(*common_args, _ROW_MAJOR, width, _EXPECTED_CALLS)
        if status != _NOT_SUPPORTED:
            _check_status(status)
        _check_status(_mkl.mkl_sparse_optimize(handle))

    def prepare_product(self, x: np.ndarray, initial_out: np.ndarray, beta: float = 0) -> Call:
        """Returns a call that updates one output array, initialized from `initial_out`."""
        width, out = self._width, _copy_aligned(initial_out)
        x_pointer, out_pointer, beta_scalar = (
            _get_pointer(_copy_aligned(x)),
            _get_pointer(out),
            self._scalar_type(beta),
        )
        function = self._get_function("mv" if width == 1 else "mm")
        dense_args: tuple[object, ...] = (
            _ROW_MAJOR,
            x_pointer,
            width,
            width,
            beta_scalar,
            out_pointer,
            width,
        )
        if width == 1:
            dense_args = (x_pointer, beta_scalar, out_pointer)
        alpha_scalar = self._scalar_type(1)

        def run_product() -> tuple[np.ndarray]:
            _check_status(
                function(self._operation, alpha_scalar, self._handle, _GENERAL, *dense_args)
            )
            return (out,)

        return run_product

    def _get_function(self, name: str) -> Callable[..., int]:
        return getattr(_mkl, f"mkl_sparse_{self._prefix}_{name}")


def _chain_calls(calls: Sequence[Call]) -> Call:
    return lambda: [call()[0] for call in calls]


def _copy_aligned(array: np.ndarray) -> np.ndarray:
    """Returns a copy that starts on a cache line, as JAX's and PyTorch's arrays do."""
    buffer = np.empty(array.size + 16, array.dtype)
    offset = -buffer.ctypes.data % 64 // array.itemsize
    copy = buffer[offset : offset + array.size].reshape(array.shape)
    copy[...] = array
    return copy


def _get_pointer(array: np.ndarray) -> ctypes.c_void_p:
    return array.ctypes.data_as(ctypes.c_void_p)


def _check_status(status: int) -> None:
    if status:
        raise RuntimeError(f"MKL returned the status {status}")
