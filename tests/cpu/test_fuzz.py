"""Builds the CPU kernels without XLA, and runs them on seeded valid and corrupted indices."""

import os
import platform
import shutil
import subprocess
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest

DIRECTORY = Path(__file__).parent
ROOT = DIRECTORY.parents[1]
CPU_DIRECTORY = ROOT / "xla_ffi/cpu"
# fuzz.cc defines GetMachine, and has no case for attention.
DRIVERS = [
    path
    for name in ("drivers", "plan", "runtime")
    for path in (CPU_DIRECTORY / name).glob("*.cc")
    if path.stem not in ("attention", "machine")
]
ISAS = {"baseline": [], "avx2": ["-march=x86-64-v3"], "avx512": ["-march=x86-64-v4"]}

SANITIZERS = {
    "address": ["-fsanitize=address,undefined", "-fno-sanitize-recover=all"],
    "thread": ["-fsanitize=thread"],
}
# These checks keep the unrolled kernels' operands out of registers, and the build takes ten times
# as long. AddressSanitizer still sees each access through an invalid pointer.
SIMD_FLAGS = [
    "-fno-sanitize=null,alignment,pointer-overflow,object-size",
    "-fno-sanitize-address-use-after-scope",
    # The same checks as calls, which halves the build time.
    "--param=asan-instrumentation-with-call-threshold=0",
]
CROSS_COMPILER, EMULATOR = "aarch64-linux-gnu-g++", "qemu-aarch64"

pytestmark = pytest.mark.skipif(
    (platform.system(), platform.machine()) != ("Linux", "x86_64") or not shutil.which("g++"),
    reason="the fuzzer is built by GCC on x86-64 Linux",
)


def build_fuzzer(directory, compiler, flags, kernels):
    """`kernels` has the source and the additional flags of each build of simd/."""
    command = [compiler, "-std=c++20", "-O1", "-g1", "-pthread", f"-I{ROOT}", *flags]
    units = [[source, *unit_flags, *SIMD_FLAGS] for source, *unit_flags in kernels]
    units += [[source, "-Og"] for source in (DIRECTORY / "fuzz.cc", *DRIVERS)]
    objects = [directory / f"{index}.o" for index in range(len(units))]

    def compile_unit(unit, target):
        subprocess.run([*command, "-c", *unit, "-o", target], check=True)

    with ThreadPoolExecutor(os.cpu_count()) as pool:
        list(pool.map(compile_unit, units, objects))
    subprocess.run([*command, *objects, "-o", directory / "fuzz"], check=True)
    return directory / "fuzz"


def make_full_kernel_units(isas):
    sources = sorted(CPU_DIRECTORY.glob("simd/*.cc"))
    return [(source, f"-DJAXOPS_ISA={isa}", *ISAS[isa]) for isa in isas for source in sources]


def run_fuzzer(command, count, *options):
    run = subprocess.run(
        [*command, "0", str(count), *options],
        capture_output=True,
        text=True,
        env=os.environ | {"TSAN_OPTIONS": "halt_on_error=1"},
    )
    assert run.returncode == 0, "seed " + run.stderr.rpartition("seed ")[2]
    accepted_count, rejected_count = map(int, run.stdout.split())
    assert min(accepted_count, rejected_count) > count / 5


# Only the drivers use threads, so ThreadSanitizer gets the instruction set that builds fastest.
@pytest.mark.parametrize(
    ("sanitizer", "count", "arch"), [("address", 1200, "native"), ("thread", 300, "x86-64")]
)
def test_two_dtypes(tmp_path, sanitizer, count, arch):
    sources = sorted(DIRECTORY.glob("two_dtype_*.cc"))
    kernels = [(source, "-DJAXOPS_ISA=two_dtypes", f"-march={arch}") for source in sources]
    run_fuzzer([build_fuzzer(tmp_path, "g++", SANITIZERS[sanitizer], kernels)], count, "two-dtypes")


@pytest.mark.slow
@pytest.mark.parametrize(("sanitizer", "count"), [("address", 30_000), ("thread", 5_000)])
def test_every_dtype_and_instruction_set(tmp_path, sanitizer, count):
    run_fuzzer(
        [build_fuzzer(tmp_path, "g++", SANITIZERS[sanitizer], make_full_kernel_units(ISAS))], count
    )


@pytest.mark.slow
@pytest.mark.skipif(
    not (shutil.which(CROSS_COMPILER) and shutil.which(EMULATOR)),
    reason="needs Debian's g++-aarch64-linux-gnu and qemu-user",
)
def test_neon(tmp_path):
    flags = ["-O3", "-ffp-contract=fast", "-static", "-Wall", "-Wextra", "-Werror"]
    run_fuzzer(
        [
            EMULATOR,
            build_fuzzer(tmp_path, CROSS_COMPILER, flags, make_full_kernel_units(["baseline"])),
        ],
        5_000,
    )
