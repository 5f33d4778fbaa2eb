"""Runs each implementation in its own process, so that no two share a thread pool or a heap."""

import contextlib
import multiprocessing
import os
import pkgutil
import signal
import time
from collections.abc import Callable, Iterator, Mapping
from concurrent.futures import ProcessPoolExecutor
from typing import Any

import numpy as np
from scipy.sparse import csr_array

from jaxops._src.bench.implementations import Call, Implementation
from jaxops._src.bench.workload import Workload
from jaxops.bench.timing import median_seconds

_SAMPLE_COUNT = 5000
_ROUND_COUNT = 3


class Worker:
    """Controls a child process, which is stopped between requests since OpenMP threads spin."""

    def __init__(self, class_name: str) -> None:
        """`class_name` is `module:name`. Raises ImportError if its library is not installed."""
        self._pool = ProcessPoolExecutor(1, multiprocessing.get_context("spawn"))
        self._pid = self._pool.submit(os.getpid).result()
        try:
            self._run_in_child(_ChildState.import_class, class_name)
        except BaseException:
            self.close()
            raise

    def set_matrix(self, matrix: csr_array) -> float:
        """Returns the seconds that the implementation takes to convert `matrix`."""
        return self._run_in_child(_ChildState.set_matrix, matrix)

    def prepare_call(self, operation_name: str, width: int) -> np.ndarray | None:
        """Returns a sample of the call's results, or None if the operation is unsupported."""
        return self._run_in_child(_ChildState.prepare_call, operation_name, width)

    def measure_seconds(self) -> float:
        return self._run_in_child(_ChildState.measure_seconds)

    def close(self) -> None:
        os.kill(self._pid, signal.SIGCONT)
        self._pool.shutdown()

    def _run_in_child[T](self, method: Callable[..., T], *args: object) -> T:
        os.kill(self._pid, signal.SIGCONT)
        try:
            return self._pool.submit(_call_method, method, *args).result()
        finally:
            self._stop_child()

    def _stop_child(self) -> None:
        """Waits until every thread has stopped, since one in a system call keeps running.

        A JAX thread may be unmapping gigabytes of scratch, on a core that the next worker needs.
        """
        wait_options = os.WSTOPPED | os.WEXITED | os.WNOWAIT | os.WNOHANG
        while not os.waitid(os.P_PID, self._pid, wait_options):
            os.kill(self._pid, signal.SIGSTOP)  # Repeated, since a shell's `fg` cancels it.
            time.sleep(0.001)


@contextlib.contextmanager
def start_workers(class_names: Mapping[str, str]) -> Iterator[dict[str, Worker]]:
    """Starts a worker for each implementation that is installed."""
    with contextlib.ExitStack() as stack:
        workers = {}
        for name, class_name in class_names.items():
            try:
                workers[name] = stack.enter_context(contextlib.closing(Worker(class_name)))
            except ImportError as error:
                print(f"Skipping {name}: {error}")
        yield workers


def measure_operation(
    workers: Mapping[str, Worker], operation_name: str, width: int
) -> dict[str, float]:
    """Checks each baseline's results against jaxops, and returns each lowest median in seconds."""
    if (expected := workers["jaxops"].prepare_call(operation_name, width)) is None:
        return {}
    names = ["jaxops"]
    rtol = 2e-2 if operation_name == "bfloat16" else 1e-3
    atol = rtol * np.abs(expected).mean()
    for name in [name for name in workers if name != "jaxops"]:
        if (actual := workers[name].prepare_call(operation_name, width)) is not None:
            np.testing.assert_allclose(
                actual, expected, rtol, atol, err_msg=f"{name}, {operation_name}"
            )
            names.append(name)
    round_times = [
        {name: workers[name].measure_seconds() for name in names} for _ in range(_ROUND_COUNT)
    ]
    return {name: min(times[name] for times in round_times) for name in names}


class _ChildState:
    _call: Call | None = None

    def import_class(self, class_name: str) -> None:
        self._class: type[Implementation] = pkgutil.resolve_name(class_name)

    def set_matrix(self, matrix: csr_array) -> float:
        self._call = None
        self._matrix = matrix
        self._implementation = self._class(matrix)
        return median_seconds(lambda: self._class(matrix), min_duration_seconds=0.05)

    def prepare_call(self, operation_name: str, width: int) -> np.ndarray | None:
        self._call = None
        if prepare := getattr(self._implementation, f"prepare_{operation_name}", None):
            workload = Workload(self._matrix, width)
            self._call = prepare(workload)
        if self._call is None:
            return None
        results = self._call()
        if operation_name in ("forward", "gradient"):
            workload.check_results(results)
        elements = np.concatenate([_to_numpy(result).ravel() for result in results])
        # A constant stride could sample only one column.
        return np.random.default_rng(0).choice(elements, _SAMPLE_COUNT).astype(np.complex128)

    def measure_seconds(self) -> float:
        call, wait_until_ready = self._call, self._implementation.wait_until_ready
        assert call is not None
        return median_seconds(lambda: wait_until_ready(call()), min_duration_seconds=0.04)


def _to_numpy(array: Any) -> np.ndarray:
    """NumPy cannot convert PyTorch's bfloat16."""
    return np.asarray(array.float() if str(array.dtype) == "torch.bfloat16" else array)


_child_state = _ChildState()


def _call_method[T](method: Callable[..., T], *args: object) -> T:
    return method(_child_state, *args)
