"""The public API is exported and documented in the source, which is what an editor reads."""

import ast
import re

import pytest

import dibs
from scripts import api_reference as api

each_module = pytest.mark.parametrize("module", api.public_modules())


def public_members(module):
    for member in api.exports(module):
        yield member.name, member
        yield from ((f"{member.name}.{inner.name}", inner) for inner in api.members_of(member))


def annotations_of(node):
    if isinstance(node, api.Function):
        arguments = [one for one in ast.walk(node.args) if isinstance(one, ast.arg)]
        return [node.returns, *(argument.annotation for argument in arguments)]
    if isinstance(node, ast.AnnAssign):
        return [node.annotation]
    is_alias = isinstance(node, ast.Assign) and isinstance(node.value, ast.BinOp | ast.Subscript)
    return [node.value] if is_alias else []


def dibs_types_in(annotation, module):
    for node in ast.walk(annotation):
        found = None
        if isinstance(node, ast.Name):
            found = api.resolve(module, node.id)
        elif isinstance(node, ast.Attribute):
            found = api.resolve_attribute(module, ast.unparse(node.value), node.attr)
        # A type variable is assigned the result of a call, and callers never name it.
        if found and not isinstance(getattr(found.node, "value", None), ast.Call):
            yield found


@each_module
def test_every_type_in_a_public_signature_is_exported(module):
    hidden = {
        f"{name} uses {kind.module}.{kind.name}"
        for name, member in public_members(module)
        for node, _ in member.definitions
        for annotation in filter(None, annotations_of(node))
        for kind in dibs_types_in(annotation, member.module)
        if not api.is_exported(kind, ("dibs", "dibs.client.admin", module))
    }
    assert hidden == set()


def raised_by(node):
    """Yield the name of each exception class that a function's own statements raise."""
    if isinstance(node, ast.Raise) and isinstance(node.exc, ast.Call):
        name = ast.unparse(node.exc.func).rpartition(".")[2]
        yield from [name] if name[0].isupper() else []
    for child in ast.iter_child_nodes(node):
        if not isinstance(child, api.Function):
            yield from raised_by(child)


def faults_of(member, owner_docstring):
    node, docstring = member.node, member.docstring
    if member.name == "__init__":  # The class's docstring may describe its constructor.
        docstring += owner_docstring
    if not docstring:
        yield "has no docstring"
    elif isinstance(node, api.Function) and not api.is_property(node):
        if len({text for _, text in member.definitions}) > 1:
            yield "has an overload that does not repeat its docstring"
        has_result = node.returns and ast.unparse(node.returns) not in ("None", "NoReturn")
        if has_result and not re.search("return|yield", docstring, re.IGNORECASE):
            yield "does not say what it returns"
        for name in set(raised_by(node)):
            if name not in docstring:
                yield f"does not say that it raises {name}"


@each_module
def test_every_public_member_says_what_it_does_returns_and_raises(module):
    docstrings = {member.name: member.docstring for member in api.exports(module)}
    faults = [
        f"{name} {fault}"
        for name, member in public_members(module)
        for fault in faults_of(member, docstrings[name.partition(".")[0]])
    ]
    assert not faults, "\n".join(faults)


@pytest.mark.parametrize("name", [name for name in dibs.__all__ if isinstance(getattr(dibs, name), type)])
def test_a_class_has_no_public_member_that_its_source_does_not_show(name):
    in_source = set()
    at_run_time = set()
    for kind in getattr(dibs, name).__mro__:
        if kind.__module__.startswith("dibs."):
            in_source |= {
                member.name for member in api.members_of(api.resolve(kind.__module__, kind.__name__))
            }
            at_run_time |= {attribute for attribute in vars(kind) if not attribute.startswith("_")}
    assert at_run_time <= in_source


def test_the_reference_page_is_current():
    is_current = api.PAGE.read_text() == api.render()
    assert is_current, "run: python scripts/api_reference.py"
