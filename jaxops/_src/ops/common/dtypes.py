"""The dtypes that kernels compute in, and the mapping of other dtypes to them."""

import functools
from collections.abc import Mapping
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import DTypeLike

from jaxops._src.library.signature import ArrayType

type DType = np.dtype[Any]

_HALF_DTYPES = [np.dtype(jnp.float16), np.dtype(jnp.bfloat16)]
INDEX_DTYPES = [np.dtype(name) for name in ("int32", "int64")]
NATIVE_DTYPES = [
    *_HALF_DTYPES,
    *(np.dtype(name) for name in ("float32", "float64", "complex64", "complex128")),
    *INDEX_DTYPES,
]


def get_accumulation_dtype(dtype: DTypeLike) -> DType:
    """Returns the dtype in which terms of `dtype` are summed."""
    return np.dtype(np.float32 if np.dtype(dtype) in _HALF_DTYPES else dtype)


def get_native_dtype(dtype: DTypeLike) -> DType:
    """Returns a native dtype whose results, cast to `dtype`, equal those computed in `dtype`."""
    dtype = np.dtype(dtype)
    if dtype in NATIVE_DTYPES:
        return dtype
    if jnp.issubdtype(dtype, jnp.floating):
        return np.dtype(np.float32)
    # The low bits of a wrapping sum do not depend on the bit width or the signedness.
    return np.dtype(np.int64 if dtype.itemsize == 8 else np.int32)


def promote_dtypes(*dtypes: DType) -> DType:
    """Returns the common dtype, even under `jax.numpy_dtype_promotion("strict")`."""
    with jax.numpy_dtype_promotion("standard"):
        return functools.reduce(jnp.promote_types, dtypes)


def get_kernel_dtypes(operand_dtype: DTypeLike, result_dtype: DTypeLike) -> tuple[DType, DType]:
    """Returns a kernel's input and output dtypes, such that the result is rounded only once."""
    input_dtype = get_native_dtype(operand_dtype)
    if np.dtype(operand_dtype) == np.dtype(result_dtype):
        return input_dtype, input_dtype
    output_dtype = get_accumulation_dtype(
        promote_dtypes(input_dtype, get_native_dtype(result_dtype))
    )
    if get_accumulation_dtype(input_dtype) != output_dtype:
        input_dtype = output_dtype
    return input_dtype, output_dtype


def check_kernel_dtypes(
    name: str, operands: Mapping[str, ArrayType], result_dtype: DTypeLike | None
) -> DType:
    """Returns the output dtype, or raises TypeError if no kernel takes `operands` uncast."""
    input_dtype, *other_dtypes = (operand.dtype for operand in operands.values())
    if input_dtype not in NATIVE_DTYPES or any(dtype != input_dtype for dtype in other_dtypes):
        actual = ", ".join(f"{key}.dtype == {operand.dtype}" for key, operand in operands.items())
        raise TypeError(
            f"{name}: expected operands of one dtype in {[*map(str, NATIVE_DTYPES)]}, got {actual}"
        )
    output_dtype = np.dtype(input_dtype if result_dtype is None else result_dtype)
    if output_dtype not in (expected := {input_dtype, get_accumulation_dtype(input_dtype)}):
        raise TypeError(
            f"{name}: expected dtype in {sorted(map(str, expected))} for {input_dtype} operands, "
            f"got {output_dtype}"
        )
    return output_dtype


def check_index_dtypes(name: str, **arrays: ArrayType) -> None:
    """Raises TypeError unless all `arrays` have the same dtype, one of `INDEX_DTYPES`."""
    dtype, *other_dtypes = {array.dtype for array in arrays.values()}
    if other_dtypes or dtype not in INDEX_DTYPES:
        actual = ", ".join(f"{key}.dtype == {array.dtype}" for key, array in arrays.items())
        raise TypeError(f"{name}: expected indices of one dtype, int32 or int64, got {actual}")
