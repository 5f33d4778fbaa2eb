"""The JAX primitive of an operator.

JAX's rules receive flat lists of arrays, and an operator's rules receive its schema's arguments.
This module converts between the two, and handles what all operators share: varying axes under
`shard_map`, sharding types, symbolic zeros, and the dispatch scope of the call.
"""

import contextvars
import functools
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass, field
from typing import Any, Literal, NamedTuple

import jax
import jax.numpy as jnp
from jax.sharding import NamedSharding, PartitionSpec
from jax.tree_util import PyTreeDef

from jaxops._src import jax_compat
from jaxops._src.jax_compat import LoweringContext, ShapedArray, Zero, source_info_util
from jaxops._src.library.invalidation import UsageTracker
from jaxops._src.library.keys import BACKEND_OF_PLATFORM, DispatchKey, LocalKeys, local_keys
from jaxops._src.library.partitioning import CoreNdims
from jaxops._src.library.placement import broadcast_varying_axes, reshard_axis, reshard_like
from jaxops._src.library.signature import Arguments, Results, Signature, format_array_type

type Rule = Callable[..., Any]
type RuleName = Literal["abstract_eval", "jvp", "forward", "transpose", "batching", "varying_axes"]
type KernelScope = AbstractContextManager[Callable[[], Any]]
"""Yields a kernel with its arguments applied. Within the scope, the kernel can redispatch."""
type _Axes = Sequence[int | None]


@dataclass(frozen=True)
class _Call:
    """The primitive's only parameter: everything about a call except its arrays."""

    structure: PyTreeDef
    statics: tuple[tuple[str, object], ...]
    statics_repr: str
    """4 equals 4.0 and 0.0 equals -0.0, but a kernel can distinguish them."""
    scope: LocalKeys
    operand_types: tuple[object, ...]
    result_types: Results = field(compare=False)
    """The result of the abstract eval for `operand_types`."""

    def __repr__(self) -> str:
        statics = [f"{name}={value}" for name, value in self.statics]
        return f"({', '.join([*statics, f'keys={self.scope}'])})"


class _Lowering(NamedTuple):
    """The call whose backend kernel is being traced."""

    arguments: Arguments
    result_types: Results
    device_count: int


