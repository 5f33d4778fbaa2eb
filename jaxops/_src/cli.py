"""The `jaxops` command."""

import argparse
import importlib.metadata
import platform
import re
from collections.abc import Sequence
from pathlib import Path

import jax
from jax.extend import backend

from jaxops._src import backends
from jaxops._src.bench.comparison import compare_implementations
from jaxops._src.bench.generators import power_law_graph
from jaxops._src.io.files import load
from jaxops._src.library.operator import get_default_backend_key


def main(arguments: Sequence[str] | None = None) -> None:
    parser = argparse.ArgumentParser(prog="jaxops", description="Sparse products for JAX.")
    commands = parser.add_subparsers(dest="command", required=True)
    commands.add_parser("info", help="print versions, instruction set, threads and backends")
    bench = commands.add_parser("bench", help="time a product and its gradients against baselines")
    bench.add_argument(
        "file", nargs="?", type=Path, help="a .mtx or .npz matrix (default: a generated graph)"
    )
    bench.add_argument("--width", type=int, default=64, help="dense columns (default: 64)")
    options = parser.parse_args(arguments)

    if options.command == "info":
        print(describe_system())
    elif options.width < 1:
        bench.error(f"--width must be at least 1, got {options.width}")
    else:
        _run_benchmark(options.file, options.width)


def describe_system() -> str:
    packages = ("jaxops", "jax", "jaxlib", "numpy", "scipy")
    versions = [f"{name} {importlib.metadata.version(name)}" for name in packages]
    reason = backends.get_cuda_unavailable_reason()
    native_backends = ["CPU"] if reason else ["CUDA", "CPU"]
    kernels = "native" if str(get_default_backend_key()) in native_backends else "reference"
    lines = {
        "versions": ", ".join([*versions, f"Python {platform.python_version()}"]),
        "XLA FFI": ".".join(map(str, backends.cpu.FFI_API_VERSION)),
        "processor": _get_processor_name(),
        "instruction set": (
            f"{backends.cpu.active_isa()} (of {', '.join(backends.cpu.supported_isas())})"
        ),
        "threads": _get_thread_count() if "cpu" in backend.backends() else "none, without the CPU",
        "backends": ", ".join([*native_backends, "Reference"]),
        "CUDA kernels": (
            f"not in use, because {reason}"
            if reason
            else f"built for {backends.cuda.ARCHITECTURES}"
        ),
        "default device": f"{jax.devices()[0]}, on the {kernels} kernels",
    }
    return "\n".join(f"{name + ':':17}{value}" for name, value in lines.items())


def _get_processor_name() -> str:
    cpuinfo = Path("/proc/cpuinfo")
    model = re.search(r"model name\s*: (.*)", cpuinfo.read_text()) if cpuinfo.exists() else None
    return model[1] if model else platform.machine()


def _get_thread_count() -> int:
    """XLA sizes its thread pool from the core count, the affinity and the CPU device count."""
    jax.ffi.register_ffi_target("jaxops.threads", backends.cpu.HANDLERS["threads"], "cpu")
    with jax.default_device(jax.devices("cpu")[0]):
        return int(jax.ffi.ffi_call("jaxops.threads", jax.ShapeDtypeStruct((), "int32"))())


def _run_benchmark(file: Path | None, width: int) -> None:
    try:
        matrix = load(file).to_scipy() if file else power_law_graph(40_000, 600_000)
    except (OSError, ValueError) as error:
        raise SystemExit(f"jaxops: {error}") from None
    row_count, column_count = matrix.shape
    if matrix.nnz == 0:
        raise SystemExit(f"jaxops: {file} has no entries to time")
    dtype_note = ", real part" if matrix.dtype.kind == "c" else ""
    size = f"{row_count:,} x {column_count:,} with {matrix.nnz:,} entries"
    print(f"{file or 'A power-law graph'}: {size}{dtype_note}")
    print(f"Width {width}, float32, on {jax.devices()[0].device_kind}\n", flush=True)
    try:
        print(compare_implementations(matrix, width))
    except MemoryError as error:
        raise SystemExit(f"jaxops: {error}. Try a smaller --width.") from None
    print("\nEvery result was checked against float64.")
