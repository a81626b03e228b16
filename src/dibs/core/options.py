"""A task's options: what may be given, and the checked form that they take."""

from __future__ import annotations

import math
import random
import re
from collections.abc import Callable, Iterable, Mapping
from datetime import datetime, timedelta
from functools import lru_cache
from typing import Any, Literal, Protocol, TypedDict, Unpack

from msgspec import Struct
from msgspec.structs import force_setattr, replace

from dibs.core import metadata, templates, validation
from dibs.core.records import SECOND, Hook, Rule
from dibs.core.validation import MAX_KEY, Duration
from dibs.errors import InvalidTask, shown, unknown_parent

MAX_BATCH = 20_000
_MAX_LIMITS = 16
_UUID = re.compile(r"[0-9a-f]{8}(-[0-9a-f]{4}){3}-[0-9a-f]{12}")


class Backoff(Struct, frozen=True):
    """How long a task waits between attempts: `base` at first, then `factor` times longer each time.

    Raises `InvalidTask` if a value is out of range.
    """

    base: Duration = 1.0
    """The wait after the first attempt."""
    factor: float = 2.0
    """How many times longer each wait is than the one before. It must be at least 1."""
    cap: Duration = 3600.0
    """The longest wait."""
    jitter: float = 0.25
    """Each wait is shortened by a random fraction of up to this, so that retries spread out."""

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
        """Return the seconds to wait after the attempt with this number, counted from 1."""
        base, cap = validation.seconds("base", self.base), validation.seconds("cap", self.cap)
        # A factor of e**50 takes any base past any cap, so stopping there avoids an overflow.
        steps = min(max(attempt - 1, 0), 50 / math.log(self.factor)) if self.factor > 1 else 0
        return min(base * math.pow(self.factor, steps), cap) * (1 - self.jitter * random.random())


class Limit(Struct, frozen=True):
    """A bound on concurrency, rate or both, which holds across all workers for the tasks that share its key.

    Raises `InvalidTask` if it has neither bound, or if a value is out of range.
    """

    key: str
    """The limit's name. `{argument}` or `{argument.field}` in it is filled from each task's payload."""
    concurrency: int | None = None
    """How many tasks may run at once."""
    rate: float | None = None
    """The total `cost` of the tasks that may start in each period. A task costs 1 by default."""
    per: Duration = 1.0
    """The length of that period."""
    burst: float | None = None
    """The cost that may start at once. By default this is the rate, and at least 1."""

    def __post_init__(self) -> None:
        templates.check("limit key", self.key)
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


class Order(Struct, frozen=True):
    """The `order` option in full. Tasks that share its key run one at a time, in enqueue order.

    Raises `InvalidTask` if the key is not a template, or `on_dead` is neither of its two values.
    """

    key: str
    """The line's name. `{argument}` or `{argument.field}` in it is filled from each task's payload."""
    on_dead: Literal["block", "continue"] = "block"
    """With "block", a dead letter holds back the tasks behind it until it is replayed or deleted."""

    def __post_init__(self) -> None:
        templates.check("order key", self.key)
        if self.on_dead not in ("block", "continue"):
            raise InvalidTask(f"order on_dead: must be 'block' or 'continue', got {shown(self.on_dead)}")


class Debounce(Struct, frozen=True):
    """Turns a burst of enqueues with one name and key into one run, which gets the latest arguments.

    Raises `InvalidTask` if the key is not a template, or `max_wait` is shorter than `quiet`.
    """

    key: str
    """What a burst is about. `{argument}` or `{argument.field}` in it is filled from each task's payload."""
    quiet: Duration
    """The task is due this long after the latest enqueue."""
    max_wait: Duration | None = None
    """It is due no later than this after the first enqueue. The default is ten times `quiet`."""

    def __post_init__(self) -> None:
        templates.check("debounce key", self.key)
        quiet = validation.duration("debounce quiet", self.quiet)
        if self.max_wait is None:
            force_setattr(self, "max_wait", min(10 * quiet, validation.MAX_DURATION) / SECOND)
        elif validation.duration("debounce max_wait", self.max_wait) < quiet:
            raise InvalidTask(
                f"debounce max_wait: must be at least quiet ({self.quiet}), got {self.max_wait}"
            )


def rule(key: str, limit: Limit) -> Rule:
    """Return the limit as a store takes it, under its filled key."""
    rate = float(limit.rate or 0)
    # A bucket that holds less than 1 would never admit a task of the default cost.
    burst = limit.burst or (rate and max(rate, 1.0))
    return Rule(key, limit.concurrency or 0, rate, _period(limit.per), float(burst))


