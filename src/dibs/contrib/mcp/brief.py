"""Cutting an inspection down to a size that a model can take."""

from __future__ import annotations

import json
from typing import Any

import msgspec

from dibs import Inspection

# How many items of each list are kept: the newest of a task's own, and the first of its relatives.
_NEWEST = {"attempts": 5, "logs": 20, "steps": 20}
_FIRST = {"parents": 20, "dependents": 20}
_TASK_CHARACTERS = 2_000
_ITEM_CHARACTERS = 300


def brief(inspection: Inspection) -> dict[str, Any]:
    """Return the inspection as JSON values. `omitted` counts the items that each list has lost."""
    whole: dict[str, Any] = msgspec.to_builtins(inspection)
    kept = {key: whole[key][-count:] for key, count in _NEWEST.items()}
    kept |= {key: whole[key][:count] for key, count in _FIRST.items()}
    omitted = {key: lost for key, items in kept.items() if (lost := len(whole[key]) - len(items))}
    whole |= {key: [_clipped_fields(item, _ITEM_CHARACTERS) for item in items] for key, items in kept.items()}
    whole["task"] = _clipped_fields(whole["task"], _TASK_CHARACTERS)
    return whole | ({"omitted": omitted} if omitted else {})


def _clipped_fields(item: dict[str, Any], size: int) -> dict[str, Any]:
    # An error keeps its shape, so that its type and message survive a long traceback.
    return {
        key: _clipped_fields(value, size) if key == "error" and value else _clipped(value, size)
        for key, value in item.items()
    }


def _clipped(value: Any, size: int) -> Any:
    text = value if isinstance(value, str) else json.dumps(value, ensure_ascii=False)
    if len(text) <= size:
        return value
    return f"{text[: size // 2]} [{len(text) - size:,} characters cut] {text[-size // 2 :]}"
