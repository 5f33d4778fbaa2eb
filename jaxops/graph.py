"""Builds and normalizes the adjacency matrix of a graph."""

from jaxops._src.graph.adjacency import add_self_loops, from_edges, normalize

__all__ = ["add_self_loops", "from_edges", "normalize"]
