"""Binds Python arguments to a schema, and separates them into arrays and static values."""

import ast
import functools
import operator
from collections.abc import Callable, Mapping, Sequence
from typing import Any, Protocol

import jax
import jax.numpy as jnp
import numpy as np

from jaxops._src.library.aliasing import find_aliases, iterate_aliased_arrays
from jaxops._src.library.schema import Argument, Schema

type Arguments = dict[str, Any]
"""Every argument of a call by name, in the schema's order."""
type Results = tuple[Any, ...]
"""One item for each result of the schema: an array or its type, or a list of them."""

# 1, 1.0 and True are one cache key, but three different attributes to a handler.
_STATIC_CONVERTERS: dict[str, Callable[[Any], Any]] = {
    "bool": bool,
    "float": float,
    "int": operator.index,
    "ScalarType": np.dtype,
    "SymInt": operator.index,
}


class ArrayType(Protocol):
    """Anything with a shape and a dtype: an array, a tracer, an aval or a `ShapeDtypeStruct`."""

    @property
    def shape(self) -> tuple[int, ...]: ...

    @property
    def dtype(self) -> np.dtype[Any]: ...

    @property
    def ndim(self) -> int: ...


class Signature:
    """A schema that is valid for an operator, with conversions of its arguments and results."""

    def __init__(self, schema: Schema) -> None:
        self.schema = schema
        self.name = schema.full_name
        self.aliases = find_aliases(schema)
        if schema.is_vararg or schema.is_varret:
            raise ValueError(f"cannot define {schema}: '...' has no fixed types")
        if not schema.returns or not all(result.is_tensor for result in schema.returns):
            raise ValueError(f"cannot define {schema}: it must return tensors, and only tensors")
        self.tensors = [argument for argument in schema.arguments if argument.is_tensor]
        self._statics = [argument for argument in schema.arguments if not argument.is_tensor]
        self._positional_names = [item.name for item in schema.arguments if not item.kwarg_only]
        self._keyword_names = [item.name for item in schema.arguments if item.kwarg_only]
        self._names = self._positional_names + self._keyword_names
        self._defaults = {
            item.name: _parse_default(item.default) for item in schema.arguments if item.default
        }

    def bind(self, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Arguments:
        # `inspect.Signature` would reject a parameter name such as `from`.
        positional = dict(zip(self._positional_names, args, strict=False))
        arguments = self._defaults | positional | dict(kwargs)
        names = self._names
        if len(args) > len(positional):
            problem = f"expected at most {len(positional)} positional arguments, got {len(args)}"
        elif repeated_names := kwargs.keys() & positional.keys():
            problem = f"multiple values for argument '{min(repeated_names)}'"
        elif unknown_names := kwargs.keys() - names:
            problem = f"got an unexpected argument '{min(unknown_names)}'"
        elif missing_names := [name for name in names if name not in arguments]:
            problem = f"missing a required argument: '{missing_names[0]}'"
        else:
            return {name: arguments[name] for name in names}
        raise TypeError(f"{self.schema}: {problem}")

    def make_partial[T](
        self, function: Callable[..., T], arguments: Arguments, *leading_args: object
    ) -> Callable[[], T]:
        """Binds `function` to `leading_args`, followed by `arguments` as the schema passes them."""
        positional = [arguments[name] for name in self._positional_names]
        keywords = {name: arguments[name] for name in self._keyword_names}
        return functools.partial(function, *leading_args, *positional, **keywords)

    def apply[T](
        self, function: Callable[..., T], arguments: Arguments, *leading_args: object
    ) -> T:
        return self.make_partial(function, arguments, *leading_args)()

    def select_tensors(self, arguments: Arguments) -> Arguments:
        return {item.name: arguments[item.name] for item in self.tensors}

    def convert_tensors(self, arguments: Arguments) -> tuple[Any, ...]:
        """Returns the tensor arguments as JAX arrays, checked against their declared types."""
        return tuple(self._convert_tensor(item, arguments[item.name]) for item in self.tensors)

    def convert_statics(self, arguments: Arguments) -> Arguments:
        """Returns the other arguments as hashable values of their declared types."""
        return {
            item.name: self._convert_static(item, arguments[item.name]) for item in self._statics
        }

    def name_tensors(self, values: Sequence[Any]) -> Arguments:
        return {item.name: value for item, value in zip(self.tensors, values, strict=True)}

    def pack_results(self, returned: Any) -> Results:
        """Converts the return value of a kernel or a rule to one item for each result."""
        result_count = len(self.schema.returns)
        items = [returned] if result_count == 1 else returned
        if not isinstance(items, list | tuple) or len(items) != result_count:
            raise TypeError(f"{self.name}: expected {result_count} results, got {returned}")
        return tuple(list(item) if isinstance(item, tuple) else item for item in items)

    def unpack_results(self, results: Results) -> Any:
        return results[0] if len(results) == 1 else results

    def check_aliases(self, arguments: Arguments, results: Results) -> None:
        for name, written_array, index in iterate_aliased_arrays(self.aliases, arguments, results):
            expected = format_array_type(written_array)
            actual = format_array_type(jax.tree.leaves(results)[index])
            if actual != expected:
                raise TypeError(
                    f"{self.name}: expected the result that aliases '{name}' to be {expected}, "
                    f"got {actual}"
                )

    def _convert_tensor(self, item: Argument, value: Any) -> Any:
        def convert(value: Any, suffixes: tuple[str, ...]) -> Any:
            match suffixes, value:
                case (*_, "?"), None:
                    return None
                case (*inner, "?"), _:
                    return convert(value, tuple(inner))
                case (*inner, "[]"), list() | tuple():
                    # Keeps the type of the container, which may be a named tuple.
                    return jax.tree.map(
                        lambda x: convert(x, tuple(inner)), value, is_leaf=lambda x: x is not value
                    )
                case (), jax.Array() | np.ndarray() | np.generic() | int() | float() | complex():
                    return jnp.asarray(value)
            raise TypeError(
                f"{self.name}: expected arrays for '{item}', got {type(value).__name__}"
            )

        return convert(value, item.suffixes)

    def _convert_static(self, item: Argument, value: Any) -> Any:
        def convert(value: Any, suffixes: tuple[str, ...]) -> Any:
            if not suffixes:
                return _STATIC_CONVERTERS.get(item.base_type, lambda x: x)(value)
            inner, outer = suffixes[:-1], suffixes[-1]
            if outer == "?":
                return None if value is None else convert(value, inner)
            if outer != "[]" and isinstance(value, int | float):
                value = [value] * int(outer.strip("[]"))  # As in `int[2] stride=1`.
            return tuple(convert(x, inner) for x in value)

        try:
            static = convert(value, item.suffixes)
            hash(static)
        except (TypeError, ValueError) as error:
            raise TypeError(
                f"{self.name}: expected a constant for '{item}', got {value!r}. "
                "Only Tensor arguments can be traced."
            ) from error
        return static


def format_array_type(array: ArrayType) -> str:
    """Returns the dtype and shape, as in `float32[2,3]`."""
    return f"{np.dtype(array.dtype).name}[{','.join(map(str, array.shape))}]"


def _parse_default(text: str) -> object:
    try:
        return ast.literal_eval(text)
    except SyntaxError, ValueError:
        return text  # A name, such as `float32`.
