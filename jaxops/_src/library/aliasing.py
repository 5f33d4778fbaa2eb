"""Determines which results reuse the buffers of which arguments."""

from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import jax

from jaxops._src.library.schema import Schema


def find_aliases(schema: Schema) -> dict[str, int]:
    """Maps each written argument's name to the index of the result that reuses its buffer.

    Raises:
        ValueError: For an annotation that XLA cannot implement.
    """

    def make_error(problem: str) -> ValueError:
        return ValueError(f"cannot define {schema}: {problem}")

    for item in (*schema.arguments, *schema.returns):
        if item.alias_info and not item.is_tensor:
            raise make_error(f"'{item}' is annotated, but only tensors have buffers")

    annotated = [(item, item.alias_info) for item in schema.arguments if item.alias_info]
    aliases: dict[str, int] = {}
    for result_index, result in enumerate(schema.returns):
        if not result.alias_info:
            continue
        sets = result.alias_info.nested_sets
        matches = [(item, info) for item, info in annotated if info.nested_sets & sets]
        if not matches:
            raise make_error(f"the set of the result '{result}' matches no input")
        for argument in (item for item, info in matches if info.is_write):
            if argument.name in aliases or result_index in aliases.values():
                raise make_error("a written argument and its result must pair one to one")
            if argument.is_list != result.is_list:
                raise make_error(f"'{argument}' and '{result}' must both be lists, or neither")
            aliases[argument.name] = result_index

    for argument, info in annotated:
        if info.is_write and argument.name not in aliases:
            raise make_error(f"'{argument}' is written, so a result must return it")
    return aliases


def iterate_aliased_arrays(
    aliases: Mapping[str, int], arguments: Mapping[str, Any], results: Sequence[Any]
) -> Iterator[tuple[str, Any, int]]:
    """Yields each written array's argument name, the array, and its result's flat index."""
    for name, result_index in aliases.items():
        written_arrays = jax.tree.leaves(arguments[name])
        result_count = len(jax.tree.leaves(results[result_index]))
        if len(written_arrays) != result_count:
            raise TypeError(
                f"expected the result that aliases '{name}' to have {len(written_arrays)} arrays, "
                f"got {result_count}"
            )
        first_index = len(jax.tree.leaves(results[:result_index]))
        for offset, array in enumerate(written_arrays):
            yield name, array, first_index + offset
