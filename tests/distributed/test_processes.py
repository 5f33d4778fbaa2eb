"""Jobs of real processes, which communicate over the loopback address."""

import contextlib
import os
import re
import socket
import subprocess
import sys
from pathlib import Path

import numpy as np


@contextlib.contextmanager
def start_job(process_count, *arguments):
    with socket.create_server(("127.0.0.1", 0)) as server:
        port = server.getsockname()[1]
    command = [sys.executable, "-m", "tests.distributed.training"]
    processes = [
        subprocess.Popen(
            [*command, str(index), str(process_count), str(port), *arguments],
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            text=True,
            cwd=Path(__file__).parents[2],
            env=os.environ | {"JAX_PLATFORMS": "cpu"},
        )
        for index in range(process_count)
    ]
    try:
        yield processes
    finally:
        for process in processes:
            process.kill()
            process.communicate()


def run_job(process_count):
    """Returns the output of each process."""
    with start_job(process_count) as processes:
        outputs = [process.communicate(timeout=300)[0] for process in processes]
        assert [process.returncode for process in processes] == [0] * process_count, outputs
    return outputs


def find_values(label, output):
    return re.findall(f"^{label} (.*)", output, re.MULTILINE)


def test_two_processes_train_as_one_does_and_reject_invalid_input_together():
    (single,), (first, second) = run_job(1), run_job(2)
    expected_losses = np.float64(find_values("loss", single))
    assert len(expected_losses) == 6
    assert expected_losses[1] < 0.9 * expected_losses[0]
    for output in (first, second):
        losses = np.float64(find_values("loss", output))
        np.testing.assert_allclose(losses, expected_losses, rtol=1e-5)
        assert "trees ((0, 3), (0, 1), (2, 3))" in output
        assert "with_data: expected values in shard order" in output
        assert "shard_data: expected values in input order" in output
        assert "expected a call outside jit" in output
        assert "unshard_data: the matrix's index leaves were changed" in output
        assert "expected the same arguments in every process" in output
        assert "got different ones for the shards [0]" in output
    assert find_values("key", first) == find_values("key", second) != find_values("key", single)
    assert "invalid in the processes [1]" in first
    assert "expected rows.shape == (60, 120), got (99, 120)" in second


def test_process_exits_with_an_error_when_its_peer_is_killed():
    with start_job(2, "endless") as (process, peer):
        assert "running\n" in peer.stdout
        peer.kill()
        # The job's two timeouts are 5 s each, and the rest allows for a busy machine.
        output, _ = process.communicate(timeout=60)
        assert process.returncode != 0, output
