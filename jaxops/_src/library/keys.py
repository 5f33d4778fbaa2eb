"""Dispatch keys, sets of them, and the scopes that include or exclude keys for every call."""

import contextlib
import functools
import operator
from collections.abc import Iterable, Iterator
from typing import ClassVar, NamedTuple

import jax

_keys_by_name: dict[str, DispatchKey] = {}
# The `above` argument of each registration.
_lower_keys_by_layout: dict[str, DispatchKey | None] = {}


class _DispatchKeyType(type):
    """Gives `DispatchKey` the class interface of an enum whose members can be extended."""

    def __getattr__(cls, name: str) -> DispatchKey:
        if name not in _keys_by_name:
            raise AttributeError(f"expected a dispatch key in {get_all_keys()}, got {name!r}")
        return _keys_by_name[name]

    def __getitem__(cls, name: str) -> DispatchKey:
        return _keys_by_name[name]

    def __iter__(cls) -> Iterator[DispatchKey]:
        return iter(sorted(_keys_by_name.values()))


@functools.total_ordering
class DispatchKey(metaclass=_DispatchKeyType):
    """Identifies one of an operator's kernels. The highest key of a call runs first.

    Each key is a class attribute. The backend keys `Reference`, `CPU` and `CUDA` are resolved when
    a call is lowered. `Sharded` and the keys from `register_layout_key` are resolved when it is
    traced. Wherever a key is expected, its name is accepted too.

    Attributes:
        name: The name of the key.

    Examples:
        >>> from jaxops.library import DispatchKey
        >>> DispatchKey.Sharded > DispatchKey.CPU
        True
        >>> DispatchKey.CPU.name
        'CPU'
    """

    __slots__ = ("_priority", "name")

    Reference: ClassVar[DispatchKey]
    CPU: ClassVar[DispatchKey]
    CUDA: ClassVar[DispatchKey]
    Sharded: ClassVar[DispatchKey]

    name: str
    _priority: int

    def __lt__(self, other: DispatchKey) -> bool:
        if not isinstance(other, DispatchKey):
            return NotImplemented
        return self._priority < other._priority

    def __reduce__(self) -> tuple[object, ...]:
        return get_dispatch_key, (self.name,)

    def __str__(self) -> str:
        return self.name

    def __repr__(self) -> str:
        return f"DispatchKey.{self.name}"


type KeyLike = DispatchKey | str


def get_dispatch_key(key: KeyLike) -> DispatchKey:
    """Returns `key` itself, or the key of that name."""
    if isinstance(key, DispatchKey):
        return key
    if key not in _keys_by_name:
        raise ValueError(f"{key!r} is not a dispatch key: expected one of {get_all_keys()}")
    return _keys_by_name[key]


def get_all_keys() -> DispatchKeySet:
    return DispatchKeySet(*DispatchKey)


def register_layout_key(name: str, *, above: KeyLike | None = None) -> DispatchKey:
    """Adds a dispatch key for a type of tensor argument that is not a JAX array.

    An object carries the key by listing it in a `dispatch_keys` attribute, a `DispatchKeySet`. The
    key applies to all operators, including those that are already defined: a call that carries it
    runs the operator's kernel for it, or raises `MissingKernelError`. If the key ranks above
    `Sharded` and the call carries both, a missing kernel defaults to the one for `Sharded`.

    Args:
        name: The name of the key, an identifier that starts with an uppercase letter.
        above: The key that the new key ranks directly above: `Sharded` or a layout key. By default
            the new key ranks directly below `Sharded`, and so above all backends.

    Returns:
        The key, which is also `getattr(DispatchKey, name)`. Repeating a registration returns the
        existing key.

    Raises:
        ValueError: If `name` is invalid or built in, if `above` is a backend or unknown, or if
            `name` is already registered with a different `above`.

    Examples:
        >>> from jaxops.library import DispatchKey, register_layout_key
        >>> key = register_layout_key("Diagonal")
        >>> DispatchKey.CUDA < key < DispatchKey.Sharded
        True
    """
    if not (isinstance(name, str) and name.isidentifier() and name[0].isupper()):
        raise ValueError(f"expected name to be a capitalized identifier, got {name!r}")
    lower_key = None if above is None else get_dispatch_key(above)
    if lower_key is not None and lower_key in BACKEND_KEYS:
        raise ValueError(f"expected above to be Sharded or a layout key, got {lower_key}")
    if name in _lower_keys_by_layout:
        if (expected := _lower_keys_by_layout[name]) is not lower_key:
            raise ValueError(
                f"{name} is already registered: expected above={expected}, got {lower_key}"
            )
        return _keys_by_name[name]
    if name in _keys_by_name:
        raise ValueError(f"expected name to differ from the built-in keys, got {name!r}")
    _lower_keys_by_layout[name] = lower_key
    priority = DispatchKey.Sharded._priority if lower_key is None else lower_key._priority + 1
    return _insert_key(name, priority)


def _insert_key(name: str, priority: int) -> DispatchKey:
    key = DispatchKey()
    key.name = name
    keys = list(DispatchKey)
    keys.insert(priority, key)
    for index, item in enumerate(keys):
        item._priority = index
    _keys_by_name[name] = key
    return key


