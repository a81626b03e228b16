"""The outer layers use only names that a user's own integration could use.

Import-linter checks the modules that they import, and ruff the attributes that they read. This checks the
names that they take from those modules, in imports for type checking too.
"""

import ast
from importlib import import_module
from pathlib import Path

import pytest

import dibs

OUTER = ["cli", "contrib", "launch", "testing", "web"]
PUBLIC = ["dibs", "dibs.errors", "dibs.app.introspection", "dibs.client.admin", "dibs.worker"]


def is_public(name):
    module, _, member = name.rpartition(".")
    if name in PUBLIC or name.split(".")[1] in OUTER:
        return True
    if module == "dibs.errors":
        return not member.startswith("_")
    return module in PUBLIC and member in import_module(module).__all__


def private_names(source):
    used, modules = [], {}
    nodes = list(ast.walk(ast.parse(source)))
    for node in nodes:
        if isinstance(node, ast.Import | ast.ImportFrom):
            for alias in node.names:
                name = f"{node.module}.{alias.name}" if isinstance(node, ast.ImportFrom) else alias.name
                used.append(name)
                if name in PUBLIC:
                    modules[alias.asname or alias.name] = name
    for node in nodes:
        if isinstance(node, ast.Attribute) and (module := modules.get(ast.unparse(node.value))):
            used.append(f"{module}.{node.attr}")
    return [name for name in used if name.startswith("dibs.") and not is_public(name)]


@pytest.mark.parametrize("package", OUTER)
def test_an_outer_layer_uses_no_private_name(package):
    files = list((Path(dibs.__file__).parent / package).rglob("*.py"))
    found = {file.name: names for file in files if (names := private_names(file.read_text()))}
    assert files and found == {}


@pytest.mark.parametrize(
    ("source", "name"),
    [
        ("if TYPE_CHECKING:\n    from dibs.core.records import Record", "dibs.core.records.Record"),
        ("from dibs.worker import engine", "dibs.worker.engine"),
        ("from dibs.client import admin\nadmin.writes.put_value()", "dibs.client.admin.writes"),
        ("import dibs\ndibs.stores.open_store()", "dibs.stores"),
    ],
)
def test_the_check_finds_a_private_name(source, name):
    assert private_names(source) == [name]
