"""Imports point down the architecture's table, never up and never in a circle."""

import ast
import graphlib
from pathlib import Path

import kan_kernels

LEVELS = [
    "compat", "bases", "backends", "ops", "functional", "data", "layers", "optim", "workflow",
    "symbolic", "plots", "models",
]  # fmt: skip


def imports():
    """Each module's own imports from the package, those inside functions too."""
    root = Path(kan_kernels.__file__).parent
    paths = {
        ".".join(path.relative_to(root.parent).with_suffix("").parts).removesuffix(
            ".__init__"
        ): path
        for path in root.rglob("*.py")
    }
    found = {name: set() for name in paths}
    for name, path in paths.items():
        for node in ast.walk(ast.parse(path.read_text())):
            if isinstance(node, ast.Import | ast.ImportFrom):
                source = getattr(node, "module", None)
                for alias in node.names:
                    choices = (f"{source}.{alias.name}", source) if source else (alias.name,)
                    found[name].update([each for each in choices if each in paths][:1])
    assert sum(map(len, found.values())) > len(found)
    return found


def level(module):
    place = [*module.split("."), None][1]
    return LEVELS.index(place) if place in LEVELS else len(LEVELS)


def test_no_package_imports_a_higher_one():
    pairs = ((module, other) for module, others in imports().items() for other in others)
    assert [pair for pair in pairs if level(pair[1]) > level(pair[0])] == []


def test_no_modules_import_each_other_in_a_circle():
    modules = imports()
    assert len(list(graphlib.TopologicalSorter(modules).static_order())) == len(modules)
