"""Loads and saves Matrix Market and SciPy's `.npz` files."""

import bz2
import gzip
import os
import shutil
import tempfile
import zipfile
import zlib
from collections.abc import Callable
from pathlib import Path
from typing import IO, Any, BinaryIO

import scipy.io
import scipy.sparse

from jaxops._src.io.header import read_header
from jaxops._src.io.line_reader import LineReader
from jaxops._src.io.matrix_market import read_entries
from jaxops._src.launch_log import DeviceAssertionError
from jaxops._src.sparse.formats import COO, CSC, CSR, from_scipy
from jaxops._src.sparse.local import LocalMatrix

# A short header can declare any size, and each row and column takes memory.
MAX_FILE_DIMENSION = 2**29
MAX_FILE_ENTRIES = 2**34

_OPENERS: dict[str, Callable[..., IO[Any]]] = {
    ".mtx": open,
    ".mtx.gz": gzip.open,
    ".mtx.bz2": bz2.open,
}
_CONTENT_ERRORS = (
    *(EOFError, KeyError, MemoryError, OSError, OverflowError, RuntimeError, TypeError, ValueError),
    *(zipfile.BadZipFile, zlib.error),
)


def load(path: str | os.PathLike[str]) -> CSR | CSC | COO:
    """Reads a matrix from a Matrix Market file or from SciPy's `.npz`. Never unpickles.

    Args:
        path: The file. A name that ends in `.npz` selects that format. Any other is Matrix Market,
            which is decompressed if the name ends in `.gz` or `.bz2`.

    Returns:
        A `CSR` or a `CSC` for an `.npz` file of that format, and otherwise a `COO`. The entries of
        a Matrix Market coordinate file keep their order, followed by any symmetric entries.

    Raises:
        OSError: If the file cannot be opened.
        ValueError: If the file is malformed, has a value that overflows its dtype, or declares more
            than 2**29 rows or columns or 2**34 entries. The message names the file, the cause and
            any invalid line.

    Examples:
        >>> import pathlib, tempfile
        >>> with tempfile.TemporaryDirectory() as directory:
        ...     path = pathlib.Path(directory, "a.mtx")
        ...     banner = "%%MatrixMarket matrix coordinate real symmetric"
        ...     _ = path.write_text("\\n".join([banner, "2 2 1", "2 1 5"]))
        ...     print(jaxops.load(path).todense())
        [[0. 5.]
         [5. 0.]]
    """
    path = Path(path)
    with path.open("rb") as file:
        try:
            return _read_npz(file) if path.name.lower().endswith(".npz") else _read_mtx(path)
        except DeviceAssertionError:
            raise  # From an earlier kernel, and unrelated to this file.
        except _CONTENT_ERRORS as error:
            raise ValueError(f"cannot load {path}: {error}") from error


def save(path: str | os.PathLike[str], a: LocalMatrix) -> None:
    """Writes `a.to_scipy()` to a file atomically: after a failure, any old file is unchanged.

    Args:
        path: The file, whose suffix selects the format: `.npz`, `.mtx`, `.mtx.gz` or `.mtx.bz2`.
        a: A `CSR`, `CSC` or `COO`. Its padding is dropped, and half precision becomes float32.

    Raises:
        OSError: If the file cannot be written.
        TypeError: If `a` is sharded, or is not a jaxops matrix.
        ValueError: If `path` has another suffix.

    Examples:
        >>> import tempfile
        >>> a = jaxops.CSR.from_dense(np.array([[1.0, 2.0], [0.0, 3.0]]))
        >>> with tempfile.TemporaryDirectory() as directory:
        ...     jaxops.save(f"{directory}/a.npz", a)
        ...     print(jaxops.load(f"{directory}/a.npz").data)
        [1. 2. 3.]
    """
    suffixes = (".npz", *_OPENERS)
    suffix = next(filter(os.fspath(path).lower().endswith, suffixes), None)
    if suffix is None:
        raise ValueError(
            f"jaxops.save: path must end in one of {', '.join(suffixes)}, got {os.fspath(path)!r}"
        )
    if not isinstance(a, LocalMatrix):
        raise TypeError(
            f"jaxops.save: a must be a jaxops matrix that is not sharded, got {type(a).__name__}"
        )
    matrix = a.to_scipy()
    target = Path(path).resolve()
    parent = target.parent.resolve(strict=True)
    with tempfile.TemporaryDirectory(dir=parent, prefix=".jaxops-") as directory:
        temporary_path = Path(directory, target.name)
        with _OPENERS.get(suffix, open)(temporary_path, "wb") as file:
            if suffix == ".npz":
                scipy.sparse.save_npz(file, matrix)
            else:
                _write_mtx(file, matrix, directory)
        if target.exists():
            shutil.copymode(target, temporary_path)
        temporary_path.replace(target)


def _write_mtx(file: IO[bytes], matrix: scipy.sparse.sparray, temporary_directory: str) -> None:
    numeric_matrix = matrix.astype("int8") if matrix.dtype == bool else matrix
    # `mmwrite` seeks, which a compressed stream cannot do, and ignores errors if given a path.
    with tempfile.TemporaryFile(dir=temporary_directory) as uncompressed_file:
        scipy.io.mmwrite(uncompressed_file, numeric_matrix, symmetry="general")
        uncompressed_file.seek(0)
        shutil.copyfileobj(uncompressed_file, file)


def _read_mtx(path: Path) -> COO:
    opener = _OPENERS.get(f".mtx{path.suffix.lower()}", open)
    with opener(path, "rb") as file:
        reader = LineReader(file)
        header = read_header(reader.read_lines())
        _check_size(header.shape, header.entry_count)
        return COO(*read_entries(reader.read_batches(), header), header.shape)


def _read_npz(file: BinaryIO) -> CSR | CSC | COO:
    # NumPy would treat any other file as a pickle, and suggest unpickling it.
    if not zipfile.is_zipfile(file):
        raise ValueError("the file is not a complete .npz archive")
    file.seek(0)
    matrix = scipy.sparse.load_npz(file)
    _check_size(matrix.shape, matrix.data.size)
    return from_scipy(matrix)


def _check_size(shape: tuple[int, ...], entry_count: int) -> None:
    if max(shape) > MAX_FILE_DIMENSION or entry_count > MAX_FILE_ENTRIES:
        raise ValueError(
            f"files are limited to {MAX_FILE_DIMENSION:,} rows or columns and "
            f"{MAX_FILE_ENTRIES:,} entries, got the shape {shape} and {entry_count:,} entries"
        )
