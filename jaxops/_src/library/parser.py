"""Parses operator schemas as PyTorch prints them."""

import itertools
import re
from collections.abc import Iterator
from typing import NoReturn

from jaxops._src.library.alias_info import WILDCARD, AliasInfo
from jaxops._src.library.schema import Argument, Schema

_NAME = r"[A-Za-z_]\w*"
_STRING = r""""(?:\\.|[^"\\])*"|'(?:\\.|[^'\\])*'"""
_TOKEN = rf"""{_STRING}|[(\[]|[^,()\[\]"']+"""
_NESTED_TOKEN = rf"{_TOKEN}|[,)\]]"
# After these, a parenthesis holds types rather than an alias annotation.
_GENERIC_TYPE = r"(?:Await|Dict|Future|RRef|Union)?(?=\()"


class SchemaError(ValueError):
    """The text passed to `parse_schema` or `define` is not a schema.

    Args:
        problem: A description of the error.
        text: The text that was parsed.
        column: The value of the attribute.

    Attributes:
        column: The 1-based position of the error in the text.

    Examples:
        >>> from jaxops.library import SchemaError, parse_schema
        >>> try:
        ...     parse_schema("f(Tensor x) Tensor")
        ... except SchemaError as error:
        ...     print(error.column)
        13
    """

    def __init__(self, problem: str, text: str, column: int) -> None:
        super().__init__(problem, text, column)
        self.column = column

    def __str__(self) -> str:
        problem, text, column = self.args
        one_line = re.sub(r"\s", " ", text)
        return f"{problem} at column {column}\n  {one_line}\n  {'^':>{column}}"


def parse_schema(text: str) -> Schema:
    """Parses an operator schema in PyTorch's syntax.

    Args:
        text: A schema, such as `ns::name.overload(Tensor(a!) out, *, int n=1) -> Tensor(a!)`.

    Returns:
        The schema. `str` converts it back to text.

    Raises:
        SchemaError: If `text` has a syntax error.

    Examples:
        >>> from jaxops.library import parse_schema
        >>> schema = parse_schema("demo::scale(Tensor x, *, float factor=1.0) -> Tensor")
        >>> [argument.name for argument in schema.arguments]
        ['x', 'factor']
    """
    return _Parser(text).parse_schema()


class _Parser:
    def __init__(self, text: str) -> None:
        self._text = text
        self._position = 0
        self._anonymous_set_names = (f"${index}" for index in itertools.count())

    def parse_schema(self) -> Schema:
        name = self._expect(rf"(?:{_NAME}::)?{_NAME}", "the operator's name")
        overload = self._expect(_NAME, "an overload's name") if self._accept(r"\.") else ""
        self._expect(r"\(", "'('")
        arguments, is_vararg = self._parse_arguments()
        self._expect("->", "'->'")
        returns, is_varret = self._parse_returns()
        self._expect(r"\Z", "the end of the schema")
        return Schema(name, overload, arguments, returns, is_vararg, is_varret)

    def _parse_arguments(self) -> tuple[tuple[Argument, ...], bool]:
        arguments: list[Argument] = []
        kwarg_only = False
        for _ in self._iterate_items():
            if self._accept(r"\.\.\.\s*\)"):
                return tuple(arguments), True
            if not kwarg_only and self._accept(r"\*"):
                self._expect(",", "',' and a keyword-only argument")
                kwarg_only = True
            base_type, suffixes, alias_info = self._parse_type()
            name = self._expect(_NAME, "an argument's name")
            default = self._parse_balanced_text("a default value") if self._accept("=") else None
            arguments.append(Argument(name, base_type, suffixes, alias_info, default, kwarg_only))
        return tuple(arguments), False

    def _parse_returns(self) -> tuple[tuple[Argument, ...], bool]:
        if self._accept(r"\.\.\."):
            return (), True
        if not self._accept(r"\("):
            return (self._parse_result(),), False
        returns: list[Argument] = []
        for _ in self._iterate_items():
            if self._accept(r"\.\.\.\s*\)"):
                return tuple(returns), True
            returns.append(self._parse_result())
        return tuple(returns), False

    def _parse_result(self) -> Argument:
        base_type, suffixes, alias_info = self._parse_type()
        return Argument(self._accept(_NAME) or "", base_type, suffixes, alias_info)

    def _iterate_items(self) -> Iterator[None]:
        """Yields at the start of each item of a list, and consumes the closing parenthesis."""
        if self._accept(r"\)"):
            return
        yield
        while self._expect(r"[,)]", "',' or ')'") == ",":
            yield

    def _parse_type(self) -> tuple[str, tuple[str, ...], AliasInfo | None]:
        if (generic := self._accept(_GENERIC_TYPE)) is None:
            base_type = self._expect(rf"{_NAME}(?:\.{_NAME})*", "a type")
        else:
            self._expect(r"\(", "'('")
            parameters = [self._parse_balanced_text("a type") for _ in self._iterate_items()]
            base_type = f"{generic}({', '.join(parameters)})"
        info = self._parse_annotation()
        suffixes = []
        while suffix := self._accept(r"\?|\[\d*\]"):
            suffixes.append(suffix)
            if suffix == "?":
                continue
            outer = self._parse_annotation()
            if info:
                outer = outer or AliasInfo(is_write=info.is_write)
                outer = AliasInfo(outer.before_sets, outer.after_sets, outer.is_write, (info,))
            info = outer
        return base_type, tuple(suffixes), info

    def _parse_annotation(self) -> AliasInfo | None:
        if self._accept("!"):
            return AliasInfo(frozenset([next(self._anonymous_set_names)]), is_write=True)
        if not self._accept(r"\("):
            return None
        before = after = self._parse_sets()
        is_write = bool(self._accept("!"))
        # `Tensor!` prints as `Tensor($0! -> )`.
        if self._accept("->"):
            after = self._parse_sets() if self._accept(r"(?=\))") is None else frozenset()
        self._expect(r"\)", "')'")
        return AliasInfo(before, after, is_write)

    def _parse_sets(self) -> frozenset[str]:
        names: list[str] = []
        while not names or (names[-1] != WILDCARD and self._accept(r"\|")):
            names.append(self._expect(rf"{_NAME}|\$\d+|\*", "an alias set's name"))
        return frozenset(names)

    def _parse_balanced_text(self, description: str) -> str:
        """Consumes text up to a comma or closing parenthesis outside brackets and strings."""
        self._accept("")
        start, depth = self._position, 0
        while token := self._accept(_NESTED_TOKEN if depth else _TOKEN):
            depth += (token in "([") - (token in ")]")
        if depth or self._position == start:
            self._raise_error(f"expected {description}")
        return self._text[start : self._position].strip()

    def _accept(self, pattern: str) -> str | None:
        """Skips white space, then consumes and returns a match if there is one."""
        while self._text[self._position : self._position + 1].isspace():
            self._position += 1
        match = re.compile(pattern).match(self._text, self._position)
        if match is None:
            return None
        self._position = match.end()
        return match.group()

    def _expect(self, pattern: str, description: str) -> str:
        text = self._accept(pattern)
        if text is None:
            self._raise_error(f"expected {description}")
        return text

    def _raise_error(self, problem: str) -> NoReturn:
        raise SchemaError(problem, self._text, self._position + 1)
