"""The formats' dispatch keys, and their kernels, which unpack a matrix into arrays."""

from typing import Any

from jaxops._src.library.keys import register_layout_key
from jaxops._src.library.operator import Operator
from jaxops._src.ops.addmm import addmm_op
from jaxops._src.ops.attention import attention_op
from jaxops._src.ops.declarations import gsddmm_op, sddmm_op
from jaxops._src.ops.edge_softmax import edge_softmax_op
from jaxops._src.ops.gspmm import gspmm_op
from jaxops._src.ops.gspmm_minmax import gspmm_minmax_op
from jaxops._src.ops.softmax import softmax_op
from jaxops._src.ops.spmm import spmm_op
from jaxops._src.ops.spmm_minmax import spmm_minmax_op

COO_KEY = register_layout_key("SparseCoo")
CSR_KEY = register_layout_key("SparseCsr")


def _register_layout_kernels(op: Operator) -> None:
    def unpack_matrix(*args: Any, **kwargs: Any) -> Any:
        arguments = op.signature.bind(args, kwargs)
        # `include` can send a call here whose matrix is already unpacked.
        if (a := arguments["matrix"]) is not None:
            arguments |= {"matrix": None, "csr_index": a._csr_index, "csc_index": a._csc_index}
            # The `values` of `attention` are dense, and are passed with the matrix.
            if "values" in arguments and op is not attention_op:
                arguments["values"] = a.data
        return op.redispatch(**arguments)

    for key in (COO_KEY, CSR_KEY):
        op.register_kernel(key, unpack_matrix)


for _op in (addmm_op, sddmm_op, softmax_op, spmm_op, spmm_minmax_op):
    _register_layout_kernels(_op)
for _op in (edge_softmax_op, gsddmm_op, gspmm_op, gspmm_minmax_op):
    _register_layout_kernels(_op)
_register_layout_kernels(attention_op)
