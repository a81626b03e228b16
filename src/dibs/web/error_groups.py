"""Grouping dead letters by their cause.

A group is replayed as a whole, so joining two causes does more harm than splitting one. Only what looks like
an id, an address or a quantity is ignored, and a number that looks like an error code is not.
"""

from __future__ import annotations

import hashlib
import re
from collections.abc import Iterable
from functools import lru_cache
from http import HTTPStatus
from typing import NamedTuple

from dibs import Task, TaskError

_BLANK = "\N{HORIZONTAL ELLIPSIS}"
_BEFORE_CODE = (
    r"https?(?:/[\d.]+)?|status|code|errno|error|err|exit|exited|signal|sqlstate|smtp|ora|response"
    r"|returned|responded|replied|answered|said|got|received|failed"
)
_PHRASES = "|".join(re.escape(status.phrase) for status in HTTPStatus)
_PARTS = re.compile(
    rf"""
    (?<![\w.+-]) [\w.+-]+ @ [\w-]+ (?:\.[\w-]+)+                         # an email address
    | (?P<code>
        (?<![a-z]) (?:{_BEFORE_CODE}) (?:\ with|\ was)? [\ :=('"-]{{0,4}} \d{{1,5}} (?![\w@-]|\.\d)
        | (?:^|(?<=[(\[])) [1-5]\d\d (?![\w@-]|\.\d)                     # "503 from the bank", "(503)"
        | \b (?-i:[A-Z]{{1,3}}) \d{{3,5}} \b                             # E11000
        | \b [1-5]\d\d (?=[\ :]+(?-x:{_PHRASES}|client\ error|server\ error))
    )
    | \b [0-9a-f]{{8}} (?:-[0-9a-f]{{4}}){{3}} -[0-9a-f]{{12}} \b        # a UUID
    | \b (?=[a-f]*\d) [0-9a-f]{{8,}} \b                                  # a hexadecimal id
    | (?<=[a-z]_) (?=[a-z]*\d) [0-9a-z]{{6,}} \b                         # the end of cus_9s8d7f
    | \b (?=(?:[a-z]*\d+[a-z]){{3}}) [0-9a-z]{{12,}} \b                  # a random token
    | \d+ (?:[.,]\d+)*
    """,
    re.IGNORECASE | re.VERBOSE,
)


class Group(NamedTuple):
    digest: str
    pattern: str  # the message, with the parts that were ignored left blank
    tasks: list[Task]  # newest first

    @property
    def messages(self) -> list[str]:
        return list(dict.fromkeys(task.error.message for task in self.tasks if task.error))


@lru_cache(maxsize=1_024)
def pattern(message: str) -> str:
    return _PARTS.sub(lambda found: found["code"] or _BLANK, message)


def digest(error: TaskError | None) -> str:
    """Return a short name for the error's group, which an address can carry."""
    text = f"{error.type}\0{pattern(error.message)}" if error else ""
    return hashlib.sha256(text.encode(errors="backslashreplace")).hexdigest()[:16]


def by_error(tasks: Iterable[Task]) -> list[Group]:
    """Return the groups of tasks that share a name and a cause, largest first."""
    groups: dict[tuple[str, str], Group] = {}
    for task in tasks:
        key = (task.name, digest(task.error))
        if key not in groups:
            groups[key] = Group(key[1], pattern(task.error.message) if task.error else "", [])
        groups[key].tasks.append(task)
    return sorted(groups.values(), key=lambda group: (-len(group.tasks), group.digest))
