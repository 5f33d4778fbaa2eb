"""Checks that each public name is documented, and runs the examples in its docstring."""

import doctest
import importlib
import inspect
import re

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxops

MODULE_NAMES = [
    "jaxops",
    "jaxops.bench.generators",
    "jaxops.bench.timing",
    "jaxops.collectives",
    "jaxops.debug",
    "jaxops.graph",
    "jaxops.library",
]


def find_members(cls):
    """Yields the public methods and properties that `cls` has from a class of jaxops."""
    for name in dir(cls):
        owner = next((base for base in cls.__mro__ if name in vars(base)), object)
        if not name.startswith("_") and owner.__module__.partition(".")[0] == "jaxops":
            member = getattr(cls, name)
            if callable(member) or isinstance(member, property):
                yield name, member


def find_public_objects():
    for module in map(importlib.import_module, MODULE_NAMES):
        for name in module.__all__:
            if callable(value := getattr(module, name)):
                yield f"{module.__name__}.{name}", value
            if inspect.isclass(value):
                for member_name, member in find_members(value):
                    yield f"{module.__name__}.{name}.{member_name}", member


def get_parameter_names(value):
    try:
        return set(inspect.signature(value).parameters) - {"self", "cls"}
    except ValueError:  # The constructor is inherited from a built-in class.
        return set()


def get_documented_names(docstring):
    sections = re.findall(r"^(?:Args|Attributes):\n((?:(?: .*)?\n)*)", docstring + "\n", re.M)
    return set(re.findall(r"^    \**(\w+):", "".join(sections), re.MULTILINE))


PUBLIC_OBJECTS = dict(find_public_objects())
DOCSTRINGS = {name: inspect.getdoc(value) or "" for name, value in PUBLIC_OBJECTS.items()}
# An inherited docstring runs only once.
EXAMPLE_NAMES = {text: name for name, text in DOCSTRINGS.items() if ">>>" in text}.values()
CALLABLE_NAMES = [name for name, value in PUBLIC_OBJECTS.items() if callable(value)]


def test_every_public_callable_has_an_example():
    missing = [name for name in CALLABLE_NAMES if ">>>" not in DOCSTRINGS[name]]
    assert not missing, "\n".join(missing)


def test_every_parameter_is_documented():
    undocumented = {
        name: get_parameter_names(PUBLIC_OBJECTS[name]) - get_documented_names(DOCSTRINGS[name])
        for name in CALLABLE_NAMES
    }
    missing = [f"{name}: {sorted(names)}" for name, names in undocumented.items() if names]
    assert not missing, "\n".join(missing)


@pytest.mark.cpu_kernels
@pytest.mark.usefixtures("without_x64", "standard_promotion")
@pytest.mark.parametrize("name", EXAMPLE_NAMES)
def test_example_output(name):
    namespace = {"jax": jax, "jnp": jnp, "np": np, "jaxops": jaxops}
    example = doctest.DocTestParser().get_doctest(DOCSTRINGS[name], namespace, name, None, None)
    runner = doctest.DocTestRunner(optionflags=doctest.ELLIPSIS | doctest.NORMALIZE_WHITESPACE)
    report = []
    with jax.numpy_rank_promotion("allow"):
        results = runner.run(example, out=report.append)
    assert results.failed == 0, "".join(report)
