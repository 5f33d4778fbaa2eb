"""Every built-in operator passes `opcheck`."""

import importlib
import pkgutil

import numpy as np
import pytest

import jaxops._src.ops
from jaxops._src.ops.attention import attention_op
from jaxops._src.ops.attention_composition import Operands
from jaxops._src.ops.spmm_minmax import spmm_minmax_op
from jaxops.library import Operator, opcheck
from tests.support.matrices import make_random_array, make_random_example

MODULES = [
    importlib.import_module(f"jaxops._src.ops.{module.name}")
    for module in pkgutil.iter_modules(jaxops._src.ops.__path__)
]
OPERATORS = {
    value.schema.name: value
    for module in MODULES
    for value in vars(module).values()
    if isinstance(value, Operator)
}


# The operators behind attention's derivatives have many arguments, each with its own compilations.
@pytest.mark.parametrize(
    "name",
    [pytest.param(x, marks=[pytest.mark.slow] * ("::attention_" in x)) for x in OPERATORS],
)
@pytest.mark.parametrize(("layout", "dtype"), [("CSR", "float32"), ("COO", "complex128")])
def test_operator(name, layout, dtype):
    rng = np.random.default_rng(0)
    a = make_random_example(rng, layout, dtype=dtype).matrix
    u, v, alpha, beta = (make_random_array(rng, shape, dtype) for shape in [(5, 3), (7, 3), (), ()])
    coo, weights = a.tocoo(), jaxops.softmax(a.with_data(a.data.real)).data
    _, arg_indices = spmm_minmax_op(
        a.with_data(a.data.real), v.real, is_max=True, return_arg_indices=True
    )
    index_arguments = arg_indices, a._csr_index, a._csc_index
    index, product = a._csr_index, a @ a.T.tocsr().tocoo()
    factors = a, a.T, product
    factor_indices = [x._csr_index for x in factors] + [x._csc_index for x in factors]
    slots = rng.integers(0, 18, 17, np.int32)
    indices = a._csr_index, a._csc_index
    receivers, x = (make_random_array(rng, (size, 1, 2, 3), v.real.dtype) for size in a.shape)
    edge = make_random_array(rng, (a.capacity, 1, 2, 1), x.dtype)
    message_statics = {"feature_shape": (1, 2, 3), "dtype": x.dtype}
    heads = [
        make_random_array(rng, shape, x.dtype) for shape in [(5, 4), (7, 4), (2, 2), (1, 1), (7, 6)]
    ]
    attention_operands = Operands(*heads, edge[:, 0, :, 0], None)
    score = {"is_additive": layout == "COO"}
    if layout != "COO":
        attention_operands = attention_operands._replace(weights=heads[2][:, :1], bias=None)
    out, statistics = attention_op(a, *attention_operands, **score, return_statistics=True)
    u_tangent = Operands(heads[0], *[None] * 6)
    examples = {
        "jaxops::gather_slots": ([weights, slots], {}),
        "jaxops::sum_slots": ([[weights, 2 * weights], [slots, slots[::-1]]], {"capacity": 17}),
        "jaxops::merge": ([index, coo._csr_index], {"column_count": 7, "capacity": 20}),
        "jaxops::select_rows": ([index, slots[:3] % 5], {"column_count": 7, "capacity": 45}),
        "jaxops::spgemm_pattern": ([index, a._csc_index], {"column_count": 5, "capacity": 25}),
        "jaxops::spgemm_values": ([a.data, a.data, None, *factor_indices], {}),
        "jaxops::attention": ([a, *attention_operands], score),
        "jaxops::attention_pushforward": (
            [u_tangent, attention_operands, statistics, out, *indices],
            score,
        ),
        "jaxops::attention_row_gradients": (
            [attention_operands, statistics, out, out, *indices],
            score,
        ),
        "jaxops::attention_column_gradients": (
            [attention_operands, statistics, out, out[:, :2], *indices],
            score,
        ),
        "jaxops::gspmm": ([a, x, edge], message_statics),
        "jaxops::gsddmm": ([a, receivers, x], message_statics),
        "jaxops::gspmm_minmax": ([a, x, edge], {"is_max": False}),
        "jaxops::gspmm_pushforward": ([x, edge, x, edge, *indices], {}),
        "jaxops::gspmm_pullback": ([receivers, x, edge, *indices], {}),
        "jaxops::edge_softmax": ([a, edge[:, 0, :, 0]], {}),
        "jaxops::gather_arg_terms": ([a.data.real, v.real, *index_arguments], {}),
        "jaxops::scatter_arg_cotangent": ([u.real, None, v.real, *index_arguments], {}),
        "jaxops::spmm": ([a, v], {}),
        "jaxops::sddmm": ([a, u, v], {}),
        "jaxops::addmm": ([u, a, v, alpha, beta], {}),
        "jaxops::pushforward": ([a.data, v, a.data, v, a._csr_index, a._csc_index], {}),
        "jaxops::pullback": ([u, a.data, v, a._csr_index, a._csc_index], {}),
        "jaxops::spmm_minmax": ([a.with_data(a.data.real), v.real], {"is_max": True}),
        "jaxops::softmax": ([a.with_data(a.data.real)], {}),
        "jaxops::softmax_tangent": ([weights, a.data.real, a._csr_index, a._csc_index], {}),
        "jaxops::swap_axes": ([v], {}),
        "jaxops::compress": ([coo.row, coo.col, coo.mask], {"shape": a.shape}),
        "jaxops::transpose": (a._csr_index[:2], {"column_count": 7}),
    }
    index_names = {
        "row",
        "col",
        "csr_index",
        "csc_index",
        "mask",
        "indptr",
        "indices",
        "arg_indices",
        "other_index",
        *(f"{factor}_{index}" for factor in "abc" for index in ("csr", "csc")),
    }
    fixed = index_names & {argument.name for argument in OPERATORS[name].schema.arguments}
    opcheck(OPERATORS[name], *examples[name], fixed=fixed)
