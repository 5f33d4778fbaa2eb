"""Kernel assertions and the launch log."""

from jaxops._src.launch_log import Assertion, DeviceAssertionError, Launch, check, snapshot

__all__ = ["Assertion", "DeviceAssertionError", "Launch", "check", "snapshot"]
