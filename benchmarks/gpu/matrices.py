"""Seeded matrices that are built on the GPU, since the host would take minutes for the largest."""

import dataclasses
import functools
import itertools
from collections.abc import Callable, Sequence

import scipy.sparse
import torch
from torch import Tensor


@dataclasses.dataclass(frozen=True)
class Csr:
    """Sorted and without duplicates, with int32 indices."""

    indptr: Tensor
    indices: Tensor
    values: Tensor
    shape: tuple[int, int]

    @property
    def nnz(self) -> int:
        return len(self.indices)

    @functools.cached_property
    def row(self) -> Tensor:
        row_indices = torch.arange(self.shape[0], dtype=torch.int32)
        return row_indices.repeat_interleave(self.indptr.diff(), output_size=self.nnz)

    @functools.cached_property
    def transpose(self) -> Csr:
        columns, value_indices = torch.sort(self.indices, stable=True)
        indptr = torch.searchsorted(columns, torch.arange(self.shape[1] + 1, dtype=torch.int32))
        return Csr(
            indptr.int(), self.row[value_indices], self.values[value_indices], self.shape[::-1]
        )


def _build_csr(row: Tensor, column: Tensor, shape: tuple[int, int]) -> Csr:
    keys = torch.unique(row.long() * shape[1] + column)
    indptr = torch.searchsorted(keys, torch.arange(shape[0] + 1) * shape[1])
    return Csr(indptr.int(), (keys % shape[1]).int(), torch.randn(len(keys)), shape)


def _generate_power_law(node_count: int, nnz: int) -> Csr:
    ranks = (torch.rand(2, nnz) ** 3 * node_count).long().clamp_max(node_count - 1)
    row, column = torch.randperm(node_count)[ranks]
    return _build_csr(row, column, (node_count, node_count))


def _generate_graph(node_count: int, nnz: int, sigma: float) -> Csr:
    """A symmetric graph with log-normal degrees and no locality."""
    weights = torch.randn(node_count, dtype=torch.float64).mul(sigma).exp().cumsum(0)
    samples = torch.rand(2, nnz // 2, dtype=torch.float64) * weights[-1]
    endpoints = torch.searchsorted(weights, samples).clamp_max(node_count - 1)
    return _build_csr(endpoints.flatten(), endpoints.flip(0).flatten(), (node_count, node_count))


def _generate_diagonals(node_count: int, offsets: Sequence[int]) -> Csr:
    row = torch.arange(node_count)[:, None]
    column = (row + torch.tensor(offsets)) % node_count
    return _build_csr(row, column, (node_count, node_count))


def _generate_cube(side: int) -> Csr:
    """A 27-point stencil."""
    steps = itertools.product((-1, 0, 1), repeat=3)
    return _generate_diagonals(side**3, [(x * side + y) * side + z for x, y, z in steps])


def _generate_banded(node_count: int, degree: int) -> Csr:
    row = torch.arange(node_count)[:, None]
    column = (row + torch.randint(-500, 500, (node_count, degree))) % node_count
    return _build_csr(row, column, (node_count, node_count))


# A name that endpoints in "-like" has the size of that graph benchmark, and none of its structure.
GENERATORS: dict[str, Callable[[], Csr]] = {
    "power-law": lambda: _generate_power_law(34_375, 1_100_000),
    "cube-35": lambda: _generate_cube(35),
    "arxiv-like": lambda: _generate_graph(169_343, 2_330_000, 1.5),
    "square-1000": lambda: _generate_diagonals(1000**2, [-1000, -1, 0, 1, 1000]),
    "banded": lambda: _generate_banded(300_000, 32),
    "yelp-like": lambda: _generate_graph(716_847, 14_000_000, 1.3),
    "cube-100": lambda: _generate_cube(100),
    "reddit-like": lambda: _generate_graph(232_965, 115_000_000, 1.0),
    "products-like": lambda: _generate_graph(2_449_029, 124_000_000, 1.15),
}


def load_matrix(name: str) -> Csr:
    """One of `GENERATORS`, or the pattern of an `.npz` file, with random float32 values."""
    torch.manual_seed(0)
    if name in GENERATORS:
        return GENERATORS[name]()
    coo = scipy.sparse.load_npz(name).tocoo()
    return _build_csr(torch.tensor(coo.row), torch.tensor(coo.col), coo.shape)
