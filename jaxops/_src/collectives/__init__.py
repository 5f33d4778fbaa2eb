"""Collective plans, and the collectives that run them."""
