"""Computes the dispatch keys of a call from its arguments."""

from collections.abc import Sequence

import jax

from jaxops._src.library.invalidation import UsageTracker
from jaxops._src.library.keys import (
    BACKEND_KEYS,
    DispatchKey,
    DispatchKeySet,
    KeyLike,
    get_all_keys,
    get_dispatch_key,
    local_keys,
)
from jaxops._src.library.schema import Schema

_NO_KEYS = DispatchKeySet()
_SHARDED_KEYS = DispatchKeySet(DispatchKey.Sharded)
_UNREACHABLE_KEYS = {None: _NO_KEYS} | {
    backend: BACKEND_KEYS - [backend, DispatchKey.Reference] for backend in BACKEND_KEYS
}


def get_argument_keys(value: object) -> DispatchKeySet:
    """Returns the keys that one argument carries.

    An object declares them in `dispatch_keys`. An array that is sharded over an explicit mesh
    carries `Sharded`.
    """
    if isinstance(value, list | tuple):
        keys = _NO_KEYS
        for item in value:
            if item_keys := get_argument_keys(item):
                keys |= item_keys
        return keys
    if isinstance(value, jax.Array):
        return _SHARDED_KEYS if any(jax.typeof(value).sharding.spec) else _NO_KEYS
    return getattr(value, "dispatch_keys", _NO_KEYS)


