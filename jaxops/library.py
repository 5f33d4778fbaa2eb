"""Declare an operator with one schema line, and get a JAX primitive that dispatches."""

from jaxops._src.library.alias_info import AliasInfo
from jaxops._src.library.extractor import DispatchKeyExtractor
from jaxops._src.library.keys import (
    DispatchKey,
    DispatchKeySet,
    exclude,
    include,
    register_layout_key,
)
from jaxops._src.library.opcheck import OpCheckError, opcheck
from jaxops._src.library.operator import MissingKernelError, Operator, define
from jaxops._src.library.parser import SchemaError, parse_schema
from jaxops._src.library.schema import Argument, Schema

__all__ = [
    "AliasInfo",
    "Argument",
    "DispatchKey",
    "DispatchKeyExtractor",
    "DispatchKeySet",
    "MissingKernelError",
    "OpCheckError",
    "Operator",
    "Schema",
    "SchemaError",
    "define",
    "exclude",
    "include",
    "opcheck",
    "parse_schema",
    "register_layout_key",
]
