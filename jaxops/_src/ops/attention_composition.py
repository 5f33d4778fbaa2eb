"""Attention and its derivatives as compositions of `gspmm` and `gsddmm`.

These are the references of the attention operators. They also serve forward mode, higher
derivatives and sharded matrices, and unlike the kernels they store arrays for each entry.

A removed entry's cotangent is 0, but the product rule would multiply it by an infinite operand and
give NaN. So derivatives treat infinite elements of `u` and `v` as 0. That changes no other result:
such an element makes its score -inf, or else makes the row's softmax NaN.
"""

import functools
from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp

from jaxops._src.ops.common.features import get_feature_shape
from jaxops._src.ops.common.matrix import Matrix, OptionalIndex
from jaxops._src.ops.common.multilinear import zero_infinities
from jaxops._src.ops.gsddmm import compute_gsddmm
from jaxops._src.ops.gspmm import compute_gspmm
from jaxops._src.ops.gspmm_minmax import gspmm_minmax_op


class Operands(NamedTuple):
    """Each array has two core dimensions, and a node's heads are consecutive in its row."""

    u: jax.Array
    """`(row_count, head_count * width)`"""
    v: jax.Array
    """`(column_count, head_count * width)`"""
    weights: jax.Array
    """`(head_count, width)` for the additive score, and `(head_count, 1)` for the dot product."""
    negative_slope: jax.Array
    """`(1, 1)`. The dot product ignores it."""
    values: jax.Array
    """`(column_count, head_count * value_width)`"""
    bias: jax.Array | None
    """`(capacity or 1, head_count or 1)`"""
    dropout_scale: jax.Array | None
    """Like `bias`."""

    @property
    def head_count(self) -> int:
        return self.weights.shape[-2]

    def get_head_width(self, array: jax.Array) -> int:
        return array.shape[-1] // self.head_count if self.head_count != 0 else 0


class Pattern(NamedTuple):
    """A matrix, or its two indices. Its methods take arrays with three feature axes."""

    matrix: Matrix | None
    csr_index: OptionalIndex = ()
    csc_index: OptionalIndex = ()

    def transpose(self) -> Pattern:
        """Supports only indices."""
        return Pattern(None, self.csc_index, self.csr_index)

    def gather_sums(self, u: jax.Array, v: jax.Array | None = None) -> jax.Array:
        """Returns `u[row] + v[col]`, or `u[row]`."""
        shape = get_feature_shape(u, v)
        arguments = self.matrix, u, v, None, self.csr_index, self.csc_index
        return compute_gsddmm(*arguments, feature_shape=shape, dtype=u.dtype, is_add=v is not None)

    def gather_dots(self, u: jax.Array, v: jax.Array) -> jax.Array:
        arguments = self.matrix, u, v, None, self.csr_index, self.csc_index
        return compute_gsddmm(*arguments, feature_shape=(*u.shape[-3:-1], 1), dtype=u.dtype)

    def sum_rows(self, edge: jax.Array, x: jax.Array | None = None) -> jax.Array:
        """Returns the sum of `edge * x[col]`, or of `edge`, over each row."""
        arguments = self.matrix, x, edge, None, self.csr_index, self.csc_index
        return compute_gspmm(*arguments, feature_shape=get_feature_shape(x, edge), dtype=edge.dtype)

    def compute_row_maxima(self, edge: jax.Array) -> jax.Array:
        arguments = self.matrix, None, edge, self.csr_index, self.csc_index
        return gspmm_minmax_op(*arguments, is_max=True)[0]


def _allow_rank_promotion[**Parameters, Result](
    function: Callable[Parameters, Result],
) -> Callable[Parameters, Result]:
    """Lets arrays with different numbers of batch dimensions broadcast in `function`."""

    @functools.wraps(function)
    def call(*args: Parameters.args, **kwargs: Parameters.kwargs) -> Result:
        with jax.numpy_rank_promotion("allow"):
            return function(*args, **kwargs)

    return call