class DispatchKeyExtractor:
    """Computes `((argument keys | included) - excluded) & mask` for one operator.

    A mask has every key that the operator does not fall through. The shared mask applies while
    tracing, and each backend's mask applies when lowering for that backend. Create an extractor
    with `make` or `make_uninitialized`, or use an operator's `extractor`.

    Examples:
        >>> from jaxops.library import DispatchKeyExtractor, parse_schema
        >>> extractor = DispatchKeyExtractor.make(parse_schema("f(Tensor x) -> Tensor"))
        >>> extractor.set_operator_has_fallthrough_for_key("CUDA", True)
        >>> print(extractor.get_dispatch_key_set([jnp.ones(2)]))
        {CPU, Reference}
    """

    def __init__(self) -> None:
        self.usage = UsageTracker()
        self._tensor_indices: tuple[int, ...] | None = None
        # The complements of the masks, which stay valid when a layout key is registered.
        self._fallthrough_keys = dict.fromkeys(_UNREACHABLE_KEYS, _NO_KEYS)

    @classmethod
    def make(cls, schema: Schema) -> DispatchKeyExtractor:
        """Creates an extractor for a schema.

        Args:
            schema: The schema whose tensor arguments carry keys.

        Returns:
            An extractor that falls through no key.

        Examples:
            >>> from jaxops.library import DispatchKeyExtractor, parse_schema
            >>> schema = parse_schema("f(int n, Tensor x) -> Tensor")
            >>> extractor = DispatchKeyExtractor.make(schema)
            >>> extractor.dump_state().splitlines()[0]
            'tensor arguments: [1]'
        """
        extractor = cls()
        extractor.register_schema(schema)
        return extractor

    @classmethod
    def make_uninitialized(cls) -> DispatchKeyExtractor:
        """Creates an extractor without a schema.

        Returns:
            An extractor that reads no argument until `register_schema` is called.

        Examples:
            >>> from jaxops.library import DispatchKeyExtractor
            >>> extractor = DispatchKeyExtractor.make_uninitialized()
            >>> extractor.dump_state().splitlines()[0]
            'tensor arguments: no schema'
        """
        return cls()

    def register_schema(self, schema: Schema) -> None:
        """Selects the arguments to read.

        Args:
            schema: The schema whose tensor arguments carry keys.

        Raises:
            ValueError: If a schema is already registered.

        Examples:
            >>> from jaxops.library import DispatchKeyExtractor
            >>> extractor = DispatchKeyExtractor.make_uninitialized()
            >>> from jaxops.library import parse_schema
            >>> schema = parse_schema("f(int n, Tensor x) -> Tensor")
            >>> extractor.register_schema(schema)
            >>> extractor.dump_state().splitlines()[0]
            'tensor arguments: [1]'
        """
        if self._tensor_indices is not None:
            raise ValueError(f"cannot register {schema.full_name}: call deregister_schema first")
        self._tensor_indices = _get_tensor_indices(schema)

    def deregister_schema(self) -> None:
        """Removes the schema, so that no argument is read. The masks are unchanged.

        Examples:
            >>> from jaxops.library import DispatchKeyExtractor, parse_schema
            >>> schema = parse_schema("f(int n, Tensor x) -> Tensor")
            >>> extractor = DispatchKeyExtractor.make(schema)
            >>> extractor.deregister_schema()
            >>> extractor.dump_state().splitlines()[0]
            'tensor arguments: no schema'
        """
        self._tensor_indices = None

    def get_dispatch_key_set(
        self, arguments: Sequence[object], backend: KeyLike | None = None
    ) -> DispatchKeySet:
        """Computes the keys of a call.

        Args:
            arguments: The call's arguments, in the order of the schema.
            backend: The backend whose mask applies, or None for the shared mask.

        Returns:
            The keys, of which the highest selects the kernel.

        Raises:
            ValueError: If `backend` is not a backend key.

        Examples:
            >>> from jaxops.library import DispatchKeyExtractor, parse_schema
            >>> schema = parse_schema("f(int n, Tensor x) -> Tensor")
            >>> extractor = DispatchKeyExtractor.make(schema)
            >>> print(extractor.get_dispatch_key_set([3, jnp.ones(2)], backend="CPU"))
            {CPU, Reference}
        """
        backend = _check_backend(backend)
        tensors = [arguments[i] for i in self._tensor_indices or () if i < len(arguments)]
        included, excluded = local_keys.value
        keys = (get_argument_keys(tensors) | included) - excluded - _UNREACHABLE_KEYS[backend]
        skipped_keys = keys & self._fallthrough_keys[backend]
        # A trace does not depend on which backends have a kernel.
        self.usage.record_use(*(skipped_keys - BACKEND_KEYS if backend is None else skipped_keys))
        return keys - skipped_keys

    def get_mask(self, backend: KeyLike | None = None) -> DispatchKeySet:
        """Computes a mask.

        Args:
            backend: The backend whose mask to compute, or None for the shared mask.

        Returns:
            The keys that calls do not skip.

        Raises:
            ValueError: If `backend` is not a backend key.

        Examples:
            >>> from jaxops.library import DispatchKeyExtractor
            >>> extractor = DispatchKeyExtractor.make_uninitialized()
            >>> "CUDA" in extractor.get_mask(), "CUDA" in extractor.get_mask("CPU")
            (True, False)
        """
        backend = _check_backend(backend)
        return get_all_keys() - _UNREACHABLE_KEYS[backend] - self._fallthrough_keys[backend]

    def set_operator_has_fallthrough_for_key(
        self, key: KeyLike, has_fallthrough: bool, backend: KeyLike | None = None
    ) -> None:
        """Removes a key from the masks, or restores it.

        Args:
            key: The key to change.
            has_fallthrough: Whether calls skip `key`.
            backend: The backend whose mask changes, or None for all masks.

        Raises:
            ValueError: If `backend` is not a backend key, or if it is given and `key` is not one.

        Examples:
            >>> from jaxops.library import DispatchKeyExtractor
            >>> extractor = DispatchKeyExtractor.make_uninitialized()
            >>> extractor.set_operator_has_fallthrough_for_key("CPU", True)
            >>> print(extractor.get_dispatch_key_set([], "CPU"))
            {Reference}
        """
        key, backend = get_dispatch_key(key), _check_backend(backend)
        if backend is not None and key not in BACKEND_KEYS:
            raise ValueError(f"with backend={backend}, expected key in {BACKEND_KEYS}, got {key}")
        for target in list(self._fallthrough_keys) if backend is None else [backend]:
            keys = self._fallthrough_keys[target]
            if (key in keys) != has_fallthrough:
                self._fallthrough_keys[target] = keys | [key] if has_fallthrough else keys - [key]
                self.usage.invalidate_caches(key)

    def dump_state(self) -> str:
        """Describes the extractor, for debugging.

        Returns:
            The indices of the tensor arguments and each mask, on separate lines.

        Examples:
            >>> from jaxops.library import DispatchKeyExtractor, parse_schema
            >>> schema = parse_schema("f(int n, Tensor x) -> Tensor")
            >>> extractor = DispatchKeyExtractor.make(schema)
            >>> extractor.dump_state().splitlines()[0]
            'tensor arguments: [1]'
        """
        indices = self._tensor_indices
        lines = [
            f"tensor arguments: {'no schema' if indices is None else list(indices)}",
            f"shared mask: {self.get_mask()}",
            *(f"{backend} mask: {self.get_mask(backend)}" for backend in BACKEND_KEYS),
        ]
        return "\n".join(lines) + "\n"

    def check_invariants(self, schema: Schema) -> None:
        """Checks that this extractor reads exactly the tensor arguments of a schema.

        Args:
            schema: The expected schema.

        Raises:
            AssertionError: If it reads other arguments.

        Examples:
            >>> from jaxops.library import DispatchKeyExtractor, parse_schema
            >>> schema = parse_schema("f(int n, Tensor x) -> Tensor")
            >>> extractor = DispatchKeyExtractor.make(schema)
            >>> extractor.check_invariants(schema)
        """
        if self._tensor_indices != _get_tensor_indices(schema):
            raise AssertionError(f"the extractor does not match {schema}:\n{self.dump_state()}")


def _get_tensor_indices(schema: Schema) -> tuple[int, ...]:
    return tuple(index for index, argument in enumerate(schema.arguments) if argument.is_tensor)


def _check_backend(backend: KeyLike | None) -> DispatchKey | None:
    if backend is not None and backend not in BACKEND_KEYS:
        raise ValueError(f"expected backend in {BACKEND_KEYS}, got {backend}")
    return None if backend is None else get_dispatch_key(backend)
