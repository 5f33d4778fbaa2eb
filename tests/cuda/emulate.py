"""A pytest plugin that runs the CUDA handlers of the module in JAXOPS_EMULATED on XLA's CPU.

It exchanges the two platforms where jaxops registers and lowers, so the rest runs unchanged.
"""

import importlib
import importlib.util
import os
import sys
from unittest import mock

import jax


def register_exchanged(*args, platform, register=jax.ffi.register_ffi_target, **kwargs):
    return register(*args, platform={"cpu": "CUDA", "CUDA": "cpu"}[platform], **kwargs)


spec = importlib.util.spec_from_file_location("_jaxops_cuda", os.environ["JAXOPS_EMULATED"])
sys.modules[spec.name] = importlib.util.module_from_spec(spec)
spec.loader.exec_module(sys.modules[spec.name])

with mock.patch.object(jax.ffi, "register_ffi_target", register_exchanged):
    primitive = importlib.import_module("jaxops._src.library.primitive")
keys = primitive.DispatchKey
primitive.BACKEND_OF_PLATFORM = {"cpu": keys.CUDA, "cuda": keys.CPU}
