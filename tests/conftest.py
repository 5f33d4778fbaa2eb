import os

import _jaxops_cpu
import hypothesis
import jax
import pytest

from jaxops import debug
from jaxops._src import launch_log

jax.config.update("jax_num_cpu_devices", 8)
jax.config.update("jax_enable_x64", True)
# Users may run with these, so the library must not lean on implicit promotion.
jax.config.update("jax_numpy_dtype_promotion", "strict")
jax.config.update("jax_numpy_rank_promotion", "raise")
jax.config.update("jax_default_matmul_precision", "highest")

hypothesis.settings.register_profile("quick", derandomize=True, deadline=None, database=None)
hypothesis.settings.load_profile("quick")

pytest.register_assert_rewrite("tests.support")


@pytest.fixture(autouse=True)
def cpu_kernels_if_marked(request):
    if not request.node.get_closest_marker("cpu_kernels"):
        yield
    elif "JAXOPS_EMULATED" in os.environ:
        pytest.skip("the emulation has taken the CPU's place")
    else:
        with jax.default_device(jax.devices("cpu")[0]):
            yield


@pytest.fixture(autouse=True)
def no_unread_assertion():
    yield
    if launch_log.has_unread_assertions():
        debug.check()


@pytest.fixture
def standard_promotion():
    with jax.numpy_dtype_promotion("standard"):
        yield


@pytest.fixture
def without_x64():
    with jax.enable_x64(False):
        yield


@pytest.fixture(scope="session")
def each_isa():
    """A generator function that selects every instruction set of this machine in turn."""
    from tests.support.devices import is_on_cuda

    def select_each():
        if is_on_cuda():
            yield "CUDA"
            return
        before = _jaxops_cpu.active_isa()
        try:
            for isa in _jaxops_cpu.supported_isas():
                _jaxops_cpu.select_isa(isa)
                yield isa
        finally:
            _jaxops_cpu.select_isa(before)

    return select_each
