import functools
import re

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import P, lax
from jax.sharding import AxisType

from jaxops import collectives
from tests.support.assertions import assert_trees_close
from tests.support.devices import make_cpu_mesh
from tests.support.matrices import make_random_array
from tests.support.programs import get_compiled_text

pytestmark = pytest.mark.cpu_kernels


def make_collectives(axis_name, device_count, hint="ring"):
    """Returns each collective by kind, bound to a plan over two processes where possible."""
    first_count = device_count // 3
    devices_per_task = [first_count, device_count - first_count] if first_count else [device_count]

    def bind_plan(kind, plan_options, **options):
        details = collectives.plan(
            kind, devices_per_task=devices_per_task, communication_hint=hint, **plan_options
        )
        return lambda x: getattr(collectives, kind)(x, axis_name, details=details, **options)

    two_rings = {"subdiv_offsets": [1, -1]}
    return {
        "all_reduce": bind_plan("all_reduce", two_rings),
        "all_gather": bind_plan("all_gather", {}, axis=1),
        "reduce_scatter": bind_plan("reduce_scatter", two_rings, tiled=True),
        "broadcast": bind_plan("broadcast", {"source_rank": device_count - 1}),
    }


def make_lax_collectives(axis_name, device_count):
    def broadcast(x):
        return lax.psum(jnp.where(lax.axis_index(axis_name) == device_count - 1, x, 0), axis_name)

    return {
        "all_reduce": lambda x: lax.psum(x, axis_name),
        "all_gather": lambda x: lax.all_gather(x, axis_name, axis=1),
        "reduce_scatter": lambda x: lax.psum_scatter(x, axis_name, tiled=True),
        "broadcast": broadcast,
    }


def compute_results_and_types(mesh, functions, x, check_vma):
    spec = P(mesh.axis_names)
    types = []

    def run_on_shard(function, x):
        result = jax.vmap(function, 1, 1)(x[0])
        types.append(jax.typeof(result))
        return jnp.sin(result[None] + x.sum())

    def run_with_vjp(function, x):
        sharded = jax.shard_map(
            functools.partial(run_on_shard, function),
            mesh=mesh,
            in_specs=spec,
            out_specs=spec,
            check_vma=check_vma,
        )
        result, pullback = jax.vjp(sharded, x)
        return result, pullback(result)

    return jax.jit(lambda x: [run_with_vjp(f, x) for f in functions.values()])(x), types


@pytest.mark.parametrize(
    ("mesh_shape", "axis_name", "hint", "check_vma"),
    [
        *(((device_count,), "x", "ring", True) for device_count in (1, 2, 3, 8)),
        ((2, 3), "y", "ring", True),
        ((2, 2), ("x", "y"), "ring", True),
        ((3,), "x", "ring", False),
        ((3,), "x", "auto", True),
        ((2,), "x", "nccl", True),
    ],
    ids=str,
)
def test_results_types_and_gradients_match_lax(mesh_shape, axis_name, hint, check_vma):
    mesh = make_cpu_mesh(mesh_shape)
    device_count = mesh.size if isinstance(axis_name, tuple) else mesh.shape[axis_name]
    x = make_random_array(np.random.default_rng(0), (mesh.size, device_count, 1, 7))
    actual, actual_types = compute_results_and_types(
        mesh, make_collectives(axis_name, device_count, hint), x, check_vma
    )
    expected, expected_types = compute_results_and_types(
        mesh, make_lax_collectives(axis_name, device_count), x, check_vma
    )
    assert actual_types == expected_types
    assert_trees_close(actual, expected)


@pytest.mark.parametrize(
    "x", [np.zeros(0), np.float32(2), np.array([True]), np.int8([1, 2])], ids=repr
)
def test_replicated_inputs_of_any_size_and_dtype(x):
    def run_collectives(functions):
        @jax.jit
        @jax.shard_map(mesh=make_cpu_mesh((3,)), in_specs=P(), out_specs=P("x"))
        def run(x):
            return functions["all_reduce"](x)[None], functions["all_gather"](x[None])

        return run(x)

    jax.tree.map(
        functools.partial(np.testing.assert_array_equal, strict=True),
        run_collectives(make_collectives("x", 3)),
        run_collectives(make_lax_collectives("x", 3)),
    )


