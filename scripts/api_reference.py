"""Write docs/reference/api.md from the docstrings of the public API: `python scripts/api_reference.py`.

This reads the source and imports nothing from it, so it sees what an editor sees and needs no extras.
tests/test_public_api.py checks the same members.
"""

from __future__ import annotations

import ast
import functools
import inspect
import re
from collections.abc import Iterator
from dataclasses import dataclass, field
from pathlib import Path

ROOT = Path(__file__).parent.parent
SOURCE = ROOT / "src"
PAGE = ROOT / "docs/reference/api.md"

# Users get instances of these classes from dibs, so their constructors are not public.
MADE_BY_DIBS = {"Batch", "Context", "Handler", "KeyConflict", "TaskFailed", "TaskNotFound", "TaskRef"}

# Only these members of a class are for users. Its others serve its framework, or the rest of its package.
FOR_USERS = {
    "Celery": {"dibs", "load_tasks", "send_task"},
    "DibsBackend": {"dibs_app", "client"},
    "DibsDurability": {"__init__"},
    "DibsIntegration": {"__init__"},
}

Function = ast.FunctionDef | ast.AsyncFunctionDef

_WIDTH = 100

INTRODUCTION = """\
# API reference

This page is generated from the docstrings. To change it, edit them and run `python scripts/api_reference.py`.

Any call that reaches the store can raise `StoreUnavailable` or `ConfigError`, and any call raises
`InvalidTask` for an argument that it refuses. Each entry names the errors that are particular to it.
"""


@dataclass
class Member:
    """A class, function, field or alias, as its source defines it."""

    name: str
    module: str
    # Each statement that defines it, with its docstring. A function has one for each overload too.
    definitions: list[tuple[ast.stmt, str | None]] = field(default_factory=list)

    @property
    def node(self) -> ast.stmt:
        return self.definitions[-1][0]

    @property
    def docstring(self) -> str:
        return self.definitions[-1][1] or ""


def public_modules() -> list[str]:
    contrib = [path.stem for path in (SOURCE / "dibs/contrib").glob("[!_.]*")]
    modules = [
        "dibs",
        "dibs.testing",
        "dibs.web",
        "dibs.worker",
        "dibs.client.admin",
        "dibs.app.introspection",
    ]
    return [name for name in (*modules, *sorted(f"dibs.contrib.{one}" for one in contrib)) if _path(name)]


def exports(module: str) -> list[Member]:
    """Return the members in the module's `__all__`, or else those it defines without a leading underscore."""
    own = _defined_in(module, _parse(module).body)
    if "__all__" not in own:
        return [member for name, member in own.items() if not name.startswith("_")]
    members = {name: resolve(module, name) for name in ast.literal_eval(own["__all__"].node.value)}
    if missing := [name for name, member in members.items() if member is None]:
        raise LookupError(f"{module} exports {missing}, which its source neither defines nor imports")
    return list(members.values())


def resolve(module: str, name: str) -> Member | None:
    """Follow a module's name through its imports. Returns None if dibs does not define it."""
    tree = _parse(module)
    if member := _defined_in(module, tree.body).get(name):
        return member
    for node in ast.walk(tree):
        if isinstance(node, ast.ImportFrom) and _path(node.module):
            for alias in node.names:
                if (alias.asname or alias.name) == name:
                    return resolve(node.module, alias.name)
    return None


def resolve_attribute(module: str, owner: str, name: str) -> Member | None:
    """Follow `owner.name`, where `owner` may be a module of dibs that `module` imports."""
    for node in ast.walk(_parse(module)):
        for alias in node.names if isinstance(node, ast.Import | ast.ImportFrom) else ():
            imported = f"{node.module}.{alias.name}" if isinstance(node, ast.ImportFrom) else alias.name
            if (alias.asname or alias.name) == owner and _path(imported):
                return resolve(imported, name)
    return None


def members_of(owner: Member) -> list[Member]:
    """Return a class's public attributes and methods, with those that it inherits from private bases."""
    if not isinstance(owner.node, ast.ClassDef):
        return []
    own = _defined_in(owner.module, owner.node.body)
    constructor = own["__init__"].node.body if "__init__" in own else []
    found = _defined_in(owner.module, constructor, on_self=True) | own
    for base in _bases(owner):
        if not is_exported(base):
            found |= {member.name: member for member in members_of(base) if member.name not in found}
    special = {"__call__"} if owner.name in MADE_BY_DIBS else {"__call__", "__init__"}
    return [member for name, member in found.items() if name in special or not name.startswith("_")]


def is_exported(member: Member, modules: tuple[str, ...] = ()) -> bool:
    return any(member.node in _exported_nodes(module) for module in modules or public_modules())


