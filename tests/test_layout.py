"""Checks the package's import graph. Lazy, local and TYPE_CHECKING imports count like any other."""

import ast
import graphlib
import importlib.util
from pathlib import Path

import pytest

import jaxops

# A module may import from its own layer and from later ones.
LAYERS = [
    "cli",
    "bench",
    "io",
    "distributed",
    "collectives",
    "graph",
    "sparse",
    "ops",
    "library",
    "launch_log",
    "backends",
    "jax_compat",
]
PACKAGE_DIRECTORY = Path(jaxops.__file__).parent


def get_module_name(path):
    parts = path.relative_to(PACKAGE_DIRECTORY.parent).with_suffix("").parts
    return ".".join(parts).removesuffix(".__init__")


PATHS = {get_module_name(path): path for path in sorted(PACKAGE_DIRECTORY.rglob("*.py"))}
PRIVATE_MODULES = [name for name in PATHS if name.startswith("jaxops._src.")]
PUBLIC_MODULES = [name for name in PATHS if "._" not in name]


def find_imports(source, package):
    """Yields the jaxops module that each imported name comes from."""
    for node in ast.walk(ast.parse(source)):
        if isinstance(node, ast.Import):
            names = [alias.name for alias in node.names]
        elif isinstance(node, ast.ImportFrom):
            parent = importlib.util.resolve_name("." * node.level + (node.module or ""), package)
            children = (f"{parent}.{alias.name}" for alias in node.names)
            names = [child if child in PATHS else parent for child in children]
        else:
            continue
        yield from (name for name in names if name.partition(".")[0] == "jaxops")


@pytest.fixture(scope="module")
def import_graph():
    def get_package(name):
        return name if PATHS[name].stem == "__init__" else name.rpartition(".")[0]

    return {name: set(find_imports(PATHS[name].read_bytes(), get_package(name))) for name in PATHS}


def get_layer_index(module):
    """A public module is above every layer."""
    return LAYERS.index(module.split(".")[2]) if module in PRIVATE_MODULES else -1


def is_reexport(statement):
    match statement:
        case ast.ImportFrom() | ast.Expr(value=ast.Constant(value=str())):
            return True
        case ast.Assign(targets=[ast.Name(id=name)]) | ast.AnnAssign(target=ast.Name(id=name)):
            return name in ("__all__", "__version__")
        case ast.Import(names=[ast.alias(name="importlib.metadata")]):
            return True
    return False


@pytest.mark.parametrize(
    "source",
    [
        "import jaxops._src.cli",
        "lazy from jaxops._src.cli import main",
        "def run():\n    from jaxops._src import cli",
        "if TYPE_CHECKING:\n    from ..cli import main",
    ],
)
def test_every_form_of_import_is_found(source):
    assert list(find_imports(source, "jaxops._src.io")) == ["jaxops._src.cli"]


def test_imports_follow_the_layer_order(import_graph):
    violations = [
        f"{module} imports {imported}"
        for module in PRIVATE_MODULES
        for imported in import_graph[module]
        if get_layer_index(imported) < get_layer_index(module)
    ]
    assert violations == []


def test_imports_have_no_cycle(import_graph):
    # A cycle raises a CycleError that lists its modules.
    assert set(graphlib.TopologicalSorter(import_graph).static_order()) == set(PATHS)


@pytest.mark.parametrize("module", PUBLIC_MODULES)
def test_public_module_only_reexports(module):
    statements = ast.parse(PATHS[module].read_bytes()).body
    assert [ast.unparse(statement) for statement in statements if not is_reexport(statement)] == []
    namespace = vars(importlib.import_module(module))
    assert set(namespace["__all__"]) <= set(namespace)
