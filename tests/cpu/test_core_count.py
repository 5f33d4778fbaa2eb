"""Results do not depend on the number of cores that the system reports, or that are usable."""

import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

DIRECTORY = Path(__file__).parent

pytestmark = pytest.mark.skipif(
    sys.platform != "linux" or not (shutil.which("g++") and shutil.which("taskset")),
    reason="the test preloads a library that GCC builds, and sets the affinity with taskset",
)


def test_same_bits_for_any_core_count(tmp_path):
    library = tmp_path / "reported_core_count.so"
    source = DIRECTORY / "reported_core_count.cc"
    subprocess.run(["g++", "-shared", "-fPIC", source, "-o", library, "-ldl"], check=True)

    def compute_digest(reported_count, usable_cores):
        environment = os.environ | {
            "LD_PRELOAD": str(library),
            "REPORTED_CORE_COUNT": str(reported_count),
            "JAX_PLATFORMS": "cpu",
            # XLA's pool has at least one thread for each device.
            "JAX_NUM_CPU_DEVICES": "1",
            "XLA_FLAGS": "",
        }
        command = ["taskset", "-c", ",".join(map(str, usable_cores)), sys.executable]
        command += ["-m", "tests.cpu.digest_products"]
        return subprocess.check_output(command, cwd=DIRECTORY.parents[1], env=environment)

    cores = sorted(os.sched_getaffinity(0))
    assert compute_digest(2, cores[:1]) == compute_digest(64, cores)
