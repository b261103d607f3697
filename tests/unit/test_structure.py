"""Imports run one way, and what users can name is documented."""

import ast
import graphlib
import importlib
import inspect
from collections import Counter
from importlib.util import resolve_name

import pytest

from tests.harness.jobs import ROOT

LAYERS = [
    "_version errors dtypes collectives settings",
    "reductions runtime arrays",
    "backend",
    "transport",
    "kernels",
    "dispatch",
    "lifecycle",
    "communicator",
    "world",
    "__init__ ops",
    "gradients",
    "conformance mpi torch paddle jax",
    "commands",
    "cli",
    "__main__",
]
"""A part of the package imports only from the lines above its own."""
PUBLIC = ["mpicoll", "mpicoll.backend", "mpicoll.ops", "mpicoll.conformance", "mpicoll.torch"]

HEIGHT = {part: height for height, line in enumerate(LAYERS) for part in line.split()}
FILES = {
    ".".join(path.relative_to(ROOT).with_suffix("").parts).removesuffix(".__init__"): path
    for path in (ROOT / "mpicoll").rglob("*.py")
}
TREES = {module: ast.parse(path.read_text()) for module, path in FILES.items()}


def imports(module):
    """The package's modules that `module` imports anywhere, inside functions too."""
    package = module if FILES[module].stem == "__init__" else module.rpartition(".")[0]
    found = set()
    for node in ast.walk(TREES[module]):
        if isinstance(node, ast.Import):
            found |= {alias.name for alias in node.names}
        elif isinstance(node, ast.ImportFrom):
            base = resolve_name("." * node.level + (node.module or ""), package)
            inner = (f"{base}.{alias.name}" for alias in node.names)
            found |= {name if name in FILES else base for name in inner}
    return found & FILES.keys()


def part_of(module):
    return [*module.split("."), "__init__"][1]


def test_every_part_has_a_layer():
    assert {part_of(module) for module in FILES} <= HEIGHT.keys()


def test_parts_import_only_from_earlier_layers():
    backwards = [
        f"{module} imports {other}"
        for module in FILES
        for other in imports(module)
        if part_of(other) != part_of(module) and HEIGHT[part_of(other)] >= HEIGHT[part_of(module)]
    ]
    assert backwards == []


def test_no_modules_import_each_other_in_a_circle():
    order = graphlib.TopologicalSorter({module: imports(module) for module in FILES})
    assert set(order.static_order()) == FILES.keys()


def test_every_module_says_what_it_is_for():
    assert [module for module, tree in TREES.items() if not ast.get_docstring(tree)] == []


def public_objects(owner, prefix):
    """The package's own classes, functions and properties that are reached from `owner`."""
    for name in getattr(owner, "__all__", None) or dir(owner):
        value = None if name.startswith("_") else getattr(owner, name)
        code = value.fget if isinstance(value, property) else value
        if callable(code) and (getattr(code, "__module__", None) or "").startswith("mpicoll"):
            yield f"{prefix}.{name}", value
            if inspect.isclass(value) and inspect.ismodule(owner):
                yield from public_objects(value, f"{prefix}.{name}")


@pytest.mark.parametrize("name", PUBLIC)
def test_public_names_have_docstrings(name):
    if name == "mpicoll.torch":
        pytest.importorskip("torch")
    bare = []
    for path, value in public_objects(importlib.import_module(name), name):
        # A method may inherit its docstring. Dataclasses and named tuples make up their own.
        text = value.__doc__ if inspect.isclass(value) else inspect.getdoc(value)
        if not text or (inspect.isclass(value) and text.startswith(f"{value.__name__}(")):
            bare.append(path)
    assert bare == []


def test_no_class_name_is_used_twice():
    nodes = (node for tree in TREES.values() for node in ast.walk(tree))
    names = Counter(node.name for node in nodes if isinstance(node, ast.ClassDef))
    assert [name for name, count in names.items() if count > 1] == []
