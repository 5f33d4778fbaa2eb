"""Validates the arrays that users pass, and brings them into JAX.

Concrete indices are checked here, before any cast could narrow them. Traced ones are checked by the
kernels that read them.
"""

import contextlib
import math
import operator
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import DTypeLike

from jaxops._src import backends
from jaxops._src.jax_compat import eval_context, is_tracer
from jaxops._src.library.signature import format_array_type
from jaxops._src.ops.common.dtypes import DType
from jaxops._src.ops.common.sizes import is_statically_less
from jaxops._src.sparse.entry import is_eager

MAX_DIMENSION: int = backends.cpu.MAX_DIMENSION

_XLA_ALIGNMENT_BYTES = 64

AnyArray = jax.Array | np.ndarray


def is_concrete(*arrays: object) -> bool:
    return not any(is_tracer(array) for array in arrays)


def evaluate_eagerly_if_concrete(*arrays: object) -> contextlib.AbstractContextManager[None]:
    """Keeps work on a constant pattern out of the function being traced, so that it runs once."""
    if is_concrete(*arrays) and not jax.sharding.get_abstract_mesh().manual_axes:
        # `ensure_compile_time_eval` would also run constants within our own jitted functions.
        return eval_context()
    return contextlib.nullcontext()


def check_shape(name: str, shape: Sequence[int]) -> tuple[int, int]:
    try:
        row_count, column_count = map(operator.index, shape)
    except TypeError, ValueError:
        raise TypeError(f"{name}: shape must be two constant integers, got {shape!r}") from None
    if not (0 <= row_count <= MAX_DIMENSION and 0 <= column_count <= MAX_DIMENSION):
        raise ValueError(
            f"{name}: each dimension must be in [0, 2**31), got {(row_count, column_count)}"
        )
    return row_count, column_count


def count_padding(name: str, capacity: int, slot_count: int) -> int:
    """Returns how many slots of padding bring `slot_count` up to `capacity`."""
    try:
        padding_count = operator.index(capacity) - slot_count
    except TypeError:
        raise TypeError(f"{name}: capacity must be a constant integer, got {capacity!r}") from None
    if padding_count < 0:
        raise ValueError(f"{name}: {slot_count} slots do not fit the capacity {capacity}")
    return padding_count


def pad_slots(name: str, capacity: int | None, *arrays: np.ndarray) -> list[np.ndarray]:
    """Appends zeros on the host, so that nothing is compiled for the size of `arrays`."""
    if capacity is None:
        return list(arrays)
    padding_count = count_padding(name, capacity, arrays[0].size)
    return [np.pad(array, (0, padding_count)) for array in arrays]


def as_array(values: Any) -> AnyArray:
    """Returns an array, which stays in NumPy and keeps its dtype unless it involves JAX already."""
    if isinstance(values, jax.Array):
        return values
    if hasattr(values, "__jax_array__"):
        return values.__jax_array__()
    try:
        return np.asarray(values)
    except jax.errors.TracerArrayConversionError:
        return jnp.asarray(values)


def as_vector(
    name: str, parameter: str, values: Any, kind: type, length: int | None = None
) -> AnyArray:
    """Returns a vector whose dtype is of `kind`: `np.integer`, `np.bool_` or `np.number`."""
    array = as_array(values)
    if kind is not np.number and isinstance(values, list | tuple) and not values:
        array = array.astype(np.int32 if kind is np.integer else kind)
    if not (jnp.issubdtype(array.dtype, kind) or (kind is np.number and array.dtype == bool)):
        raise TypeError(
            f"{name}: {parameter} must be of {kind.__name__} dtype, got {format_array_type(array)}"
        )
    if array.ndim != 1 or length not in (None, array.size):
        expected = "a vector" if length is None else f"a vector of length {length}"
        raise ValueError(f"{name}: {parameter} must be {expected}, got {format_array_type(array)}")
    return array


def as_dense_operand(name: str, operand: Any) -> Any:
    """Returns the dense operand of a product as a JAX or NumPy array."""
    if isinstance(operand, jax.Array):
        return operand
    if isinstance(operand, np.ndarray) and operand.dtype.kind not in "OSUMm":
        return narrow_integers(name, operand)
    if hasattr(operand, "__jax_array__"):
        return operand.__jax_array__()
    is_array = isinstance(operand, np.ndarray)
    actual = format_array_type(operand) if is_array else type(operand).__name__
    raise TypeError(f"{name}: expected a dense JAX or NumPy array of numbers, got {actual}")


