"""PyTorch's CSR kernels, called directly, since its own backward pass is slower."""

import functools
import operator
import warnings
from collections.abc import Callable, Sequence

import numpy as np
import torch
from scipy.sparse import csr_array
from torch import Tensor

from benchmarks.operations import cast_operands, make_batch
from jaxops._src.bench.implementations import Call, Implementation, squeeze_column
from jaxops._src.bench.workload import Workload
from jaxops.bench.timing import median_seconds

warnings.filterwarnings("ignore", "Sparse CSR tensor support is in beta")


type Matmul = Callable[[Tensor, Tensor], Tensor]


def _matmul_into_empty(matrix: Tensor, dense: Tensor) -> Tensor:
    """Unlike `@`, this does not clear the result first."""
    out = dense.new_empty((matrix.shape[0], *dense.shape[1:]))
    function = torch.addmv if dense.ndim == 1 else torch.addmm
    return function(out, matrix, dense, beta=0, out=out)


class Torch(Implementation):
    def __init__(self, matrix: csr_array) -> None:
        self._matrix = self._convert_matrix(matrix)
        self._transpose = self._convert_matrix(matrix.T.tocsr())

    def prepare_forward(self, workload: Workload) -> Call:
        return self._make_matmul_call(self._matrix, _to_tensor(workload.x))

    def prepare_gradient(self, workload: Workload) -> Call:
        x, cotangent = _to_tensor(workload.x), _to_tensor(workload.cotangent)
        left, right = cotangent.reshape(workload.cotangent.shape), x.reshape(workload.x.shape).T
        compute_product, compute_x_gradient = (
            self._make_matmul_call(self._matrix, x),
            self._make_matmul_call(self._transpose, cotangent),
        )
        return lambda: (
            *compute_product(),
            torch.sparse.sampled_addmm(self._matrix, left, right, beta=0).values(),
            *compute_x_gradient(),
        )

    def _make_matmul_call(self, matrix: Tensor, dense: Tensor) -> Call:
        matmul = self._select_fastest(matrix, dense)
        return lambda: (matmul(matrix, dense),)

    def _select_fastest(self, matrix: Tensor, dense: Tensor) -> Matmul:
        """Times PyTorch's functions for `matrix @ dense`, and returns the fastest."""
        candidates: list[Matmul] = [operator.matmul, _matmul_into_empty]
        if dense.ndim == 2 and dense.is_floating_point():
            candidates.append(functools.partial(torch.sparse.mm, reduce="sum"))

        def measure_seconds(candidate: Matmul) -> float:
            candidate(matrix, dense)
            return median_seconds(lambda: candidate(matrix, dense), min_duration_seconds=0.03)

        return min(candidates, key=measure_seconds)

    def _convert_matrix(self, matrix: csr_array) -> Tensor:
        arrays = map(torch.tensor, (matrix.indptr, matrix.indices, matrix.data))
        return torch.sparse_csr_tensor(*arrays, matrix.shape, check_invariants=False)


