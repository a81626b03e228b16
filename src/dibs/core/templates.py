"""Key templates, such as "customer:{order.customer}", for limits, `fair`, `order` and `debounce`."""

from __future__ import annotations

import string
from collections.abc import Mapping
from enum import Enum
from typing import Any

from dibs.core import validation
from dibs.core.validation import MAX_KEY
from dibs.errors import InvalidTask, shown


def check(field: str, value: object) -> str:
    """Return the template, or raise `InvalidTask` if it is not one."""
    template = validation.text(field, value, MAX_KEY)
    arguments(field, template)
    return template


def arguments(field: str, template: str) -> list[str]:
    """Return the names of the arguments that the template reads."""
    if "{" not in template and "}" not in template:
        return []
    try:
        parts = [part for part in string.Formatter().parse(template) if part[1] is not None]
    except ValueError as error:
        raise InvalidTask(f"{field}: {shown(template)}: {error}; write a literal brace twice") from None
    for _, name, spec, conversion in parts:
        if spec or conversion or not all(word.isidentifier() for word in (name or "").split(".")):
            raise InvalidTask(f"{field}: {shown(template)} may hold only {{argument}} or {{argument.field}}")
    return [(name or "").partition(".")[0] for _, name, _, _ in parts]


def fill(field: str, template: str, given: Mapping[str, Any]) -> str:
    """Fill a template from a decoded payload, so that every producer spells the key the same."""
    if "{" not in template and "}" not in template:
        return template
    filled = ""
    for literal, path, _, _ in string.Formatter().parse(template):
        filled += literal
        if path is None:
            continue
        value: Any = given
        for name in path.split("."):
            if not isinstance(value, Mapping) or name not in value:
                raise InvalidTask(f"{field}: {template!r} needs the argument {path!r}, which was not given")
            value = value[name]
            # The codec may have tagged one member of a union.
            if isinstance(value, dict) and "$union" in value:
                value = value.get("$value", value)
        if isinstance(value, dict | list):
            raise InvalidTask(
                f"{field}: {template!r} needs {path!r} to be a string or number, known at enqueue"
            )
        filled += str(value.value if isinstance(value, Enum) else value)
    if not filled.strip():
        raise InvalidTask(f"{field}: these arguments leave {template!r} blank, and a key must not be empty")
    return validation.text(field, filled, MAX_KEY)
