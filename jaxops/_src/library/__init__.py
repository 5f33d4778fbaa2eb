"""Schemas, aliases, dispatch and the JAX primitive of an operator."""