def allocate_aligned(shape: tuple[int, ...], dtype: DType) -> np.ndarray:
    """Returns an uninitialized array that JAX can share without a copy."""
    memory = np.empty(math.prod(shape) * dtype.itemsize + _XLA_ALIGNMENT_BYTES, np.uint8)
    return np.ndarray(shape, dtype, memory, -memory.ctypes.data % _XLA_ALIGNMENT_BYTES)


def copy_if_numpy[Array: AnyArray](array: Array, dtype: DTypeLike | None = None) -> Array:
    """Casts `array`. NumPy's is copied, since a later write by its owner would reach JAX."""
    if isinstance(array, jax.Array):
        return array.astype(dtype or array.dtype)  # type: ignore[return-value]
    canonical = jax.dtypes.canonicalize_dtype(dtype or array.dtype.newbyteorder("="))
    copy = allocate_aligned(array.shape, canonical)
    np.copyto(copy, array, casting="unsafe")
    return copy  # type: ignore[return-value]


def adopt_array(array: AnyArray) -> jax.Array:
    """Returns `array` in JAX. A NumPy array may be shared, so nothing else may write to it."""
    return jnp.asarray(array) if isinstance(array, jax.Array) else adopt_numpy_arrays(array)


def adopt_numpy_arrays(arrays: Any) -> Any:
    """As `adopt_array`, for a pytree of NumPy arrays. One transfer is faster than one for each."""
    if not is_eager():
        return jax.tree.map(jnp.asarray, arrays)
    # Unlike `jnp.asarray`, these compile nothing.
    if jax.sharding.get_abstract_mesh().empty:
        return jax.device_put(arrays)
    try:
        replicated = jax.NamedSharding(jax.sharding.get_mesh(), jax.P())
    except ValueError:  # JAX hides the mesh within a `vmap` that has a named or sharded axis.
        return jax.tree.map(jnp.asarray, arrays)
    return jax.tree.map(
        lambda array: jax.make_array_from_callback(array.shape, replicated, array.__getitem__),
        arrays,
    )


def apply_on_host_if_concrete[Tree](function: Callable[[Tree], Tree], arrays: Tree) -> Tree:
    """Applies `function`, which takes a pytree of NumPy or JAX arrays, without a compilation.

    Tracers and arrays on several devices are passed as they are.
    """
    leaves = jax.tree.leaves(arrays)
    with evaluate_eagerly_if_concrete(*leaves):
        if not is_concrete(*leaves) or not is_eager():
            return function(arrays)
        committed = {x.sharding for x in leaves if isinstance(x, jax.Array) and x.committed}
        if len(committed) > 1 or any(sharding.num_devices > 1 for sharding in committed):
            return function(arrays)
        results = function(jax.tree.map(np.asarray, arrays))
        if committed:
            return jax.device_put(results, committed.pop())
        return jax.tree.map(adopt_array, results)


def to_values(name: str, values: Any, length: int | None = None) -> jax.Array:
    return to_numbers(name, as_vector(name, "data", values, np.number, length))


def to_numbers(name: str, array: AnyArray) -> jax.Array:
    """Returns `array` in JAX. With x64 off, 64-bit values are rounded but never overflow."""
    return adopt_array(cast_numbers(name, array))


def cast_numbers[Array: AnyArray](name: str, array: Array) -> Array:
    """As `to_numbers`, but a NumPy array gives a NumPy copy."""
    with np.errstate(over="ignore"):
        copy = copy_if_numpy(array)
    if copy.itemsize < array.itemsize and (lost := _find_overflows(array, copy)).size:
        raise ValueError(
            f"{name}: the value {lost[0]} does not fit {copy.dtype}; enable jax_enable_x64"
        )
    return copy


def narrow_integers(name: str, value: Any) -> Any:
    """Raises for a NumPy integer that JAX would wrap with x64 off. Leaves other types alone."""
    is_numpy = isinstance(value, np.ndarray | np.generic) and not np.ma.isMaskedArray(value)
    return to_numbers(name, np.asarray(value)) if is_numpy and value.dtype.kind in "iu" else value


