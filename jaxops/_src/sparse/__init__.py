"""Sparse matrices, and the functions that users call on them."""
