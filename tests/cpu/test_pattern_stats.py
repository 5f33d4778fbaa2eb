"""A misclassified pattern gives correct results with a slow plan, so no other test detects it."""

import numpy as np
import pytest
import scipy.sparse

from jaxops.bench import generators


def find_properties(library, matrix):
    arrays = [array.astype(np.int32) for array in (matrix.indptr, matrix.indices)]
    arguments = matrix.shape[0], *(array.ctypes for array in arrays)
    return {name for name in ("has_column_locality", "has_inodes") if library[name](*arguments)}


@pytest.mark.parametrize("side", [8, 15, 16, 17, 32])
def test_grid_of_any_side(planner_library, side):
    grid = generators.stencil(side)
    assert find_properties(planner_library, grid) == {"has_column_locality"}
    block_grid = scipy.sparse.kron(grid, np.ones((3, 3)), "csr")
    assert find_properties(planner_library, block_grid) == {"has_column_locality", "has_inodes"}


@pytest.mark.parametrize("seed", range(3))
def test_random_graph(planner_library, seed):
    graph = generators.power_law_graph(4096, 80_000, seed)
    assert find_properties(planner_library, graph) == set()


@pytest.mark.parametrize("density", [0.1, 0.5])
def test_pruned_weights(planner_library, density):
    weights = scipy.sparse.random_array((512, 512), density=density, format="csr", rng=0)
    assert "has_column_locality" not in find_properties(planner_library, weights)