class TorchOperations(Torch):
    """The other operations. PyTorch has no `vmap` over sparse tensors, so a batch is a loop."""

    def prepare_transposed(self, workload: Workload) -> Call:
        return self._make_matmul_call(self._transpose, _to_tensor(workload.cotangent))

    prepare_eager = prepare_unsorted = Torch.prepare_forward
    prepare_adjoint_a = prepare_transposed

    def prepare_adjoint_b(self, workload: Workload) -> Call:
        x = torch.tensor(workload.x.T.copy())
        matmul = self._select_fastest(self._matrix, torch.tensor(workload.x))
        return lambda: (matmul(self._matrix, x.T.contiguous()),)

    def prepare_from_left(self, workload: Workload) -> Call:
        return self._make_left_matmul_call(workload.cotangent, self._transpose)

    def prepare_transposed_from_left(self, workload: Workload) -> Call:
        return self._make_left_matmul_call(workload.x, self._matrix)

    def _make_left_matmul_call(self, dense: np.ndarray, transpose: Tensor) -> Call:
        if dense.shape[1] == 1:
            return self._make_matmul_call(transpose, _to_tensor(dense))
        x, matmul = (
            torch.tensor(dense.T.copy()),
            self._select_fastest(transpose, torch.tensor(dense)),
        )
        return lambda: (matmul(transpose, x.T.contiguous()).T.contiguous(),)

    def prepare_sddmm(self, workload: Workload) -> Call:
        u, v = torch.tensor(workload.cotangent), torch.tensor(workload.x)
        return lambda: (torch.sparse.sampled_addmm(self._matrix, u, v.T, beta=0).values(),)

    def prepare_addmm(self, workload: Workload) -> Call:
        c, x = _to_tensor(workload.cotangent), _to_tensor(workload.x)
        function = torch.addmv if x.ndim == 1 else torch.addmm
        return lambda: (function(c, self._matrix, x),)

    def _prepare_reduction(
        self, workload: Workload, reduce: str, dtype: torch.dtype = torch.float32
    ) -> Call:
        matrix, x = self._matrix.to(dtype), torch.tensor(workload.x, dtype=dtype)
        return lambda: (torch.sparse.mm(matrix, x, reduce=reduce),)

    prepare_mean = functools.partialmethod(_prepare_reduction, reduce="mean")
    prepare_max = functools.partialmethod(_prepare_reduction, reduce="amax")
    prepare_min = functools.partialmethod(_prepare_reduction, reduce="amin")
    prepare_bfloat16 = functools.partialmethod(
        _prepare_reduction, reduce="sum", dtype=torch.bfloat16
    )

    def prepare_max_gradient(self, workload: Workload) -> Call:
        x, cotangent = (
            torch.tensor(workload.x, requires_grad=True),
            torch.tensor(workload.cotangent),
        )
        return lambda: torch.autograd.grad(
            torch.sparse.mm(self._matrix, x, reduce="amax"), x, cotangent
        )

    def prepare_softmax(self, workload: Workload) -> Call:
        row = torch.tensor(workload.matrix.tocoo().row)
        return lambda: (self._compute_softmax(self._matrix.values(), row),)

    def prepare_attention(self, workload: Workload) -> Call:
        q, k, v = map(torch.tensor, (workload.cotangent, workload.x, -workload.x))
        row, scale = torch.tensor(workload.matrix.tocoo().row), q.shape[1] ** -0.5
        matmul = self._select_fastest(self._matrix, v)

        def compute_attention() -> Sequence[Tensor]:
            scores = torch.sparse.sampled_addmm(self._matrix, q, k.T, beta=0, alpha=scale)
            scores.values().copy_(self._compute_softmax(scores.values(), row))
            return (matmul(scores, v),)

        return compute_attention

    def prepare_mapped_operand(self, workload: Workload) -> Call:
        operands = torch.tensor(make_batch(squeeze_column(workload.x)))
        return self._make_loop_call([(self._matrix, x) for x in operands])

    def prepare_mapped_values(self, workload: Workload) -> Call:
        a, x = self._matrix, _to_tensor(workload.x)
        matrices = [
            torch.sparse_csr_tensor(
                a.crow_indices(), a.col_indices(), values, a.shape, check_invariants=False
            )
            for values in torch.tensor(make_batch(workload.matrix.data))
        ]
        return self._make_loop_call([(matrix, x) for matrix in matrices])

    def prepare_mapped_matrix(self, workload: Workload) -> Call:
        operands = torch.tensor(make_batch(squeeze_column(workload.x)))
        return self._make_loop_call([(self._matrix.clone(), x) for x in operands])

    def _make_loop_call(self, pairs: Sequence[tuple[Tensor, Tensor]]) -> Call:
        matmul = self._select_fastest(*pairs[0])
        return lambda: [matmul(*pair) for pair in pairs]

    def _prepare_in_dtype(self, workload: Workload, dtype: str) -> Call:
        matrix, dense = cast_operands(workload, dtype)
        return self._make_matmul_call(self._convert_matrix(matrix), _to_tensor(dense))

    prepare_float64 = functools.partialmethod(_prepare_in_dtype, dtype="float64")
    prepare_complex64 = functools.partialmethod(_prepare_in_dtype, dtype="complex64")

    def _compute_softmax(self, scores: Tensor, row: Tensor) -> Tensor:
        """`torch.sparse.softmax` does not support CSR tensors."""

        def broadcast_row_reduction(values: Tensor, reduce: str) -> Tensor:
            row_reductions = torch.segment_reduce(
                values, reduce, offsets=self._matrix.crow_indices()
            )
            return row_reductions.index_select(0, row)

        exponentials = (scores - broadcast_row_reduction(scores, "max")).exp_()
        return exponentials.div_(broadcast_row_reduction(exponentials, "sum"))


def _to_tensor(array: np.ndarray) -> Tensor:
    return torch.from_dlpack(squeeze_column(array)).clone()
