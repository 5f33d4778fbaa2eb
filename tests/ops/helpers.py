"""Dense references and transformations that several test modules use."""

import jax
import jax.numpy as jnp
import numpy as np

from tests.support.matrices import make_random_array, make_random_example


def get_row_membership(example):
    """Returns a boolean `(row_count, nnz)` array of whether each entry is in each row."""
    return example.row == np.arange(example.matrix.shape[0])[:, None]


def compute_dense_softmax(example, data):
    slots = np.flatnonzero(example.entry_mask)
    exponentials = jnp.exp(data[slots])
    sums = (get_row_membership(example).astype(float) @ exponentials)[example.row]
    return jnp.zeros_like(data).at[slots].set(exponentials / sums)


def apply_transformations(function, *batches):
    """Returns `function` under each transformation. Each argument has a batch size of 2."""
    primals = [batch[0] for batch in batches]
    argnums = tuple(range(len(batches)))

    def compute_loss(*args):
        return jnp.sum(jnp.sin(function(*args)))

    def compute_results():
        in_axes = (0, *[None] * (len(batches) - 1))
        return (
            function(*primals),
            jax.jvp(jax.grad(compute_loss, argnums), primals, [batch[1] for batch in batches]),
            jax.grad(lambda *args: jnp.sum(jax.grad(compute_loss)(*args) ** 2), argnums)(*primals),
            jax.grad(lambda *args: jax.vmap(compute_loss)(*args).sum(), argnums)(*batches),
            jax.grad(lambda *args: jax.vmap(compute_loss, in_axes)(*args).sum(), argnums)(
                batches[0], *primals[1:]
            ),
        )

    return jax.jit(compute_results)()


def make_example_and_values(layout):
    rng = np.random.default_rng(0)
    example = make_random_example(rng, layout, (6, 4), 13)
    return example, np.where(example.entry_mask, make_random_array(rng, (2, 16)), np.nan), rng


def compute_sum_gradients(a, x):
    return jax.grad(lambda data, x: (a.with_data(data) @ x).sum(), (0, 1))(a.data, x)
