"""Two graph networks, each written once for jaxops and its baselines."""

import functools
from collections.abc import Callable, Sequence
from typing import NamedTuple, Protocol

import jax
import jax.numpy as jnp
from jax.experimental.sparse import BCSR

import jaxops

WIDTHS = 64, 64, 2
HEAD_COUNT = 4

type Weights = Sequence[Sequence[jax.Array]]
"""The matrices of each layer."""


class Graph(Protocol):
    def propagate(self, x: jax.Array) -> jax.Array: ...

    def attend(self, q: jax.Array, k: jax.Array, v: jax.Array) -> jax.Array:
        """Each operand is (nodes, heads, width)."""


class JaxopsGraph(NamedTuple):
    a: jaxops.SparseMatrix

    def propagate(self, x: jax.Array) -> jax.Array:
        return self.a @ x

    def attend(self, q: jax.Array, k: jax.Array, v: jax.Array) -> jax.Array:
        return jaxops.attention(self.a, q, k, v)


class SegmentSumGraph(NamedTuple):
    data: jax.Array
    row: jax.Array
    col: jax.Array

    def propagate(self, x: jax.Array) -> jax.Array:
        terms = self.data[:, None] * x[self.col]
        return jax.ops.segment_sum(terms, self.row, len(x), indices_are_sorted=True)

    def attend(self, q: jax.Array, k: jax.Array, v: jax.Array) -> jax.Array:
        def reduce_rows(reduce: Callable[..., jax.Array], terms: jax.Array) -> jax.Array:
            return reduce(terms, self.row, len(q), indices_are_sorted=True)

        scores = jnp.sum(q[self.row] * k[self.col], -1) / q.shape[-1] ** 0.5
        row_max = reduce_rows(jax.ops.segment_max, jax.lax.stop_gradient(scores))
        exponentials = jnp.exp(scores - row_max[self.row])
        weights = exponentials / reduce_rows(jax.ops.segment_sum, exponentials)[self.row]
        return reduce_rows(jax.ops.segment_sum, weights[..., None] * v[self.col])


class BcsrGraph(NamedTuple):
    """Stores the transpose, since JAX's own backward pass is much slower. Has no attention."""

    a: BCSR
    transpose: BCSR

    def propagate(self, x: jax.Array) -> jax.Array:
        @jax.custom_vjp
        def spmm(x: jax.Array) -> jax.Array:
            return self.a @ x

        spmm.defvjp(lambda x: (self.a @ x, None), lambda _, g: (self.transpose @ g,))
        return spmm(x)


def apply_gcn(weights: Weights, graph: Graph, x: jax.Array) -> jax.Array:
    hidden = jax.nn.relu(graph.propagate(x @ weights[0][0]))
    return graph.propagate(hidden @ weights[1][0])


def apply_attention_network(weights: Weights, graph: Graph, x: jax.Array) -> jax.Array:
    def apply_layer(projections: Sequence[jax.Array], x: jax.Array) -> jax.Array:
        return graph.attend(*((x @ w).reshape(len(x), HEAD_COUNT, -1) for w in projections))

    hidden = jax.nn.relu(apply_layer(weights[0], x)).reshape(len(x), -1)
    return apply_layer(weights[1], hidden).mean(1)


def initialize_weights(model: Callable[..., jax.Array]) -> Weights:
    input_width, hidden_width, class_count = WIDTHS
    keys = iter(jax.random.split(jax.random.key(0), 6))

    def sample_matrix(row_count: int, column_count: int) -> jax.Array:
        return jax.random.normal(next(keys), (row_count, column_count)) / row_count**0.5

    if model is apply_gcn:
        return [sample_matrix(input_width, hidden_width)], [
            sample_matrix(hidden_width, class_count)
        ]
    # Queries, keys and values. The first layer concatenates heads, and the second averages them.
    return [sample_matrix(input_width, hidden_width) for _ in "qkv"], [
        sample_matrix(hidden_width, HEAD_COUNT * class_count) for _ in "qkv"
    ]


@functools.partial(jax.jit, static_argnums=0)
def train_step(
    model: Callable[..., jax.Array], weights: Weights, graph: Graph, x: jax.Array, labels: jax.Array
) -> tuple[jax.Array, Weights, Weights]:
    """Returns the loss, its gradient, and the weights after one step of gradient descent."""

    def compute_loss(weights: Weights) -> jax.Array:
        return -jnp.mean(labels * jax.nn.log_softmax(model(weights, graph, x)))

    loss, gradients = jax.value_and_grad(compute_loss)(weights)
    return loss, gradients, jax.tree.map(lambda w, g: w - 0.1 * g, weights, gradients)
