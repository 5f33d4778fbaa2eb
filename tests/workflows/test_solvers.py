"""Iterative solvers take a matrix, and differentiate through the solve."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import scipy.sparse
from jax.scipy.sparse import linalg

import jaxops
from tests.support.devices import make_cpu_mesh
from tests.support.matrices import make_random_array

pytestmark = pytest.mark.usefixtures("standard_promotion")


def make_system(dtype, is_hermitian):
    rng = np.random.default_rng(0)
    dense = make_random_array(rng, (12, 12), dtype) * (rng.random((12, 12)) < 0.3)
    dense = (dense + dense.conj().T if is_hermitian else dense) + 9 * np.eye(12)
    return jaxops.CSR.from_scipy(scipy.sparse.csr_array(dense)), make_random_array(rng, 12, dtype)


def assert_matches_dense_solve(solve, a, b):
    def run(solve):
        def loss(data, b):
            return jnp.sum(abs(solve(a.with_data(data), b) - 1) ** 2)

        return jax.jit(jax.value_and_grad(loss, (0, 1)))(a.data, b)

    actual, expected = run(solve), run(lambda a, b: jnp.linalg.solve(a.todense(), b))
    jax.tree.map(lambda x, y: np.testing.assert_allclose(x, y, atol=1e-9), actual, expected)


@pytest.mark.parametrize("dtype", ["float64", "complex128"])
@pytest.mark.parametrize("solver", [linalg.cg, linalg.gmres, linalg.bicgstab])
def test_jax_solvers_take_the_matrix_and_differentiate(solver, dtype):
    with jax.numpy_rank_promotion("allow"):
        assert_matches_dense_solve(
            lambda a, b: solver(a, b, tol=1e-13)[0], *make_system(dtype, solver is linalg.cg)
        )


@pytest.mark.filterwarnings("ignore::DeprecationWarning")
def test_lineax():
    lineax = pytest.importorskip("lineax")

    def solve(a, b):
        operator = lineax.FunctionLinearOperator(lambda x: a @ x, jax.eval_shape(lambda: b))
        return lineax.linear_solve(operator, b, lineax.GMRES(rtol=1e-13, atol=1e-13)).value

    assert_matches_dense_solve(solve, *make_system("float64", False))


@pytest.mark.cpu_kernels
def test_conjugate_gradients_on_a_sharded_matrix():
    a, b = make_system("float64", True)
    s = jaxops.shard(a, make_cpu_mesh((3,)), "x")
    x = jax.jit(lambda s, b: linalg.cg(s, b, tol=1e-13)[0])(s, b)
    np.testing.assert_allclose(a.to_scipy() @ np.asarray(x), b, atol=1e-11)


@pytest.mark.cpu_kernels
@pytest.mark.parametrize("solver", [linalg.cg, linalg.bicgstab])
def test_solvers_differentiate_on_an_explicit_mesh_under_auto_axes(solver):
    a, b = make_system("float64", True)
    mesh = make_cpu_mesh((3,), jax.sharding.AxisType.Explicit)
    s = jaxops.shard(a, mesh, "x")

    def loss(data, a):
        return jnp.sum(solver(a.with_data(data), b, tol=1e-13)[0] ** 2)

    expected = jax.grad(loss)(a.data, a)
    with jax.set_mesh(mesh):
        actual = jax.jit(jax.grad(jax.sharding.auto_axes(loss, out_sharding=jax.P())))(s.data, s)
        np.testing.assert_allclose(s.unshard_data(actual), expected, atol=1e-11)
