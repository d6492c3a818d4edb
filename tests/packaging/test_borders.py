"""ruff flags each use of a private member, but a `noqa` could hide one that crosses into another package."""

import ast
from collections import namedtuple
from pathlib import Path

import pytest

import workbench

PACKAGE = Path(workbench.__file__).parent


pytestmark = pytest.mark.slow


def is_private(name):
    return name.startswith("_") and not name.startswith("__")


def private_names(source):
    """Those that the code defines, those that it uses on objects not its own, and those that it imports."""
    defined, used, imported = set(), set(), set()
    for node in ast.walk(ast.parse(source)):
        match node:
            case (
                ast.FunctionDef(name) | ast.Name(name, ast.Store()) | ast.Attribute(ast.Name("self"), name, ast.Store())
            ):
                defined.add(name)
            case ast.Attribute(owner, name) if ast.unparse(owner) not in ("self", "cls", "super()"):
                used.add(name)
            case ast.ImportFrom(module, names) if module.startswith("workbench."):
                imported |= {alias.name for alias in names}
    return [set(filter(is_private, names)) for names in (defined, used, imported)]


def trespasses(sources):
    defined, used, imported = ({package: private_names(it)[at] for package, it in sources.items()} for at in range(3))
    ours = set().union(*defined.values()) - set(dir(namedtuple("Any", [])))
    found = {package: (used[package] & ours) - defined[package] | imported[package] for package in sources}
    return {package: names for package, names in found.items() if names}


def test_no_package_uses_anothers_private_members():
    sources = {}
    for path in PACKAGE.rglob("*.py"):
        package = path.relative_to(PACKAGE).parts[0]
        text = path.read_text(encoding="utf-8").replace("from __future__ import annotations", "")
        sources[package] = sources.get(package, "") + text
    assert trespasses(sources) == {}
