"""Exits while a computation with an invalid index is still running."""

import jax

from tests.test_debug import make_call_with_invalid_shard

if __name__ == "__main__":
    jax.config.update("jax_num_cpu_devices", 4)
    function, arrays, _ = make_call_with_invalid_shard(delay_steps=300_000)
    function(*arrays)
