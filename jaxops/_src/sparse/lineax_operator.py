"""A matrix as an operator of Lineax. Nothing imports this module until it is used."""

from typing import Any

import equinox
import jax
import jax.numpy as jnp
import lineax


class SparseLinearOperator(lineax.AbstractLinearOperator):  # type: ignore[misc]
    matrix: Any
    tags: frozenset[object] = equinox.field(static=True)

    def mv(self, vector: jax.Array) -> jax.Array:
        return self.matrix @ vector

    def as_matrix(self) -> jax.Array:
        return self.matrix.todense()

    def transpose(self) -> SparseLinearOperator:
        if lineax.is_symmetric(self):
            return self
        return SparseLinearOperator(self.matrix.T, lineax.transpose_tags(self.tags))

    def in_structure(self) -> jax.ShapeDtypeStruct:
        return jax.ShapeDtypeStruct(self.matrix.shape[1:], self.matrix.dtype)

    def out_structure(self) -> jax.ShapeDtypeStruct:
        return jax.ShapeDtypeStruct(self.matrix.shape[:1], self.matrix.dtype)


def _register_tag(predicate: Any, tag: object) -> None:
    predicate.register(SparseLinearOperator, lambda operator: tag in operator.tags)


def _is_symmetric(operator: SparseLinearOperator) -> bool:
    definite_tags = {lineax.positive_semidefinite_tag, lineax.negative_semidefinite_tag}
    is_real = not jnp.issubdtype(operator.matrix.dtype, jnp.complexfloating)
    symmetric_tags = {
        lineax.symmetric_tag,
        lineax.diagonal_tag,
        *(definite_tags if is_real else ()),
    }
    return not operator.tags.isdisjoint(symmetric_tags)


lineax.linearise.register(SparseLinearOperator, lambda operator: operator)
lineax.materialise.register(
    SparseLinearOperator, lambda x: lineax.MatrixLinearOperator(x.as_matrix(), x.tags)
)
lineax.conj.register(SparseLinearOperator, lambda x: SparseLinearOperator(x.matrix.conj(), x.tags))
lineax.diagonal.register(SparseLinearOperator, lambda operator: operator.matrix.diagonal())
lineax.tridiagonal.register(
    SparseLinearOperator, lambda x: tuple(map(x.matrix.diagonal, (0, -1, 1)))
)
lineax.is_symmetric.register(SparseLinearOperator, _is_symmetric)
_register_tag(lineax.is_diagonal, lineax.diagonal_tag)
_register_tag(lineax.is_tridiagonal, lineax.tridiagonal_tag)
_register_tag(lineax.has_unit_diagonal, lineax.unit_diagonal_tag)
_register_tag(lineax.is_lower_triangular, lineax.lower_triangular_tag)
_register_tag(lineax.is_upper_triangular, lineax.upper_triangular_tag)
_register_tag(lineax.is_positive_semidefinite, lineax.positive_semidefinite_tag)
_register_tag(lineax.is_negative_semidefinite, lineax.negative_semidefinite_tag)
