"""Templates, such as "customer:{order.customer}", for limits, `fair`, `order`, `debounce` and `tags`."""

from __future__ import annotations

import string
from collections.abc import Mapping
from enum import Enum
from functools import lru_cache
from typing import Any

from dibs.core import validation
from dibs.core.validation import MAX_KEY
from dibs.errors import InvalidTask, shown


def check(field: str, value: object) -> str:
    """Return the template, or raise `InvalidTask` if it is not one."""
    if not isinstance(value, str):
        advice = 'write a template such as "{tenant}", or use str()'
        raise InvalidTask(f"{field}: expected a string, got {shown(value)}; {advice}")
    template = validation.text(field, value, MAX_KEY)
    if "{" in template or "}" in template:
        _parse(field, template)
    return template


def arguments(field: str, template: str) -> list[str]:
    """Return the names of the arguments that the template reads."""
    if "{" not in template and "}" not in template:
        return []
    return [path[0] for _, path in _parse(field, template) if path]


@lru_cache(maxsize=1_024)
def _parse(field: str, template: str) -> list[tuple[str, list[str]]]:
    """Split a template into pieces of literal text, each with the path in the braces after it, if any."""
    try:
        parts = list(string.Formatter().parse(template))
    except ValueError as error:
        raise InvalidTask(f"{field}: {shown(template)}: {error}; write a literal brace twice") from None
    for _, path, spec, conversion in parts:
        if path is not None and (spec or conversion or not all(map(str.isidentifier, path.split(".")))):
            raise InvalidTask(f"{field}: {shown(template)} may hold only {{argument}} or {{argument.field}}")
    return [(literal, path.split(".") if path else []) for literal, path, _, _ in parts]


def fill(field: str, template: str, given: Mapping[str, Any]) -> str:
    """Fill a template from a decoded payload, so that every producer spells the key the same."""
    if "{" not in template and "}" not in template:
        return template
    filled = ""
    for literal, path in _parse(field, template):
        filled += literal + _spell(field, template, path, given) if path else literal
    if not filled.strip():
        raise InvalidTask(f"{field}: these arguments leave {template!r} blank, and a key must not be empty")
    return validation.text(field, filled, MAX_KEY)


def _spell(field: str, template: str, path: list[str], given: Mapping[str, Any]) -> str:
    value: Any = given
    for depth, name in enumerate(path):
        if not isinstance(value, (dict, Mapping)) or name not in value:  # Testing for a dict is much quicker.
            # A model's alias, for one, changes the name that a field has in the payload.
            found = f": in the payload, {'.'.join(path[:depth])} is {shown(value)}" if depth else ""
            raise InvalidTask(
                f"{field}: {template!r} needs the argument {'.'.join(path)!r}, which was not given{found}"
            )
        value = value[name]
        # The codec may have tagged one member of a union.
        if isinstance(value, dict) and "$union" in value:
            value = value.get("$value", value)
    if type(value) is str:
        return value
    if isinstance(value, dict | list):
        raise InvalidTask(
            f"{field}: {template!r} needs {'.'.join(path)!r} to be a string or number, known at enqueue"
        )
    return str(value.value if isinstance(value, Enum) else value)
