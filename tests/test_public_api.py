"""The public API is exported and documented in the source, which is what an editor reads."""

import ast

import pytest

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
        if not api.is_exported(kind, ("dibs", module))
    }
    assert hidden == set()
