"""The attention kernels against a float64 oracle. tests/cuda/test_emulated.py runs this too."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxops
from tests.graph.attention_oracle import (
    FUNCTIONS,
    assert_close,
    compute_actual,
    compute_expected,
    compute_with_gradients,
    make_operands,
)
from tests.support.assertions import raises_invalid_index
from tests.support.matrices import (
    Example,
    make_example_from,
    make_random_array,
    make_random_example,
    replace_leaf_undetected,
    to_full_precision,
)

FULL_EDGES = ("slots heads", "slots heads")
# Score, (heads, width, value_width), dtype, layout, index dtype, shapes of bias and dropout_scale.
CASES = [
    ("dot", (8, 16, 16), "float32", "CSR", "int32", ()),
    ("dot", (13, 5, 19), "float32", "COO", "int64", FULL_EDGES),
    ("dot", (1, 150, 70), "float32", "CSC", "int32", ("slots 1", "")),
    ("dot", (13, 3, 9), "float64", "CSC", "int32", ("heads", "slots 1")),
    ("dot", (4, 8, 1), "bfloat16", "COO", "int32", FULL_EDGES),
    ("gat", (13, 1, 8), "float32", "COO", "int32", FULL_EDGES),
    ("gat", (1, 1, 1), "float64", "CSR", "int64", ()),
    ("gat", (2, 1, 4), "float16", "CSR", "int32", ()),
    ("gatv2", (12, 20, 3), "float32", "CSC", "int32", ("slots 1",)),
    ("gatv2", (2, 70, 4), "float64", "COO", "int64", FULL_EDGES),
]


def make_example(rng, layout, index_dtype="int32", longest=70):
    """Has empty, short and long rows and columns, with lengths around that of a block."""
    groups = np.repeat([0, 2, 3, 4], [longest, 31, 32, 33])
    row, col = (np.append(rng.permutation(groups), rng.integers(6, n, 40)) for n in (20, 25))
    return make_example_from(
        rng, layout, (56, 27), row, col, index_dtype=index_dtype, padding_count=4
    )


def differentiate(function, example, score, operands):
    differentiated = functools.partial(
        compute_with_gradients, functools.partial(function, example, score)
    )
    return jax.jit(differentiated)(operands)


@pytest.mark.parametrize("case", CASES, ids=lambda case: f"{case[0]}-{case[1]}-{case[2]}")
def test_result_and_gradients_match_the_oracle(case, each_isa):
    score, shape, dtype, layout, index_dtype, edge_shapes = case
    rng = np.random.default_rng(CASES.index(case))
    # In the cheapest case, a row and a column exceed a CPU strip, and are hubs on a GPU.
    example = make_example(rng, layout, index_dtype, 4_200 if shape == (1, 1, 1) else 70)
    operands = make_operands(rng, example, score, shape, dtype, edge_shapes)
    expected = differentiate(
        compute_expected, example, score, jax.tree.map(to_full_precision, operands)
    )
    function = jax.jit(
        lambda x: compute_with_gradients(functools.partial(compute_actual, example, score), x)
    )
    for _ in each_isa():
        assert_close(function(operands), expected, dtype)


@pytest.mark.parametrize("score", FUNCTIONS)
def test_forward_mode_and_second_derivatives_match_the_oracle(score):
    rng = np.random.default_rng(0)
    example = make_random_example(rng, "COO")
    operands, tangents = (
        make_operands(rng, example, score, edge_shapes=FULL_EDGES)
        | ({} if score == "dot" else {"negative_slope": rng.random()})
        for _ in range(2)
    )

    def compute_derivatives(function, operands, tangents):
        def compute_gradients(operands):
            return jax.grad(lambda x: jnp.sin(function(example, score, x)).sum())(operands)

        if score == "gat":
            return jax.vjp(compute_gradients, operands)[1](jax.tree.map(jnp.nan_to_num, tangents))
        return jax.jvp(compute_gradients, [operands], [tangents])

    def compute_tangent(function, operands, tangents):
        return jax.jvp(functools.partial(function, example, score), [operands], [tangents])

    for transform in (compute_tangent, compute_derivatives):
        actual, expected = (
            jax.jit(functools.partial(transform, function))(operands, tangents)
            for function in (compute_actual, compute_expected)
        )
        assert_close(actual, expected, "float64")


@pytest.mark.parametrize("score", FUNCTIONS)
def test_removed_entries_equal_absent_entries(score):
    """Row 2 loses all entries, row 0 its first segments, and column 3 all by its operand."""
    rng = np.random.default_rng(0)
    example = make_example(rng, "CSR")
    operands = make_operands(rng, example, score, edge_shapes=("slots heads",))
    sender, factor = ("k", "q") if score == "dot" else ("v", "weights")
    operands |= {name: abs(operands[name]) for name in (factor, "scale") if name in operands}
    is_biased = (example.row == 2) | (np.arange(example.row.size) < 64)
    is_kept = ~is_biased & (example.col != 3)
    live = np.append(is_kept, example.entry_mask[is_kept.size :])
    remaining = Example(example.matrix, example.row[is_kept], example.col[is_kept], live)
    expected = differentiate(compute_expected, remaining, score, operands)

    operands["bias"][np.flatnonzero(is_biased)] = -np.inf
    operands[sender][3] = -np.inf
    assert_close(differentiate(compute_actual, example, score, operands), expected, "float64")


def test_large_common_bias_does_not_change_the_weights():
    a, zeros = jaxops.CSR.from_dense(np.ones((1, 4))), np.zeros((4, 1), np.float32)

    def attend(values):
        return jaxops.attention(a, zeros[:1], zeros, values, bias=-1e30).sum()

    assert jax.grad(attend)(zeros).ravel().tolist() == [0.25] * 4


def test_batches_of_patterns_and_operands_match_a_loop():
    rng = np.random.default_rng(0)
    examples = [make_example(rng, "COO") for _ in range(2)]
    operands = make_operands(rng, examples[0], "gatv2", edge_shapes=("heads",))
    values = make_random_array(rng, (2, *operands.pop("values").shape))

    def compute_results(a, values):
        return compute_with_gradients(
            lambda x: jaxops.gatv2_attention(a, **x), operands | {"values": values}
        )

    def stack_trees(trees):
        return jax.tree.map(lambda *leaves: np.stack(leaves), *trees)

    matrices = [example.matrix for example in examples]
    expected = stack_trees(map(jax.jit(compute_results), matrices, values, strict=True))
    actual = jax.jit(jax.vmap(compute_results))(stack_trees(matrices), values)
    assert_close(actual, expected, "float64")


@pytest.mark.parametrize(("index_name", "field"), [("csr", 0), ("csr", 1), ("csc", 1), ("csc", 2)])
def test_invalid_index_is_reported(index_name, field):
    rng = np.random.default_rng(0)
    example = make_random_example(rng, "CSR")
    operands = make_operands(rng, example, "dot", edge_shapes=FULL_EDGES)
    leaf = getattr(example.matrix, f"_{index_name}_index")[field]
    corrupted = replace_leaf_undetected(example.matrix, leaf, leaf.at[1].set(1_000))
    with raises_invalid_index("1000"):
        result, gradients = jax.block_until_ready(compute_dot_gradients(corrupted, operands))
        # Only a GPU gets here. Each pass checks the index that it traverses.
        by_column = [gradients.pop("k"), gradients.pop("v")]
        poisoned = by_column if index_name == "csc" else [result, *gradients.values()]
        assert all(np.isnan(x).all() for x in poisoned)


@jax.jit
def compute_dot_gradients(a, operands):
    return compute_with_gradients(lambda x: jaxops.attention(a, **x), operands)


@pytest.mark.parametrize(
    ("size", "shape"), [(0, (2, 3, 4)), (3, (0, 3, 4)), (3, (2, 0, 4)), (3, (2, 3, 0))]
)
def test_empty_dimension(size, shape):
    rng = np.random.default_rng(0)
    example = make_random_example(rng, "CSR", (size, 4), nnz=size)
    operands = make_operands(rng, example, "dot", shape, edge_shapes=("slots 1",))
    actual = compute_dot_gradients(example.matrix, operands)
    assert_close(actual, differentiate(compute_expected, example, "dot", operands), "float64")
