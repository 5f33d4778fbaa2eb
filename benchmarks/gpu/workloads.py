"""The timed workloads. Each implementation has a function for each `kind` that it supports."""

import dataclasses
import itertools
from collections.abc import Sequence

import torch
from torch import Tensor

from benchmarks.gpu.matrices import Csr

GCN_CLASS_COUNT = 40
ATTENTION_HEAD_COUNT = 8


@dataclasses.dataclass(frozen=True)
class Workload:
    kind: str
    matrix: Csr
    operands: Sequence[Tensor]
    """The function's arguments after the pattern."""
    byte_count: int | None
    """The minimum memory traffic: each input and each result once."""
    call_count: int
    """The calls in one timed program."""
    tolerance: float
    """Between two implementations, relative to the largest element."""


def make_workload(kind: str, matrix: Csr, width: int, dtype: str = "float32") -> Workload:
    """A `width` of 1 gives vectors."""
    element_type = getattr(torch, dtype)
    core_shape = () if width == 1 else (width,)
    cotangent, x = (torch.randn(size, *core_shape, dtype=element_type) for size in matrix.shape)
    values = matrix.values.to(element_type)
    pattern_bytes = matrix.indptr.nbytes + matrix.indices.nbytes
    product_bytes = pattern_bytes + values.nbytes + x.nbytes + cotangent.nbytes
    tolerance = 1e-4 if dtype == "float32" else 5e-2

    operands: Sequence[Tensor]
    byte_count: int | None
    match kind:
        case "forward" | "max":
            operands, byte_count = (values, x), product_bytes
        case "gradients" | "max_gradients":
            operands = values, x, cotangent
            byte_count = 2 * product_bytes + values.nbytes + x.nbytes
        case "gspmm_gradients":
            edge = torch.randn(matrix.nnz, *core_shape, dtype=element_type)
            operands = edge, x, cotangent
            byte_count = 2 * (product_bytes - values.nbytes) + 3 * edge.nbytes + x.nbytes
        case "softmax":
            operands, byte_count = (values,), pattern_bytes + 2 * values.nbytes
        case "attention":
            q, k = torch.randn_like(cotangent), torch.randn_like(x)
            operands = [y.view(len(y), ATTENTION_HEAD_COUNT, -1) for y in (q, k, x, cotangent)]
            byte_count = 2 * pattern_bytes + 4 * (x.nbytes + cotangent.nbytes)
        case "building":
            permutation = torch.randperm(matrix.nnz)
            operands = values[permutation], x, matrix.row[permutation], matrix.indices[permutation]
            byte_count = product_bytes + matrix.row.nbytes
        case "gcn_step":
            sizes = itertools.pairwise((width, width, width, GCN_CLASS_COUNT))
            weights = [torch.randn(shape) / shape[0] ** 0.5 for shape in sizes]
            # The dense products run in TF32, and the time of those has no bound from bytes.
            operands, byte_count, tolerance = (values, x, *weights), None, 5e-2
        case _:
            raise ValueError(f"unknown kind {kind!r}")
    call_count = min(max((8 << 30) // (product_bytes + matrix.nnz * width * 4), 2), 20)
    return Workload(kind, matrix, operands, byte_count, call_count, tolerance)
