"""Loads the compiled modules, and reports why one is unavailable."""

import functools
import os
import re
from pathlib import Path
from typing import Any

import _jaxops_cpu
import jax

from jaxops._src.jax_compat import get_platform_clients

ISA_VARIABLE = "JAXOPS_ISA"

cpu: Any = _jaxops_cpu
cuda: Any = None
try:
    import _jaxops_cuda

    cuda = _jaxops_cuda
except ImportError as error:
    _cuda_import_error = str(error)

MODULES: dict[str, Any] = {"CPU": cpu} | ({"CUDA": cuda} if cuda else {})


@functools.cache
def get_cuda_unavailable_reason() -> str:
    """Returns why a GPU would run the reference, with the fix, or "" if it runs the kernels.

    Without a GPU it depends on the module alone, since a program may be lowered to run elsewhere.
    """
    if not cuda:
        return (
            f"its CUDA module did not load ({_cuda_import_error}). Reinstall jaxops with "
            "JAXOPS_FETCH_NVCC=1 in the environment, and pip's --no-cache-dir"
        )
    client = get_platform_clients().get("cuda")
    for device in client.local_devices() if client else ():
        if error := cuda.probe_device(device.local_hardware_id):
            toolkit_version = ".".join(map(str, cuda.TOOLKIT_VERSION))
            return (
                f"{device} ({device.device_kind}, compute capability {device.compute_capability}) "
                f"cannot run kernels that CUDA {toolkit_version} built for {cuda.ARCHITECTURES}: "
                f"{error}. Update the driver, or reinstall jaxops with CUDAARCHS=native and a "
                "toolkit that the driver supports"
            )
    return ""


def _check_ffi_version() -> None:
    """XLA rejects handlers that are newer than it is, but only once they are called."""
    header = Path(jax.ffi.include_dir(), "xla/ffi/api/c_api.h").read_text()
    runtime_version = tuple(map(int, re.findall(r"#define XLA_FFI_API_M(?:AJ|IN)OR (\d+)", header)))
    if runtime_version < cpu.FFI_API_VERSION:
        raise ImportError(
            f"expected jaxlib to have XLA FFI version {cpu.FFI_API_VERSION} or later, got "
            f"{runtime_version}. Upgrade JAX, or reinstall jaxops."
        )


def _force_isa(name: str) -> None:
    if name not in cpu.supported_isas():
        raise ImportError(
            f"{ISA_VARIABLE}={name} is not an instruction set that this processor runs: "
            f"expected one of {', '.join(cpu.supported_isas())}"
        )
    cpu.select_isa(name)


_check_ffi_version()
if _isa_name := os.environ.get(ISA_VARIABLE):
    _force_isa(_isa_name)
