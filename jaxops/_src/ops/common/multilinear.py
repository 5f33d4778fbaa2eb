"""Tangents of functions that are linear in each of their operands."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp

from jaxops._src.library.operator import Operator
from jaxops._src.library.signature import Arguments


def apply_product_rule(
    function: Callable[..., jax.Array], tangents: Arguments, /, **operands: object
) -> list[jax.Array]:
    """Returns the terms of the tangent of `function`: one for each operand in `tangents`."""
    return [function(**operands | {name: tangents[name]}) for name in operands if name in tangents]


def make_multilinear_jvp(op: Operator) -> Callable[..., jax.Array]:
    def compute_jvp(tangents: Arguments, result: jax.Array, *args: Any, **kwargs: Any) -> jax.Array:
        first_term, *other_terms = apply_product_rule(
            op, tangents, **op.signature.bind(args, kwargs)
        )
        return sum(other_terms, first_term)

    return compute_jvp


def zero_infinities[Tree](factors: Tree) -> Tree:
    """Replaces ±inf by 0, for factors of a product rule that must not give 0 × inf."""
    return jax.tree.map(lambda x: jnp.where(jnp.isinf(x), jnp.zeros_like(x), x), factors)


def check_linear_in_one(name: str, linear_names: frozenset[str], *factor_names: str) -> None:
    """Raises ValueError if a transpose rule is asked for several factors of one product."""
    if len(linear_factors := sorted(linear_names.intersection(factor_names))) > 1:
        raise ValueError(
            f"{name} is not linear in {linear_factors} together: expected a transpose in only one "
            "of them"
        )
