"""Orders collectives in the compiled program, by adding data dependencies to their inputs."""

import graphlib
from collections.abc import Hashable, Iterable, Sequence

import jax

from jaxops._src import backends
from jaxops._src.collectives import functions
from jaxops._src.collectives.operator import get_varying_axes
from jaxops._src.collectives.plans import AxisName, CollImplDetails
from jaxops._src.library.operator import define
from jaxops._src.library.placement import reshard_like

# Returns `x` once `others` are computed.
after_op = define("jaxops::after(Tensor(a!) x, Tensor[] others) -> Tensor(a!)")


def launch[Tree](
    collectives: Iterable[tuple[CollImplDetails, Tree]], axis_name: AxisName
) -> list[Tree]:
    """Runs collectives inside `shard_map`, each after those in its plan's `dependencies`.

    Args:
        collectives: Pairs of a plan and its input, a pytree of arrays.
        axis_name: A mesh axis, or a tuple of axes in the mesh's order.

    Returns:
        The result of each pair, in the order of `collectives`.

    Raises:
        ValueError: If an `instance_key` is repeated, a dependency is not the `instance_key` of any
            plan, the dependencies form a cycle, or a plan is for another number of devices.

    Examples:
        >>> from jaxops import collectives
        >>> mesh = jax.make_mesh((2,), ("x",), (jax.sharding.AxisType.Auto,))
        >>> first = collectives.plan("all_reduce", mesh=mesh, instance_key="sum")
        >>> second = collectives.plan("broadcast", mesh=mesh, source_rank=1, dependencies=["sum"])
        >>> @jax.shard_map(mesh=mesh, in_specs=jax.P("x"), out_specs=jax.P())
        ... def run(x):
        ...     return collectives.launch([(second, x), (first, x)], "x")
        >>> print(*run(jnp.array([1, 2])))
        [2] [3]
    """
    pairs = list(collectives)
    results: dict[int, Tree] = {}
    for index, dependencies in _sort_topologically([details for details, _ in pairs]):
        details, x = pairs[index]
        x = add_dependency(x, [results[dependency] for dependency in dependencies])
        results[index] = getattr(functions, details.kind)(x, axis_name, details=details)
    return [results[index] for index in range(len(pairs))]


def add_dependency[Tree](x: Tree, dependency: object) -> Tree:
    """Returns the pytree `x`, which XLA cannot read until the pytree `dependency` is computed."""
    others = jax.tree.leaves(dependency)
    if not others:
        return x
    return jax.tree.map(lambda leaf: reshard_like(after_op(leaf, others), jax.typeof(leaf)), x)


def _sort_topologically(plans: Sequence[CollImplDetails]) -> list[tuple[int, list[int]]]:
    """Returns each plan's index with the indices of its dependencies, which precede it."""
    name = "jaxops.collectives.launch"
    indices: dict[Hashable, int] = {}
    for index, details in enumerate(plans):
        if details.instance_key in indices:
            raise ValueError(
                f"{name}: expected a distinct instance_key for each plan, got "
                f"{details.instance_key!r} twice"
            )
        if details.instance_key is not None:
            indices[details.instance_key] = index
    try:
        graph = {i: [indices[key] for key in plan.dependencies] for i, plan in enumerate(plans)}
        return [(i, graph[i]) for i in graphlib.TopologicalSorter(graph).static_order()]
    except KeyError as error:
        raise ValueError(
            f"{name}: expected dependencies among the instance keys {list(indices)}, got {error}"
        ) from None
    except graphlib.CycleError as error:
        cycle = " -> ".join(repr(plans[i].instance_key) for i in error.args[1])
        raise ValueError(f"{name}: expected acyclic dependencies, got the cycle {cycle}") from None


after_op.register_abstract_eval(lambda x, others: x)
after_op.register_varying_axes(lambda x, others: get_varying_axes(x))
after_op.register_jvp(lambda tangents, result, x, others: tangents.get("x"))
after_op.register_transpose(
    lambda cotangent, linear_names, x, others: {"x": cotangent, "others": [None] * len(others)}
)
after_op.register_batching(lambda axes, x, others: (after_op(x, others), axes["x"]))
after_op.register_kernel(
    "Reference", lambda x, others: jax.lax.optimization_barrier((x, others))[0]
)
# XLA's CPU compiler removes optimization barriers before scheduling, but keeps a custom call.
after_op.register_handler("CPU", backends.cpu.HANDLERS["after"])
