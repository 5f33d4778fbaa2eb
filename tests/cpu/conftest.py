import ctypes
import shutil
import subprocess
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[2]
PLANNER_SOURCES = [
    ROOT / "tests/cpu/plans.cc",
    ROOT / "xla_ffi/cpu/runtime/parallel.cc",
    *ROOT.glob("xla_ffi/cpu/plan/plan*.cc"),
]


@pytest.fixture(scope="session")
def planner_library(tmp_path_factory):
    """The functions of plans.cc."""
    if not shutil.which("g++"):
        pytest.skip("the planner is built with GCC")
    path = tmp_path_factory.mktemp("planner") / "planner.so"
    # One translation unit parses the standard headers once.
    source = "".join(f'#include "{path}"\n' for path in PLANNER_SOURCES)
    command = ["g++", "-std=c++20", "-shared", "-fPIC", f"-I{ROOT}", "-x", "c++", "-", "-o", path]
    subprocess.run(command, input=source, text=True, check=True)
    return ctypes.CDLL(path)
