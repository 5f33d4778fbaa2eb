"""Tests the isolation of benchmark workers."""

import contextlib
import mmap
import sys
import threading
import time
from pathlib import Path

import pytest
import scipy.sparse

from benchmarks.worker import Worker
from jaxops._src.bench.implementations import Implementation


class BackgroundThreadImplementation(Implementation):
    """Leaves a thread in long system calls, as JAX does when it frees a result's scratch."""

    def __init__(self, matrix):
        pass

    def prepare_forward(self, workload):
        def map_forever():
            while True:
                mmap.mmap(-1, 256 << 20, mmap.MAP_PRIVATE | mmap.MAP_POPULATE).close()

        threading.Thread(target=map_forever, daemon=True).start()
        time.sleep(0.01)


@pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")
def test_all_worker_threads_are_stopped_between_requests():
    with contextlib.closing(Worker(f"{__name__}:BackgroundThreadImplementation")) as worker:
        worker.set_matrix(scipy.sparse.eye_array(2))
        worker.prepare_call("forward", 1)
        threads = Path(f"/proc/{worker._pid}/task").glob("*/stat")
        assert {path.read_text().rpartition(")")[2].split()[0] for path in threads} == {"T"}