def check_scalar_range(name: str, value: Any, dtype: DType) -> Any:
    """Returns `value`, unless it is a scalar that JAX would wrap or overflow beside `dtype`."""
    if type(value) is int and jnp.issubdtype(dtype, jnp.integer):
        if not jnp.iinfo(dtype).min <= value <= jnp.iinfo(dtype).max:
            raise OverflowError(f"{name}: the integer {value} does not fit the matrix's {dtype}")
    elif isinstance(value, np.ndarray | np.inexact) and value.ndim == 0:
        cast_numbers(name, np.asarray(value))
    return narrow_integers(name, value)


def _find_overflows(original: Any, narrowed: Any) -> np.ndarray:
    if original.dtype.kind == "c":
        parts = (original.real, narrowed.real), (original.imag, narrowed.imag)
        return np.concatenate([_find_overflows(*pair) for pair in parts])
    if original.dtype.kind == "f":
        return original[np.isinf(narrowed) & np.isfinite(original)]
    return original[narrowed != original]


def get_index_dtype(name: str, size: int, *arrays: AnyArray) -> DType:
    """Returns int64 if `size` needs it, or if x64 is on and one of `arrays` has it. Else int32."""
    exceeds_int32 = is_statically_less(MAX_DIMENSION, size)
    is_int64 = exceeds_int32 or any(array.dtype.itemsize == 8 for array in arrays)
    dtype = jax.dtypes.canonicalize_dtype(np.int64 if is_int64 else np.int32)
    if exceeds_int32 and dtype != np.int64:
        raise ValueError(f"{name}: 2**31 or more elements need jax_enable_x64, got {size:,}")
    return dtype


def cast_indices(name: str, *arrays: AnyArray) -> list[AnyArray]:
    """Casts checked index arrays to one dtype. The last has one element for each slot."""
    dtype = get_index_dtype(name, arrays[-1].size, *arrays)
    return [copy_if_numpy(saturate_indices(array, dtype), dtype) for array in arrays]


def saturate_indices(indices: Any, dtype: DType) -> Any:
    """Clips to the range of `dtype`, so that a cast cannot wrap an index into range."""
    if np.can_cast(indices.dtype, dtype):
        return indices
    source, target = np.iinfo(indices.dtype), np.iinfo(dtype)
    return indices.clip(max(target.min, source.min), min(target.max, source.max))


def check_indices(
    name: str, parameter: str, indices: AnyArray, bound: int, mask: AnyArray | bool = True
) -> None:
    """Raises for the first concrete index outside [0, bound) whose `mask` is True."""
    if not is_concrete(indices, mask):
        return
    values = np.asarray(indices)
    if values.size == 0 or (values.min() >= 0 and values.max() < bound):
        return
    invalid = np.flatnonzero(((values < 0) | (values >= bound)) & np.asarray(mask))
    if invalid.size:
        rule = "an index must lie within the matrix"
        raise _make_index_error(name, parameter, values, int(invalid[0]), 0, bound, rule)


def check_compressed(name: str, indptr: AnyArray, indices: AnyArray, bound: int) -> None:
    """Raises for the first concrete offset or entry's index that is invalid."""
    if not is_concrete(indptr):
        return
    offsets = np.asarray(indptr)
    rule = "indptr starts at 0, never decreases and ends within the capacity"
    if offsets[0] != 0:
        raise _make_index_error(name, "indptr", offsets, 0, 0, 1, rule)
    # The kernels check against a capacity that is symbolic here.
    capacity = offsets.max().item() if jax.export.is_symbolic_dim(indices.size) else indices.size
    invalid = np.flatnonzero((offsets[1:] < offsets[:-1]) | (offsets[1:] > capacity))
    if invalid.size:
        row = int(invalid[0])
        raise _make_index_error(name, "indptr", offsets, row + 1, offsets[row], capacity + 1, rule)
    if is_concrete(indices):
        check_indices(name, "indices", np.asarray(indices)[: offsets[-1]], bound)


def _make_index_error(
    name: str, parameter: str, values: np.ndarray, position: int, low: int, high: int, rule: str
) -> ValueError:
    entry = f"{parameter}[{position}] = {values[position]}"
    return ValueError(f"{name}: {entry} is outside [{low}, {high}): {rule}")
