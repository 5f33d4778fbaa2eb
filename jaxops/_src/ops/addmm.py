"""`beta * c + alpha * spmm(b)`, accumulated in the buffer of `c`."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp

from jaxops._src.library.operator import define
from jaxops._src.library.partitioning import find_batch_groups
from jaxops._src.library.signature import Arguments, ArrayType
from jaxops._src.ops import spmm
from jaxops._src.ops.common.batching import add_batch_dimension, broadcast_batch_shapes, unbroadcast
from jaxops._src.ops.common.compressed_index import CompressedIndex, propagate_poison
from jaxops._src.ops.common.dtypes import get_accumulation_dtype
from jaxops._src.ops.common.multilinear import apply_product_rule
from jaxops._src.ops.common.native import register_cpu
from jaxops._src.ops.common.schedule import register_scheduled
from jaxops._src.ops.common.sharding import register_sharded

# If `b` has one column, `c` may be a vector, because XLA would copy `c` to add a dimension.
addmm_op = define(
    "jaxops::addmm(Tensor(c!) c, Tensor? matrix, Tensor b, Tensor alpha, Tensor beta,"
    " Tensor? values=None, Tensor?[] csr_index=[], Tensor?[] csc_index=[]) -> Tensor(c!)"
)
_CORE_NDIMS = {**spmm.CORE_NDIMS, "c": 2, "alpha": 0, "beta": 0}


def _infer_result_type(
    c: ArrayType,
    matrix: None,
    b: ArrayType,
    alpha: ArrayType,
    beta: ArrayType,
    values: ArrayType,
    csr_index: CompressedIndex,
    csc_index: CompressedIndex,
) -> jax.ShapeDtypeStruct:
    name = "jaxops.addmm"
    product = spmm.infer_spmm_type(name, None, b, values, csr_index, csc_index, dtype=c.dtype)
    if not alpha.dtype == beta.dtype == (expected_dtype := get_accumulation_dtype(c.dtype)):
        raise TypeError(
            f"{name}: expected alpha.dtype == beta.dtype == {expected_dtype}, "
            f"got {alpha.dtype} and {beta.dtype}"
        )
    if c.ndim == 1 and product.shape[1:] == (1,) and alpha.shape == beta.shape == ():
        return jax.ShapeDtypeStruct(product.shape[:1], c.dtype)
    batch_shape = broadcast_batch_shapes(name, ((c, product), 2), ((alpha, beta), 0))
    return jax.ShapeDtypeStruct(batch_shape + product.shape[-2:], c.dtype)


def _compute_reference(
    c: jax.Array,
    matrix: None,
    b: jax.Array,
    alpha: jax.Array,
    beta: jax.Array,
    values: jax.Array,
    csr_index: CompressedIndex,
    csc_index: CompressedIndex,
) -> jax.Array:
    product = spmm.compute_reference(None, b, values, csr_index, csc_index, dtype=alpha.dtype)
    return propagate_poison(apply_epilogue(c, product, alpha, beta), csr_index, csc_index)


def apply_epilogue(
    c: jax.Array, product: jax.Array, alpha: jax.Array, beta: jax.Array
) -> jax.Array:
    """Returns `beta * c + alpha * product`, in the shape and dtype of `c`."""
    return (_scale_addend(beta, c) + _scale_dense(alpha, _match_shape(product, c))).astype(c.dtype)


def _get_core_axes(dense: jax.Array) -> tuple[int, ...]:
    return (-2, -1)[-dense.ndim :]


def _scale_dense(factor: jax.Array, dense: jax.Array) -> jax.Array:
    """Returns `factor * dense` in `factor.dtype`. `factor` has only batch dimensions."""
    broadcast_factor = jnp.broadcast_to(jnp.expand_dims(factor, _get_core_axes(dense)), dense.shape)
    return broadcast_factor * dense.astype(factor.dtype)


def _scale_addend(beta: jax.Array, c: jax.Array) -> jax.Array:
    """Returns `beta * c`, which is 0 where `beta == 0`, even if `c` is NaN."""
    is_zero = jnp.broadcast_to(jnp.expand_dims(beta, _get_core_axes(c)) == 0, c.shape)
    return _scale_dense(beta, jnp.where(is_zero, jnp.zeros_like(c), c))


def _match_shape(product: jax.Array, c: ArrayType) -> jax.Array:
    return product.squeeze(1) if c.ndim == 1 else jnp.broadcast_to(product, c.shape)


def _compute_jvp(
    tangents: Arguments,
    result: jax.Array,
    c: jax.Array,
    matrix: None,
    b: jax.Array,
    alpha: jax.Array,
    beta: jax.Array,
    values: jax.Array,
    csr_index: CompressedIndex,
    csc_index: CompressedIndex,
) -> jax.Array:
    def compute_scaled_product(values: jax.Array, b: jax.Array, alpha: jax.Array) -> jax.Array:
        product = spmm.spmm_op(None, b, values, csr_index, csc_index, dtype=c.dtype)
        return _scale_dense(alpha, _match_shape(product, c))

    first_term, *other_terms = (
        *apply_product_rule(lambda c: _scale_addend(beta, c), tangents, c=c),
        *apply_product_rule(lambda beta: _scale_dense(beta, c), tangents, beta=beta),
        *apply_product_rule(compute_scaled_product, tangents, values=values, b=b, alpha=alpha),
    )
    return sum(other_terms, first_term).astype(c.dtype)


def _compute_transpose(
    cotangent: jax.Array,
    linear_names: frozenset[str],
    c: jax.Array,
    matrix: None,
    b: jax.Array,
    alpha: jax.Array,
    beta: jax.Array,
    values: jax.Array,
    csr_index: CompressedIndex,
    csc_index: CompressedIndex,
) -> Arguments:
    """Only `jax.linear_transpose` needs this rule, because the JVP does not call `addmm_op`."""

    def compute_factor_cotangent(factor: ArrayType, dense: jax.Array) -> jax.Array:
        terms = cotangent.astype(factor.dtype) * dense.astype(factor.dtype)
        return unbroadcast(terms.sum(_get_core_axes(c)), factor)

    spmm_arguments = None, b, values, csr_index, csc_index
    cotangents = {}
    if "c" in linear_names:
        cotangents["c"] = unbroadcast(_scale_addend(beta, cotangent), c)
    if linear_names & {"values", "b"}:
        scaled = _scale_dense(alpha, cotangent).astype(c.dtype)
        product_cotangent = scaled[:, None] if c.ndim == 1 else scaled
        cotangents |= spmm.compute_transpose(product_cotangent, linear_names, *spmm_arguments)
    if "alpha" in linear_names:
        product = spmm.spmm_op(*spmm_arguments, dtype=c.dtype)
        cotangents["alpha"] = compute_factor_cotangent(alpha, _match_shape(product, c))
    if "beta" in linear_names:
        cotangents["beta"] = compute_factor_cotangent(beta, c)
    return cotangents


def _batch_operands(axes: Arguments, c: jax.Array, *other_arguments: Any) -> tuple[jax.Array, int]:
    is_vector = c.ndim - (axes["c"] is not None) == 1
    arguments = addmm_op.signature.bind((c[..., None] if is_vector else c, *other_arguments), {})
    arguments = add_batch_dimension(_CORE_NDIMS, axes, arguments)
    # Each batch element accumulates in its own part of `c`, so `c` cannot stay broadcast.
    shape = _infer_result_type(**arguments).shape
    result = addmm_op(**arguments | {"c": jnp.broadcast_to(arguments["c"], shape)})
    return result.squeeze(-1) if is_vector else result, 0


def _call_native(
    call_handler: Callable[..., jax.Array],
    c: jax.Array,
    matrix: None,
    b: jax.Array,
    alpha: jax.Array,
    beta: jax.Array,
    values: jax.Array,
    csr_index: CompressedIndex,
    csc_index: CompressedIndex,
) -> jax.Array:
    # XLA cannot partition a handler that accumulates in place, but it can partition `spmm`.
    if find_batch_groups(c.shape[:-2], (c, b, values), addmm_op.primitive.get_device_count()):
        product = spmm.spmm_op(None, b, values, csr_index, csc_index, dtype=alpha.dtype)
        return propagate_poison(apply_epilogue(c, product, alpha, beta), csr_index, csc_index)
    return call_handler(*csr_index.arrays, values, b, c, alpha, beta)


addmm_op.register_abstract_eval(_infer_result_type)
addmm_op.register_kernel("Reference", _compute_reference)
addmm_op.register_jvp(_compute_jvp)
addmm_op.register_transpose(_compute_transpose)
addmm_op.register_batching(_batch_operands)
register_sharded(addmm_op, _CORE_NDIMS)
register_cpu(addmm_op, _call_native)
register_scheduled(addmm_op, _call_native, spmm.make_cuda_plan)
