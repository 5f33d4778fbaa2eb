"""A planned collective as one primitive.

Bare `ppermute`s would type a sum as varying, which multiplies its gradient by the device count.
Here they appear only in the lowering, and the types and transposes are those of `jax.lax`.
"""

import jax
import jax.numpy as jnp

from jaxops._src.collectives import schedules
from jaxops._src.collectives.plans import AxisName, CollImplDetails, get_axis_names
from jaxops._src.jax_compat import ShapedArray
from jaxops._src.library.operator import define
from jaxops._src.library.signature import Arguments
from jaxops._src.ops.common.multilinear import make_multilinear_jvp
from jaxops._src.ops.common.sharding import replicate

# `all_gather` adds a leading axis and `reduce_scatter` removes one. `kind` can differ from
# `details.kind`, because a transpose runs on the same rings.
collective_op = define(
    "jaxops::collective(Tensor x, *, str kind, Any axis_name, Any details) -> Tensor"
)
_SCHEDULES = {
    "all_reduce": schedules.run_ring_all_reduce,
    "all_gather": schedules.run_ring_all_gather,
    "reduce_scatter": schedules.run_ring_reduce_scatter,
    "broadcast": schedules.run_tree_broadcast,
}


def get_varying_axes(x: jax.Array | ShapedArray) -> frozenset[str]:
    aval = x if isinstance(x, ShapedArray) else jax.typeof(x)
    return frozenset(aval.manual_axis_type.varying)


def mark_varying(x: jax.Array, axis_name: AxisName) -> jax.Array:
    """Types `x` as varying over `axis_name`, if `shard_map` tracks varying axes."""
    missing_axes = get_varying_axes(jax.lax.axis_index(axis_name)) - get_varying_axes(x)
    return jax.lax.pcast(x, tuple(missing_axes), to="varying") if missing_axes else x


def mask_other_ranks(rank: int | None, x: jax.Array, axis_name: AxisName) -> jax.Array:
    """Returns `x` on the device with this `rank`, and zeros on every other."""
    return jnp.where(jax.lax.axis_index(axis_name) == rank, x, jnp.zeros_like(x))


@collective_op.register_abstract_eval
def _infer_result_type(
    x: ShapedArray, *, kind: str, axis_name: AxisName, details: CollImplDetails
) -> jax.ShapeDtypeStruct:
    shapes = {"all_gather": (details.device_count, *x.shape), "reduce_scatter": x.shape[1:]}
    return jax.ShapeDtypeStruct(shapes.get(kind, x.shape), x.dtype, weak_type=x.weak_type)


@collective_op.register_varying_axes
def _infer_varying_axes(
    x: ShapedArray, *, kind: str, axis_name: AxisName, details: CollImplDetails
) -> frozenset[str]:
    is_replicated = kind in ("all_reduce", "broadcast")
    return get_varying_axes(x) - set(get_axis_names(axis_name) if is_replicated else ())


def _run_schedule(
    x: jax.Array, *, kind: str, axis_name: AxisName, details: CollImplDetails
) -> jax.Array:
    return _SCHEDULES[kind](x, axis_name, details)


@collective_op.register_transpose
def _transpose_collective(
    cotangent: jax.Array,
    linear_names: frozenset[str],
    x: ShapedArray,
    *,
    kind: str,
    axis_name: AxisName,
    details: CollImplDetails,
) -> Arguments:
    def run_collective(kind: str) -> jax.Array:
        return collective_op(cotangent, kind=kind, axis_name=axis_name, details=details)

    if kind in ("all_gather", "reduce_scatter"):
        return {"x": run_collective("reduce_scatter" if kind == "all_gather" else "all_gather")}
    if get_varying_axes(x) >= set(get_axis_names(axis_name)):
        total = mark_varying(cotangent, axis_name)
    else:
        # With check_vma=False, each device's copy of the result has its own cotangent.
        total = run_collective(kind) if kind == "all_reduce" else jax.lax.psum(cotangent, axis_name)
    if kind == "all_reduce":
        return {"x": total}
    return {"x": mask_other_ranks(details.source_rank, total, axis_name)}


@collective_op.register_batching
def _batch_collective(axes: Arguments, x: jax.Array, **statics: object) -> tuple[jax.Array, int]:
    # A batch that is sharded over other mesh axes cannot be reshaped into chunks.
    return collective_op(replicate(jnp.moveaxis(x, axes["x"], -1)), **statics), -1


collective_op.register_jvp(make_multilinear_jvp(collective_op))
collective_op.register_kernel("Reference", _run_schedule)
