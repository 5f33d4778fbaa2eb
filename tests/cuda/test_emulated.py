"""Runs test_kernels.py on the real kernel source, without a GPU."""

import re
import shutil
import subprocess
import sys

import pytest

from tests.cuda import build

pytestmark = pytest.mark.skipif(
    sys.platform != "linux" or not shutil.which("g++"), reason="the emulation needs Linux and GCC"
)
KERNEL_TESTS = "tests/cuda/test_kernels.py"
ATTENTION_TESTS = "tests/graph/test_attention_kernels.py"
MESSAGE_TESTS = "tests/graph/test_message_kernels.py"


@pytest.fixture(scope="module")
def objects(tmp_path_factory):
    return build.compile_sources(build.find_sources(), tmp_path_factory.mktemp("objects"))


def is_kernel(name):
    return not name.startswith("LaunchKernel") and "lambda" not in name


def test_every_kernel_runs_and_passes(objects, tmp_path):
    module = build.link_module(objects, tmp_path)
    run = build.run_emulated(module, KERNEL_TESTS, ATTENTION_TESTS, MESSAGE_TESTS)
    assert run.returncode == 0, run.stdout + run.stderr

    symbols = subprocess.check_output(["nm", "--demangle", module], text=True)
    kernels = re.findall(
        r"^(\w+) [tW] (?:void )?jaxops::cuda::(?:\(anonymous namespace\)::)?(\w+Kernel[<(].*)$",
        symbols,
        re.M,
    )
    kernels = {int(offset, 16): name for offset, name in kernels if is_kernel(name)}
    launched = set(map(int, module.with_name("launched").read_text().split()))
    assert launched <= set(kernels)
    assert [name for offset, name in kernels.items() if offset not in launched] == []


# Each pattern's every match is replaced in turn.
MUTATIONS = [
    (r"__syncthreads\(\);", ""),
    (r"checker\.Require\((column|row|col)\)", "true"),
    (r"(?<=has_slot = )is_active && slot < Offset\(capacity\)", "is_active"),
    (r"column < traversal\.pattern\.column_count", "true"),
    (r"term\.column < column_limits\[n\]", "true"),
    (r"column_high == 0", "true"),
    (r"if \(slot < pattern\.capacity\)", ""),
    (r"if \(index >= schedule\.bounds\.\w+\) return;", ""),
    (r"flag\.state->token = 0;", ""),
]
MUTANTS = [
    pytest.param(
        path, match.span(), new, id=f"{path.name}:{text.count(chr(10), 0, match.end()) + 1}"
    )
    for path in sorted(build.ROOT.glob("xla_ffi/cuda/*.cu*"))
    for text in [path.read_text()]
    for pattern, new in MUTATIONS
    for match in re.finditer(pattern, text)
]


@pytest.mark.slow
@pytest.mark.parametrize(("path", "span", "new"), MUTANTS)
def test_removing_a_barrier_or_a_bounds_check_is_caught(objects, tmp_path, path, span, new):
    directory = shutil.copytree(build.ROOT / "xla_ffi", tmp_path / "xla_ffi") / "cuda"
    text = path.read_text()
    (directory / path.name).write_text(text[: span[0]] + new + text[span[1] :])
    sources = directory.glob(path.name if path.suffix == ".cu" else "*.cu")
    module = build.link_module(
        objects | build.compile_sources(sources, tmp_path, root=tmp_path), tmp_path
    )
    run = build.run_emulated(module, KERNEL_TESTS)
    failure_pattern = "1 failed|ERROR: AddressSanitizer|runtime error: |emulation: "
    assert re.search(failure_pattern, run.stdout + run.stderr), run.stdout + run.stderr
