"""Tags and headers: what a task carries beside its arguments, and passes on to the tasks that it spawns."""

from __future__ import annotations

import warnings
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any

import msgspec

from dibs.core import templates, validation
from dibs.errors import InvalidTask, TooLarge, shown

MAX_TAGS = 20
# With room for twice as many in all, every task of a run has all the tags of its root.
MAX_TAGS_WITH_INHERITED = 2 * MAX_TAGS
MAX_HEADER_BYTES = 8_192

EnqueueHook = Callable[[str, dict[str, str]], object]


def check_tags(field: str, value: Any) -> tuple[str, ...]:
    """Return the distinct templates of the `tags` option."""
    given = [value] if isinstance(value, str) else value
    if isinstance(given, Mapping) or not isinstance(given, Iterable):
        raise InvalidTask(f'{field}: expected a list such as ["customer:42"], got {shown(value)}')
    tags = tuple(dict.fromkeys(validation.text(field, templates.check(field, tag)) for tag in given))
    if len(tags) > MAX_TAGS:
        raise InvalidTask(f"{field}: {len(tags):,} is over the limit of {MAX_TAGS}; put the rest in headers")
    return tags


def check_headers(field: str, value: Any) -> dict[str, str]:
    """Return a copy of the headers, so that the caller's later changes reach no task."""
    if not isinstance(value, Mapping):
        raise InvalidTask(f"{field}: expected a dict of strings, got {shown(value)}")
    headers = {}
    for name, text in value.items():
        if not (isinstance(text, str) and validation.is_storable(text)):
            raise InvalidTask(f"{field}: {shown(name)} must be valid text, got {shown(text)}; use str()")
        headers[validation.text(field, name)] = str.__str__(text)
    if (size := len(msgspec.json.encode(headers))) > MAX_HEADER_BYTES:
        raise TooLarge(
            f"{field}: {size:,} bytes of JSON, with any that are inherited, is over the limit of "
            f"{MAX_HEADER_BYTES:,}; pass large values as arguments"
        )
    return headers


def fill_tags(tags: Iterable[str], arguments: Mapping[str, Any]) -> tuple[str, ...]:
    return tuple(dict.fromkeys(validation.text("tags", templates.fill("tags", t, arguments)) for t in tags))


def merge_tags(inherited: tuple[str, ...], own: tuple[str, ...]) -> tuple[str, ...]:
    """Return the inherited tags, from the root's down, and then the task's own."""
    tags = tuple(dict.fromkeys(inherited + own))
    if len(tags) <= MAX_TAGS_WITH_INHERITED:
        return tags
    # A refusal would end a long chain of tasks that each add a tag, far from the code that is at fault.
    warnings.warn(
        f"a task can have {MAX_TAGS_WITH_INHERITED} tags in all, so this one keeps its own and the oldest "
        "that it inherits, and loses the rest",
        RuntimeWarning,
        stacklevel=1,
    )
    spare = [tag for tag in inherited[MAX_TAGS:] if tag not in own]
    lost = spare[MAX_TAGS_WITH_INHERITED - len(tags) :]
    return tuple(tag for tag in tags if tag not in lost)


def merge_headers(
    name: str, inherited: Mapping[str, str], own: Mapping[str, str], hooks: Sequence[EnqueueHook]
) -> dict[str, str]:
    """Return a task's headers: its own over those that it inherits, as the hooks have changed them."""
    headers = {**inherited, **own}
    for hook in hooks:
        if isinstance(returned := hook(name, headers), Mapping) and returned is not headers:
            raise InvalidTask("on_enqueue: a hook must change the dict that it is given, not return another")
    return check_headers("headers", headers) if hooks or (inherited and own) else headers
