"""Every name that jaxops takes from `jax.core`, `jax.extend` and `jax.interpreters`.

These modules are public, but change more often than the rest of JAX. Names on the path of an eager
call are JAX's own objects, so that they add no stack frame.
"""

import functools
import itertools
from collections.abc import Callable, Sequence
from typing import Any, TypeIs

import jax
from jax.core import ShapedArray, Tracer, eval_context
from jax.extend import backend, source_info_util
from jax.extend.core import Primitive, find_top_trace
from jax.extend.mlir.dialects import sdy
from jax.interpreters import ad, batching, mlir, xla

__all__ = [
    "EAGER_TRACE",
    "LoweringContext",
    "Primitive",
    "ShapedArray",
    "Tracer",
    "Zero",
    "batch_partitioned_ffi_call",
    "define_primitive",
    "eval_context",
    "find_top_trace",
    "get_default_platform_names",
    "get_device_count",
    "get_platform_clients",
    "instantiate_zeros",
    "is_tracer",
    "is_undefined_primal",
    "lower_fun",
    "source_info_util",
]

LoweringContext = mlir.LoweringRuleContext
Zero = ad.Zero
get_platform_clients = backend.backends
instantiate_zeros = ad.instantiate_zeros
is_undefined_primal = ad.is_undefined_primal
lower_fun = mlir.lower_fun

with eval_context():
    EAGER_TRACE = find_top_trace(())
    """A call is eager if `find_top_trace(()) is EAGER_TRACE`."""


def is_tracer(value: object) -> TypeIs[Tracer[Any]]:
    return isinstance(value, Tracer)


def get_default_platform_names() -> list[str]:
    """Returns the names of the default backend, which tell CUDA from ROCm as `"gpu"` does not."""
    default = backend.get_backend()
    return [name for name, client in backend.backends().items() if client is default]


def define_primitive(
    name: str,
    *,
    abstract_eval: Callable[..., Any],
    jvp: Callable[..., Any],
    transpose: Callable[..., Any],
    batch: Callable[..., Any],
    lower: Callable[..., Any],
) -> Primitive:
    """Returns a primitive with multiple results and these rules. Its lowering is not cached."""
    primitive = Primitive(name)
    primitive.multiple_results = True
    primitive.def_impl(functools.partial(xla.apply_primitive, primitive))
    primitive.def_abstract_eval(abstract_eval)
    ad.primitive_jvps[primitive] = jvp
    ad.primitive_transposes[primitive] = transpose
    batching.fancy_primitive_batchers[primitive] = batch
    mlir.register_lowering(primitive, lower, cacheable=False)
    return primitive


def get_device_count(context: LoweringContext) -> int:
    """Returns the number of devices that XLA partitions a computation over: 1 in `shard_map`."""
    axis_context = context.module_context.axis_context
    return axis_context.num_devices if isinstance(axis_context, mlir.ShardingContext) else 1


def batch_partitioned_ffi_call(
    target: str, result_types: Sequence[jax.ShapeDtypeStruct]
) -> Callable[..., list[jax.Array]]:
    """Like `jax.ffi.ffi_call`, but XLA may partition the first dimension of all buffers.

    `target` must be registered as batch partitionable. The call supports no transformations.
    """

    def call_target(*operands: jax.Array, **attributes: object) -> list[jax.Array]:
        def lower(context: LoweringContext, *values: Any) -> Any:
            extra_attributes = {
                "mhlo.frontend_attributes": mlir.ir_attribute({"num_batch_dims": "1"}),
                "sdy.sharding_rule": _make_sharding_rule(context),
            }
            rule = jax.ffi.ffi_lowering(target, extra_attributes=extra_attributes)
            return rule(context, *values, **attributes)

        return _custom_lowering_p.bind(*operands, result_types=tuple(result_types), lower=lower)

    return call_target


def _make_sharding_rule(context: LoweringContext) -> object:
    """Returns a Shardy rule in which all buffers share factor 0, and all others are replicated."""
    avals: list[Any] = [*context.avals_in, *context.avals_out]
    shapes = [aval.shape for aval in avals]
    factor_sizes = [shapes[0][0], *(size for shape in shapes for size in shape[1:])]
    factors = itertools.count(1)
    mappings = [
        sdy.TensorMappingAttr.get(
            [
                sdy.DimMappingAttr.get([factor])
                for factor in (0, *itertools.islice(factors, len(shape) - 1))
            ]
        )
        for shape in shapes
    ]
    operand_count = len(context.avals_in)
    return sdy.OpShardingRuleAttr.get(
        factor_sizes=factor_sizes,
        operand_mappings=mappings[:operand_count],
        result_mappings=mappings[operand_count:],
        need_replication_factors=list(range(1, len(factor_sizes))),
        is_custom=True,
    )


def _evaluate_custom_lowering(
    *avals: ShapedArray, result_types: Sequence[jax.ShapeDtypeStruct], lower: object
) -> list[ShapedArray]:
    replicated = jax.NamedSharding(avals[0].sharding.mesh, jax.P())
    return [ShapedArray(result.shape, result.dtype, sharding=replicated) for result in result_types]


# `jax.ffi.ffi_call` takes no sharding rule, so this primitive's lowering rule is a parameter.
_custom_lowering_p = Primitive("jaxops_custom_lowering")
_custom_lowering_p.multiple_results = True
_custom_lowering_p.def_abstract_eval(_evaluate_custom_lowering)
mlir.register_lowering(
    _custom_lowering_p,
    lambda context, *values, result_types, lower: lower(context, *values),
    cacheable=False,
)
