"""Writes the files beside this one. Run it with jaxops 0.1.0, commit ee77c7c, to renew them.

The tests build the same objects with `make_matrix` and `make_trees`, and compare.
"""

import pickle
from pathlib import Path

import equinox
import jax
import jax.numpy as jnp
import optax
import orbax.checkpoint

import jaxops

DIRECTORY = Path(__file__).resolve().parent
FORMATS = ["CSR", "CSC", "COO"]


def make_matrix(format_name):
    """Has a duplicate, unsorted indices, and one slot of padding with an index out of range."""
    data = jnp.array([1.0, 2.0, 3.0, 4.0, 5.0])
    if format_name == "COO":
        mask = [True, True, False, True, True]
        return jaxops.COO(data, [1, 0, 9, 1, 0], [2, 1, 9, 2, 0], (2, 3), mask)
    shape = (2, 3) if format_name == "CSR" else (3, 2)
    return getattr(jaxops, format_name)(data, [1, 0, 2, 2, 9], [0, 2, 4], shape)


def make_trees():
    """The pytrees that are stored as pickles and as checkpoints."""
    weight = make_matrix("CSR").with_static_pattern()
    optimizer = optax.adam(0.1)
    _, state = optimizer.update(weight, optimizer.init(weight))
    pattern = {"indices": weight.indices, "indptr": weight.indptr, "shape": jnp.array(weight.shape)}
    return {
        "recipe": {"pattern": pattern, "values": weight.data, "state": state},
        "matrices": {name: make_matrix(name) for name in FORMATS},
        "filtered": optimizer.init(equinox.filter(make_matrix("COO"), equinox.is_inexact_array)),
    }


def main():
    for name in FORMATS:
        jaxops.save(DIRECTORY / f"{name}.npz", make_matrix(name))
    jaxops.save(DIRECTORY / "COO.mtx", make_matrix("COO"))
    trees = make_trees()
    factored = optax.adafactor(0.1).init(make_matrix("CSR").with_static_pattern())
    (DIRECTORY / "trees.pickle").write_bytes(pickle.dumps(trees | {"factored": factored}))
    equinox.tree_serialise_leaves(DIRECTORY / "trees.eqx", trees)
    with orbax.checkpoint.StandardCheckpointer() as checkpointer:
        checkpointer.save(DIRECTORY / "orbax", trees, force=True)
    (DIRECTORY / "orbax/commit_success.txt").write_text("")  # It holds an absolute path.


if __name__ == "__main__":
    jax.config.update("jax_enable_x64", False)
    main()
