"""A parsed operator schema."""

from dataclasses import dataclass

from jaxops._src.library.alias_info import AliasInfo

_TENSOR_SUFFIXES = {(), ("?",), ("[]",), ("?", "[]"), ("[]", "?")}


@dataclass(frozen=True)
class Argument:
    """An argument or a result of a schema.

    Attributes:
        name: Empty for an unnamed result.
        base_type: The type without its suffixes: `"Tensor"` in `Tensor?[]`.
        suffixes: Each `"?"`, `"[]"` or `"[2]"`, innermost first.
        alias_info: None if unannotated.
        default: The default's text, or None.
        kwarg_only: Whether the argument follows `*`.

    Examples:
        >>> from jaxops.library import parse_schema
        >>> argument = parse_schema("f(Tensor?[] xs=[]) -> Tensor").arguments[0]
        >>> argument.name, argument.type, argument.default, argument.is_tensor
        ('xs', 'Tensor?[]', '[]', True)
    """

    name: str
    base_type: str
    suffixes: tuple[str, ...] = ()
    alias_info: AliasInfo | None = None
    default: str | None = None
    kwarg_only: bool = False

    @property
    def type(self) -> str:
        """The type with its suffixes, without alias annotations."""
        return self.base_type + "".join(self.suffixes)

    @property
    def is_tensor(self) -> bool:
        """Whether this is a tensor or a list of them, optional or not."""
        return self.base_type == "Tensor" and self.suffixes in _TENSOR_SUFFIXES

    @property
    def is_list(self) -> bool:
        """Whether the type is a list, optional or not."""
        return any(suffix != "?" for suffix in self.suffixes)

    def __str__(self) -> str:
        text, info = "", self.alias_info
        for suffix in reversed(self.suffixes):
            if info and suffix != "?":
                text = suffix + str(info) + text
                info = info.contained_types[0] if info.contained_types else None
            else:
                text = suffix + text
        default = "" if self.default is None else f"={self.default}"
        return f"{self.base_type}{info or ''}{text} {self.name}{default}".rstrip()


@dataclass(frozen=True)
class Schema:
    """An operator's signature. `str` gives text that parses back to an equal schema.

    Attributes:
        name: The name with its namespace, as in `"demo::scale"`.
        overload_name: The part of the name after a dot, or `""`.
        arguments: The arguments, in order.
        returns: The results, in order.
        is_vararg: Whether the arguments end with `...`.
        is_varret: Whether the results end with `...`.

    Examples:
        >>> from jaxops.library import parse_schema
        >>> schema = parse_schema("demo::scale.out( Tensor x,float factor )->Tensor")
        >>> print(schema)
        demo::scale.out(Tensor x, float factor) -> Tensor
        >>> schema.name, schema.overload_name
        ('demo::scale', 'out')
    """

    name: str
    overload_name: str
    arguments: tuple[Argument, ...]
    returns: tuple[Argument, ...]
    is_vararg: bool = False
    is_varret: bool = False

    @property
    def full_name(self) -> str:
        """The name, followed by the overload name if there is one."""
        return f"{self.name}.{self.overload_name}" if self.overload_name else self.name

    def __str__(self) -> str:
        arguments = [str(argument) for argument in self.arguments if not argument.kwarg_only]
        if keywords := [str(argument) for argument in self.arguments if argument.kwarg_only]:
            arguments += ["*", *keywords]
        arguments += ["..."] * self.is_vararg
        returns = [str(result) for result in self.returns] + ["..."] * self.is_varret
        results = ", ".join(returns)
        if len(returns) != 1 or results.startswith("("):
            results = f"({results})"
        return f"{self.full_name}({', '.join(arguments)}) -> {results}"