class Composition:
    """The intermediate arrays of one call, of shape `(*batch, length, 1, head_count, width)`."""

    def __init__(self, pattern: Pattern, operands: Operands, is_additive: bool) -> None:
        self._pattern, self._operands, self._is_additive = pattern, operands, is_additive
        self._u, self._v = self._split_heads(operands.u), self._split_heads(operands.v)
        self._values = self._split_heads(operands.values)
        self._weights = jnp.expand_dims(operands.weights, (-4, -3))
        self._negative_slope = jnp.expand_dims(operands.negative_slope, (-4, -3))

    @_allow_rank_promotion
    def compute_attention(self) -> tuple[jax.Array, jax.Array]:
        """Returns the result, and the maximum and the reciprocal sum of each row's softmax."""
        maxima, exponentials, reciprocals = self._compute_softmax_terms()
        out = reciprocals * self._pattern.sum_rows(self._apply_dropout(exponentials), self._values)
        statistics = [merge_heads(x) for x in (maxima, reciprocals)]
        return merge_heads(out), jnp.concatenate(statistics, -1)

    @_allow_rank_promotion
    def compute_linearization(self, statistics: jax.Array, out: jax.Array) -> jax.Array:
        """Returns a function of the operands whose first derivatives are those of attention."""
        probabilities = self._compute_probabilities(statistics)
        sums = self._pattern.sum_rows(self._apply_dropout(probabilities), self._values)
        return merge_heads(sums - self._split_heads(out) * self._pattern.sum_rows(probabilities))

    @_allow_rank_promotion
    def compute_row_gradients(
        self, statistics: jax.Array, cotangent: jax.Array, out: jax.Array
    ) -> tuple[jax.Array, ...]:
        deltas = compute_deltas(self._operands, cotangent, out)
        probabilities, dots, cotangents = self._compute_cotangents(statistics, cotangent, deltas)
        return (
            *self._sum_score_cotangents(self._pattern, self._u, self._v, cotangents),
            deltas,
            merge_heads(cotangents),
            merge_heads(probabilities * dots),
        )

    @_allow_rank_promotion
    def compute_column_gradients(
        self, statistics: jax.Array, cotangent: jax.Array, deltas: jax.Array
    ) -> tuple[jax.Array, ...]:
        probabilities, _, cotangents = self._compute_cotangents(statistics, cotangent, deltas)
        transpose = self._pattern.transpose()
        sums = transpose.sum_rows(self._apply_dropout(probabilities), self._split_heads(cotangent))
        return (
            *self._sum_score_cotangents(transpose, self._v, self._u, cotangents),
            merge_heads(sums),
        )

    def _split_heads(self, array: jax.Array) -> jax.Array:
        return split_heads(self._operands, array)

    @functools.cached_property
    def _is_padding(self) -> jax.Array:
        ones = jnp.ones((self._u.shape[-4], 1, 1, 1), self._u.dtype)
        return self._pattern.gather_sums(ones) == 0

    def _mask_padding(self, edge: jax.Array) -> jax.Array:
        return jnp.where(self._is_padding, 0, jnp.expand_dims(edge, (-3, -1)))

    def _apply_dropout(self, edge: jax.Array) -> jax.Array:
        dropout_scale = self._operands.dropout_scale
        return edge if dropout_scale is None else edge * self._mask_padding(dropout_scale)

    @functools.cached_property
    def _scores(self) -> jax.Array:
        constants = jax.lax.stop_gradient((self._u, self._v))
        exact = jax.lax.stop_gradient(self._apply_weights(self._compute_terms(*constants)))
        terms = self._compute_terms(zero_infinities(self._u), zero_infinities(self._v))
        scores = jnp.where(jnp.isfinite(exact), self._apply_weights(zero_infinities(terms)), exact)
        bias = self._operands.bias
        return scores if bias is None else scores + self._mask_padding(bias)

    def _compute_terms(self, u: jax.Array, v: jax.Array) -> jax.Array:
        if not self._is_additive:
            return self._pattern.gather_dots(u, v)
        sums = self._pattern.gather_sums(u, v)
        return sums * self._compute_slopes(sums)

    def _compute_slopes(self, sums: jax.Array) -> jax.Array:
        return jnp.where(sums >= 0, 1, self._negative_slope)

    def _apply_weights(self, terms: jax.Array) -> jax.Array:
        return (self._weights * terms).sum(-1, keepdims=True)

    def _compute_exponentials(self, maxima: jax.Array) -> jax.Array:
        return jnp.exp(self._scores - self._pattern.gather_sums(maxima))

    def _compute_softmax_terms(self) -> tuple[jax.Array, jax.Array, jax.Array]:
        """Returns each row's maximum, the shifted exponentials, and each row's reciprocal sum."""
        # The shift by the maximum cancels, and so does its derivative.
        maxima = self._pattern.compute_row_maxima(jax.lax.stop_gradient(self._scores))
        maxima = jnp.maximum(maxima, jnp.finfo(maxima.dtype).min)
        exponentials = self._compute_exponentials(maxima)
        sums = self._pattern.sum_rows(exponentials)
        return maxima, exponentials, 1 / jnp.where(sums == 0, 1, sums)

    def _compute_probabilities(self, statistics: jax.Array) -> jax.Array:
        """Takes only derivatives from `statistics`.

        A kernel rounds the scores differently, and `exp` would magnify that difference.
        """
        changes = jnp.split(statistics - jax.lax.stop_gradient(statistics), 2, -1)
        maxima, _, reciprocals = jax.lax.stop_gradient(self._compute_softmax_terms())
        maxima += self._split_heads(changes[0])
        reciprocals += self._split_heads(changes[1])
        return self._compute_exponentials(maxima) * self._pattern.gather_sums(reciprocals)

    def _compute_cotangents(
        self, statistics: jax.Array, cotangent: jax.Array, deltas: jax.Array
    ) -> tuple[jax.Array, jax.Array, jax.Array]:
        """Returns the softmax, `cotangent[row] · values[col]`, and the cotangent of the scores."""
        probabilities = self._compute_probabilities(statistics)
        dots = self._pattern.gather_dots(self._split_heads(cotangent), self._values)
        row_deltas = self._pattern.gather_sums(self._split_heads(deltas))
        return probabilities, dots, probabilities * (self._apply_dropout(dots) - row_deltas)

    def _sum_score_cotangents(
        self, pattern: Pattern, own: jax.Array, other: jax.Array, cotangents: jax.Array
    ) -> tuple[jax.Array, jax.Array]:
        """Returns the cotangent of `own`, and its terms of the cotangent of `weights`."""
        if self._is_additive:
            slopes = self._compute_slopes(pattern.gather_sums(own, other))
            sums = pattern.sum_rows(cotangents * slopes)
        else:
            sums = pattern.sum_rows(cotangents, zero_infinities(other))
        # An isolated node's NaN must not reach `weights`. Any other node's is in `sums` already.
        finite_own = jnp.where(jnp.isfinite(own), own, 0)
        return merge_heads(self._weights * sums), (finite_own * sums).sum((-4, -3))


def split_heads(operands: Operands, array: jax.Array) -> jax.Array:
    return array.reshape(*array.shape[:-1], 1, operands.head_count, operands.get_head_width(array))


def merge_heads(array: jax.Array) -> jax.Array:
    return array.reshape(*array.shape[:-3], array.shape[-2] * array.shape[-1])


@_allow_rank_promotion
def compute_deltas(operands: Operands, cotangent: jax.Array, out: jax.Array) -> jax.Array:
    """Returns `cotangent · out` for each row and head."""
    return split_heads(operands, cotangent * out).sum((-3, -1))
