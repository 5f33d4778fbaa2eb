"""The operators on XLA's thread pool, and under concurrent calls from Python."""

import sys

import jax
import pytest

from tests.ops import programs
from tests.support.programs import run_python


@pytest.mark.skipif(sys.platform != "linux", reason="reads the resident memory from /proc")
@pytest.mark.parametrize("duration_seconds", [3, pytest.param(45, marks=pytest.mark.slow)])
def test_concurrent_calls_are_deterministic_and_neither_deadlock_nor_leak(duration_seconds):
    # Without a fixed threshold, malloc keeps freed buffers in a pool for each thread.
    environment = {"JAX_PLATFORMS": "cpu", "PJRT_NPROC": "4", "MALLOC_MMAP_THRESHOLD_": "65536"}
    program = programs.DIRECTORY / "call_concurrently.py"
    process = run_python(program, duration_seconds, **environment)
    assert process.returncode == 0, process.stderr
    first_round_kib, second_round_kib = map(int, process.stdout.split())
    assert second_round_kib - first_round_kib < 24 << 10


def test_results_are_bitwise_equal_for_any_thread_count():
    program = programs.DIRECTORY / "hash_products.py"
    processes = [run_python(program, PJRT_NPROC=thread_count) for thread_count in "125"]
    assert [process.returncode for process in processes] == [0, 0, 0], processes[0].stderr
    assert len(processes[0].stdout.split()) == 12
    assert processes[0].stdout == processes[1].stdout == processes[2].stdout


@pytest.mark.skipif("jax_cpu_flush_subnormals" not in jax.config.values, reason="an older JAX")
def test_every_thread_follows_jax_cpu_flush_subnormals():
    program = programs.DIRECTORY / "multiply_subnormals.py"
    process = run_python(program, JAX_PLATFORMS="cpu", PJRT_NPROC="4")
    assert process.stdout.split() == ["0.0", "1.0", "0.0"], process.stderr


def test_small_product_runs_on_the_calling_thread():
    program = programs.DIRECTORY / "count_context_switches.py"
    process = run_python(program, JAX_PLATFORMS="cpu", PJRT_NPROC="8")
    context_switch_count, *x = map(float, process.stdout.split())
    assert x == pytest.approx([1, 1])
    assert context_switch_count < 100
