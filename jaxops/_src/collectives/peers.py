"""Looks up a device's position and peers in a plan, from its traced rank."""

from collections.abc import Sequence
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import ArrayLike

from jaxops._src import backends
from jaxops._src.collectives.plans import CollImplDetails
from jaxops._src.jax_compat import ShapedArray
from jaxops._src.library.operator import define
from jaxops._src.ops.common.batching import make_batching_rule

peers_op = define(
    "jaxops::peers(Tensor rank, *, int[] members, int[] sizes, int[] roots) -> Tensor"
)
# A position, a sender and up to four receivers.
_FIELD_COUNT = 6


class Peers(NamedTuple):
    """A device's position and peers in each subdivision (ring or tree) of a plan.

    `peers` returns it. In every field, -1 means none.

    Attributes:
        position: The device's position in each subdivision.
        receive_from: For each subdivision, the rank that sends to the device.
        send_to: For each subdivision, up to four ranks that the device sends to, in order.

    Examples:
        >>> from jaxops import collectives
        >>> tree = collectives.plan("broadcast", devices_per_task=[3], source_rank=0)
        >>> position, receive_from, send_to = collectives.peers(tree, 0)
        >>> print(position, receive_from, send_to)
        [0] [-1] [[ 1  2 -1 -1]]
    """

    position: jax.Array
    receive_from: jax.Array
    send_to: jax.Array


def peers(details: CollImplDetails, rank: ArrayLike) -> Peers:
    """Looks up a device's position and peers in each subdivision of a plan.

    Args:
        details: The plan.
        rank: The device's rank, usually `jax.lax.axis_index(axis_name)`. It can be traced, or an
            array of ranks.

    Returns:
        `Peers` of int32 arrays whose leading axes are those of `rank`. A rank that is not in the
        plan gets -1 in every field.

    Raises:
        TypeError: If `rank` is not an integer or an array of integers.

    Examples:
        >>> from jaxops import collectives
        >>> ring = collectives.plan("all_reduce", devices_per_task=[4])
        >>> print(collectives.peers(ring, 0).receive_from)
        [3]
    """
    rank = jnp.asarray(rank)
    if not jnp.issubdtype(rank.dtype, jnp.integer):
        raise TypeError(f"jaxops.collectives.peers: expected an integer rank, got {rank.dtype}")
    subdivisions = details.subdiv_permutations
    table = peers_op(
        rank.astype(jnp.int32),
        members=[member for members in subdivisions for member in members],
        sizes=[len(members) for members in subdivisions],
        roots=details.root_positions,
    )
    return Peers(table[..., 0], table[..., 1], table[..., 2:])


@peers_op.register_abstract_eval
def _infer_result_type(
    rank: ShapedArray, *, members: Sequence[int], sizes: Sequence[int], roots: Sequence[int]
) -> jax.ShapeDtypeStruct:
    return jax.ShapeDtypeStruct((*rank.shape, len(sizes), _FIELD_COUNT), jnp.int32)


def _look_up_peers(
    rank: jax.Array, *, members: Sequence[int], sizes: Sequence[int], roots: Sequence[int]
) -> jax.Array:
    table = np.full((1 + max(members), len(sizes), _FIELD_COUNT), -1, np.int32)
    for index, ranks in enumerate(np.split(members, np.cumsum(sizes)[:-1])):
        table[ranks, index] = backends.cpu.peers_of_members(ranks.tolist(), roots[index])
    return jnp.asarray(table).at[rank].get(mode="fill", fill_value=-1, wrap_negative_indices=False)


peers_op.register_batching(make_batching_rule(peers_op, {"rank": 0}))
peers_op.register_kernel("Reference", _look_up_peers)
peers_op.register_handler("CPU", backends.cpu.HANDLERS["peers"])
