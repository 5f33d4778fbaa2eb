"""Tests that an operator's registrations agree with each other and with its schema."""

import re
from collections.abc import Callable, Collection, Mapping, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxops._src.library.aliasing import iterate_aliased_arrays
from jaxops._src.library.keys import BACKEND_KEYS, DispatchKey, exclude
from jaxops._src.library.operator import Operator
from jaxops._src.library.signature import Arguments, Results


class OpCheckError(AssertionError):
    """An operator failed one or more checks of `opcheck`.

    Args:
        op: The operator that was checked.
        failures: The value of the attribute.

    Attributes:
        failures: The exception of each failed check, by the check's name.

    Examples:
        >>> from jaxops.library import OpCheckError, define, opcheck
        >>> op = define("example::inconsistent(Tensor x) -> Tensor")
        >>> _ = op.register_abstract_eval(lambda x: x)
        >>> op.register_kernel("Reference", jnp.sum)
        >>> try:
        ...     opcheck(op, [jnp.ones(3)])
        ... except OpCheckError as error:
        ...     print(list(error.failures))
        ['abstract_eval']
    """

    def __init__(self, op: Operator, failures: dict[str, Exception]) -> None:
        reports = [f"{name}: {str(error).strip()}" for name, error in failures.items()]
        super().__init__("\n\n".join([f"{op.schema.full_name} failed opcheck", *reports]))
        self.failures = failures


def opcheck(
    op: Operator,
    args: Sequence[Any],
    kwargs: Mapping[str, Any] | None = None,
    *,
    fixed: Collection[str] = (),
    skip: Collection[str] = (),
) -> None:
    """Checks an operator on one example, on the default backend. The example is not changed.

    The checks are `abstract_eval`, `mutation`, `kernels`, `aliasing`, `derivatives` and `batching`.
    Those that need a reference, a JVP or an alias apply only to operators that have one.

    Args:
        op: The operator to check.
        args: The positional arguments of the example.
        kwargs: The keyword arguments of the example.
        fixed: The names of integer or boolean arguments whose elements cannot be reordered, such as
            offsets.
        skip: The names of checks to omit.

    Raises:
        OpCheckError: If any check fails.
        ValueError: If `fixed` or `skip` has an unknown name.

    Examples:
        >>> from jaxops.library import define, opcheck
        >>> sine = define("example::sine(Tensor x) -> Tensor")
        >>> sine.register_kernel("Reference", jnp.sin)
        >>> _ = sine.register_abstract_eval(lambda x: x)
        >>> _ = sine.register_jvp(lambda tangents, result, x: jnp.cos(x) * tangents["x"])
        >>> opcheck(sine, [jnp.arange(3.0)])
    """
    arguments = op.signature.bind(args, kwargs or {})
    for parameter, names, valid_names in (("skip", skip, _CHECKS), ("fixed", fixed, arguments)):
        if not set(names) <= set(valid_names):
            raise ValueError(
                f"opcheck: expected {parameter} to be a subset of {list(valid_names)}, got {names}"
            )
    example = _Example(op, arguments, fixed)
    failures: dict[str, Exception] = {}
    for name, check in _CHECKS.items():
        if name in skip:
            continue
        try:
            check(example)
        except Exception as error:
            failures[name] = error
            if name == "abstract_eval":
                break  # Nothing else can run.
    if failures:
        raise OpCheckError(op, failures) from next(iter(failures.values()))


class _Example:
    def __init__(self, op: Operator, arguments: Arguments, fixed: Collection[str]) -> None:
        self.op = op
        # An object with a layout key has indices that must stay consistent.
        self._fixed_names = {*fixed} | {
            name for name, value in arguments.items() if hasattr(value, "dispatch_keys")
        }
        self._arguments = arguments
        self._rng = np.random.default_rng(0)

    def copy_tensors(self) -> Arguments:
        """Returns a copy of the tensor arguments, which an incorrect kernel may overwrite."""
        return jax.tree.map(jnp.array, self.op.signature.select_tensors(self._arguments))

    def call_operator(self, tensors: Arguments) -> Results:
        signature = self.op.signature
        return signature.pack_results(signature.apply(self.op, self._arguments | tensors))

    def sample_noise(self, array: jax.Array) -> jax.Array:
        values = self._rng.uniform(-1, 1, (2, *array.shape))
        is_complex = jnp.issubdtype(array.dtype, jnp.complexfloating)
        return jnp.asarray(values[0] + 1j * values[1] if is_complex else values[0], array.dtype)

    def perturb_argument(self, name: str, value: Any, shift: int) -> Any:
        """Returns a different value. Integers may be indices, so they are only rotated."""

        def perturb_array(array: jax.Array) -> jax.Array:
            if _is_floating(array):
                return array * (1 + self.sample_noise(array) / 4)
            return array if name in self._fixed_names else jnp.roll(array, shift)

        return jax.tree.map(perturb_array, value)


