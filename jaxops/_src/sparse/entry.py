"""How a user's call enters the operators."""

import dataclasses
import functools
from collections.abc import Callable
from typing import Any

import jax

from jaxops._src import launch_log
from jaxops._src.jax_compat import EAGER_TRACE, find_top_trace, source_info_util


@dataclasses.dataclass(frozen=True)
class _CallSite:
    summary: str
    traceback: Any = dataclasses.field(compare=False)


def is_eager() -> bool:
    """Returns whether no JAX transformation is tracing."""
    return find_top_trace(()) is EAGER_TRACE


def entry_point[Result](
    *static_argnums: int,
) -> Callable[[Callable[..., Result]], Callable[..., Result]]:
    """Makes a function a cached `jit`, which is the fastest way to an eager call.

    An eager call first raises any failed assertion that has not been read. Within a trace the
    function is inlined, and cached for each calling line, so that the launch log names them all.
    """

    def decorate(function: Callable[..., Result]) -> Callable[..., Result]:
        def call_from_site(site: _CallSite, *args: Any) -> Result:
            with source_info_util.user_context(site.traceback):
                return function(*args)

        call_from_site.__name__ = function.__name__
        eager = jax.jit(function, static_argnums=static_argnums)
        shifted_argnums = [0, *(index + 1 for index in static_argnums)]
        traced = jax.jit(call_from_site, static_argnums=shifted_argnums, inline=True)

        @functools.wraps(function)
        def call(*args: Any) -> Result:
            if find_top_trace(()) is not EAGER_TRACE:
                info = source_info_util.current()
                return traced(_CallSite(source_info_util.summarize(info), info.traceback), *args)
            if launch_log.has_unread_assertions():
                launch_log.check()
            return eager(*args)

        return call

    return decorate
