"""Fast, differentiable sparse linear algebra and message passing for JAX."""

from jaxops import collectives, debug, graph, library
from jaxops._src.distributed import ShardedMatrix, shard, shard_local_rows
from jaxops._src.graph.attention import attention, gat_attention, gatv2_attention, softmax
from jaxops._src.graph.messages import edge_softmax, gsddmm, gspmm
from jaxops._src.io.files import load, save
from jaxops._src.io.migration import restore_version1
from jaxops._src.sparse.blocks import block_array, block_diag, hstack, kron, tril, triu, vstack
from jaxops._src.sparse.construction import diags_array, eye_array, random_array
from jaxops._src.sparse.formats import COO, CSC, CSR
from jaxops._src.sparse.functions import (
    addmm,
    sddmm,
    sparse_tensor_dense_matmul,
    spmm,
)
from jaxops._src.sparse.linalg import as_lineax_operator, norm, spgemm
from jaxops._src.sparse.matrix import SparseMatrix
from jaxops._src.version import __version__

__all__ = [
    "COO",
    "CSC",
    "CSR",
    "ShardedMatrix",
    "SparseMatrix",
    "__version__",
    "addmm",
    "as_lineax_operator",
    "attention",
    "block_array",
    "block_diag",
    "collectives",
    "debug",
    "diags_array",
    "edge_softmax",
    "eye_array",
    "gat_attention",
    "gatv2_attention",
    "graph",
    "gsddmm",
    "gspmm",
    "hstack",
    "kron",
    "library",
    "load",
    "norm",
    "random_array",
    "restore_version1",
    "save",
    "sddmm",
    "shard",
    "shard_local_rows",
    "softmax",
    "sparse_tensor_dense_matmul",
    "spgemm",
    "spmm",
    "tril",
    "triu",
    "vstack",
]
