"""Forward declarations of the operators that would otherwise make the imports cyclic.

Each is called by the derivative rules of another operator, which its own rules call in turn. The
module with the operator's name has all of its rules and kernels.
"""

import jax
from jax.typing import DTypeLike

from jaxops._src.library.operator import define
from jaxops._src.ops.common.dtypes import get_kernel_dtypes, promote_dtypes
from jaxops._src.ops.common.matrix import Matrix, OptionalIndex

# The transpose of `spmm` in `values`.
sddmm_op = define(
    "jaxops::sddmm(Tensor? matrix, Tensor u, Tensor v, Tensor?[] csr_index=[],"
    " Tensor?[] csc_index=[], *, ScalarType? dtype=None) -> Tensor"
)

# The JVP of `spmm` in both operands.
pushforward_op = define(
    "jaxops::pushforward(Tensor values_tangent, Tensor b_tangent, Tensor values, Tensor b,"
    " Tensor?[] csr_index, Tensor?[] csc_index) -> Tensor"
)

# The transpose of `gather_arg_terms` in whichever of `values` and `b` is None.
scatter_arg_cotangent_op = define(
    "jaxops::scatter_arg_cotangent(Tensor cotangent, Tensor? values, Tensor? b,"
    " Tensor arg_indices, Tensor?[] csr_index, Tensor?[] csc_index) -> Tensor"
)

# The transpose of `gspmm` in `edge`.
gsddmm_op = define(
    "jaxops::gsddmm(Tensor? matrix, Tensor? u, Tensor? v, Tensor? selection=None,"
    " Tensor?[] csr_index=[], Tensor?[] csc_index=[], *, Any feature_shape,"
    " ScalarType dtype, bool is_add=False, bool selects_by_column=False) -> Tensor"
)

# The JVP of `gspmm` in both operands.
gspmm_pushforward_op = define(
    "jaxops::gspmm_pushforward(Tensor x_tangent, Tensor edge_tangent, Tensor x, Tensor edge,"
    " Tensor?[] csr_index, Tensor?[] csc_index) -> Tensor"
)

# The JVP of `softmax`, whose result is `weights`.
softmax_tangent_op = define(
    "jaxops::softmax_tangent(Tensor weights, Tensor values_tangent, Tensor?[] csr_index,"
    " Tensor?[] csc_index) -> Tensor"
)


def compute_sddmm(
    matrix: Matrix | None,
    u: jax.Array,
    v: jax.Array,
    csr_index: OptionalIndex = (),
    csc_index: OptionalIndex = (),
    *,
    dtype: DTypeLike,
) -> jax.Array:
    """Calls `sddmm_op` with operands of any dtypes, and casts the result to `dtype`."""
    input_dtype, output_dtype = get_kernel_dtypes(promote_dtypes(u.dtype, v.dtype), dtype)
    u, v = u.astype(input_dtype), v.astype(input_dtype)
    return sddmm_op(matrix, u, v, csr_index, csc_index, dtype=output_dtype).astype(dtype)
