"""Adapts users' operands to the operators: ranks, shapes and dtype promotion."""

import functools
from collections.abc import Callable

import jax
import jax.numpy as jnp
from jax.typing import DTypeLike

from jaxops._src.library.signature import format_array_type
from jaxops._src.ops.addmm import addmm_op
from jaxops._src.ops.common.dtypes import (
    NATIVE_DTYPES,
    DType,
    get_accumulation_dtype,
    get_kernel_dtypes,
    get_native_dtype,
)
from jaxops._src.ops.declarations import compute_sddmm
from jaxops._src.ops.spmm import compute_spmm
from jaxops._src.ops.spmm_minmax import spmm_minmax_op
from jaxops._src.ops.swap_axes import swap_axes
from jaxops._src.sparse.entry import entry_point
from jaxops._src.sparse.pytree import MatrixPytree


def multiply_dense(a: MatrixPytree, b: jax.Array, dtype: DTypeLike) -> jax.Array:
    """Returns `a @ b` for a matrix or a batch of matrices `b`."""
    return _poison_after_cast(a, compute_spmm(a, b, dtype=dtype))


def sample_product(a: MatrixPytree, u: jax.Array, v: jax.Array, dtype: DTypeLike) -> jax.Array:
    """Returns `u @ v.T` in each slot of `a`."""
    return _poison_after_cast(a, compute_sddmm(a, u, v, dtype=dtype))


def get_inexact_dtype(dtype: DType) -> DType:
    """Returns the dtype that `jax.numpy` divides in."""
    return jax.eval_shape(jnp.mean, jax.ShapeDtypeStruct((1,), dtype)).dtype


def _compute_minmax(a: MatrixPytree, b: jax.Array, *, dtype: DType, is_max: bool) -> jax.Array:
    input_dtype, output_dtype = get_kernel_dtypes(b.dtype, dtype)
    if b.dtype.kind == "u" and b.dtype.itemsize == input_dtype.itemsize:
        raise TypeError(f"jaxops.spmm with max or min cannot order {b.dtype}")
    a, b = a.astype(input_dtype), b.astype(input_dtype)
    return spmm_minmax_op(a, b, is_max=is_max, dtype=output_dtype)[0].astype(dtype)


def _compute_mean(a: MatrixPytree, b: jax.Array, *, dtype: DType) -> jax.Array:
    sums = compute_spmm(a, b, dtype=get_accumulation_dtype(get_native_dtype(dtype)))
    counts = jnp.maximum(a._count_row_entries(), 1).astype(sums.dtype)
    return (sums / jnp.expand_dims(counts, (*range(sums.ndim - 2), -1))).astype(dtype)


REDUCTIONS: dict[str, Callable[..., jax.Array]] = {
    "sum": compute_spmm,
    "mean": _compute_mean,
    "max": functools.partial(_compute_minmax, is_max=True),
    "min": functools.partial(_compute_minmax, is_max=False),
}


def compute_product(
    a: MatrixPytree,
    b: jax.Array,
    name: str = "A @ x",
    reduce: str = "sum",
    preferred_dtype: DType | None = None,
) -> jax.Array:
    """Returns `a @ b` with ranks as in `jnp.matmul`. `name` is the caller's, for messages."""
    _check_product(name, a, b)
    operand_dtype = jnp.result_type(a.data, b)
    dtype = get_inexact_dtype(operand_dtype) if reduce == "mean" else operand_dtype
    if preferred_dtype is not None:
        dtype = _check_preferred_dtype(name, preferred_dtype, dtype)
    columns = (b[:, None] if b.ndim == 1 else b).astype(operand_dtype)
    result = _poison_after_cast(
        a, REDUCTIONS[reduce](a.astype(operand_dtype), columns, dtype=dtype)
    )
    return result.squeeze(1) if b.ndim == 1 else result


matmul = entry_point()(compute_product)


@entry_point()
def rmatmul(a: MatrixPytree, x: jax.Array) -> jax.Array:
    if x.shape[-1:] != a.shape[:1]:
        raise ValueError(
            f"x @ A: expected x with {a.shape[0]} columns for a matrix of shape {a.shape}, got "
            f"{format_array_type(x)}"
        )
    # Each row of x is one element of a batch of vectors.
    return compute_product(a.T, x[..., None], "x @ A").squeeze(-1)


