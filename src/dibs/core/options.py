"""A task's options: what may be given, and the checked form that they take."""

from __future__ import annotations

import math
import random
import string
from collections.abc import Callable, Iterable, Mapping
from datetime import datetime, timedelta
from enum import Enum
from typing import Any, Literal, Protocol, TypedDict, Unpack

from msgspec import Struct
from msgspec.structs import force_setattr, replace

from dibs.core import validation
from dibs.core.records import Rule
from dibs.core.validation import MAX_KEY, Duration, shown
from dibs.errors import InvalidTask, unknown_parent

MAX_BATCH = 20_000
_MAX_LIMITS = 16


class Backoff(Struct, frozen=True):
    """Waits `base`, then `factor` times longer after each attempt, up to `cap`.

    Each wait is shortened by a random part of up to `jitter`, so that tasks which failed together
    do not return together.
    """

    base: Duration = 1.0
    factor: float = 2.0
    cap: Duration = 3600.0
    jitter: float = 0.25

    def __post_init__(self) -> None:
        force_setattr(self, "base", validation.seconds("backoff base", self.base))
        force_setattr(self, "cap", validation.seconds("backoff cap", self.cap))
        if isinstance(self.jitter, bool):
            force_setattr(self, "jitter", 0.25 * self.jitter)
        if validation.number("backoff factor", self.factor) < 1:
            raise InvalidTask(f"backoff factor: must be at least 1, got {self.factor}")
        if validation.number("backoff jitter", self.jitter) > 1:
            raise InvalidTask(f"backoff jitter: must be from 0 to 1, got {self.jitter}")

    def delay(self, attempt: int) -> float:
        """Seconds to wait after the attempt with this number, counted from 1."""
        base, cap = validation.seconds("base", self.base), validation.seconds("cap", self.cap)
        # Growth by e**50 takes any base past any cap, and stays finite.
        steps = min(max(attempt - 1, 0), 50 / math.log(self.factor)) if self.factor > 1 else 0
        return min(base * math.pow(self.factor, steps), cap) * (1 - self.jitter * random.random())


class Limit(Struct, frozen=True):
    """A bound that holds across all workers. `{argument}` in the key is filled from each task's payload.

    `rate` is the cost that may start in each `per` seconds. `burst` is how much may start at once: by
    default the rate, and at least 1.
    """

    key: str
    concurrency: int | None = None
    rate: float | None = None
    per: Duration = 1.0
    burst: float | None = None

    def __post_init__(self) -> None:
        template_fields("limit key", validation.text("limit key", self.key, MAX_KEY))
        validation.duration("limit per", self.per, positive=True)
        if self.concurrency is None and self.rate is None:
            raise InvalidTask(f"limit {self.key!r}: give a concurrency, a rate or both")
        if self.concurrency is not None:
            validation.integer("limit concurrency", self.concurrency, 1)
        if self.rate is not None:
            validation.number("limit rate", self.rate, positive=True)
        if self.burst is not None:
            validation.number("limit burst", self.burst, positive=True)
            if self.rate is None:
                raise InvalidTask(f"limit {self.key!r}: burst needs a rate")


def template_fields(field: str, template: str) -> list[str]:
    try:
        parts = [part for part in string.Formatter().parse(template) if part[1] is not None]
    except ValueError as error:
        raise InvalidTask(f"{field}: {shown(template)}: {error}; write a literal brace twice") from None
    for _, name, spec, conversion in parts:
        if spec or conversion or not all(word.isidentifier() for word in (name or "").split(".")):
            raise InvalidTask(f"{field}: {shown(template)} may hold only {{argument}} or {{argument.field}}")
    return [name or "" for _, name, _, _ in parts]


def fill(field: str, template: str, arguments: Mapping[str, Any]) -> str:
    """The template with values from a decoded payload, so that every producer spells it the same."""
    if "{" not in template and "}" not in template:
        return template
    filled = ""
    for literal, path, _, _ in string.Formatter().parse(template):
        filled += literal
        if path is None:
            continue
        value: Any = arguments
        for name in path.split("."):
            if not isinstance(value, Mapping) or name not in value:
                raise InvalidTask(f"{field}: {template!r} needs the argument {path!r}, which was not given")
            value = value[name]
            if isinstance(value, dict) and "$union" in value:  # the codec's tag on one member of a union
                value = value.get("$value", value)
        if isinstance(value, dict | list):
            raise InvalidTask(
                f"{field}: {template!r} needs {path!r} to be a string or number, known at enqueue"
            )
        filled += str(value.value if isinstance(value, Enum) else value)
    return validation.text(field, filled, MAX_KEY)


def rules(limits: tuple[Limit, ...], cost: float, arguments: Mapping[str, Any]) -> tuple[Rule, ...]:
    found: dict[str, Rule] = {}
    for limit in limits:
        rate = float(limit.rate or 0)
        key = fill("limit", limit.key, arguments)
        # A bucket that holds less than 1 would never admit a task of the default cost.
        burst = limit.burst or (rate and max(rate, 1.0))
        rule = Rule(key, limit.concurrency or 0, rate, validation.duration("per", limit.per), burst)
        if found.setdefault(key, replace(rule, burst=float(rule.burst))) != rule:
            raise InvalidTask(f"limit: {key!r} is given twice; put its concurrency and rate in one Limit")
        if rate and cost > rule.burst:
            raise InvalidTask(
                f"cost: {cost:g} can never fit limit {key!r}, whose burst is {rule.burst:g}; lower the "
                "cost or raise burst"
            )
    return tuple(found.values())