class OperatorPrimitive:
    """Binds an operator's calls, and runs its rules when JAX transforms or lowers them."""

    def __init__(
        self,
        signature: Signature,
        usage: UsageTracker,
        select_backend_kernel: Callable[[DispatchKey, Arguments], KernelScope],
    ) -> None:
        self.signature = signature
        self.rules: dict[RuleName, Rule | None] = {}
        self._core_ndims: CoreNdims = {}
        self._usage = usage
        self._select_backend_kernel = select_backend_kernel
        self._lowering = contextvars.ContextVar[_Lowering | None](signature.name, default=None)
        # The lowering is not cached, so that a kernel can read the source line of each call.
        self._primitive = jax_compat.define_primitive(
            signature.name,
            abstract_eval=self._evaluate_abstractly,
            jvp=_restore_scope(self._compute_jvp),
            transpose=_restore_scope(self._transpose),
            batch=_restore_scope(self._batch),
            lower=self._lower,
        )

    def set_rule(self, name: RuleName, rule: Rule | None) -> None:
        if self.rules.get(name) is not rule:
            self.rules[name] = rule
            self._usage.invalidate_caches(name)

    def set_core_ndims(self, core_ndims: CoreNdims) -> None:
        if self._core_ndims != core_ndims:
            self._core_ndims = dict(core_ndims)
            self._usage.invalidate_caches("core_ndims")

    def use_core_ndims(self) -> CoreNdims:
        self._usage.record_use("core_ndims")
        return self._core_ndims

    def bind(self, arguments: Arguments) -> Any:
        signature = self.signature
        arrays, structure = jax.tree.flatten(signature.convert_tensors(arguments))
        if not self.rules.get("varying_axes"):
            arrays = broadcast_varying_axes(arrays)
        statics = signature.convert_statics(arguments)
        avals = [jax.typeof(array) for array in arrays]
        tensors = signature.name_tensors(jax.tree.unflatten(structure, avals))
        call = _Call(
            structure,
            tuple(statics.items()),
            repr(statics),
            local_keys.value,
            _get_operand_types(avals),
            self._infer_result_types(tensors | statics),
        )
        results = self._primitive.bind(*arrays, call=call)
        return self._unflatten_results(results, call.result_types)

    def get_result_types(self, arguments: Arguments) -> Results:
        """Returns a `ShapeDtypeStruct` for each array of each result."""
        lowering = self._lowering.get()
        if lowering and all(value is lowering.arguments[name] for name, value in arguments.items()):
            return lowering.result_types
        return self._infer_result_types(arguments)

    def get_device_count(self) -> int:
        """Returns the number of devices that XLA partitions the current lowering over."""
        lowering = self._lowering.get()
        return lowering.device_count if lowering else 1

    def _infer_result_types(self, arguments: Arguments) -> Results:
        signature = self.signature
        returned = signature.apply(self._use_required_rule("abstract_eval"), arguments)
        result_types = jax.tree.map(_to_result_type, signature.pack_results(returned))
        signature.check_aliases(arguments, result_types)
        return result_types

    def _get_call_result_types(self, operands: Sequence[Any], call: _Call) -> Results:
        """Reuses the types from `bind`, unless a jaxpr is evaluated on operands of other types."""
        avals = [x if isinstance(x, ShapedArray) else jax.typeof(x) for x in operands]
        if _get_operand_types(avals) == call.operand_types:
            return call.result_types
        return self._infer_result_types(self._unflatten_arguments(avals, call))

    def _unflatten_tensors(self, leaves: Sequence[Any], call: _Call) -> Arguments:
        return self.signature.name_tensors(jax.tree.unflatten(call.structure, leaves))

    def _unflatten_arguments(self, leaves: Sequence[Any], call: _Call) -> Arguments:
        return self._unflatten_tensors(leaves, call) | dict(call.statics)

    def _unflatten_results(self, results: Sequence[jax.Array], result_types: Results) -> Any:
        structure = jax.tree.structure(result_types)
        return self.signature.unpack_results(jax.tree.unflatten(structure, results))

    def _get_flagged_names(self, flags: Sequence[bool], call: _Call) -> list[str]:
        flags_by_name = self._unflatten_tensors(flags, call)
        return [name for name, value in flags_by_name.items() if any(jax.tree.leaves(value))]

    def _use_optional_rule(self, name: RuleName) -> Rule | None:
        self._usage.record_use(name)
        return self.rules.get(name)

    def _use_required_rule(self, name: RuleName) -> Rule:
        rule = self.rules.get(name)
        if rule is None:
            raise NotImplementedError(
                f"{self.signature.name} has no {name.replace('_', ' ')} rule; "
                f"add one with register_{name}"
            )
        self._usage.record_use(name)
        return rule

    def _evaluate_abstractly(self, *avals: ShapedArray, call: _Call) -> list[ShapedArray]:
        # A kernel receives replicated arrays, so its results are replicated too.
        meshes = [aval.sharding.mesh for aval in avals if not aval.sharding.mesh.empty]
        mesh = meshes[0] if meshes else jax.sharding.get_abstract_mesh()
        replicated = NamedSharding(mesh, PartitionSpec())
        manual_axis_type = avals[0].manual_axis_type if avals else jax.sharding.ManualAxisType()
        if mesh.manual_axes:
            self._usage.record_use("varying_axes")
        if rule := self.rules.get("varying_axes"):
            varying_axes = self.signature.apply(rule, self._unflatten_arguments(avals, call))
            manual_axis_type = jax.sharding.ManualAxisType(varying=frozenset(varying_axes))
        return [
            ShapedArray(
                result.shape,
                result.dtype,
                result.weak_type,
                sharding=replicated,
                manual_axis_type=manual_axis_type,
            )
            for result in jax.tree.leaves(self._get_call_result_types(avals, call))
        ]

    def _lower(self, context: LoweringContext, *operands: object, call: _Call) -> object:
        # JAX cannot export an uncached rule for each platform, so one rule selects the backend.
        platforms = context.platforms or context.module_context.platforms
        if len(platforms) == 1:
            function = functools.partial(self._trace_kernel, context, call, platforms[0])
        else:
            function = functools.partial(self._trace_platform_switch, context, call, platforms)
        return jax_compat.lower_fun(function)(context, *operands)

    def _trace_kernel(
        self, context: LoweringContext, call: _Call, platform: str, *arrays: jax.Array
    ) -> list[jax.Array]:
        """Traces the kernel for `platform` in the scope and at the source line of the call."""
        backend = BACKEND_OF_PLATFORM.get(platform, DispatchKey.Reference)
        arguments = self._unflatten_arguments(arrays, call)
        result_types = self._get_call_result_types(arrays, call)
        lowering = _Lowering(arguments, result_types, jax_compat.get_device_count(context))
        with (
            local_keys(call.scope),
            source_info_util.user_context(context.traceback),
            self._lowering.set(lowering),
            self._select_backend_kernel(backend, arguments) as kernel,
        ):
            results = self.signature.pack_results(kernel())
        expected, actual = jax.tree.map(format_array_type, (result_types, results))
        if actual != expected:
            raise TypeError(
                f"{self.signature.name}: expected the kernel for {backend} to return {expected}, "
                f"as the abstract eval does, got {actual}"
            )
        return jax.tree.leaves(results)

    def _trace_platform_switch(
        self, context: LoweringContext, call: _Call, platforms: Sequence[str], *arrays: jax.Array
    ) -> list[jax.Array]:
        def trace_branch(platform: str, *arrays: jax.Array) -> list[jax.Array]:
            # Branches must have equal types, but a reference's types follow its operands.
            results = self._trace_kernel(context, call, platform, *arrays)
            results = list(map(reshard_like, results, context.avals_out, strict=True))
            return broadcast_varying_axes([*results, *arrays])[: len(results)]

        branches = {platform: functools.partial(trace_branch, platform) for platform in platforms}
        return jax.lax.platform_dependent(*arrays, **branches)

    def _compute_jvp(
        self, primals: Sequence[jax.Array], tangents: Sequence[jax.Array | Zero], *, call: _Call
    ) -> tuple[list[jax.Array], list[jax.Array | Zero]]:
        signature = self.signature
        names = self._get_flagged_names([not _is_zero(tangent) for tangent in tangents], call)
        if not names:
            results = self._primitive.bind(*primals, call=call)
            return results, [_make_zero_tangent(result) for result in results]

        rule = self._use_required_rule("jvp")
        arguments = self._unflatten_arguments(primals, call)
        result_types = self._get_call_result_types(primals, call)
        if forward := self._use_optional_rule("forward"):
            returned, residuals = signature.apply(forward, arguments)
            results = jax.tree.leaves(returned)
        else:
            results = self._primitive.bind(*primals, call=call)
            residuals = self._unflatten_results(results, result_types)
        tangents_by_name = self._unflatten_tensors(tangents, call)
        nonzero_tangents = {name: _instantiate_zeros(tangents_by_name[name]) for name in names}
        returned = signature.apply(rule, arguments, nonzero_tangents, residuals)
        structure: Any = jax.tree.structure(result_types)
        result_tangents = structure.flatten_up_to(signature.pack_results(returned))
        return results, list(map(self._check_tangent, result_tangents, results, strict=True))

    def _check_tangent(self, tangent: jax.Array | None, result: jax.Array) -> jax.Array | Zero:
        """Returns `tangent` with the sharding of `result`, or a symbolic zero for None."""
        if tangent is None:
            return _make_zero_tangent(result)
        if jnp.shape(tangent) != result.shape:
            raise TypeError(
                f"{self.signature.name}: expected the JVP rule to return a tangent of shape "
                f"{result.shape}, got {jnp.shape(tangent)}"
            )
        return reshard_like(tangent, jax.typeof(result).to_tangent_aval())

    def _transpose(
        self, cotangents: Sequence[jax.Array | Zero], *operands: Any, call: _Call
    ) -> list[jax.Array | None]:
        if all(isinstance(cotangent, Zero) for cotangent in cotangents):
            return [None] * len(operands)
        linear_flags = [jax_compat.is_undefined_primal(operand) for operand in operands]
        leaves = [
            operand.aval if is_linear else operand
            for operand, is_linear in zip(operands, linear_flags, strict=True)
        ]
        result_types = self._get_call_result_types(leaves, call)
        cotangent = self._unflatten_results(_instantiate_zeros(list(cotangents)), result_types)
        linear_names = frozenset(self._get_flagged_names(linear_flags, call))
        arguments = self._unflatten_arguments(leaves, call)
        rule = self._use_required_rule("transpose")
        cotangents_by_name = self.signature.apply(rule, arguments, cotangent, linear_names)

        operand_cotangents: list[jax.Array | None] = []
        for item in self.signature.tensors:
            if item.name not in linear_names:
                operand_cotangents += [None] * len(jax.tree.leaves(arguments[item.name]))
            elif item.is_list:
                pairs = zip(cotangents_by_name[item.name], arguments[item.name], strict=True)
                operand_cotangents += [value for value, operand in pairs if operand is not None]
            else:
                operand_cotangents.append(cotangents_by_name[item.name])
        return [
            reshard_like(value, aval) if is_linear and value is not None else None
            for value, aval, is_linear in zip(operand_cotangents, leaves, linear_flags, strict=True)
        ]

    def _batch(
        self, axis_data: Any, arrays: Sequence[jax.Array], axes: _Axes, *, call: _Call
    ) -> tuple[list[jax.Array], _Axes]:
        if all(axis is None for axis in axes):
            results = self._primitive.bind(*arrays, call=call)
            return results, [None] * len(results)
        results, out_axes = self._apply_batching_rule(arrays, axes, call)
        # A kernel's results are replicated, but a loop's carry must keep the sharding of the batch.
        mesh_axes = axis_data.explicit_mesh_axis
        return [
            reshard_axis(result, axis, mesh_axes) if mesh_axes and axis is not None else result
            for result, axis in zip(results, out_axes, strict=True)
        ], out_axes

    def _apply_batching_rule(
        self, arrays: Sequence[jax.Array], axes: _Axes, call: _Call
    ) -> tuple[list[jax.Array], _Axes]:
        signature = self.signature
        batched: Any = NotImplemented
        if rule := self._use_optional_rule("batching"):
            arguments = self._unflatten_arguments(arrays, call)
            batched = signature.apply(rule, arguments, self._unflatten_tensors(axes, call))
        if batched is NotImplemented:
            results = self._map_sequentially(arrays, axes, call)
            return results, [0] * len(results)
        returned, out_axes = batched
        structure: Any
        results, structure = jax.tree.flatten(signature.pack_results(returned))
        if isinstance(out_axes, int):
            flat_axes = [out_axes] * len(results)
        else:
            flat_axes = structure.flatten_up_to(signature.pack_results(out_axes))
        pairs = zip(flat_axes, results, strict=True)
        return results, [axis and axis % result.ndim for axis, result in pairs]

    def _map_sequentially(
        self, arrays: Sequence[jax.Array], axes: _Axes, call: _Call
    ) -> list[jax.Array]:
        def bind_batch_element(slices: dict[int, jax.Array]) -> list[jax.Array]:
            operands = (slices.get(index, array) for index, array in enumerate(arrays))
            return self._primitive.bind(*operands, call=call)

        mapped_arrays = {
            index: reshard_axis(jnp.moveaxis(arrays[index], axis, 0), 0, None)
            for index, axis in enumerate(axes)
            if axis is not None
        }
        return jax.lax.map(bind_batch_element, mapped_arrays)


