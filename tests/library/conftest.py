import ctypes
import subprocess
from pathlib import Path

import jax
import pytest


@pytest.fixture(autouse=True)
def use_cpu_device():
    with jax.default_device(jax.devices("cpu")[0]):
        yield


@pytest.fixture(scope="session")
def get_capsule(tmp_path_factory):
    """A function that returns a handler of handlers.cc by name."""
    source = Path(__file__).with_name("handlers.cc")
    library_path = tmp_path_factory.mktemp("handlers") / "handlers.so"
    flags = ["-std=c++17", "-shared", "-fPIC", "-isystem", jax.ffi.include_dir()]
    subprocess.run(["c++", *flags, source, "-o", library_path], check=True)
    library = ctypes.CDLL(str(library_path))
    return lambda name: jax.ffi.pycapsule(getattr(library, name))