def _check_abstract_eval(example: _Example) -> None:
    """Lowering compares what a kernel returns with the abstract eval, so lower every kernel."""
    jax.block_until_ready(example.call_operator(example.copy_tensors()))
    _run_reference(example)


def _check_mutation(example: _Example) -> None:
    """Without donation no input may change, since a written one is copied first."""
    tensors = example.copy_tensors()
    jax.block_until_ready(jax.jit(example.call_operator)(tensors))
    for name, original in example.copy_tensors().items():
        if _get_bytes(tensors[name]) != _get_bytes(original):
            raise AssertionError(f"the kernel changed '{name}', which is not declared as written")


def _check_kernels(example: _Example) -> None:
    if (reference := _run_reference(example)) is not None:
        _assert_close(
            example.call_operator(example.copy_tensors()), reference, "the kernel and the reference"
        )


def _check_aliasing(example: _Example) -> None:
    aliases = example.op.signature.aliases
    if not aliases:
        return
    tensors = example.copy_tensors()
    donated = {name: tensors.pop(name) for name in aliases}
    in_place = jax.jit(
        lambda donated, others: example.call_operator(others | donated),
        donate_argnums=0,
        keep_unused=True,
    )
    compiled = in_place.lower(donated, tensors).compile()
    copied_parameters, copied_results = _find_copies(compiled.as_text() or "")
    leaves, structure = jax.tree.flatten(donated)
    addresses = [array.unsafe_buffer_pointer() for array in leaves]
    results = compiled(donated, tensors)
    arrays = jax.tree.leaves(results)
    parameter_indices = jax.tree.unflatten(structure, range(len(leaves)))
    for name, parameter_index, result_index in iterate_aliased_arrays(
        aliases, parameter_indices, results
    ):
        result = arrays[result_index]
        if result.size and result.unsafe_buffer_pointer() != addresses[parameter_index]:
            raise AssertionError(f"the result is not in the donated buffer of '{name}'")
        if result.size and (parameter_index in copied_parameters or result_index in copied_results):
            raise AssertionError(f"'{name}' is copied even when it is donated")


def _find_copies(hlo: str) -> tuple[set[int], set[int]]:
    """Returns the indices of the parameters that are copied, and of the results that are copies."""
    entry = hlo[hlo.find("\nENTRY") :]
    copies = dict(re.findall(r"(%\S+) = \S+ copy\((%[^)]+)\)", entry))
    parameters = re.findall(r"(%\S+) = \S+ parameter\((\d+)\)", entry)
    root = re.findall(r"ROOT (?:.* tuple\((.*?)\)|(%\S+))", entry)[0]
    results = re.findall(r"%[^,]+", "".join(root))
    return (
        {int(index) for name, index in parameters if name in copies.values()},
        {index for index, name in enumerate(results) if name in copies},
    )


def _check_derivatives(example: _Example) -> None:
    if "jvp" not in example.op.primitive.rules:
        return
    leaves, structure = jax.tree.flatten(example.copy_tensors())
    paths = [path for path, _ in jax.tree.leaves_with_path(example.copy_tensors())]
    floating_indices = [i for i, leaf in enumerate(leaves) if _is_floating(leaf)]
    # Perturbing one array identifies an incorrect term. Perturbing all detects a missing sum.
    for group in [[i] for i in floating_indices] + [floating_indices] * (len(floating_indices) > 1):

        def call_with_values(*values: jax.Array, group: list[int] = group) -> list[jax.Array]:
            replacements = dict(zip(group, values, strict=True))
            tensors = jax.tree.unflatten(
                structure, (replacements.get(i, x) for i, x in enumerate(leaves))
            )
            return [x for x in jax.tree.leaves(example.call_operator(tensors)) if _is_floating(x)]

        names = ", ".join(jax.tree_util.keystr(paths[i], simple=True, separator=".") for i in group)
        _check_gradient(example, jax.jit(call_with_values), [leaves[i] for i in group], names)


