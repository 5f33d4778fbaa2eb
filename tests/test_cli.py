import _jaxops_cpu
import numpy as np
import pytest

import jaxops
from jaxops._src.bench import comparison
from jaxops._src.bench.workload import Workload
from jaxops._src.cli import main
from jaxops.bench import generators
from tests.support.programs import run_python


def test_info_shows_a_forced_instruction_set(tmp_path):
    isa = _jaxops_cpu.supported_isas()[-1]
    run = run_python("-m", "jaxops", "info", cwd=tmp_path, JAXOPS_ISA=isa, PJRT_NPROC="3")
    lines = dict(map(str.strip, line.split(":", 1)) for line in run.stdout.splitlines())
    assert lines["instruction set"].startswith(f"{isa} (of ")
    assert lines["threads"] == "3"
    assert "CPU, Reference" in lines["backends"]


def test_unknown_instruction_set_is_rejected():
    run = run_python("-c", "import jaxops", JAXOPS_ISA="mmx")
    assert "JAXOPS_ISA=mmx is not an instruction set that this processor runs" in run.stderr


def test_bench_on_a_file(tmp_path, capsys, monkeypatch):
    monkeypatch.setattr(comparison, "median_seconds", lambda call, min_duration_seconds: 1e-3)
    jaxops.save(tmp_path / "a.mtx", jaxops.CSR.from_scipy(generators.stencil(3)))
    main(["bench", str(tmp_path / "a.mtx"), "--width", "5"])
    printed = capsys.readouterr().out
    assert "27 x 27 with 343 entries" in printed
    names = [line.split("|")[1].strip() for line in printed.splitlines() if "1.00 ms" in line]
    assert names == ["jaxops", "JAX BCSR", "JAX BCOO", "segment_sum", "SciPy"]


def test_bench_names_a_missing_file(tmp_path):
    with pytest.raises(SystemExit, match=r"missing\.mtx"):
        main(["bench", str(tmp_path / "missing.mtx")])


def test_bench_rejects_a_width_beyond_memory():
    with pytest.raises(SystemExit, match="smaller --width"):
        main(["bench", "--width", str(10**12)])


@pytest.mark.parametrize("result_index", range(3))
def test_benchmark_check_detects_one_incorrect_element(result_index):
    matrix = generators.stencil(3)[:9]
    workload = Workload(matrix, 4)
    results = [
        matrix @ workload.x,
        (workload.cotangent @ workload.x.T)[matrix.nonzero()],
        matrix.T @ workload.cotangent,
    ]
    workload.check_results(results)
    results[result_index].flat[-1] += np.float32(0.01)
    with pytest.raises(AssertionError, match="differs from its float64 reference"):
        workload.check_results(results)
