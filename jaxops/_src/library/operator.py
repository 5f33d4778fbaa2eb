"""Operators: a schema, kernels by dispatch key, and rules for JAX's transformations."""

import contextlib
import contextvars
import functools
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import jax

from jaxops._src.jax_compat import get_default_platform_names
from jaxops._src.library.extractor import DispatchKeyExtractor
from jaxops._src.library.handler import Adapter, Handler, Scratch
from jaxops._src.library.keys import (
    BACKEND_KEYS,
    BACKEND_OF_PLATFORM,
    DispatchKey,
    DispatchKeySet,
    KeyLike,
    get_dispatch_key,
)
from jaxops._src.library.parser import parse_schema
from jaxops._src.library.partitioning import CoreNdims
from jaxops._src.library.primitive import KernelScope, OperatorPrimitive, Rule
from jaxops._src.library.schema import Schema
from jaxops._src.library.signature import Arguments, Results, Signature

type Kernel = Callable[..., Any]

# Skipping one of these only affects speed. Skipping a layout key would pass an object that is not
# an array to an array kernel.
_OPTIONAL_KEYS = DispatchKeySet(DispatchKey.Sharded, DispatchKey.CUDA, DispatchKey.CPU)


class MissingKernelError(NotImplementedError):
    """An operator has no kernel for the highest dispatch key of a call.

    Examples:
        >>> from jaxops.library import MissingKernelError, define
        >>> op = define("example::no_kernel(Tensor x) -> Tensor")
        >>> try:
        ...     op.explain(jnp.ones(2))
        ... except MissingKernelError as error:
        ...     print(str(error).split(" for ")[0])
        example::no_kernel has no kernel
    """


class _DispatchState(NamedTuple):
    """The remaining keys of a call."""

    keys: DispatchKeySet
    backend: DispatchKey | None = None
    """None while tracing, when any backend key binds the primitive."""
    log: list[str] | None = None


def define(schema: str | Schema) -> Operator:
    """Creates an operator, which can be called once it has an abstract eval and a kernel.

    Args:
        schema: A schema, or its text.

    Returns:
        The operator, without kernels or rules.

    Raises:
        SchemaError: If the text is not a schema.
        ValueError: If the schema has `...`, returns anything but tensors, or has an alias
            annotation that XLA cannot implement.

    Examples:
        >>> from jaxops.library import define
        >>> scale = define("example::scale(Tensor x, *, float factor=2) -> Tensor")
        >>> _ = scale.register_abstract_eval(lambda x, factor: x)
        >>> scale.register_kernel("Reference", lambda x, factor: factor * x)
        >>> print(scale(jnp.ones(2), factor=3))
        [3. 3.]
    """
    return Operator(parse_schema(schema) if isinstance(schema, str) else schema)


def get_default_backend_key() -> DispatchKey:
    """Returns the backend key of JAX's default platform."""
    names = (name for name in get_default_platform_names() if name in BACKEND_OF_PLATFORM)
    return next((BACKEND_OF_PLATFORM[name] for name in names), DispatchKey.Reference)


