"""Kernel assertions and the launch log.

On a GPU or on one shard of a computation, a kernel that finds an invalid index cannot raise. It
fills its result with NaN and records an assertion, which this module reports as an error.
"""

import atexit
import contextlib
import dataclasses
import hashlib
import itertools
import sys
from pathlib import Path
from typing import Any

import jax
import numpy as np

from jaxops._src.backends import MODULES, cpu, cuda
from jaxops._src.jax_compat import eval_context, get_platform_clients, source_info_util

# Attributes a call to the line that called jaxops, both here and in JAX's profiles.
source_info_util.register_exclusion(str(Path(__file__).parent))


@dataclasses.dataclass(frozen=True)
class Launch:
    """One call of a handler. A command buffer is logged when it is captured, not when it replays.

    Attributes:
        backend: `"CPU"` or `"CUDA"`.
        kernel: The name of the handler.
        device: The ordinal of the device.
        stream: The address of the CUDA stream, or 0 on CPU.
        generation: The index of the launch among all launches of its backend.
        signature: The operator and the types of its operands.
        call_sites: Each line of Python that traced a call with this signature.

    Examples:
        >>> _ = (jaxops.CSR.from_dense(jnp.eye(2)) @ jnp.ones(2)).block_until_ready()
        >>> _, launches = jaxops.debug.snapshot()
        >>> launches[-1].kernel
        'spmm'
    """

    backend: str
    kernel: str
    device: int
    stream: int
    generation: int
    signature: str
    call_sites: tuple[str, ...]


@dataclasses.dataclass(frozen=True)
class Assertion:
    """A check that failed in a kernel.

    Attributes:
        condition: The expression that was false.
        message: A description of the failure.
        value: The invalid value.
        bounds: The half-open range of valid values.
        file: The source file of the check.
        function: The function that contains the check.
        line: The line of the check in `file`.
        block: The index of the CUDA block, or on CPU of the batch element.
        thread: The index of the CUDA thread, or 0 on CPU.
        launch: The launch in which the check failed.

    Examples:
        >>> @jax.jit
        ... @jax.shard_map(mesh=jax.make_mesh((1,), ("x",)), in_specs=jax.P(), out_specs=jax.P())
        ... def multiply(col):
        ...     return jaxops.COO([1.0], [0], col, (2, 2)) @ jnp.ones(2)
        >>> print(multiply(jnp.array([7])))
        [nan nan]
        >>> try:
        ...     jaxops.debug.check()
        ... except jaxops.debug.DeviceAssertionError as error:
        ...     print(error.assertions[0].value, error.assertions[0].bounds)
        7 (0, 2)
    """

    condition: str
    message: str
    value: int
    bounds: tuple[int, int]
    file: str
    function: str
    line: int
    block: int
    thread: int
    launch: Launch

    def __str__(self) -> str:
        launch = self.launch
        lines = [
            self.message,
            f"`{self.condition}` failed in {self.function} at {self.file}:{self.line}, "
            f"block {self.block}, thread {self.thread}",
            f"launch {launch.generation} on {launch.backend} device {launch.device}, "
            f"stream {launch.stream:#x}: {launch.signature}",
            *(f"traced at {site}" for site in launch.call_sites),
        ]
        return "\n  ".join(lines)


class DeviceAssertionError(RuntimeError):
    """One or more checks failed in kernels that could not raise an error themselves.

    Attributes:
        assertions: The failed checks, oldest first.
        launches: The launch log, oldest first for each backend.

    Examples:
        >>> try:
        ...     jaxops.debug.check()
        ... except jaxops.debug.DeviceAssertionError as error:
        ...     print(error.assertions[0].launch.call_sites)
    """

    def __init__(self, assertions: list[Assertion], launches: list[Launch]) -> None:
        super().__init__(assertions, launches)
        self.assertions = assertions
        self.launches = launches

    def __str__(self) -> str:
        summary = "a jaxops kernel found an invalid index, and poisoned its results"
        return "\n".join([summary, *map(str, self.assertions)])


def snapshot() -> tuple[list[Assertion], list[Launch]]:
    """Reads the log without waiting for pending work or clearing it.

    The assertions are marked as read, so only `check` raises them afterwards.

    Returns:
        The assertions that have failed so far and the latest launches, each oldest first.

    Examples:
        >>> assertions, launches = jaxops.debug.snapshot()
        >>> assertions
        []
    """
    return _read_assertions(clear=False), _read_launches()


def check() -> None:
    """Waits for pending work on this process's devices, then raises and clears failed assertions.

    Raises:
        DeviceAssertionError: If an assertion has failed since the last call. The devices remain
            usable.

    Examples:
        >>> y = jaxops.CSR.from_dense(jnp.eye(2)) @ jnp.ones(2)
        >>> jaxops.debug.check()
    """
    _wait_for_devices()
    if assertions := _read_assertions(clear=True):
        raise DeviceAssertionError(assertions, _read_launches())


def has_unread_assertions() -> bool:
    """Every eager call runs this, so it must stay fast."""
    return bool(cpu.has_unread_assertions() or (cuda and cuda.has_unread_assertions()))


@dataclasses.dataclass
class _Site:
    signature: str
    lines: dict[str, None] = dataclasses.field(default_factory=dict)
    """An ordered set."""


_sites_by_id: dict[int, _Site] = {}


def register_site(signature: str) -> int:
    """Records the user's current line, and returns the ID by which launches refer to it.

    The ID depends only on `signature`, since a line in the HLO would defeat the compilation cache.
    """
    site_id = int.from_bytes(hashlib.blake2b(signature.encode(), digest_size=7).digest())
    line = source_info_util.summarize(source_info_util.current())
    _sites_by_id.setdefault(site_id, _Site(signature)).lines[line or "an unknown line"] = None
    return site_id


def _make_launch(backend: str, *, site: int, **fields: Any) -> Launch:
    # An exported program runs in a process that never traced it.
    entry = _sites_by_id.get(site) or _Site(fields["kernel"])
    return Launch(backend, **fields, signature=entry.signature, call_sites=tuple(entry.lines))


def _read_launches() -> list[Launch]:
    return [
        _make_launch(backend, **fields)
        for backend, module in MODULES.items()
        for fields in module.launches()
    ]


def _read_assertions(*, clear: bool) -> list[Assertion]:
    return [
        Assertion(**fields | {"launch": _make_launch(backend, **fields["launch"])})
        for backend, module in MODULES.items()
        for fields in module.assertions(clear)
    ]


def _wait_for_devices() -> None:
    if not _sites_by_id and not any(module.launches() for module in MODULES.values()):
        return  # Nothing can be pending, and listing the devices would initialize the backends.
    # Work whose result was deleted has no array to wait for, so enqueue a marker after it. The CPU
    # has one queue for each device, and another for programs that span several.
    targets: list[Any] = []
    platforms = {None, *({"cpu"} & get_platform_clients().keys())}
    for devices in {tuple(jax.local_devices(backend=platform)) for platform in platforms}:
        targets += [*devices, jax.NamedSharding(jax.sharding.Mesh(devices, "all"), jax.P())]
    with eval_context(), jax.set_mesh(None):
        markers = [-jax.device_put(np.int32(0), target) for target in targets]
    for array in itertools.chain(*map(jax.live_arrays, platforms), markers):
        # An array's error is raised where it is used, and another thread may have donated it.
        with contextlib.suppress(RuntimeError):
            array.block_until_ready()


@atexit.register
def _report_unread_assertions() -> None:
    _wait_for_devices()
    if has_unread_assertions():
        print(f"DeviceAssertionError: {DeviceAssertionError(*snapshot())}", file=sys.stderr)
