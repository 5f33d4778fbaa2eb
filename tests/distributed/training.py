"""One process of a training job: `training.py PROCESS_INDEX PROCESS_COUNT PORT [endless]`."""

import itertools
import sys

import jax
import jax.numpy as jnp
import numpy as np
import scipy.sparse

import jaxops
from jaxops import collectives

NODE_COUNT = 120

process_index, process_count, port = map(int, sys.argv[1:4])
jax.config.update("jax_num_cpu_devices", 4 // process_count)
if process_count > 1:
    address = f"127.0.0.1:{port}"
    jax.distributed.initialize(
        address,
        process_count,
        process_index,
        coordinator_bind_address=address,
        cluster_detection_method="deactivate",
        heartbeat_timeout_seconds=5,
        shutdown_timeout_seconds=5,
    )
mesh = jax.make_mesh((4,), ("rows",))


def load_node(node):
    """Returns the node's row of the matrix, and its features."""
    rng = np.random.default_rng(node)
    edges = scipy.sparse.random_array((1, NODE_COUNT), density=0.05, dtype="float32", rng=rng)
    return edges, rng.normal(size=8).astype("float32")


local_nodes = np.split(np.arange(NODE_COUNT), process_count)[process_index]
edges, features = zip(*map(load_node, local_nodes), strict=True)
rows = jaxops.CSR.from_scipy(scipy.sparse.vstack(edges))
x = jax.make_array_from_process_local_data(
    jax.NamedSharding(mesh, jax.P("rows")), np.stack(features)
)


def print_error(function, *args, **kwargs):
    try:
        function(*args, **kwargs)
    except (TypeError, ValueError) as error:
        print("rejected", error)


@jax.jit
def run_step(values, a, x):
    def compute_loss(values):
        matrix = a.with_data(values)
        return jnp.mean((matrix.T @ jnp.tanh(matrix @ x) - x) ** 2)

    loss, gradient = jax.value_and_grad(compute_loss)(values)
    return loss, values - 2 * gradient


def shard_rows(rows, strategy="auto"):
    shape = NODE_COUNT, NODE_COUNT
    return jaxops.shard_local_rows(rows, mesh, "rows", shape=shape, strategy=strategy)


if "endless" in sys.argv:
    a = shard_rows(rows)
    for step in itertools.count():
        float(run_step(a.data, a, x)[0])
        if step == 0:
            print("running", flush=True)

for strategy in ("halo", "ring", "gather"):
    a = shard_rows(rows, strategy)
    np.testing.assert_array_equal(a.unshard_data(a.shard_data(rows.data)), rows.data)
    values = a.data
    for step in range(20):
        loss, values = run_step(values, a, x)
        if step in (0, 19):
            print("loss", float(loss))
print("key", jax.tree_util.keystr(jax.tree.leaves_with_path(a)[0][0]))

tree = collectives.plan("broadcast", mesh=mesh, source_rank=3, communication_hint="ring")
broadcast_first = jax.shard_map(
    lambda x: collectives.broadcast(x[0, 0], "rows", details=tree), mesh=mesh, out_specs=jax.P()
)
np.testing.assert_array_equal(jax.jit(broadcast_first)(x), load_node(90)[1][0])
print("trees", tree.subdiv_permutations)

if process_count > 1:
    # Every row has 6 entries, so only the reserved padding tells the two orders apart.
    global_values = jax.make_array_from_process_local_data(a.data.sharding, np.asarray(rows.data))
    print_error(a.with_data, global_values)
    print_error(a.shard_data, np.concatenate([shard.data for shard in a.data.addressable_shards]))
    print_error(jax.jit(lambda a: a.unshard_data(a.data)), a)
    print_error(jax.tree.map(lambda leaf: leaf + 1, a).unshard_data, a.data)

    print_error(shard_rows, rows.pad((99, NODE_COUNT)) if process_index else rows)
    print_error(shard_rows, rows, ["halo", "ring"][process_index])
    print_error(jaxops.shard, jaxops.COO([1.0], [0], [process_index], (4, 4)), mesh, "rows")
