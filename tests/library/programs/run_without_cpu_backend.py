"""Uses jaxops in a process that has no backend named "cpu", as with JAX_PLATFORMS=cuda."""

import jax
import jax.extend.backend
import jax.numpy as jnp
from jaxlib.xla_client import make_cpu_client

import jaxops
from jaxops._src import cli

if __name__ == "__main__":
    jax.extend.backend.register_backend_factory("other", make_cpu_client)
    jax.config.update("jax_platforms", "other")
    print(jaxops.COO([2.0], [0], [0], (1, 1)) @ jnp.ones(1))
    jaxops.debug.check()
    cli.main(["info"])
