"""Kernels that call an XLA FFI handler."""

import collections
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxops._src.jax_compat import batch_partitioned_ffi_call
from jaxops._src.library.aliasing import iterate_aliased_arrays
from jaxops._src.library.keys import DispatchKey
from jaxops._src.library.partitioning import BatchGroups, find_batch_groups, get_batch_shape
from jaxops._src.library.primitive import OperatorPrimitive
from jaxops._src.library.signature import Arguments, Results, Signature

# XLA's names, which differ from the platform names of lowering rules.
_FFI_PLATFORMS = {DispatchKey.CPU: "cpu", DispatchKey.CUDA: "CUDA"}

_LIST_DTYPES = {"bool": np.bool_, "float": np.float64}

type Adapter = Callable[..., Any]
"""`adapter(call_handler, *arguments)` returns `call_handler(*buffers, **attributes)`."""
type Scratch = Callable[..., int]
"""`scratch(result_types, *buffers)` returns the size of the scratch buffer in bytes."""
type Buffers = Sequence[jax.Array | None]
type Attributes = dict[str, object]

# XLA rejects a second handler under one name, as when a notebook's cell is run again.
_registration_counts: collections.Counter[tuple[str, DispatchKey]] = collections.Counter()


class Handler:
    """The kernel that calls an FFI target. The arguments are those of `register_handler`."""

    def __init__(
        self,
        primitive: OperatorPrimitive,
        key: DispatchKey,
        capsule: object,
        adapter: Adapter | None = None,
        scratch: Scratch | None = None,
    ) -> None:
        self.signature = primitive.signature
        if key not in _FFI_PLATFORMS:
            raise ValueError(f"{self.signature.name}: expected key CPU or CUDA, got {key}")
        self.key = key
        self.scratch = scratch
        self._primitive = primitive
        self._adapter = adapter
        name = self.signature.name.replace("::", ".")
        _registration_counts[name, key] += 1
        count = _registration_counts[name, key]
        self.target = name if count == 1 else f"{name}.{count}"
        jax.ffi.register_ffi_target(self.target, capsule, platform=_FFI_PLATFORMS[key])
        # XLA partitions only the calls that also have a sharding rule.
        jax.ffi.register_ffi_target_as_batch_partitionable(self.target)

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        signature = self.signature
        arguments = signature.bind(args, kwargs)
        result_types = self._primitive.get_result_types(arguments)
        call = self._make_call(arguments, result_types)
        if self._adapter:
            returned = signature.make_partial(self._adapter, call.arguments, call)()
        else:
            tensors = signature.convert_tensors(call.arguments)
            buffers = jax.tree.leaves(tensors, is_leaf=lambda tensor: tensor is None)
            returned = call(*buffers, **signature.convert_statics(arguments))
        if (groups := call.groups) is None:
            return returned
        return signature.unpack_results(
            jax.tree.map(
                lambda result, result_type: groups.reshape_array(result, result_type.shape),
                signature.pack_results(returned),
                result_types,
            )
        )

    def extend_operands(
        self, call: HandlerCall, buffers: Buffers, attributes: Attributes
    ) -> tuple[Buffers, Attributes]:
        """Returns what the FFI target receives. A subclass can add to what the adapter passed."""
        return buffers, attributes

    def __str__(self) -> str:
        return f"FFI handler {self.target}"

    def _make_call(self, arguments: Arguments, result_types: Results) -> HandlerCall:
        device_count = self._primitive.get_device_count()
        # A scratch size is only valid for the global shapes, and XLA's partitioner drops aliases.
        if device_count > 1 and not self.scratch and not self.signature.aliases:
            core_ndims = self._primitive.use_core_ndims()
            tensors = self.signature.select_tensors(arguments)
            has_core_ndims = all(name in core_ndims or x is None for name, x in tensors.items())
            batch_shape = get_batch_shape(arguments, core_ndims) if has_core_ndims else ()
            if groups := find_batch_groups(batch_shape, tensors, device_count):
                grouped_types = jax.tree.map(
                    lambda result: result.update(shape=groups.split_shape(result.shape)),
                    result_types,
                )
                grouped_arguments = groups.split_arguments(arguments, core_ndims)
                return HandlerCall(self, grouped_arguments, grouped_types, groups)
        return HandlerCall(self, arguments, result_types, None)


