"""The types of the arguments that pass a sparse matrix to an operator."""

from typing import Protocol, Self

from jax.typing import DTypeLike

from jaxops._src.ops.common.compressed_index import CompressedIndex
from jaxops._src.ops.common.dtypes import DType

type OptionalIndex = CompressedIndex | tuple[()]
"""`csr_index` or `csc_index`, which is empty in a call that passes `matrix`."""


class Matrix(Protocol):
    """The part of a sparse matrix that this package uses before a layout kernel unpacks it."""

    @property
    def shape(self) -> tuple[int, int]: ...

    @property
    def dtype(self) -> DType: ...

    def astype(self, dtype: DTypeLike, /) -> Self: ...