def test_runs_eagerly_and_over_a_vmap_axis():
    all_reduce = make_collectives("x", 2)["all_reduce"]
    x = jnp.array([[1.0], [2.0]])
    assert jax.vmap(all_reduce, axis_name="x")(x).tolist() == [[3], [3]]
    eager = jax.shard_map(all_reduce, mesh=make_cpu_mesh((2,)), in_specs=P("x"), out_specs=P())
    assert eager(x).tolist() == [[3]]


@pytest.mark.parametrize(
    ("hint", "expected"), [("ring", {"collective-permute"}), ("auto", {"all-reduce"})]
)
def test_hint_selects_the_hlo_collective(hint, expected):
    functions = make_collectives("x", 3, hint)

    @jax.shard_map(mesh=make_cpu_mesh((3,)), in_specs=P("x"), out_specs=P())
    def run(x):
        return functions["all_reduce"](x) + functions["broadcast"](x)

    text = get_compiled_text(jax.value_and_grad(lambda x: run(x).sum()), np.ones(3))
    assert set(re.findall(r" (all-reduce|all-gather|collective-permute)\(", text)) == expected


@pytest.mark.parametrize(
    ("kind", "axis_name", "shape", "message"),
    [
        ("all_reduce", ("y", "x"), (4,), r"axis_name among .* in that order, got \('y', 'x'\)"),
        ("all_reduce", "x", (4,), "over the 2 devices of 'x', got details for 'all_reduce' over 4"),
        ("all_gather", ("x", "y"), (), r"expected axis in \[-1, 1\), got 1"),
        ("reduce_scatter", ("x", "y"), (6,), r"multiple of the device count 4, got float64\[6\]"),
    ],
)
def test_invalid_arguments_raise(kind, axis_name, shape, message):
    collective = make_collectives(axis_name, 4)[kind]
    run = jax.shard_map(collective, mesh=make_cpu_mesh((2, 2)), in_specs=P(), out_specs=P())
    with pytest.raises(ValueError, match=message):
        jax.eval_shape(run, np.ones(shape))


def test_ring_keeps_weak_types_rounds_once_and_broadcasts_keys():
    functions = make_collectives("x", 8)
    all_reduce, broadcast = functions["all_reduce"], functions["broadcast"]

    @jax.jit
    @jax.shard_map(mesh=make_cpu_mesh((8,)), in_specs=P("x"), out_specs=P())
    def run(x):
        key = jax.random.key(lax.axis_index("x"))
        keys = [broadcast(key), collectives.broadcast(key, "x")]
        return all_reduce(x[0]) * all_reduce(0.125), keys

    total, keys = run(jnp.array([[256] * 8] + [[1] * 8] * 7, "bfloat16"))
    assert (total.dtype, total.tolist()) == ("bfloat16", [264] * 8)
    assert [jax.random.key_data(key).tolist() for key in keys] == [[0, 7], [0, 0]]


def test_operand_that_is_sharded_over_another_axis():
    all_reduce = make_collectives("x", 2)["all_reduce"]
    with jax.set_mesh(make_cpu_mesh((2, 2), AxisType.Explicit)):
        run = jax.jit(jax.shard_map(all_reduce, in_specs=P("x"), out_specs=P(), axis_names={"x"}))
        assert run(jax.device_put(np.ones((2, 2)), P("x", "y"))).tolist() == [[2, 2]]


def test_vmap_over_a_sharded_axis():
    all_reduce = make_collectives("x", 2)["all_reduce"]
    x = make_random_array(np.random.default_rng(0), (2, 4, 2))
    with jax.set_mesh(make_cpu_mesh((2, 2), AxisType.Explicit)):
        run = jax.jit(jax.vmap(jax.shard_map(all_reduce, in_specs=P("x"), out_specs=P())))
        actual = run(jax.device_put(x, P("y", "x")))
    assert_trees_close(actual, x[:, :2] + x[:, 2:])
