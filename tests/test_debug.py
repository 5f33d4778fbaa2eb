import inspect
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import P

import jaxops
from jaxops import debug
from tests.library import programs
from tests.support.matrices import make_example_csr, to_float32
from tests.support.programs import run_python

pytestmark = pytest.mark.cpu_kernels


def get_next_line():
    return f"{__file__}:{inspect.currentframe().f_back.f_lineno + 1}:"


def make_call_with_invalid_shard(delay_steps=0, device_count=4):
    """Returns a function, arguments in which one shard has index 7, and the product's line."""
    mesh = jax.make_mesh((device_count,), ("x",), devices=jax.devices("cpu")[:device_count])
    lines = []

    @jax.jit
    @jax.shard_map(mesh=mesh, in_specs=P("x"), out_specs=P())
    def multiply(data, indices):
        data = jax.lax.fori_loop(0, delay_steps, lambda _, data: jnp.sin(data), data)
        a = jaxops.CSR(data, indices, [0, 1, 2], (2, 2))
        lines.append(get_next_line())
        product = a @ data
        return jax.lax.psum(product, "x")

    arrays = (
        jnp.ones(2 * device_count),
        jnp.array([0, 1, 0, 1, 0, 7, 0, 1] if device_count == 4 else [0, 7]),
    )
    return multiply, jax.device_put(arrays, jax.NamedSharding(mesh, P("x"))), lines


def test_check_names_the_value_the_bound_and_the_line_and_resets():
    multiply, arrays, lines = make_call_with_invalid_shard()
    assert np.isnan(multiply(*arrays)).all()
    with pytest.raises(debug.DeviceAssertionError, match=r"indices\[1\] = 7 is outside") as caught:
        debug.check()
    (assertion,) = caught.value.assertions
    assert (assertion.value, assertion.bounds) == (7, (0, 2))
    assert assertion.condition == "0 <= indices[1] < 2"
    assert (assertion.launch.kernel, assertion.launch.device) == ("spmm", 2)
    assert assertion.launch in caught.value.launches
    assert f"traced at {lines[0]}" in str(caught.value)
    assert debug.snapshot()[0] == []
    assert (make_example_csr() @ to_float32([1, 1])).tolist() == [3, 3]


def test_load_does_not_report_an_earlier_assertion_as_an_invalid_file(tmp_path):
    jaxops.save(tmp_path / "a.mtx", make_example_csr())
    multiply, arrays, _ = make_call_with_invalid_shard()
    multiply(*arrays).block_until_ready()
    assert jaxops.load(tmp_path / "a.mtx").shape == (2, 2)
    with pytest.raises(debug.DeviceAssertionError):
        debug.check()


@pytest.mark.parametrize("device_count", [1, 4])
def test_check_waits_for_work_whose_result_was_deleted(device_count):
    multiply, arrays, _ = make_call_with_invalid_shard(3_000_000, device_count)
    debug.check()
    multiply(*arrays)
    with pytest.raises(debug.DeviceAssertionError):
        debug.check()


def test_next_eager_call_raises_an_unread_assertion_once():
    a, x = make_example_csr(), to_float32([1, 1])
    multiply, arrays, _ = make_call_with_invalid_shard()
    multiply(*arrays).block_until_ready()
    jax.eval_shape(lambda a: a @ x, a)
    with pytest.raises(debug.DeviceAssertionError):
        a @ x
    assert (a @ x).tolist() == [3, 3]


def test_snapshot_reads_an_assertion_and_leaves_it_for_check():
    multiply, arrays, _ = make_call_with_invalid_shard()
    multiply(*arrays).block_until_ready()
    assertions, _ = debug.snapshot()
    assert (make_example_csr() @ to_float32([1, 1])).tolist() == [3, 3]
    with pytest.raises(debug.DeviceAssertionError) as caught:
        debug.check()
    assert caught.value.assertions == assertions


def test_log_is_bounded_and_an_assertion_outlives_its_launch():
    a = make_example_csr()
    multiply, arrays, lines = make_call_with_invalid_shard()
    multiply(*arrays).block_until_ready()
    jax.lax.fori_loop(0, 2_000, lambda _, x: a @ x, to_float32([0, 0])).block_until_ready()
    with pytest.raises(debug.DeviceAssertionError, match=lines[0]) as caught:
        debug.check()
    generations = [launch.generation for launch in caught.value.launches if launch.backend == "CPU"]
    assert generations == list(range(generations[0], generations[0] + 1024))
    assert caught.value.assertions[0].launch.generation < generations[0]


def test_lines_are_kept_out_of_the_program():
    a, x = make_example_csr(), np.ones((2, 37), "float32")
    lines = [get_next_line()]
    first = jax.jit(lambda a, x: a @ x)
    lines += [get_next_line()]
    second = jax.jit(lambda a, x: a @ x)
    assert first.lower(a, x).as_text() == second.lower(a, x).as_text()
    first(a, x).block_until_ready()
    launch = [launch for launch in debug.snapshot()[1] if launch.backend == "CPU"][-1]
    assert "float32[2,37]" in launch.signature
    assert [site[: len(line)] for site, line in zip(launch.call_sites, lines, strict=True)] == lines


def test_unread_assertion_is_reported_at_exit():
    module = f"{programs.__name__}.exit_with_unread_assertion"
    process = run_python("-m", module, cwd=Path(__file__).parents[1])
    assert "DeviceAssertionError" in process.stderr
    assert "indices[1] = 7 is outside [0, 2)" in process.stderr


def test_eager_call_and_gradient_are_attributed_to_their_lines():
    a, x = make_example_csr(), np.ones((2, 38), "float32")

    def get_latest_call_sites():
        return [launch for launch in debug.snapshot()[1] if launch.backend == "CPU"][-1].call_sites

    line = get_next_line()
    (a @ x).block_until_ready()
    assert get_latest_call_sites()[0].startswith(line)
    line = get_next_line()
    gradient = jax.jit(jax.grad(lambda data: (a.with_data(data) @ x).sum()))
    gradient(a.data).block_until_ready()
    assert get_latest_call_sites()[0].startswith(line)


def test_checking_and_exiting_need_no_cpu_backend():
    process = run_python(programs.DIRECTORY / "run_without_cpu_backend.py")
    assert (process.returncode, process.stderr) == (0, "")
    assert process.stdout.startswith("[2.]")
    assert "none, without the CPU" in process.stdout