class HasId(Protocol):
    @property
    def id(self) -> str: ...


TaskLike = str | HasId


class Options(TypedDict, total=False):
    """The keywords that `app.task`, `handler.using`, `client.enqueue` and `NewTask` share."""

    queue: str | None
    priority: int | None
    delay: Duration | None
    run_at: datetime | None
    max_attempts: int | None
    backoff: Duration | Backoff | None
    timeout: Duration | None
    key: str | None
    after: TaskLike | Iterable[TaskLike] | None
    keep: Duration | None
    on_upstream_failure: Literal["skip", "run"] | None
    unique: str | None
    expires: Duration | None
    limit: Limit | Iterable[Limit] | None
    cost: float | None
    connection: Any


class ResolvedOptions(Struct, frozen=True):
    """Options that have been checked, in the store's units."""

    queue: str = "default"
    priority: int = 0
    delay: int = 0
    run_at: int | None = None
    max_attempts: int | None = None
    backoff: Backoff | None = None
    timeout: float | None = None
    key: str | None = None
    after: tuple[str, ...] = ()
    keep: int | None = None
    on_upstream_failure: str = "skip"
    unique: str | None = None
    expires: int | None = None
    limit: tuple[Limit, ...] | None = None
    cost: float = 1.0
    connection: Any = None


DEFAULT = ResolvedOptions()


def resolve(options: Mapping[str, Any], base: ResolvedOptions = DEFAULT) -> ResolvedOptions:
    """`base` with the options laid over it. None gives an option its default."""
    if not options:
        return base
    changes: dict[str, Any] = {}
    for name, value in options.items():
        check = _CHECKS.get(name)
        if check is None:
            raise InvalidTask(f"{name}: unknown option{_suggestion(name)}")
        changes[name] = getattr(DEFAULT, name) if value is None else check(name, value)
    if options.get("run_at") is not None and options.get("delay"):
        raise InvalidTask("delay: give delay or run_at, not both")
    if options.get("delay") is not None:
        changes.setdefault("run_at", None)
    return replace(base, **changes)


def _suggestion(name: str) -> str:
    from difflib import get_close_matches

    close = get_close_matches(name, _CHECKS, 1)
    return f"; did you mean {close[0]}?" if close else f"; the options are {', '.join(_CHECKS)}"


def task_ids(field: str, value: Any) -> list[str]:
    if isinstance(value, str) or hasattr(value, "id") or not isinstance(value, Iterable):
        value = [value]
    ids = [getattr(item, "id", item) for item in value]
    if len(ids) > MAX_BATCH:
        raise InvalidTask(
            f"{field}: {len(ids):,} tasks is over the limit of {MAX_BATCH:,}; join them in stages"
        )
    for task_id in ids:
        if not isinstance(task_id, str):
            raise InvalidTask(f"{field}: expected refs, tasks or ids, got {shown(task_id)}")
        if not is_id(task_id):
            raise unknown_parent("the task", task_id[:64])
    return ids


def is_id(value: str) -> bool:
    """Whether a store could hold a task with this id."""
    return 0 < len(value) <= 64 and value.isascii() and value.isalnum()


def _backoff(field: str, value: Any) -> Backoff:
    if isinstance(value, Backoff):
        return value
    if not isinstance(value, int | float | timedelta):
        raise InvalidTask(f"{field}: expected seconds or a dibs.Backoff, got {shown(value)}")
    wait = validation.seconds(field, value)
    return Backoff(wait, 1.0, wait, 0.0)


def _limits(field: str, value: Any) -> tuple[Limit, ...]:
    limits = tuple(value) if isinstance(value, Iterable) else (value,)
    if not all(isinstance(limit, Limit) for limit in limits) or len(limits) > _MAX_LIMITS:
        raise InvalidTask(
            f"{field}: expected a dibs.Limit or a list of up to {_MAX_LIMITS}, got {shown(value)}"
        )
    return limits


def _policy(field: str, value: Any) -> str:
    if value not in ("skip", "run"):
        raise InvalidTask(f"{field}: must be 'skip' or 'run', got {shown(value)}")
    return str(value)


_CHECKS: dict[str, Callable[[str, Any], Any]] = {
    "queue": validation.text,
    "priority": lambda field, value: validation.integer(field, value, -(2**31) + 1),
    "delay": validation.duration,
    "run_at": validation.instant,
    "max_attempts": lambda field, value: validation.integer(field, value, 1),
    "backoff": _backoff,
    "timeout": lambda field, value: validation.seconds(field, value, positive=True),
    "key": lambda field, value: validation.text(field, value, MAX_KEY),
    "after": lambda field, value: tuple(dict.fromkeys(task_ids(field, value))),
    "keep": validation.duration,
    "on_upstream_failure": _policy,
    "unique": lambda field, value: validation.text(field, value, MAX_KEY),
    "expires": lambda field, value: validation.duration(field, value, positive=True),
    "limit": _limits,
    "cost": validation.number,
    "connection": lambda _, value: value,
}


class NewTask:
    """One task for `Client.enqueue_many`."""

    __slots__ = ("_options", "name", "payload")

    def __init__(
        self, name: str, payload: Mapping[str, Any] | None = None, **options: Unpack[Options]
    ) -> None:
        self.name = validation.text("name", name)
        self.payload = payload
        self._options = resolve(options) if options else DEFAULT

    def __repr__(self) -> str:
        return f"NewTask({self.name!r}, {shown(self.payload)})"
