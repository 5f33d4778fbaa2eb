"""Restores checkpoints of a matrix's leaves that an earlier format version wrote."""

import dataclasses
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp

from jaxops._src.ops.common.dtypes import INDEX_DTYPES
from jaxops._src.ops.common.guard import make_guard
from jaxops._src.sparse.inputs import AnyArray
from jaxops._src.sparse.local import LocalMatrix


@jax.tree_util.register_dataclass
@dataclasses.dataclass
class _StaticLeaves:
    """The version 1 leaves of a matrix with a static pattern."""

    data: Any


@jax.tree_util.register_dataclass
@dataclasses.dataclass
class _CompressedLeaves(_StaticLeaves):
    """`CSR` and `CSC` leaves. `rows` and `cols` are `(indptr, indices, value_indices)`."""

    rows: tuple[Any, ...]
    cols: tuple[Any, ...]


@jax.tree_util.register_dataclass
@dataclasses.dataclass
class _CoordinateLeaves(_CompressedLeaves):
    """The version 1 leaves of a `COO`."""

    row: Any
    col: Any
    mask: Any


def restore_version1[Tree](restore: Callable[[Any], Any], template: Tree) -> Tree:
    """Restores a checkpoint in which jaxops 0.1 stored the leaves of matrices.

    Pickles and the files of `jaxops.save` need no such step. Version 1 stored no static pattern, so
    for a matrix that has one, `template` must have the same.

    Args:
        restore: Takes a pytree with the checkpoint's structure, and returns it with the stored
            leaves, as `lambda target: checkpointer.restore(path, target)` does with Orbax.
        template: A pytree with the structure, shapes and dtypes of the one that was saved.

    Returns:
        The saved pytree, which can be saved again in the current format.

    Examples:
        >>> template = {"weight": jaxops.CSR.from_dense([[1.0, 1.0]]).with_static_pattern()}
        >>> stored = [jnp.array([2.0, 3.0])]
        >>> restore = lambda target: jax.tree.structure(target).unflatten(stored)
        >>> jaxops.restore_version1(restore, template)["weight"].todense().tolist()
        [[2.0, 3.0]]
    """

    def is_matrix(node: object) -> bool:
        return isinstance(node, LocalMatrix)

    def upgrade_node(node: Any, restored: Any) -> Any:
        return _upgrade_leaves(node, restored) if is_matrix(node) else restored

    target = jax.tree.map(
        lambda node: _downgrade_leaves(node) if is_matrix(node) else node,
        template,
        is_leaf=is_matrix,
    )
    return jax.tree.map(upgrade_node, template, restore(target), is_leaf=is_matrix)


def _downgrade_leaves(a: LocalMatrix) -> _StaticLeaves:
    if a._static_pattern:
        return _StaticLeaves(a.data)
    leaves, indices = a._get_index_leaves(), (a._csr_index.arrays, a._csc_index.arrays)
    if "mask" not in leaves:
        return _CompressedLeaves(a.data, *indices)
    return _CoordinateLeaves(a.data, *indices, leaves["row"], leaves["col"], leaves["mask"])


def _upgrade_leaves(template: LocalMatrix, stored: _StaticLeaves) -> LocalMatrix:
    if not isinstance(stored, _CompressedLeaves):
        return template._replace_data(stored.data)
    leaves = {
        **template._get_index_leaves(),
        **dict(zip(template._csr_names, stored.rows, strict=False)),
        **dict(zip(template._csc_names, stored.cols, strict=False)),
        **vars(stored),
    }
    arrays = [leaves[key] for key in template._argument_names[:2]]
    if not all(isinstance(x, AnyArray) and x.dtype in INDEX_DTYPES for x in arrays):
        return template._from_named_leaves(template.shape, stored.data, leaves)
    # Version 1 had no guard, so its indices may have been corrupted before they were saved.
    leaves["guard"] = make_guard(*map(jnp.asarray, arrays))
    return template._from_named_leaves(template.shape, stored.data, leaves)._verify_leaves(())
