"""Plans of rings and trees, and the collectives that run them inside `shard_map`."""

from jaxops._src.collectives.functions import all_gather, all_reduce, broadcast, reduce_scatter
from jaxops._src.collectives.ordering import launch
from jaxops._src.collectives.peers import Peers, peers
from jaxops._src.collectives.plans import CollImplDetails, plan

__all__ = [
    "CollImplDetails",
    "Peers",
    "all_gather",
    "all_reduce",
    "broadcast",
    "launch",
    "peers",
    "plan",
    "reduce_scatter",
]