class HandlerCall:
    """One call of a handler. An adapter receives it as `call_handler`.

    Attributes:
        arguments: The arguments that the adapter receives.
        result_types: The types of the results for `arguments`.
        groups: If the call may be partitioned, the leading dimension of each argument and result.
    """

    def __init__(
        self,
        handler: Handler,
        arguments: Arguments,
        result_types: Results,
        groups: BatchGroups | None,
    ) -> None:
        self._handler = handler
        self.arguments = arguments
        self.result_types = result_types
        self.groups = groups

    def __call__(self, /, *operands: jax.Array | None, **attributes: object) -> Any:
        handler, signature = self._handler, self._handler.signature
        optional_buffers, attributes = handler.extend_operands(self, operands, attributes)
        aliases = self._find_buffer_aliases(optional_buffers)
        buffers = [self._check_buffer(buffer) for buffer in optional_buffers]
        buffers = [self._fence(x) if index in aliases else x for index, x in enumerate(buffers)]
        types, structure = jax.tree.flatten(self.result_types)
        result_count = len(types)
        if handler.scratch:
            types = [*types, jax.ShapeDtypeStruct((handler.scratch(types, *buffers),), np.uint8)]
        attributes = {
            name: _convert_attribute(signature, name, value)
            for name, value in attributes.items()
            if value is not None
        }
        call_target: Callable[..., Sequence[jax.Array]] = (
            batch_partitioned_ffi_call(handler.target, types)
            if self.groups
            else jax.ffi.ffi_call(handler.target, types, input_output_aliases=aliases)
        )
        results = call_target(*buffers, **attributes)[:result_count]
        return signature.unpack_results(jax.tree.unflatten(structure, map(self._fence, results)))

    def _find_buffer_aliases(self, buffers: Buffers) -> dict[int, int]:
        """Maps the index of each written buffer to the index of its result."""
        signature, aliases = self._handler.signature, {}
        pairs = iterate_aliased_arrays(signature.aliases, self.arguments, self.result_types)
        for name, written_array, result_index in pairs:
            indices = [index for index, buffer in enumerate(buffers) if buffer is written_array]
            if not indices:
                raise ValueError(
                    f"{signature.name}: expected the adapter to pass '{name}' to the handler "
                    "unchanged, because it is aliased to a result"
                )
            aliases[indices[0]] = result_index
        return aliases

    def _check_buffer(self, buffer: jax.Array | None) -> jax.Array:
        """Returns `buffer`, or an empty array for None."""
        group_shape = (self.groups.count,) if self.groups else ()
        if buffer is None:
            return jnp.zeros((*group_shape, 0), bool)
        if group_shape and buffer.shape[:1] != group_shape:
            raise ValueError(
                f"{self._handler.signature.name}: with register_core_ndims, expected the adapter "
                f"to pass buffers with shape[:1] == {group_shape}, got shape {buffer.shape}"
            )
        return buffer

    def _fence(self, array: jax.Array) -> jax.Array:
        # XLA's GPU compiler fuses slices of operands, and updates with results, into a call. That
        # can drop an alias, or overlap a result with an operand that is still being read.
        is_cuda = self._handler.key is DispatchKey.CUDA
        return jax.lax.optimization_barrier(array) if is_cuda else array


def _convert_attribute(signature: Signature, name: str, value: object) -> object:
    if isinstance(value, tuple) and not value:
        base_types = {item.name: item.base_type for item in signature.schema.arguments}
        return np.zeros(0, _LIST_DTYPES.get(base_types.get(name, ""), np.int64))
    if isinstance(value, tuple):
        return np.asarray(value)
    return value.name if isinstance(value, np.dtype) else value
