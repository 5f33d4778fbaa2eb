"""Builds the CUDA module with the host compiler, under AddressSanitizer and UBSan."""

import os
import subprocess
import sysconfig
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import jax
import nanobind

from tests.support.programs import run_python

ROOT = Path(__file__).parents[2]
EMULATION = Path(__file__).with_name("emulation")
SANITIZERS = ["-fsanitize=address,undefined", "-fno-sanitize-recover=all"]


def compile_sources(sources, directory, root=ROOT):
    """Returns each source's object file by its name."""
    nanobind_root = Path(nanobind.include_dir()).parent
    includes = [root, EMULATION, jax.ffi.include_dir(), sysconfig.get_path("include")]
    includes += [nanobind_root / "include", nanobind_root / "ext/robin_map/include"]
    # A small grid lets small problems reach the loops that stride over it.
    flags = ["-std=c++20", "-fPIC", "-fvisibility=hidden", "-DJAXOPS_MAX_GRID_SIZE=8", "-x", "c++"]
    flags += ['-DJAXOPS_CUDA_ARCHITECTURES="emulation"']
    flags += [f"-I{path}" for path in includes]

    def compile_source(source):
        target = directory / f"{source.name}.o"
        extra_flags = {".cu": ["-Og", "-g1", *SANITIZERS]}.get(source.suffix, [])
        extra_flags = ["-O1"] if source.parent == EMULATION else extra_flags
        subprocess.run(["g++", *flags, *extra_flags, "-c", source, "-o", target], check=True)
        return source.name, target

    with ThreadPoolExecutor(os.cpu_count()) as pool:
        return dict(pool.map(compile_source, sources))


def find_sources():
    native = [*ROOT.glob("xla_ffi/cuda/*.c[cu]"), *ROOT.glob("xla_ffi/common/*.cc")]
    return [*native, EMULATION / "blocks.cc", Path(nanobind.source_dir(), "nb_combined.cpp")]


def link_module(objects, directory):
    module = directory / "_jaxops_cuda.so"
    subprocess.run(["g++", "-shared", *SANITIZERS, *objects.values(), "-o", module], check=True)
    return module


def run_emulated(module, *arguments):
    """Runs pytest with `module` instead of the CPU's kernels."""
    runtimes = [
        subprocess.check_output(["g++", f"-print-file-name={name}"], text=True).strip()
        for name in ("libasan.so", "libstdc++.so")
    ]
    return run_python(
        *("-m", "pytest", "-p", "tests.cuda.emulate", "-p", "no:cacheprovider", "-qxs", *arguments),
        cwd=ROOT,
        JAXOPS_EMULATED=str(module),
        JAXOPS_LAUNCHED=str(module.with_name("launched")),
        JAX_PLATFORMS="cpu",
        LD_PRELOAD=" ".join(runtimes),
        # Fibers have stacks of their own, and nothing frees what Python and XLA keep until exit.
        # Kernels free nothing, so a quarantine would only slow down Python and XLA.
        ASAN_OPTIONS="detect_stack_use_after_return=0:detect_leaks=0:malloc_context_size=0"
        ":quarantine_size_mb=1",
    )