class Operator:
    """A function with a schema that supports JAX's transformations. `define` creates one.

    Kernels and rules take the schema's arguments, after any of their own. The methods that register
    a rule return it, so they can be used as decorators.

    A registration leaves JAX's caches intact, unless a trace has already used the rule or kernel
    that it supersedes. It then calls `jax.clear_caches`, so that no function keeps the old one.

    Attributes:
        schema: The operator's schema.
        extractor: Computes the dispatch keys of the operator's calls.

    Examples:
        >>> from jaxops.library import define
        >>> double = define("example::double(Tensor x) -> Tensor")
        >>> double.register_kernel("Reference", lambda x: 2 * x)
        >>> @double.register_abstract_eval
        ... def infer_result_type(x):
        ...     return x
        >>> @double.register_jvp
        ... def compute_jvp(tangents, result, x):
        ...     return double(tangents["x"])
        >>> @double.register_transpose
        ... def transpose(cotangent, linear_names, x):
        ...     return {"x": double(cotangent)}
        >>> @double.register_batching
        ... def batch(axes, x):
        ...     return double(x), axes["x"]
        >>> print(jax.vmap(jax.grad(double))(jnp.ones(3)))
        [2. 2. 2.]
    """

    def __init__(self, schema: Schema) -> None:
        self.schema = schema
        self.signature = Signature(schema)
        self.extractor = DispatchKeyExtractor.make(schema)
        for key in _OPTIONAL_KEYS:
            self.extractor.set_operator_has_fallthrough_for_key(key, True)
        self._usage = self.extractor.usage
        self.primitive = OperatorPrimitive(self.signature, self._usage, self._select_backend_kernel)
        self._kernels: dict[DispatchKey, Kernel] = {}
        self._next_state = contextvars.ContextVar[_DispatchState](schema.full_name)

    @property
    def registered_keys(self) -> DispatchKeySet:
        """The keys that have a kernel."""
        return DispatchKeySet(*self._kernels)

    def register_kernel(self, key: KeyLike, kernel: Kernel) -> None:
        """Sets the kernel for the calls whose highest key is `key`.

        A backend's kernel is traced when the primitive is lowered, so it is never differentiated or
        batched. Any other kernel runs at the call, and usually ends with `redispatch`.

        Args:
            key: A dispatch key, or its name.
            kernel: A traceable function of the schema's arguments.

        Raises:
            ValueError: If `key` is not a dispatch key.

        Examples:
            >>> from jaxops.library import define
            >>> op = define("example::exp(Tensor x) -> Tensor")
            >>> _ = op.register_abstract_eval(lambda x: x)
            >>> op.register_kernel("Reference", jnp.exp)
            >>> print(op(0.0))
            1.0
        """
        key = get_dispatch_key(key)
        if self._kernels.get(key) is not kernel:
            self._kernels[key] = kernel
            self._usage.invalidate_caches(key)
        self.extractor.set_operator_has_fallthrough_for_key(key, False)

    def kernel_for(self, key: KeyLike) -> Kernel:
        """Looks up a kernel, for example so that its replacement can delegate to it.

        Args:
            key: A dispatch key, or its name.

        Returns:
            The kernel that is registered for `key`.

        Raises:
            KeyError: If there is none.

        Examples:
            >>> from jaxops.library import define
            >>> op = define("example::exp(Tensor x) -> Tensor")
            >>> op.register_kernel("Reference", jnp.exp)
            >>> op.kernel_for("Reference") is jnp.exp
            True
        """
        return self._kernels[get_dispatch_key(key)]

    def register_handler(
        self,
        key: KeyLike,
        capsule: object,
        adapter: Adapter | None = None,
        *,
        scratch: Scratch | None = None,
    ) -> None:
        """Makes an XLA FFI handler the kernel of a backend.

        The handler receives the tensors as buffers, in order, with lists flattened and None as an
        empty buffer. It receives the other arguments as attributes. A written argument and its
        result are the same buffer.

        Args:
            key: `"CPU"` or `"CUDA"`.
            capsule: The handler, or a dict of handlers by stage, as for
                `jax.ffi.register_ffi_target`.
            adapter: For another calling convention, `adapter(call_handler, *arguments)` returns
                `call_handler(*buffers, **attributes)`.
            scratch: `scratch(result_types, *buffers)` returns the size in bytes of an additional
                result, which the handler can use as temporary memory.

        Raises:
            ValueError: If `key` is neither `"CPU"` nor `"CUDA"`.

        Examples:
            >>> import ctypes
            >>> from jaxops.library import define
            >>> op = define("example::copy(Tensor x) -> Tensor")
            >>> handler = ctypes.CDLL("./copy.so").copy  # doctest: +SKIP
            >>> op.register_handler("CPU", jax.ffi.pycapsule(handler))  # doctest: +SKIP
        """
        key = get_dispatch_key(key)
        self.register_kernel(key, Handler(self.primitive, key, capsule, adapter, scratch))

    def register_core_ndims(self, core_ndims: CoreNdims) -> None:
        """Declares that the handlers broadcast batch dimensions, so that XLA can partition them.

        Each result must start with the broadcast batch shape of the arguments. On an automatic
        mesh, a handler without `scratch` or written arguments then runs on each shard of the first
        batch dimension. Its adapter receives every tensor with one more leading dimension, and must
        preserve it.

        Args:
            core_ndims: For each tensor argument, the number of trailing dimensions that are not
                batch dimensions. A tensor that is always None can be omitted.

        Raises:
            ValueError: If a name is not that of a tensor argument.

        Examples:
            >>> from jaxops.library import define
            >>> op = define("example::matvec(Tensor a, Tensor x) -> Tensor")
            >>> op.register_core_ndims({"a": 2, "x": 1})
        """
        tensor_names = [item.name for item in self.signature.tensors]
        if not core_ndims.keys() <= set(tensor_names):
            raise ValueError(
                f"{self.schema.full_name}: expected the keys of core_ndims to be in "
                f"{tensor_names}, got {list(core_ndims)}"
            )
        self.primitive.set_core_ndims(core_ndims)

    def register_abstract_eval[F: Rule](self, rule: F) -> F:
        """Sets the rule that validates the arguments and computes the types of the results.

        Args:
            rule: `rule(*arguments)` returns an object with `shape` and `dtype` for each result. It
                receives such objects in place of tensors, and raises for invalid arguments.

        Returns:
            `rule`.

        Examples:
            >>> from jaxops.library import define
            >>> op = define("example::sum(Tensor x) -> Tensor")
            >>> _ = op.register_abstract_eval(lambda x: jax.ShapeDtypeStruct((), x.dtype))
            >>> jax.eval_shape(op, jnp.ones(3)).shape
            ()
        """
        self.primitive.set_rule("abstract_eval", rule)
        return rule

    def register_jvp[F: Rule](self, rule: F, *, forward: Rule | None = None) -> F:
        """Sets the rule for forward-mode differentiation.

        Args:
            rule: `rule(tangents, result, *arguments)` returns the tangents of the results, with
                None for zero. `tangents` maps the name of each perturbed argument to its tangent.
            forward: `forward(*arguments)` returns `(result, residuals)`. Under differentiation it
                replaces the operator, and `rule` receives `residuals` instead of `result`.

        Returns:
            `rule`.

        Examples:
            >>> from jaxops.library import define
            >>> op = define("example::exp(Tensor x) -> Tensor")
            >>> _ = op.register_abstract_eval(lambda x: x)
            >>> op.register_kernel("Reference", jnp.exp)
            >>> _ = op.register_jvp(lambda tangents, result, x: result * tangents["x"])
            >>> print(jax.grad(op)(0.0))
            1.0
        """
        self.primitive.set_rule("forward", forward)
        self.primitive.set_rule("jvp", rule)
        return rule

    def register_transpose[F: Rule](self, rule: F) -> F:
        """Sets the rule that reverse mode needs if a JVP calls the operator on a tangent.

        Args:
            rule: `rule(cotangent, linear_names, *arguments)` returns a dict with the cotangent of
                each argument in `linear_names`. Those arguments have only a `shape` and a `dtype`.

        Returns:
            `rule`.

        Examples:
            >>> from jaxops.library import define
            >>> op = define("example::flip(Tensor x) -> Tensor")
            >>> _ = op.register_abstract_eval(lambda x: x)
            >>> op.register_kernel("Reference", jnp.flip)
            >>> _ = op.register_transpose(lambda cotangent, linear_names, x: {"x": op(cotangent)})
            >>> print(*jax.linear_transpose(op, jnp.ones(2))(jnp.arange(2.0)))
            [1. 0.]
        """
        self.primitive.set_rule("transpose", rule)
        return rule

    def register_batching[F: Rule](self, rule: F) -> F:
        """Sets the rule for `vmap`, which otherwise loops over the batch.

        Args:
            rule: `rule(axes, *arguments)` returns the batched results and their mapped axis or
                axes, or `NotImplemented` to loop. `axes` maps the name of each tensor to its mapped
                axis or None, and the name of each list to a list of those.

        Returns:
            `rule`.

        Examples:
            >>> from jaxops.library import define
            >>> op = define("example::exp(Tensor x) -> Tensor")
            >>> _ = op.register_abstract_eval(lambda x: x)
            >>> op.register_kernel("Reference", jnp.exp)
            >>> _ = op.register_batching(lambda axes, x: (op(x), axes["x"]))
            >>> print(jax.vmap(op)(jnp.zeros(2)))
            [1. 1.]
        """
        self.primitive.set_rule("batching", rule)
        return rule

    def register_varying_axes[F: Rule](self, rule: F) -> F:
        """Sets the rule that types the results under `shard_map`. Only a collective needs one.

        Without it, all operands and results vary over each axis that any operand varies over.

        Args:
            rule: `rule(*arguments)` returns the manual mesh axes that the results vary over.

        Returns:
            `rule`.

        Examples:
            >>> from jaxops.library import define
            >>> op = define("example::all_reduce(Tensor x) -> Tensor")
            >>> _ = op.register_varying_axes(lambda x: x.manual_axis_type.varying - {"data"})
        """
        self.primitive.set_rule("varying_axes", rule)
        return rule

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        """Runs the kernel for the highest dispatch key of the arguments.

        Args:
            *args: The schema's positional arguments.
            **kwargs: The schema's arguments by name.

        Returns:
            The result, or a tuple if the schema has several.

        Raises:
            TypeError: If the arguments do not match the schema.
            MissingKernelError: If that key has no kernel.

        Examples:
            >>> from jaxops.library import define
            >>> op = define("example::exp(Tensor x) -> Tensor")
            >>> _ = op.register_abstract_eval(lambda x: x)
            >>> op.register_kernel("Reference", jnp.exp)
            >>> print(op(x=0.0))
            1.0
        """
        arguments = self.signature.bind(args, kwargs)
        keys = self.extractor.get_dispatch_key_set(list(arguments.values()))
        with self._select_kernel(_DispatchState(keys), arguments) as kernel:
            return kernel()

    def redispatch(self, /, *args: Any, **kwargs: Any) -> Any:
        """Continues the current call with its next lower key, without recomputing its keys.

        Args:
            *args: The schema's positional arguments, which may differ from the kernel's own.
            **kwargs: The schema's arguments by name.

        Returns:
            The result of the next kernel.

        Raises:
            RuntimeError: If it is not called from one of this operator's kernels.
            MissingKernelError: If the next key has no kernel.

        Examples:
            >>> from jaxops.library import define
            >>> op = define("example::exp(Tensor x) -> Tensor")
            >>> _ = op.register_abstract_eval(lambda x: x)
            >>> op.register_kernel("Reference", jnp.exp)
            >>> op.register_kernel("Sharded", lambda x: op.redispatch(x) + 10)
            >>> from jaxops.library import include
            >>> with include("Sharded"):
            ...     print(op(0.0))
            11.0
        """
        state = self._next_state.get(None)
        if state is None:
            raise RuntimeError(f"{self.schema.full_name}: only its own kernels can redispatch")
        with self._select_kernel(state, self.signature.bind(args, kwargs)) as kernel:
            return kernel()

    def explain(self, /, *args: Any, **kwargs: Any) -> str:
        """Describes how a call is dispatched on the default backend, without running it.

        Args:
            *args: The schema's positional arguments.
            **kwargs: The schema's arguments by name.

        Returns:
            The schema, the call's keys, and each kernel in order, on separate lines.

        Raises:
            MissingKernelError: If a key of the call has no kernel.

        Examples:
            >>> from jaxops.library import define
            >>> op = define("example::exp(Tensor x) -> Tensor")
            >>> op.register_kernel("Reference", jnp.exp)
            >>> print(op.explain(0.0))
            example::exp(Tensor x) -> Tensor
              keys: {Reference}
              Reference: exp
        """
        arguments = self.signature.bind(args, kwargs)
        backend = get_default_backend_key()
        keys = self.extractor.get_dispatch_key_set(list(arguments.values()), backend)
        log = [str(self.schema), f"keys: {keys}"]
        state = _DispatchState(keys, backend, log)

        def dispatch(tensors: Arguments) -> Any:
            with self._select_kernel(state, arguments | tensors) as kernel:
                return kernel()

        jax.eval_shape(dispatch, self.signature.select_tensors(arguments))
        return "\n  ".join(log)

    def get_result_types(self, /, *args: Any, **kwargs: Any) -> Results:
        """Computes the types of the results of a call.

        Args:
            *args: The schema's positional arguments.
            **kwargs: The schema's arguments by name.

        Returns:
            A tuple with a `ShapeDtypeStruct`, or a list of them, for each result.

        Raises:
            NotImplementedError: If the operator has no abstract eval.

        Examples:
            >>> from jaxops.library import define
            >>> op = define("example::exp(Tensor x) -> Tensor")
            >>> _ = op.register_abstract_eval(lambda x: x)
            >>> op.get_result_types(jnp.ones(3))
            (ShapeDtypeStruct(shape=(3,), dtype=float32),)
        """
        return self.primitive.get_result_types(self.signature.bind(args, kwargs))

    def __repr__(self) -> str:
        return f"<Operator {self.schema}>"

    @contextlib.contextmanager
    def _select_kernel(
        self, state: _DispatchState, arguments: Arguments
    ) -> Iterator[Callable[[], Any]]:
        """Yields the kernel for the caller to run, which keeps this frame out of tracebacks."""
        key = state.keys.highest
        # A layout above `Sharded` is a special case of it, so that kernel is its default.
        while key not in self._kernels and key is not None and "Sharded" in state.keys.below(key):
            self._usage.record_use(key)
            key = state.keys.below(key).highest
        if key is not None and key in BACKEND_KEYS and state.backend is None:
            yield functools.partial(self.primitive.bind, arguments)
            return
        if key is None or key not in self._kernels:
            location = "" if state.backend is None else f" on {state.backend}"
            raise MissingKernelError(
                f"{self.schema.full_name} has no kernel for a call with the keys {state.keys}"
                f"{location}. It has kernels for {self.registered_keys}."
            )
        kernel = self._kernels[key]
        self._usage.record_use(key)
        if state.log is not None:
            state.log.append(f"{key}: {getattr(kernel, '__name__', kernel)}")
        with self._next_state.set(state._replace(keys=state.keys.below(key))):
            yield self.signature.make_partial(kernel, arguments)

    def _select_backend_kernel(self, backend: DispatchKey, arguments: Arguments) -> KernelScope:
        keys = self.extractor.get_dispatch_key_set([], backend) & BACKEND_KEYS
        return self._select_kernel(_DispatchState(keys, backend), arguments)
