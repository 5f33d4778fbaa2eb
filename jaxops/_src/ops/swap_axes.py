"""Transposes dense matrices. XLA's CPU transpose takes several times as long as a product."""

import jax
import jax.numpy as jnp

from jaxops._src import backends
from jaxops._src.library.operator import define
from jaxops._src.library.signature import Arguments, ArrayType
from jaxops._src.ops.common.batching import make_batching_rule
from jaxops._src.ops.common.dtypes import NATIVE_DTYPES
from jaxops._src.ops.common.multilinear import make_multilinear_jvp

swap_axes_op = define("jaxops::swap_axes(Tensor x) -> Tensor")
_CORE_NDIMS = {"x": 2}


def swap_axes(x: jax.Array) -> jax.Array:
    """Returns `x.mT`, through the native kernel if it supports `x.dtype` and elements move."""
    return swap_axes_op(x) if x.dtype in NATIVE_DTYPES and 1 not in x.shape[-2:] else x.mT


def _infer_result_type(x: ArrayType) -> jax.ShapeDtypeStruct:
    return jax.ShapeDtypeStruct((*x.shape[:-2], x.shape[-1], x.shape[-2]), x.dtype)


def _compute_transpose(
    cotangent: jax.Array, linear_names: frozenset[str], x: ArrayType
) -> Arguments:
    return {"x": swap_axes_op(cotangent)}


swap_axes_op.register_abstract_eval(_infer_result_type)
swap_axes_op.register_kernel("Reference", jnp.matrix_transpose)
swap_axes_op.register_jvp(make_multilinear_jvp(swap_axes_op))
swap_axes_op.register_transpose(_compute_transpose)
swap_axes_op.register_batching(make_batching_rule(swap_axes_op, _CORE_NDIMS))
swap_axes_op.register_core_ndims(_CORE_NDIMS)
swap_axes_op.register_kernel("Sharded", jnp.matrix_transpose)
swap_axes_op.register_handler("CPU", backends.cpu.HANDLERS["swap_axes"])
