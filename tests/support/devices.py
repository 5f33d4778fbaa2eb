"""The backend and the meshes that tests run on."""

import os

import jax
import numpy as np


def is_on_cuda():
    """Whether products run on the CUDA kernels, on a GPU or emulated."""
    return "JAXOPS_EMULATED" in os.environ or jax.default_backend() == "gpu"


def make_cpu_mesh(shape, axis_type=jax.sharding.AxisType.Auto):
    """The axes are named x and y."""
    devices = jax.devices("cpu")[: np.prod(shape)]
    return jax.make_mesh(
        shape, ("x", "y")[: len(shape)], (axis_type,) * len(shape), devices=devices
    )