@lru_cache(maxsize=100)
def _period(per: Duration) -> int:
    return validation.duration("per", per)


def rules(limits: tuple[Limit, ...], cost: float, arguments: Mapping[str, Any]) -> tuple[Rule, ...]:
    """Return the limits as a store takes them, with their keys filled in."""
    found: dict[str, Rule] = {}
    for limit in limits:
        key = templates.fill("limit", limit.key, arguments)
        filled = rule(key, limit)
        if found.setdefault(key, filled) != filled:
            raise InvalidTask(f"limit: {key!r} is given twice; put its concurrency and rate in one Limit")
        if filled.rate and cost > filled.burst:
            raise InvalidTask(
                f"cost: {cost:g} can never fit limit {key!r}, whose burst is {filled.burst:g}; lower the "
                "cost or raise burst"
            )
    return tuple(found.values())


class HasId(Protocol):
    """Anything that has the id of a task, such as a `Task` or a `TaskRef`."""

    @property
    def id(self) -> str:
        """The task's id."""


TaskLike = str | HasId
"""A task's id, or an object that has it, such as a `Task` or a `TaskRef`."""


class FailureHandler(Protocol):
    """A handler that takes one argument, `failure`, which is a `Failure`."""

    def _as_hook(self) -> Hook: ...


class Options(TypedDict, total=False):
    """The keywords that `App.task`, `Handler.using`, `Client.enqueue` and `NewTask` share.

    Each may be left out, and None gives an option its default.
    """

    queue: str | None
    """The queue to put the task on, by default "default". Workers can serve chosen queues."""
    priority: int | None
    """Among the tasks that are due, a higher priority runs first. The default is 0."""
    delay: Duration | None
    """How long from now the task is due, by the store's clock."""
    run_at: datetime | None
    """When the task is due, as an aware datetime. Give this or `delay`, not both."""
    max_attempts: int | None
    """How many attempts it may use, by default 3. An error, a timeout and a crash each use one."""
    backoff: Duration | Backoff | None
    """The wait between attempts: a fixed duration, or a `Backoff`."""
    timeout: Duration | None
    """How long one attempt may run. By default there is no limit."""
    key: str | None
    """Store one task for each name and key. The same key with another payload raises `KeyConflict`."""
    after: TaskLike | Iterable[TaskLike] | None
    """The tasks that must complete before this one runs."""
    keep: Duration | None
    """How long the task is kept once it is final: by default 7 days if it completed, and otherwise 30."""
    on_upstream_failure: Literal["skip", "run"] | None
    """If a parent fails, "skip" (the default) ends this task too, and "run" runs it once all have ended."""
    unique: str | None
    """While an unfinished task has this string, return that task and discard the new arguments."""
    expires: Duration | None
    """Cancel the task if it has not started this long after it is due."""
    limit: Limit | Iterable[Limit] | None
    """The limits that must all have room before the task starts."""
    cost: float | None
    """How much of each limit's rate a start of this task uses. The default is 1."""
    fair: str | None
    """A key template, such as "{tenant}". Keys take turns to start. A handler's tasks inherit its key."""
    order: str | Order | None
    """A key template, or an `Order`. Tasks with the same key run one at a time, in enqueue order."""
    debounce: Debounce | None
    """While a task with this name and key has yet to start, give it the new arguments and return it."""
    on_failure: FailureHandler | str | None
    """A handler, or its name, to enqueue with a `Failure` each time that the task becomes a dead letter."""
    tags: Iterable[str] | None
    """Up to 20 templates, such as "customer:{customer}", to find it by. The tasks it spawns inherit them."""
    headers: Mapping[str, str] | None
    """Up to 8 KB of text for `Context.headers`, such as a request's id. The tasks it spawns inherit them."""
    connection: Any
    """Your own connection to the store's SQL database. The task is stored only if you commit."""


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
    fair: str | None = None
    order: Order | None = None
    debounce: Debounce | None = None
    on_failure: Hook | None = None
    tags: tuple[str, ...] = ()
    headers: dict[str, str] | None = None

    @property
    def has_templates(self) -> bool:
        """Whether building a task needs its arguments."""
        return self.limit is not None or bool(self.fair or self.order or self.debounce or self.tags)

    def key_templates(self) -> list[tuple[str, str]]:
        """Return each template of `fair`, `order`, `debounce` and `tags`, after the name of its option."""
        keys = [
            ("fair", self.fair),
            ("order", self.order and self.order.key),
            ("debounce", self.debounce and self.debounce.key),
            *(("tags", tag) for tag in self.tags),
        ]
        return [(option, template) for option, template in keys if template]


