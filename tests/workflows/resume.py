"""Trains a model with a sparse layer in three libraries, with whole-model checkpoints.

`python -m tests.workflows.resume DIRECTORY` resumes from the checkpoints there, and writes the
parameters that it reaches beside them.
"""

import pickle
import sys
from pathlib import Path

import equinox
import jax
import jax.numpy as jnp
import numpy as np
import optax
import orbax.checkpoint
from flax import nnx

import jaxops

STEP_COUNT = 3
X = np.random.default_rng(0).normal(size=(7, 4)).astype("float32")
OPTIMIZER = optax.adamw(0.05)


def make_matrix(pattern_seed, value_seed):
    row, col = np.random.default_rng(pattern_seed).integers(0, 7, (2, 20))
    return jaxops.COO(np.random.default_rng(value_seed).normal(size=20), row, col, (7, 7))


def compute_loss(weight):
    return jnp.mean((weight @ X - 1) ** 2)


def save_with_orbax(path, tree):
    with orbax.checkpoint.StandardCheckpointer() as checkpointer:
        checkpointer.save(path, tree)


def restore_with_orbax(path, template):
    with orbax.checkpoint.StandardCheckpointer() as checkpointer:
        return checkpointer.restore(path, template)


class OptaxJob:
    """The matrix is the parameter, so only its values depend on the seed."""

    def __init__(self, seed):
        weight = make_matrix(0, seed).with_static_pattern()
        self.tree = weight, OPTIMIZER.init(weight)

    @staticmethod
    @jax.jit
    def step(weight, state):
        updates, state = OPTIMIZER.update(jax.grad(compute_loss)(weight), state, weight)
        return optax.apply_updates(weight, updates), state

    def train(self):
        for _ in range(STEP_COUNT):
            self.tree = self.step(*self.tree)
        return jax.tree.leaves(self.tree)

    def save(self, path):
        save_with_orbax(path, self.tree)

    def restore(self, path):
        self.tree = restore_with_orbax(path, self.tree)


class EquinoxLayer(equinox.Module):
    weight: jaxops.COO


class EquinoxJob(OptaxJob):
    def __init__(self, seed):
        layer = EquinoxLayer(make_matrix(seed, seed))
        self.tree = layer, OPTIMIZER.init(equinox.filter(layer, equinox.is_inexact_array))

    @staticmethod
    @equinox.filter_jit
    def step(layer, state):
        gradients = equinox.filter_grad(lambda layer: compute_loss(layer.weight))(layer)
        parameters = equinox.filter(layer, equinox.is_inexact_array)
        updates, state = OPTIMIZER.update(gradients, state, parameters)
        return equinox.apply_updates(layer, updates), state

    def save(self, path):
        equinox.tree_serialise_leaves(path.with_suffix(".eqx"), self.tree)

    def restore(self, path):
        self.tree = equinox.tree_deserialise_leaves(path.with_suffix(".eqx"), self.tree)


class EquinoxPickleJob(EquinoxJob):
    def save(self, path):
        path.write_bytes(pickle.dumps(self.tree))

    def restore(self, path):
        self.tree = pickle.loads(path.read_bytes())


class FlaxLayer(nnx.Module):
    def __init__(self, a):
        self.pattern = nnx.Variable(a)
        self.values = nnx.Param(a.data)

    def get_weight(self):
        return self.pattern.get_value().with_data(self.values[...])


class FlaxJob:
    def __init__(self, seed):
        layer = FlaxLayer(make_matrix(seed, seed))
        self.tree = layer, nnx.Optimizer(layer, OPTIMIZER, wrt=nnx.Param)

    @staticmethod
    @nnx.jit
    def step(layer, optimizer):
        optimizer.update(layer, nnx.grad(lambda layer: compute_loss(layer.get_weight()))(layer))

    def train(self):
        for _ in range(STEP_COUNT):
            self.step(*self.tree)
        return jax.tree.leaves([nnx.state(node) for node in self.tree])

    def save(self, path):
        save_with_orbax(path, [nnx.state(node) for node in self.tree])

    def restore(self, path):
        states = restore_with_orbax(path, [nnx.state(node) for node in self.tree])
        for node, state in zip(self.tree, states, strict=True):
            nnx.update(node, state)


JOBS = [OptaxJob, EquinoxJob, EquinoxPickleJob, FlaxJob]


def main(directory):
    for job_type in JOBS:
        job = job_type(seed=1)
        job.restore(directory / job_type.__name__)
        np.savez(directory / f"{job_type.__name__}.npz", *job.train())


if __name__ == "__main__":
    # A pickle names its classes by this module's importable name.
    from tests.workflows import resume

    resume.main(Path(sys.argv[1]))
