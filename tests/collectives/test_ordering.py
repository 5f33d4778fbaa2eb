import re

import jax
import numpy as np
import pytest
from jax import P

from jaxops.collectives import launch, plan
from tests.support.devices import make_cpu_mesh
from tests.support.programs import get_compiled_text

pytestmark = pytest.mark.cpu_kernels


def make_launcher(plans):
    def run(*arrays):
        return launch(zip(plans, arrays, strict=True), "x")

    return jax.shard_map(run, mesh=make_cpu_mesh((2,)), in_specs=P("x"), out_specs=P())


def make_plan(key, *dependencies):
    return plan("all_reduce", devices_per_task=[2], instance_key=key, dependencies=dependencies)


@pytest.mark.parametrize(
    ("plans", "expected_order"),
    [
        ([make_plan(1, 3), make_plan(2, 1), make_plan(3)], "312"),
        ([make_plan(1, 2), make_plan(2, 3), make_plan(3)], "321"),
    ],
)
def test_launch_orders_the_compiled_program(plans, expected_order):
    run = make_launcher(plans)
    arrays = [np.arange(2.0 * length) for length in (1, 2, 3)]
    text = get_compiled_text(run, *arrays)
    assert "".join(re.findall(r"f64\[(\d)\]\S* all-reduce\(", text)) == expected_order
    assert [x.tolist() for x in run(*arrays)] == [[1], [2, 4], [3, 5, 7]]

    def compute_loss(*arrays):
        return sum(x.sum() for x in run(*arrays))

    gradients = jax.jit(jax.vmap(jax.grad(compute_loss, (0, 1, 2))))(*(x[None] for x in arrays))
    assert [x.tolist() for x in gradients] == [[[1] * 2], [[1] * 4], [[1] * 6]]


@pytest.mark.parametrize(
    ("plans", "message"),
    [
        ([make_plan("a", "c"), make_plan("b")], r"instance keys \['a', 'b'\], got 'c'"),
        ([make_plan("a", "b"), make_plan("b", "a")], "cycle 'a' -> 'b' -> 'a'"),
        ([make_plan("a"), make_plan("a")], "'a' twice"),
    ],
)
def test_invalid_dependencies_raise_at_trace_time(plans, message):
    with pytest.raises(ValueError, match=message):
        jax.eval_shape(make_launcher(plans), np.ones(2), np.ones(2))