DEFAULT = ResolvedOptions()


def resolve(options: Mapping[str, Any], base: ResolvedOptions = DEFAULT) -> ResolvedOptions:
    """Check the options, and return `base` with them applied. None gives an option its default."""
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
    resolved = replace(base, **changes)
    if resolved.debounce:
        for name in ("key", "unique", "after"):
            if getattr(resolved, name):
                raise not_with_debounce(name)
    return resolved


def not_with_debounce(what: str) -> InvalidTask:
    """Return the error for an option that ties a task to the arguments that it was enqueued with."""
    return InvalidTask(
        f"debounce: it cannot be combined with {what}, since a later enqueue replaces the task's arguments; "
        "leave one of them out"
    )


def hook_loop(name: str) -> InvalidTask:
    """Return the error for failure hooks that lead back to their own handler."""
    return InvalidTask(f"on_failure: it leads back to {name!r}, so one failure could make tasks for ever")


def _suggestion(name: str) -> str:
    from difflib import get_close_matches

    close = get_close_matches(name, _CHECKS, 1)
    return f"; did you mean {close[0]}?" if close else f"; the options are {', '.join(_CHECKS)}"


def task_ids(field: str, value: Any) -> list[str]:
    """Return the ids of one task or of several, each given as a ref, a task or an id."""
    if isinstance(value, str) or hasattr(value, "id") or not isinstance(value, Iterable):
        value = [value]
    ids = [given_id(item) for item in value]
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


def given_id(task: object) -> Any:
    """Return the unchecked id of a task, a ref or an id. A UUID, as Celery writes ids, loses its hyphens."""
    task_id = getattr(task, "id", task)
    is_uuid = isinstance(task_id, str) and "-" in task_id and _UUID.fullmatch(task_id)
    return str(task_id).replace("-", "") if is_uuid else task_id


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
    if isinstance(value, Limit):
        return (value,)
    limits = tuple(value) if isinstance(value, Iterable) else (value,)
    if not all(isinstance(limit, Limit) for limit in limits) or len(limits) > _MAX_LIMITS:
        raise InvalidTask(
            f"{field}: expected a dibs.Limit or a list of up to {_MAX_LIMITS}, got {shown(value)}"
        )
    return limits


def _order(field: str, value: Any) -> Order:
    return value if isinstance(value, Order) else Order(templates.check(field, value))


def _debounce(field: str, value: Any) -> Debounce:
    if not isinstance(value, Debounce):
        raise InvalidTask(f"{field}: expected a dibs.Debounce(key, quiet=seconds), got {shown(value)}")
    return value


def _hook(field: str, value: Any) -> Hook:
    if isinstance(value, str):
        return Hook(validation.text(field, value))
    if not hasattr(value, "_as_hook"):
        raise InvalidTask(f"{field}: expected a function marked @app.task, or its name, got {shown(value)}")
    hook: Hook = value._as_hook()
    return hook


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
    "fair": templates.check,
    "order": _order,
    "debounce": _debounce,
    "on_failure": _hook,
    "tags": metadata.check_tags,
    "headers": metadata.check_headers,
    "connection": lambda _, value: value,
}


class NewTask:
    """A task that is not stored yet, for `Client.enqueue_many`."""

    __slots__ = ("_defaults", "_options", "name", "payload")

    def __init__(
        self, name: str, payload: Mapping[str, Any] | None = None, **options: Unpack[Options]
    ) -> None:
        """Take the arguments of `Client.enqueue`. Raises `InvalidTask` for a bad name or option."""
        self.name = validation.text("name", name)
        """The name of the handler that is to run it."""
        self.payload = payload
        """The handler's keyword arguments as JSON values. They are checked when it is enqueued."""
        self._options = resolve(options) if options else DEFAULT
        self._defaults: Mapping[str, Any] | None = None  # A handler's, to fill keys that name an omitted one.

    def __repr__(self) -> str:
        return f"NewTask({self.name!r}, {shown(self.payload)})"


class HasNewTask(Protocol):
    """Anything that makes a `NewTask` from a payload and options, as a `Handler` does."""

    def new_task(self, payload: Mapping[str, Any] | None = None, **changes: Unpack[Options]) -> NewTask:
        """Return a task with this payload, and with these options in place of its own."""
