"""Connects each operator to the compiled handlers of the same name."""

import functools
import math
import warnings
from collections.abc import Sequence
from typing import Any, override

import jax
import jax.numpy as jnp
import numpy as np

from jaxops._src import backends, launch_log
from jaxops._src.library.handler import (
    Adapter,
    Attributes,
    Buffers,
    Handler,
    HandlerCall,
    Scratch,
)
from jaxops._src.library.keys import DispatchKey
from jaxops._src.library.operator import Operator
from jaxops._src.library.signature import ArrayType, format_array_type
from jaxops._src.ops.common.guard import make_guard


class CpuHandler(Handler):
    """Passes the matrix's guard as the first buffer, and the `site` and `poison` attributes."""

    def __init__(self, op: Operator, adapter: Adapter | None) -> None:
        self._name = _get_handler_name(op)
        super().__init__(op.primitive, DispatchKey.CPU, backends.cpu.HANDLERS[self._name], adapter)

    @override
    def extend_operands(
        self, call: HandlerCall, buffers: Buffers, attributes: Attributes
    ) -> tuple[Buffers, Attributes]:
        # If one shard raised an error, the others would block in their next collective.
        poison = bool(call.groups or jax.sharding.get_abstract_mesh().manual_axes)
        site = _register_site(self._name, buffers)
        return [get_guard(call), *buffers], attributes | {"site": site, "poison": poison}


class CudaHandler(Handler):
    """Passes the `site` attribute. If the GPU cannot run the handler, it runs the reference."""

    def __init__(self, op: Operator, adapter: Adapter | None, scratch: Scratch | None) -> None:
        self._op = op
        self._name = _get_handler_name(op)
        stages = {
            "initialize": backends.cuda.INITIALIZERS[self._name],
            "execute": backends.cuda.HANDLERS[self._name],
        }
        super().__init__(op.primitive, DispatchKey.CUDA, stages, adapter, scratch)

    @override
    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        if backends.get_cuda_unavailable_reason():
            return _run_reference(self._op, *args, **kwargs)
        return super().__call__(*args, **kwargs)

    @override
    def extend_operands(
        self, call: HandlerCall, buffers: Buffers, attributes: Attributes
    ) -> tuple[Buffers, Attributes]:
        return buffers, attributes | {"site": _register_site(self._name, buffers)}


def register_cpu(op: Operator, adapter: Adapter | None = None) -> None:
    """Registers the CPU handler of `op`. `adapter` is as for `Operator.register_handler`."""
    op.register_kernel("CPU", CpuHandler(op, adapter))


def register_cuda(
    op: Operator, adapter: Adapter | None = None, scratch: Scratch | None = None
) -> None:
    """Registers the CUDA handler of `op`, or without the CUDA module, a warning and a fallback."""
    if backends.cuda:
        op.register_kernel("CUDA", CudaHandler(op, adapter, scratch))
    else:
        op.register_kernel("CUDA", functools.partial(_run_reference, op))


def get_guard(call: HandlerCall) -> jax.Array | None:
    """Returns the guard of the matrix in `call`, if there is one."""
    csr_index: Any = call.arguments.get("csr_index")
    guard = csr_index.guard if csr_index else None
    if guard is None or guard.ndim == 1:
        return guard
    # A `cond` with a mapped predicate runs each branch for every batch element, and JAX makes up
    # residuals of zeros for those that do not take it. Such a matrix is empty, and not corrupt.
    with jax.numpy_rank_promotion("allow"):
        is_made_up = (guard == 0).all(-1, keepdims=True) & (csr_index.indptr[..., -1:] == 0)
        return jnp.where(is_made_up, make_guard(np.zeros(0, np.int32)).astype(guard.dtype), guard)


def get_sort_scratch_bytes(result_types: Sequence[ArrayType], *buffers: ArrayType) -> int:
    """Returns the scratch size that a CUDA handler needs to build a compressed index."""
    indptr, indices, _ = result_types
    batch_size, row_count = math.prod(indptr.shape[:-1]), indptr.shape[-1] - 1
    capacity, index_bytes = indices.shape[-1], indices.dtype.itemsize
    return backends.cuda.get_sort_scratch_bytes(batch_size, row_count, capacity, index_bytes)


def _get_handler_name(op: Operator) -> str:
    return op.schema.name.removeprefix("jaxops::")


def _register_site(handler_name: str, buffers: Buffers) -> int:
    types = ", ".join(format_array_type(buffer) for buffer in buffers if buffer is not None)
    return launch_log.register_site(f"{handler_name}({types})")


def _run_reference(op: Operator, /, *args: Any, **kwargs: Any) -> Any:
    _warn_about_reference()
    return op.redispatch(*args, **kwargs)


@functools.cache
def _warn_about_reference() -> None:
    reason = backends.get_cuda_unavailable_reason()
    message = f"jaxops runs its slow reference on the GPU, because {reason}."
    warnings.warn(message, RuntimeWarning, stacklevel=1)
