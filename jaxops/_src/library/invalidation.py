"""Decides whether a registration makes a cached trace or executable stale."""

from collections.abc import Hashable

import jax


class UsageTracker:
    """Records which of an operator's rules and dispatch keys JAX's caches may depend on.

    JAX cannot evict only the functions that call one primitive. So a change to a recorded item
    clears all of its caches, and any other change clears none.
    """

    def __init__(self) -> None:
        self._used_items: set[Hashable] = set()

    def record_use(self, *items: Hashable) -> None:
        self._used_items.update(items)

    def invalidate_caches(self, item: Hashable) -> None:
        """Clears JAX's caches if a trace or a lowering has used `item` since they were cleared."""
        if item in self._used_items:
            self._used_items.clear()
            jax.clear_caches()
