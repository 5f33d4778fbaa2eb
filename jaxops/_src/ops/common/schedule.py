"""The schedule of the CUDA kernels, which divides each row into segments of bounded length.

It is a pure function of `indptr` that appears only when a call is lowered for CUDA. So a matrix has
no leaf for it, and XLA merges the equal schedules of one computation.
"""

import math
from collections.abc import Callable, Sequence
from typing import Protocol, cast, override

import jax
import jax.numpy as jnp
import numpy as np

from jaxops._src import backends
from jaxops._src.library.handler import Adapter, Attributes, Buffers, HandlerCall
from jaxops._src.library.operator import Operator, define
from jaxops._src.library.signature import ArrayType
from jaxops._src.ops.common.native import CudaHandler, get_guard, register_cuda

schedule_op = define(
    "jaxops::schedule(Tensor indptr, Tensor? guard, *, int capacity, int segment_length) -> Tensor"
)


class Plan(Protocol):
    """The fields of the CUDA module's plan that determine the sizes of buffers."""

    @property
    def segment_length(self) -> int: ...

    @property
    def scratch_bytes(self) -> int: ...


type Planner = Callable[..., Plan]
"""`planner(result_types, indptr, indices, value_indices, *other_buffers)` returns the plan."""


def _infer_result_type(
    indptr: ArrayType, guard: ArrayType | None, *, capacity: int, segment_length: int
) -> jax.ShapeDtypeStruct:
    row_count = indptr.shape[-1] - 1
    word_count = backends.cuda.get_schedule_word_count(row_count, capacity, segment_length)
    return jax.ShapeDtypeStruct((*indptr.shape[:-1], word_count), np.int32)


def get_problem_size(
    batch_shape: Sequence[int], indptr: ArrayType, indices: ArrayType, dense: ArrayType
) -> object:
    """Returns the sizes that a plan depends on. `indices` selects rows of the operand `dense`."""
    return backends.cuda.ProblemSize(
        batch_size=math.prod(batch_shape),
        row_count=indptr.shape[-1] - 1,
        capacity=indices.shape[-1],
        width=dense.shape[-1],
        operand_row_count=math.prod(dense.shape[:-1]),
        dtype=backends.cuda.DType[dense.dtype.name],
    )


def make_plan(
    operation: str,
    batch_shape: Sequence[int],
    indptr: ArrayType,
    indices: ArrayType,
    dense: ArrayType,
) -> Plan:
    """Returns the plan that the handler will make for `operation`, a member of `Operation`."""
    size = get_problem_size(batch_shape, indptr, indices, dense)
    return backends.cuda.make_plan(backends.cuda.Operation[operation], size)


class ScheduledHandler(CudaHandler):
    """Appends the schedule to the buffers, which start with a compressed index."""

    def __init__(self, op: Operator, adapter: Adapter, planner: Planner) -> None:
        super().__init__(op, adapter, self._get_scratch_bytes)
        self._planner = planner

    @override
    def extend_operands(
        self, call: HandlerCall, buffers: Buffers, attributes: Attributes
    ) -> tuple[Buffers, Attributes]:
        plan = self._planner(jax.tree.leaves(call.result_types), *buffers)
        indptr, indices = cast("Sequence[jax.Array]", buffers[:2])
        if (guard := get_guard(call)) is not None:
            # Each schedule checks one guard.
            batch_shape = jnp.broadcast_shapes(indptr.shape[:-1], guard.shape[:-1])
            indptr = jnp.broadcast_to(indptr, batch_shape + indptr.shape[-1:])
            guard = jnp.broadcast_to(guard, batch_shape + guard.shape[-1:])
        schedule = schedule_op(
            indptr, guard, capacity=indices.shape[-1], segment_length=plan.segment_length
        )
        return super().extend_operands(call, [indptr, *buffers[1:], schedule], attributes)

    def _get_scratch_bytes(self, result_types: Sequence[ArrayType], *buffers: ArrayType) -> int:
        return self._planner(result_types, *buffers[:-1]).scratch_bytes


def register_scheduled(op: Operator, adapter: Adapter, planner: Planner) -> None:
    """Like `register_cuda`, for a handler that takes a schedule."""
    if backends.cuda:
        op.register_kernel("CUDA", ScheduledHandler(op, adapter, planner))
    else:
        register_cuda(op)


schedule_op.register_abstract_eval(_infer_result_type)
register_cuda(schedule_op, scratch=lambda result_types, *buffers: 0)