def is_property(node: ast.stmt) -> bool:
    return any(ast.unparse(one).endswith("property") for one in getattr(node, "decorator_list", ()))


@functools.cache
def _exported_nodes(module: str) -> set[ast.stmt]:
    return {member.node for member in exports(module)}


def _bases(owner: Member) -> list[Member]:
    names = [base.id for base in owner.node.bases if isinstance(base, ast.Name)]
    return [base for name in names if (base := resolve(owner.module, name))]


def _path(module: str) -> Path | None:
    stem = SOURCE / module.replace(".", "/")
    return next((path for path in (stem / "__init__.py", stem.with_suffix(".py")) if path.exists()), None)


@functools.cache
def _parse(module: str) -> ast.Module:
    return ast.parse(_path(module).read_text())


def _defined_in(module: str, body: list[ast.stmt], *, on_self: bool = False) -> dict[str, Member]:
    """Return what the statements define by name, or with `on_self` the attributes that they set on `self`."""
    found: dict[str, Member] = {}
    for node, following in zip(body, [*body[1:], None], strict=False):
        for name, docstring in _names(node, following):
            if name.startswith("self.") == on_self and (name := name.removeprefix("self.")).isidentifier():
                found.setdefault(name, Member(name, module)).definitions.append((node, docstring))
    return found


def _names(node: ast.stmt, following: ast.stmt | None) -> Iterator[tuple[str, str | None]]:
    if isinstance(node, Function | ast.ClassDef):
        yield node.name, ast.get_docstring(node)
    elif isinstance(node, ast.Assign | ast.AnnAssign):
        # Editors take a string on the line after an assignment as its docstring.
        text = getattr(following.value, "value", None) if isinstance(following, ast.Expr) else None
        for target in node.targets if isinstance(node, ast.Assign) else [node.target]:
            for one in getattr(target, "elts", [target]):
                yield ast.unparse(one), inspect.cleandoc(text) if isinstance(text, str) else None


def _signature(node: Function, name: str) -> str:
    """Return the signature as a caller sees it, with one parameter to a line if it is long."""
    text = ast.unparse(node.args).removeprefix("self").removeprefix(", ").removeprefix("/, ")
    # A comma starts a parameter only if a name with an annotation, a star or a slash follows it.
    parameters = [one.replace("=", " = ", 1) for one in re.split(r", (?=\w+:|[*/])", text)]
    start = f"{'async ' * isinstance(node, ast.AsyncFunctionDef)}{name}("
    end = f") -> {ast.unparse(node.returns)}" if node.returns and node.name != "__init__" else ")"
    signature = start + ", ".join(parameters) + end
    if len(signature) > _WIDTH:
        signature = "\n".join([start, *(f"    {one}," for one in parameters), end])
    return signature.replace("builtins.", "")


def _function_entry(member: Member, name: str) -> str:
    nodes = [node for node, _ in member.definitions]
    # Callers see only the overloads of a function that has them.
    signatures = "\n".join(_signature(node, name) for node in nodes[:-1] or nodes)
    return f"```text\n{signatures}\n```\n\n{member.docstring}".strip()


def _attribute_entry(member: Member) -> str:
    annotation = getattr(member.node, "annotation", None) or getattr(member.node, "returns", None)
    declared = f"{member.name}: {ast.unparse(annotation)}" if annotation else member.name
    return f"- `{declared}`: {' '.join(member.docstring.split())}"


def _entry(member: Member) -> Iterator[str]:
    node = member.node
    yield f"### `{member.name}`"
    if isinstance(node, Function):
        yield _function_entry(member, member.name)
        return
    if not isinstance(node, ast.ClassDef):
        yield f"```text\n{ast.unparse(node)}\n```"
    elif bases := [f"`{base.name}`" for base in _bases(member) if is_exported(base)]:
        yield f"Extends {' and '.join(bases)}."
    yield member.docstring
    members = [one for one in members_of(member) if one.name in FOR_USERS.get(member.name, [one.name])]
    methods = [one for one in members if isinstance(one.node, Function) and not is_property(one.node)]
    yield from (_function_entry(one, member.name) for one in methods if one.name == "__init__")
    yield "\n".join(_attribute_entry(one) for one in members if one not in methods)
    for method in methods:
        if method.name != "__init__":
            yield f"#### `{member.name}.{method.name}`"
            yield _function_entry(method, method.name)


def render() -> str:
    blocks = [INTRODUCTION.strip()]
    for module in public_modules():
        blocks += [f"## `{module}`", ast.get_docstring(_parse(module))]
        for member in sorted(exports(module), key=lambda member: member.name.lower()):
            if module == "dibs" or not is_exported(member, ("dibs",)):
                blocks += _entry(member)
    return "\n\n".join(filter(None, blocks)) + "\n"


if __name__ == "__main__":
    PAGE.write_text(render())
