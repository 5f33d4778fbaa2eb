"""The operations that SciPy supports."""

import functools

import numpy as np
from scipy.sparse import sparray

from benchmarks.operations import cast_operands
from jaxops._src.bench.implementations import Call, Scipy, squeeze_column
from jaxops._src.bench.workload import Workload


def _make_matmul_call(left: sparray | np.ndarray, right: sparray | np.ndarray) -> Call:
    return lambda: (np.ascontiguousarray(left @ right),)


class ScipyOperations(Scipy):
    def prepare_transposed(self, workload: Workload) -> Call:
        return _make_matmul_call(self._matrix.T, squeeze_column(workload.cotangent))

    prepare_eager = prepare_unsorted = Scipy.prepare_forward
    prepare_adjoint_a = prepare_transposed

    def prepare_adjoint_b(self, workload: Workload) -> Call:
        return _make_matmul_call(self._matrix, np.asfortranarray(workload.x))

    def prepare_from_left(self, workload: Workload) -> Call:
        return _make_matmul_call(workload.cotangent.T.copy(), self._matrix)

    def prepare_transposed_from_left(self, workload: Workload) -> Call:
        return _make_matmul_call(workload.x.T.copy(), self._matrix.T)

    def _prepare_in_dtype(self, workload: Workload, dtype: str) -> Call:
        matrix, x = cast_operands(workload, dtype)
        return _make_matmul_call(matrix, squeeze_column(x))

    prepare_float64 = functools.partialmethod(_prepare_in_dtype, dtype="float64")
    prepare_complex64 = functools.partialmethod(_prepare_in_dtype, dtype="complex64")
