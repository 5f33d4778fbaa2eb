"""Seeded float32 SciPy matrices with typical sparsity patterns."""

from jaxops._src.bench.generators import power_law_graph, stencil

__all__ = ["power_law_graph", "stencil"]