class DispatchKeySet:
    """An immutable set of dispatch keys that iterates from the highest to the lowest.

    It supports `|`, `&` and `-` with any iterable of keys, and `in`, `len` and `==`.

    Args:
        *keys: The keys, or their names.

    Raises:
        ValueError: If a name is not that of a key.

    Examples:
        >>> from jaxops.library import DispatchKeySet
        >>> keys = DispatchKeySet("CPU", "Reference") | ["Sharded"]
        >>> print(keys, keys.highest, keys.below("CPU"))
        {Sharded, CPU, Reference} Sharded {Reference}
    """

    __slots__ = ("_keys",)

    def __init__(self, *keys: KeyLike) -> None:
        self._keys = frozenset(map(get_dispatch_key, keys))

    @property
    def highest(self) -> DispatchKey | None:
        """The key with the highest priority, or None if the set is empty."""
        return max(self._keys, key=_get_priority, default=None)

    def below(self, key: KeyLike) -> DispatchKeySet:
        """Selects the keys with a lower priority.

        Args:
            key: The exclusive upper bound, or its name.

        Returns:
            The keys of this set that rank below `key`.

        Raises:
            ValueError: If `key` is not a dispatch key.

        Examples:
            >>> from jaxops.library import DispatchKeySet
            >>> print(DispatchKeySet("Sharded", "CPU").below("Sharded"))
            {CPU}
        """
        limit = get_dispatch_key(key)
        return DispatchKeySet(*(member for member in self._keys if member < limit))

    def __or__(self, other: Iterable[KeyLike]) -> DispatchKeySet:
        return DispatchKeySet(*self._keys | _to_frozenset(other))

    def __and__(self, other: Iterable[KeyLike]) -> DispatchKeySet:
        return DispatchKeySet(*self._keys & _to_frozenset(other))

    def __sub__(self, other: Iterable[KeyLike]) -> DispatchKeySet:
        return DispatchKeySet(*self._keys - _to_frozenset(other))

    def __contains__(self, key: KeyLike) -> bool:
        return get_dispatch_key(key) in self._keys

    def __iter__(self) -> Iterator[DispatchKey]:
        return iter(sorted(self._keys, key=_get_priority, reverse=True))

    def __len__(self) -> int:
        return len(self._keys)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, DispatchKeySet) and self._keys == other._keys

    def __hash__(self) -> int:
        return hash(self._keys)

    def __str__(self) -> str:
        return f"{{{', '.join(key.name for key in self)}}}"

    def __repr__(self) -> str:
        return f"DispatchKeySet({', '.join(repr(key.name) for key in self)})"


def _to_frozenset(keys: Iterable[KeyLike]) -> frozenset[DispatchKey]:
    return (keys if isinstance(keys, DispatchKeySet) else DispatchKeySet(*keys))._keys


_get_priority = operator.attrgetter("_priority")

for _name in ("Reference", "CPU", "CUDA", "Sharded"):
    _insert_key(_name, len(_keys_by_name))

BACKEND_KEYS = DispatchKeySet("CUDA", "CPU", "Reference")

# Every other platform has only the reference.
BACKEND_OF_PLATFORM = {"cpu": DispatchKey.CPU, "cuda": DispatchKey.CUDA}


class LocalKeys(NamedTuple):
    """The keys that the current thread includes in every call, and those that it excludes."""

    # The platform is unknown while tracing, so every call carries all backends until lowering.
    included: DispatchKeySet = BACKEND_KEYS
    excluded: DispatchKeySet = DispatchKeySet()

    def __str__(self) -> str:
        changes = {"include": self.included - BACKEND_KEYS, "exclude": self.excluded}
        return " ".join(f"{name}{keys}" for name, keys in changes.items() if keys) or "default"


# A user context is thread-local and part of the cache key of every jitted function.
local_keys = jax.make_user_context(LocalKeys())


@contextlib.contextmanager
def include(*keys: KeyLike) -> Iterator[None]:
    """Dispatches every call in the block, on this thread, as if an argument carried `keys`.

    Args:
        *keys: The keys to add, or their names.

    Returns:
        A context manager. Its scope is part of the cache key of every jitted function.

    Raises:
        ValueError: If a name is not that of a key.

    Examples:
        >>> from jaxops.library import define, include
        >>> op = define("example::negate(Tensor x) -> Tensor")
        >>> op.register_kernel("Sharded", jnp.negative)
        >>> with include("Sharded"):
        ...     print(op(jnp.ones(2)))
        [-1. -1.]
    """
    current = local_keys.value
    with local_keys(current._replace(included=current.included | keys)):
        yield


@contextlib.contextmanager
def exclude(*keys: KeyLike) -> Iterator[None]:
    """Skips the kernels for `keys` in the block, on this thread. It overrides `include`.

    Args:
        *keys: The keys to skip, or their names.

    Returns:
        A context manager. Its scope is part of the cache key of every jitted function, so it also
        applies to functions that are already compiled.

    Raises:
        ValueError: If a name is not that of a key.

    Examples:
        >>> from jaxops.library import define, exclude
        >>> op = define("example::exp(Tensor x) -> Tensor")
        >>> _ = op.register_abstract_eval(lambda x: x)
        >>> op.register_kernel("Reference", jnp.exp)
        >>> op.register_kernel("CPU", jnp.exp2)
        >>> with exclude("CPU"):
        ...     print(f"{op(1.0):.3f}")
        2.718
    """
    current = local_keys.value
    with local_keys(current._replace(excluded=current.excluded | keys)):
        yield