@entry_point(2, 3, 4, 5)
def spmm(
    a: MatrixPytree,
    b: jax.Array,
    adjoint_a: bool,
    adjoint_b: bool,
    reduce: str,
    preferred_dtype: DType | None,
) -> jax.Array:
    if adjoint_b:
        b = b.conj() if b.ndim < 2 else swap_axes(b.conj())
    return compute_product(
        a.conj().T if adjoint_a else a, b, "jaxops.spmm", reduce, preferred_dtype
    )


@entry_point()
def sddmm(a: MatrixPytree, u: jax.Array, v: jax.Array) -> jax.Array:
    name = "jaxops.sddmm"
    a._check_unbatched(name)
    actual = f"{format_array_type(u)} and {format_array_type(v)}"
    if not u.ndim == v.ndim or u.ndim not in (1, 2):
        raise ValueError(
            f"{name}: expected two vectors or two matrices for u and v, got {actual}. For a batch, "
            "use jax.vmap."
        )
    if (len(u), len(v), u.shape[1:]) != (*a.shape, v.shape[1:]):
        raise ValueError(
            f"{name}: expected u with {a.shape[0]} rows and v with {a.shape[1]}, of one width, for "
            f"a matrix of shape {a.shape}, got {actual}"
        )
    dtype = jnp.result_type(u, v)
    u, v = (x[:, None] if x.ndim == 1 else x for x in (u, v))
    return sample_product(a, u.astype(dtype), v.astype(dtype), dtype)


@entry_point()
def addmm(
    c: jax.Array, a: MatrixPytree, b: jax.Array, alpha: jax.Array, beta: jax.Array
) -> jax.Array:
    name = "jaxops.addmm"
    _check_product(name, a, b)
    if jnp.ndim(alpha) or jnp.ndim(beta):
        shapes = f"{jnp.shape(alpha)} and {jnp.shape(beta)}"
        raise ValueError(f"{name}: expected scalars for alpha and beta, got the shapes {shapes}")
    shape = (a.shape[0],) if b.ndim == 1 else (*b.shape[:-2], a.shape[0], b.shape[-1])
    size_pairs = zip(c.shape[::-1], shape[::-1], strict=False)
    if c.ndim > len(shape) or any(size not in (1, expected) for size, expected in size_pairs):
        raise ValueError(
            f"{name}: expected c to broadcast to the product's shape {shape}, got "
            f"{format_array_type(c)}"
        )

    operand_dtype = jnp.result_type(a.data, b)
    dtype = jnp.result_type(operand_dtype, c, alpha, beta)
    input_dtype, output_dtype = get_kernel_dtypes(operand_dtype, dtype)
    if dtype == operand_dtype or get_accumulation_dtype(dtype) != dtype:
        input_dtype, output_dtype = get_kernel_dtypes(dtype, dtype)
    c = jnp.broadcast_to(c.astype(output_dtype), shape)
    b = b[:, None] if b.ndim == 1 else b
    scalar_dtype = get_accumulation_dtype(output_dtype)
    alpha, beta = (jnp.asarray(x).astype(scalar_dtype) for x in (alpha, beta))
    result = addmm_op(c, a.astype(input_dtype), b.astype(input_dtype), alpha, beta)
    return _poison_after_cast(a, result.astype(dtype))


def _poison_after_cast(a: MatrixPytree, result: jax.Array) -> jax.Array:
    """A cast from a kernel's dtype to a narrower integer wraps the poison."""
    return result if result.dtype in NATIVE_DTYPES else a._propagate_poison(result)


def _check_product(name: str, a: MatrixPytree, b: jax.Array) -> None:
    a._check_unbatched(name)
    if b.ndim == 0 or b.shape[max(b.ndim - 2, 0)] != a.shape[1]:
        raise ValueError(
            f"{name}: expected an operand with {a.shape[1]} rows for a matrix of shape {a.shape}, "
            f"got {format_array_type(b)}"
        )


def _check_preferred_dtype(name: str, preferred_dtype: DType, default_dtype: DType) -> DType:
    kinds = (jnp.bool_, jnp.integer, jnp.floating, jnp.complexfloating)
    preferred_kind, default_kind = (
        [jnp.issubdtype(dtype, kind) for kind in kinds].index(True)
        for dtype in (preferred_dtype, default_dtype)
    )
    if preferred_kind < default_kind:
        raise TypeError(
            f"{name}: preferred_element_type={preferred_dtype} cannot hold {default_dtype}"
        )
    return jax.dtypes.canonicalize_dtype(preferred_dtype)
