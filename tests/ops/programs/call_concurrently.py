"""Calls the operators from 16 threads on 4 devices, for two rounds of `sys.argv[1]` seconds.

Prints the resident memory in KiB after each round, and fails if any result's bits change.
"""

import itertools
import re
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import jax
import numpy as np

import jaxops
from jaxops.bench.generators import power_law_graph

THREAD_COUNT = 16
NODE_COUNT = 1_500


@jax.jit
def compute_results(data, row, col, x):
    a = jaxops.COO(data, row, col, (NODE_COUNT, NODE_COUNT)).tocsr()

    def compute_loss(data, x):
        return (a.with_data(data) @ x @ x[0]).sum() + (x[:, :5].T @ a).sum()

    gradients = jax.grad(compute_loss, (0, 1))(a.data, x)
    return *gradients, jaxops.spmm(a, x, reduce="max"), jaxops.softmax(a).data, x.T @ a.T


def hash_results(arguments):
    return hash(b"".join(np.asarray(result).tobytes() for result in compute_results(*arguments)))


def main():
    jax.config.update("jax_num_cpu_devices", 4)
    graph, rng = power_law_graph(NODE_COUNT, 80_000), np.random.default_rng(0)
    operands = [rng.normal(size=(NODE_COUNT, width)).astype("float32") for width in (8, 200)]
    jobs = [
        jax.device_put((graph.data, *graph.tocoo().coords, x), device)
        for x, device in itertools.product(operands, jax.devices())
    ]
    expected_hashes = [hash_results(job) for job in jobs]

    def run_jobs_until(deadline, thread_index):
        for call_count in itertools.count(1):
            job_index = (thread_index + call_count) % len(jobs)
            assert hash_results(jobs[job_index]) == expected_hashes[job_index]
            if time.monotonic() > deadline:
                return

    with ThreadPoolExecutor(THREAD_COUNT) as pool:
        for _ in range(2):
            deadline = time.monotonic() + float(sys.argv[1])
            list(pool.map(run_jobs_until, itertools.repeat(deadline), range(THREAD_COUNT)))
            print(re.search(r"VmRSS:\s*(\d+)", Path("/proc/self/status").read_text())[1])


if __name__ == "__main__":
    main()
