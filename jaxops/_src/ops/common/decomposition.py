"""Rules for a fused operator, derived from its decomposition into other operators."""

from collections.abc import Callable, Iterable
from typing import Any

import jax

from jaxops._src.library.operator import Operator
from jaxops._src.library.signature import Arguments


def register_decomposition(op: Operator, decomposition: Callable[..., Any]) -> None:
    """Registers `decomposition` as the reference, and its transformations as the rules of `op`."""

    def select_arguments(
        names: Iterable[str], args: tuple[Any, ...], kwargs: Arguments
    ) -> tuple[Callable[[Arguments], Any], Arguments]:
        """Returns `decomposition` as a function of a dict of only `names`, and that dict."""
        arguments = op.signature.bind(args, kwargs)
        selected = {name: arguments[name] for name in names}
        return lambda replacements: decomposition(**arguments | replacements), selected

    def compute_jvp(tangents: Arguments, result: object, *args: Any, **kwargs: Any) -> Any:
        function, primals = select_arguments(tangents, args, kwargs)
        return jax.jvp(function, [primals], [tangents])[1]

    def compute_transpose(
        cotangent: object, linear_names: frozenset[str], *args: Any, **kwargs: Any
    ) -> Arguments:
        return jax.linear_transpose(*select_arguments(linear_names, args, kwargs))(cotangent)[0]

    def batch_operands(axes: Arguments, *args: Any, **kwargs: Any) -> tuple[Any, int]:
        function, operands = select_arguments(axes, args, kwargs)
        return jax.vmap(function, [axes])(operands), 0

    op.register_kernel("Reference", decomposition)
    op.register_jvp(compute_jvp)
    op.register_transpose(compute_transpose)
    op.register_batching(batch_operands)