def _check_gradient(
    example: _Example,
    function: Callable[..., list[jax.Array]],
    primals: list[jax.Array],
    names: str,
) -> None:
    # In proportion to each element, so that a step neither vanishes nor crosses zero.
    scales = [jnp.where(jnp.isfinite(x) & (x != 0), abs(x), 1).astype(x.dtype) for x in primals]
    direction = [example.sample_noise(scale) * scale for scale in scales]
    results, tangents = jax.jvp(function, primals, direction)
    epsilon = _get_epsilon([primals, results])

    def estimate_slopes(step: float) -> list[jax.Array]:
        upper, lower = (
            function(*(x + signed_step * dx for x, dx in zip(primals, direction, strict=True)))
            for signed_step in (step, -step)
        )
        return [(a - b) / (2 * step) for a, b in zip(upper, lower, strict=True)]

    # The first step balances truncation against rounding. Steep functions need smaller ones.
    mismatch = None
    for step in epsilon ** (1 / 3) * np.array([1, 1 / 8, 1 / 64]):
        slopes = estimate_slopes(float(step))
        rounding_error = 4 * epsilon * _get_max_magnitude(results) / step
        if 0 < _get_max_magnitude([slopes, tangents]) < 20 * rounding_error:
            raise mismatch or AssertionError(
                f"rounding error exceeds the slope in {names}: use a wider dtype, or pass "
                "skip=['derivatives']"
            )
        try:
            description = f"the JVP in {names} and finite differences"
            _assert_close(tangents, slopes, description, epsilon ** (1 / 3), rounding_error)
            break
        except AssertionError as error:
            mismatch = mismatch or error
    else:
        raise AssertionError(mismatch)

    cotangents = [example.sample_noise(result) for result in results]
    gradients = jax.vjp(function, *primals)[1](cotangents)
    forward, reverse = (
        _get_inner_product_terms(cotangents, tangents),
        _get_inner_product_terms(gradients, direction),
    )
    scale = np.linalg.norm(forward) + np.linalg.norm(reverse)
    if not abs(forward.sum() - reverse.sum()) <= epsilon**0.5 * scale:
        raise AssertionError(
            f"the gradient in {names} is not the transpose of the JVP: expected the inner product "
            f"{forward.sum():g}, got {reverse.sum():g}"
        )


def _check_batching(example: _Example) -> None:
    tensors = example.copy_tensors()
    names = [name for name, value in tensors.items() if jax.tree.leaves(value)]
    for group in [[name] for name in names] + [names] * (len(names) > 1):
        elements = [
            {name: example.perturb_argument(name, tensors[name], i) for name in group}
            for i in range(3)
        ]
        function = jax.jit(lambda element: example.call_operator(tensors | element))
        expected = _stack_trees([function(element) for element in elements], 0)
        for axis in (0, -1):
            actual = jax.vmap(function, in_axes=axis)(_stack_trees(elements, axis))
            _assert_close(actual, expected, f"vmap over axis {axis} of {group} and a loop")


_CHECKS: dict[str, Callable[[_Example], None]] = {
    "abstract_eval": _check_abstract_eval,
    "mutation": _check_mutation,
    "kernels": _check_kernels,
    "aliasing": _check_aliasing,
    "derivatives": _check_derivatives,
    "batching": _check_batching,
}


def _run_reference(example: _Example) -> Results | None:
    if DispatchKey.Reference not in example.op.registered_keys:
        return None
    with exclude(*BACKEND_KEYS - [DispatchKey.Reference]):
        return example.call_operator(example.copy_tensors())


def _assert_close(
    actual: Any,
    expected: Any,
    description: str,
    relative_tolerance: float | None = None,
    absolute_tolerance: float = 0.0,
) -> None:
    """Compares trees, relative to the largest value of each array."""
    for actual_array, expected_array in zip(
        jax.tree.leaves(actual), jax.tree.leaves(expected), strict=True
    ):
        if actual_array.shape != expected_array.shape:
            raise AssertionError(
                f"{description} differ in shape: {actual_array.shape} and {expected_array.shape}"
            )
        if _is_floating(expected_array):
            limit = (
                relative_tolerance or _get_epsilon(expected_array) ** 0.5
            ) * _get_max_magnitude(expected_array) + absolute_tolerance
            np.testing.assert_allclose(
                _to_full_precision(actual_array),
                _to_full_precision(expected_array),
                0,
                limit,
                err_msg=f"{description} differ",
            )
        else:
            np.testing.assert_array_equal(
                actual_array, expected_array, err_msg=f"{description} differ"
            )


def _is_floating(array: jax.Array) -> bool:
    return bool(jnp.issubdtype(array.dtype, jnp.inexact))


def _to_full_precision(array: jax.Array) -> np.ndarray:
    return np.asarray(array).astype(np.complex128 if jnp.iscomplexobj(array) else np.float64)


def _get_epsilon(tree: Any) -> float:
    return max(float(jnp.finfo(array.dtype).eps) for array in jax.tree.leaves(tree))


def _get_max_magnitude(tree: Any) -> float:
    magnitudes = [np.abs(_to_full_precision(array)) for array in jax.tree.leaves(tree)]
    return max((np.max(x, initial=0, where=np.isfinite(x)) for x in magnitudes), default=0.0)


def _get_inner_product_terms(left: Sequence[jax.Array], right: Sequence[jax.Array]) -> np.ndarray:
    """Returns the terms of the real inner product of cotangents with tangents."""
    terms = [
        (_to_full_precision(a) * _to_full_precision(b)).real.ravel()
        for a, b in zip(left, right, strict=True)
    ]
    return np.concatenate([np.zeros(0), *terms])


def _stack_trees(trees: Sequence[Any], axis: int) -> Any:
    return jax.tree.map(lambda *arrays: jnp.stack(arrays, axis), *trees)


def _get_bytes(tree: Any) -> list[bytes]:
    return [np.asarray(array).tobytes() for array in jax.tree.leaves(tree)]
