"""The built-in operators, one module each. Importing this package registers all of their rules.

A module reads in this order: schema, abstract eval, reference, derivatives, batching, native
kernels, registrations.

Every array may have leading batch dimensions, which broadcast as in NumPy. So `vmap` only adds a
dimension, and any nesting of it is one call of a native kernel.

An operator on a sparse matrix takes either `matrix` or its arrays: `values`, `csr_index` and
`csc_index`. `matrix` only selects a layout kernel, which redispatches with the arrays. So `matrix`
is None in every rule and kernel of this package.
"""

from jaxops._src.ops import (  # noqa: F401
    addmm,
    attention,
    attention_gradients,
    attention_pushforward,
    compress,
    edge_softmax,
    gather_arg_terms,
    gsddmm,
    gspmm,
    gspmm_minmax,
    gspmm_pullback,
    gspmm_pushforward,
    merge,
    pullback,
    pushforward,
    scatter_arg_cotangent,
    sddmm,
    select_rows,
    slots,
    softmax,
    softmax_tangent,
    spgemm_pattern,
    spgemm_values,
    spmm,
    spmm_minmax,
    swap_axes,
    transpose,
)
