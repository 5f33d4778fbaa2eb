"""Runs a plan's rings or trees with `ppermute`. These functions are never differentiated."""

import collections

import jax
import jax.numpy as jnp

from jaxops._src.collectives.peers import peers
from jaxops._src.collectives.plans import AxisName, CollImplDetails
from jaxops._src.ops.common.dtypes import get_accumulation_dtype


class _Rings:
    """The rings of a plan, on one device.

    An array has one chunk for each device, and each ring transfers one segment of every chunk.
    """

    def __init__(self, details: CollImplDetails, axis_name: AxisName) -> None:
        self._axis_name = axis_name
        self._transfers = details.transfers()
        self._ranks = jnp.array(details.subdiv_permutations, jnp.int32)
        self._positions = peers(details, jax.lax.axis_index(axis_name)).position
        self.ring_count, self.device_count = self._ranks.shape

    def split_segments(self, x: jax.Array, start_axis: int) -> jax.Array:
        """Reshapes the axes from `start_axis` on to `(ring_count, segment_size)`."""
        return _split_last_axis(jax.lax.collapse(x[..., None], start_axis), self.ring_count)

    def get_chunk_index(self, hop_count: jax.Array | int) -> tuple[jax.Array, jax.Array]:
        """Returns the (chunk, ring) index for the device `hop_count` earlier in each ring."""
        ring = jnp.arange(self.ring_count, dtype=jnp.int32)
        return self._ranks[ring, (self._positions - hop_count) % self.device_count], ring

    def send_to_next(self, segments: jax.Array) -> jax.Array:
        return jnp.stack(
            [
                jax.lax.ppermute(segment, self._axis_name, pairs)
                for segment, pairs in zip(segments, self._transfers, strict=True)
            ]
        )

    def get_hop_bounds(self) -> tuple[jax.Array, jax.Array]:
        return jnp.int32(1), jnp.int32(self.device_count)


def run_ring_reduce_scatter(
    x: jax.Array, axis_name: AxisName, details: CollImplDetails
) -> jax.Array:
    rings = _Rings(details, axis_name)
    chunks = rings.split_segments(x.astype(get_accumulation_dtype(x.dtype)), 1)
    total = jax.lax.fori_loop(
        *rings.get_hop_bounds(),
        lambda hop, total: rings.send_to_next(total) + chunks[rings.get_chunk_index(hop + 1)],
        chunks[rings.get_chunk_index(1)],
    )
    return total.ravel()[: x[0].size].reshape(x.shape[1:]).astype(x.dtype)


def run_ring_all_gather(x: jax.Array, axis_name: AxisName, details: CollImplDetails) -> jax.Array:
    rings = _Rings(details, axis_name)
    local_chunk = rings.split_segments(x, 0)

    def run_hop(hop: jax.Array, state: tuple[jax.Array, jax.Array]) -> tuple[jax.Array, jax.Array]:
        chunks, segments = state
        segments = rings.send_to_next(segments)
        return chunks.at[rings.get_chunk_index(hop)].set(segments), segments

    # Every chunk is initialized to the local one, and each hop overwrites one of the others.
    chunks = jnp.broadcast_to(local_chunk, (rings.device_count, *local_chunk.shape))
    chunks, _ = jax.lax.fori_loop(*rings.get_hop_bounds(), run_hop, (chunks, local_chunk))
    return jax.lax.collapse(chunks, 1)[:, : x.size].reshape(rings.device_count, *x.shape)


def run_ring_all_reduce(x: jax.Array, axis_name: AxisName, details: CollImplDetails) -> jax.Array:
    """Each chunk is summed on one device, so all devices get the same bits."""
    chunks = _split_last_axis(x.ravel(), details.device_count)
    total = run_ring_reduce_scatter(chunks, axis_name, details)
    return run_ring_all_gather(total, axis_name, details).ravel()[: x.size].reshape(x.shape)


def run_tree_broadcast(x: jax.Array, axis_name: AxisName, details: CollImplDetails) -> jax.Array:
    rank = jax.lax.axis_index(axis_name)
    for pairs in _group_into_rounds(details):
        is_receiver = jnp.any(rank == jnp.array([receiver for _, receiver in pairs], rank.dtype))
        x = jnp.where(is_receiver, jax.lax.ppermute(x, axis_name, pairs), x)
    return x


def _split_last_axis(x: jax.Array, part_count: int) -> jax.Array:
    """Pads the last axis with zeros, and reshapes it to `(part_count, part_size)`."""
    *batch_shape, size = x.shape
    padded = jnp.pad(x, [(0, 0)] * len(batch_shape) + [(0, -size % part_count)])
    return padded.reshape(*batch_shape, part_count, padded.shape[-1] // part_count)


def _group_into_rounds(details: CollImplDetails) -> list[list[tuple[int, int]]]:
    """Groups a broadcast's transfers: a device sends once a round, after it has received."""
    receivers = collections.defaultdict[int, collections.deque[int]](collections.deque)
    for pairs in details.transfers():
        for sender, receiver in pairs:
            receivers[sender].append(receiver)
    rounds = []
    senders = [details.source_rank or 0]
    while ready := [(rank, receivers[rank].popleft()) for rank in senders if receivers[rank]]:
        rounds.append(ready)
        senders += [receiver for _, receiver in ready]
    return rounds
