"""Measures the duration of a call."""

from jaxops._src.bench.timing import median_seconds

__all__ = ["median_seconds"]
