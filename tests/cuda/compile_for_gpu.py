"""Compiles programs with XLA's GPU compiler, which needs no GPU, and prints their violations."""

import json
import re

import jax
import numpy as np
from jax.experimental import topologies

import jaxops

TARGET = """
platform_name: "CUDA"
gpu_device_info {
  cuda_compute_capability { major: 9 }
  core_count: 132  fpus_per_core: 128  clock_rate_ghz: 1.98
  threads_per_warp: 32  threads_per_block_limit: 1024  threads_per_core_limit: 2048
  block_dim_limit_x: 2147483647  block_dim_limit_y: 65535  block_dim_limit_z: 65535
  shared_memory_per_block: 49152  shared_memory_per_core: 233472
  l2_cache_size: 52428800  device_memory_size: 80000000000  memory_bandwidth: 3350000000000
}
"""

# XLA fuses only slices that start at a multiple of 256 bytes.
A = jaxops.CSR.from_dense(np.eye(64, dtype="float32"))
BATCH = np.ones((5, 64, 8), "float32")


def update_in_a_loop(a, batch):
    def update_element(i, x):
        return jax.lax.dynamic_update_index_in_dim(x, a @ x[i], i, 0)

    return jax.lax.fori_loop(0, 5, update_element, batch)


PROGRAMS = {
    "product": lambda a, x: x.at[1].set(a @ x[1]),
    "loop": update_in_a_loop,
    "max": lambda a, x: x.at[1].set(jaxops.spmm(a, x[1], reduce="max")),
    "sddmm": lambda a, x: x.at[1, :8].set(jaxops.sddmm(a, x[1], x[1]).data.reshape(8, 8)),
    "addmm of a slice": lambda a, x: (jaxops.addmm(x[1], a, BATCH[0]), x),
    "three products": lambda a, x: a @ jaxops.softmax(a).data[:, None] + a @ x[0],
    "addmm in place": lambda a, x: jaxops.addmm(x, a, BATCH),
}


def find_violations(program, mesh):
    replicated = jax.NamedSharding(mesh, jax.P())
    jitted = jax.jit(program, in_shardings=replicated, donate_argnums=1)
    arguments = jax.eval_shape(lambda: (A, BATCH))
    text = jitted.lower(*arguments).compile().as_text()
    product_call = r'custom_call_target="jaxops\.(?!schedule)'
    caller = next(part for part in text.split("\n\n") if re.search(product_call, part))
    is_fused = caller.lstrip().startswith("%dynamic-slice-fusion")
    return {
        "overlaps an operand": is_fused and " dynamic-update-slice(" in caller,
        "loses its alias": is_fused and '"jaxops.addmm"' in caller,
        "has several schedules": text.count('custom_call_target="jaxops.schedule"') != 1,
        "copies": bool(re.search(r"f32\[5,64,8\]\S* copy\(", text)),
    }


if __name__ == "__main__":
    gpus = topologies.get_topology_desc("", "cuda", target_config=TARGET, topology="1x1x1").devices
    mesh = jax.sharding.Mesh(gpus, "x")
    violations = {name: find_violations(program, mesh) for name, program in PROGRAMS.items()}
    print(
        json.dumps(
            {name: [kind for kind in flags if flags[kind]] for name, flags in violations.items()}
        )
    )
