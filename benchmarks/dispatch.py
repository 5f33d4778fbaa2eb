"""Times an eager 2 x 2 product and `jnp.matmul`, to measure the dispatch overhead."""

import jax.numpy as jnp

import jaxops
from benchmarks.timing import measure_best_seconds
from jaxops._src.bench.tables import format_seconds, format_table


def main() -> None:
    dense, x = jnp.array([[1.0, 2], [0, 3]]), jnp.ones(2)
    csr, coo = jaxops.CSR.from_dense(dense), jaxops.COO.from_dense(dense)
    calls = {
        "jnp.matmul": lambda: jnp.matmul(dense, x),
        "CSR @ x": lambda: csr @ x,
        "COO @ x": lambda: coo @ x,
    }
    times = measure_best_seconds(calls)
    table_rows = [
        [name, format_seconds(seconds), f"{seconds / times['jnp.matmul']:.2f}"]
        for name, seconds in times.items()
    ]
    print(format_table(["Eager, 2 x 2", "time", "relative"], table_rows))


if __name__ == "__main__":
    main()
