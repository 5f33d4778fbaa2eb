"""Index arrays that are part of a pytree's structure, so that JAX sees only the values."""

import dataclasses
import hashlib
from collections.abc import Iterable
from typing import Self

import numpy as np

from jaxops._src.sparse.inputs import AnyArray
from jaxops._src.sparse.pytree import Shape


@dataclasses.dataclass(frozen=True)
class StaticPattern:
    """Compares by content, so that an equal pattern does not recompile.

    JAX's caches substitute one pattern for its equal. So the arrays are read-only copies on the
    host, which belong to no device and cannot be donated.
    """

    digest: str
    """Of the format, the shape and the indices. It is part of the stored format."""
    dtype_names: str
    index_leaves: tuple[np.ndarray, ...] = dataclasses.field(compare=False, repr=False)

    @classmethod
    def make(
        cls,
        format_name: str,
        shape: Shape,
        arguments: Iterable[AnyArray],
        index_leaves: Iterable[AnyArray],
    ) -> Self:
        """`arguments` are the index leaves that the format's constructor takes."""
        digest = hashlib.blake2b(f"{format_name} {shape[0]} {shape[1]}".encode(), digest_size=16)
        for array in arguments:
            digest.update(np.ascontiguousarray(array, "<i8").data)
        copies = tuple(map(_copy_read_only, index_leaves))
        return cls(digest.hexdigest(), " ".join(copy.dtype.name for copy in copies), copies)


def _copy_read_only(array: AnyArray) -> np.ndarray:
    copy = np.array(array)
    copy.flags.writeable = False
    return copy