def _restore_scope(rule: Rule) -> Rule:
    """Runs `rule` in the dispatch scope of the original call, which may have exited."""

    def run_in_scope(*args: Any, call: _Call) -> Any:
        with local_keys(call.scope):
            return rule(*args, call=call)

    return run_in_scope


def _get_operand_types(avals: Sequence[ShapedArray]) -> tuple[object, ...]:
    return tuple((aval.shape, aval.dtype, aval.weak_type) for aval in avals)


def _to_result_type(result: Any) -> jax.ShapeDtypeStruct:
    """A result is weakly typed if its rule constructs it so, but not if it returns an operand."""
    is_weak = isinstance(result, jax.ShapeDtypeStruct) and result.weak_type
    return jax.ShapeDtypeStruct(result.shape, result.dtype, weak_type=is_weak)


def _make_zero_tangent(primal: jax.Array) -> Zero:
    return Zero(jax.typeof(primal).to_tangent_aval())


def _is_zero(tangent: jax.Array | Zero) -> bool:
    return isinstance(tangent, Zero) or jax.typeof(tangent).dtype == jax.dtypes.float0


def _instantiate_zeros(tangents: Any) -> Any:
    return jax.tree.map(
        jax_compat.instantiate_zeros, tangents, is_leaf=lambda node: isinstance(node, Zero)
    )
