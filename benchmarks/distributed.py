"""Times a sharded product on one and on two one-core processes, and plans for many devices."""

import argparse
import multiprocessing
import os
import socket
import time
from concurrent.futures import ProcessPoolExecutor

import jax
import numpy as np

import jaxops
from jaxops._src.bench.tables import format_seconds, format_table
from jaxops._src.distributed.building import split_rows
from jaxops._src.distributed.partition import choose_partition, summarize_shard
from jaxops.bench import generators

WIDTHS = 1, 16, 64, 256


def measure_products(process_index: int, process_count: int, port: int, side: int) -> list[float]:
    """Runs in a new process. A single process uses an unsharded matrix."""
    os.sched_setaffinity(0, [sorted(os.sched_getaffinity(0))[process_index]])
    # Otherwise, on one core, gloo's thread preempts the sender and spins until its time slice ends.
    os.sched_setscheduler(0, os.SCHED_BATCH, os.sched_param(0))
    matrix = generators.stencil(side)
    if process_count == 1:
        a: jaxops.SparseMatrix = jaxops.CSR.from_scipy(matrix)
    else:
        address = f"127.0.0.1:{port}"
        jax.distributed.initialize(
            address,
            process_count,
            process_index,
            coordinator_bind_address=address,
            cluster_detection_method="deactivate",
        )
        local_rows = np.split(np.arange(side**3), process_count)[process_index]
        mesh = jax.make_mesh((process_count,), ("rows",))
        a = jaxops.shard_local_rows(matrix[local_rows], mesh, "rows", shape=matrix.shape)

    multiply = jax.jit(lambda a, x: a @ x)
    medians = []
    for width in WIDTHS:
        x = multiply(a, np.ones((side**3, width), np.float32))
        times = []
        # A fixed count, since all processes must make the same calls.
        for _ in range(41):
            start = time.perf_counter()
            multiply(a, x).block_until_ready()
            times.append(time.perf_counter() - start)
        medians.append(float(np.median(times)))
    return medians


def measure_job(process_count: int, side: int) -> np.ndarray:
    with socket.create_server(("127.0.0.1", 0)) as server:
        port = server.getsockname()[1]
    with ProcessPoolExecutor(process_count, multiprocessing.get_context("spawn")) as pool:
        futures = [
            pool.submit(measure_products, i, process_count, port, side)
            for i in range(process_count)
        ]
        return np.max([future.result() for future in futures], 0)


def benchmark_scaling(side: int) -> str:
    single_process_times, two_process_times = np.min(
        [[measure_job(count, side) for count in (1, 2)] for _ in range(3)], 0
    )
    table_rows = [
        [
            str(width),
            format_seconds(single_process_seconds),
            format_seconds(two_process_seconds),
            f"{single_process_seconds / two_process_seconds:.2f}",
        ]
        for width, single_process_seconds, two_process_seconds in zip(
            WIDTHS, single_process_times, two_process_times, strict=True
        )
    ]
    return format_table(["Width", "One process", "Two", "Speedup"], table_rows)


def benchmark_planning(side: int) -> str:
    """No product runs: the bytes are those that each plan would transfer at width 64."""
    matrix = jaxops.CSR.from_scipy(generators.stencil(side))
    table_rows = []
    for device_count in (8, 32, 128, 512):
        a = matrix.pad([side**3 + -(side**3) % device_count] * 2)
        start = time.perf_counter()
        shards = split_rows(a, device_count)
        shard_shape = a.shape[0] // device_count, a.shape[1] // device_count
        summaries = np.concatenate(
            [summarize_shard(x, rank, shard_shape) for rank, x in enumerate(shards)]
        )
        partition = choose_partition(summaries, a.shape, "auto", range(device_count))
        for rank, shard in enumerate(shards):
            partition.make_shard_arrays(shard, rank)
        seconds = time.perf_counter() - start
        plans = (
            choose_partition(summaries, a.shape, x, range(device_count))
            for x in ("halo", "ring", "gather")
        )
        transfer_cells = (f"{plan.received_row_count * 64 * 4 / 1e6:.2f} MB" for plan in plans)
        table_rows.append(
            [str(device_count), f"{seconds:.2f} s", partition.strategy, *transfer_cells]
        )
    return format_table(["Devices", "Planning", "auto", "halo", "ring", "gather"], table_rows)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--side", type=int, default=60, help="of the 27-point stencil")
    side = parser.parse_args().side
    print(benchmark_scaling(side), benchmark_planning(side), sep="\n\n")


if __name__ == "__main__":
    main()
