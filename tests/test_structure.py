"""Imports point down the architecture's table, never up."""

import ast
from pathlib import Path

import kan_kernels

LEVELS = [
    "bases", "backends", "ops", "functional", "data", "layers", "optim", "workflow", "symbolic",
    "plots", "models",
]  # fmt: skip


def level(name):
    return LEVELS.index(name) if name in LEVELS else len(LEVELS)


def test_no_package_imports_a_higher_one():
    root, upward, seen = Path(kan_kernels.__file__).parent, [], 0
    for path in root.glob("*/**/*.py"):
        for node in ast.walk(ast.parse(path.read_text())):
            if isinstance(node, ast.Import | ast.ImportFrom):
                prefix = f"{node.module}." if isinstance(node, ast.ImportFrom) else ""
                for alias in node.names:
                    package, _, rest = (prefix + alias.name).partition(".")
                    seen += package == "kan_kernels"
                    own = level(path.relative_to(root).parts[0])
                    if package == "kan_kernels" and level(rest.partition(".")[0]) > own:
                        upward.append(f"{path.relative_to(root)} imports {rest}")
    assert seen
    assert upward == []
