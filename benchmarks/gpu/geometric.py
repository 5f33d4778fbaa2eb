"""The workloads on PyTorch Geometric's operations."""

import functools
from collections.abc import Callable, Sequence

import torch
import torch_geometric.utils
from torch import Tensor

from benchmarks.gpu.matrices import Csr
from benchmarks.gpu.timing import Program
from benchmarks.gpu.workloads import Workload


class Geometric:
    """The methods that are named after a kind take a workload's operands."""

    def __init__(self, matrix: Csr) -> None:
        self._matrix = matrix
        self._row, self._col = matrix.row.long(), matrix.indices.long()
        # Its fastest path for fixed values, which keeps the transposed pattern.
        self._edge_index = torch_geometric.EdgeIndex(
            torch.stack([self._row, self._col]), sparse_size=matrix.shape, sort_order="row"
        ).fill_cache_()

    def _scatter(self, values: Tensor, x: Tensor, row: Tensor, col: Tensor, reduce: str) -> Tensor:
        messages = values[:, None] * x.index_select(0, col)
        return torch_geometric.utils.scatter(messages, row, 0, self._matrix.shape[0], reduce)

    def compute_forward(self, values: Tensor, x: Tensor) -> Tensor:
        return self._edge_index.matmul(x, input_value=values)

    def compute_max(self, values: Tensor, x: Tensor) -> Tensor:
        return self._scatter(values, x, self._row, self._col, "max")

    def compute_gradients(self, *operands: Tensor) -> Sequence[Tensor]:
        multiply = functools.partial(self._scatter, row=self._row, col=self._col, reduce="sum")
        return _compute_with_gradients(multiply, *operands)

    def compute_max_gradients(self, *operands: Tensor) -> Sequence[Tensor]:
        return _compute_with_gradients(self.compute_max, *operands)

    def compute_gspmm_gradients(self, *operands: Tensor) -> Sequence[Tensor]:
        def convolve(edge: Tensor, x: Tensor) -> Tensor:
            messages = edge * x.index_select(0, self._col)
            return torch_geometric.utils.scatter(messages, self._row, 0, self._matrix.shape[0])

        return _compute_with_gradients(convolve, *operands)

    def compute_softmax(self, values: Tensor) -> Tensor:
        return torch_geometric.utils.softmax(values, self._row, num_nodes=self._matrix.shape[0])

    def compute_attention(self, *operands: Tensor) -> Sequence[Tensor]:
        q, k, v = inputs = [x.detach().requires_grad_() for x in operands[:-1]]
        products = q.index_select(0, self._row) * k.index_select(0, self._col)
        weights = self.compute_softmax(products.sum(-1) * q.shape[-1] ** -0.5)
        messages = weights[..., None] * v.index_select(0, self._col)
        result = torch_geometric.utils.scatter(messages, self._row, 0, len(q))
        return result.detach(), *torch.autograd.grad(result, inputs, operands[-1])

    def compute_building(self, values: Tensor, x: Tensor, row: Tensor, col: Tensor) -> Tensor:
        return self._scatter(values, x, row.long(), col, "sum")

    def compute_gcn_step(self, values: Tensor, x: Tensor, *weights: Tensor) -> Sequence[Tensor]:
        parameters = [weight.detach().requires_grad_() for weight in weights]
        for weight in parameters[:-1]:
            x = self.compute_forward(values, x @ weight).relu()
        loss = self.compute_forward(values, x @ parameters[-1]).square().mean()
        return torch.autograd.grad(loss, parameters)

    def prepare(self, workload: Workload) -> Program:
        def call_once() -> Sequence[Tensor]:
            results = getattr(self, f"compute_{workload.kind}")(*workload.operands)
            return results if isinstance(results, tuple) else [results]

        return Program(call_once, call_once, 1, torch.cuda.current_stream())


def _compute_with_gradients(
    function: Callable[[Tensor, Tensor], Tensor], values: Tensor, x: Tensor, cotangent: Tensor
) -> Sequence[Tensor]:
    inputs = values.detach().requires_grad_(), x.detach().requires_grad_()
    result = function(*inputs)
    return result.detach(), *torch.autograd.grad(result, inputs, cotangent)
