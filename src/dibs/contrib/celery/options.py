"""The dibs options that a Celery task's attributes, settings and message amount to."""

from __future__ import annotations

import inspect
import string
from collections.abc import Mapping
from datetime import datetime, timedelta
from typing import Any

from celery.utils.time import maybe_iso8601, maybe_make_aware, rate

import dibs
from dibs.contrib.celery.messages import Message
from dibs.contrib.celery.values import pack

# These may be given as plain keywords. Celery has its own use for `timeout`, `connection` and the rest,
# which therefore go in `dibs={...}`.
KEYWORDS = (
    *("after", "backoff", "cost", "debounce", "fair", "isolate", "keep", "key", "limit", "max_attempts"),
    *("order", "retry_on", "tags", "unique"),
)
SHARED_KEYS = ("key", "unique", "debounce")  # With these, an existing task may answer for a new one.
_HANDLER_ONLY = ("isolate", "retry_on")
_CELERYS = {"queue": "queue", "priority": "priority", "expires": "expires", "on_failure": "link_error"}
_FOR_EVER = timedelta(days=3_650)


def own(task: Any) -> dict[str, Any]:
    """Return the dibs options that the task was declared with."""
    kind, given = type(task), getattr(task, "dibs", None)
    if given is None:
        # A name that a base class also has is the app's own attribute.
        inherited = {name for base in kind.__mro__[1:] for name in vars(base)}
        keywords = vars(kind) if "_decorated" in vars(kind) else {}
        given = {name: keywords[name] for name in KEYWORDS if name in keywords and name not in inherited}
    # Naming the errors to retry asks for retries, as many as a dibs handler gets.
    return ({"max_attempts": 3} if "retry_on" in given else {}) | checked(given)


def checked(given: Mapping[str, Any]) -> dict[str, Any]:
    for name in given:
        if name in _CELERYS:
            raise dibs.InvalidTask(f"dibs: leave {name!r} out of it, and use Celery's own {_CELERYS[name]}=")
    return dict(given)


def rate_limit_key(name: str) -> str:
    return f"celery:{name}"


def declared(task: Any) -> dict[str, Any]:
    """Return the keywords of `dibs.App.task` for this Celery task."""
    # Celery runs a task again after a crash only if it is asked to.
    options: dict[str, Any] = {"max_attempts": 1}
    given = own(task)
    if "max_attempts" not in given:
        if getattr(task, "retry_on_worker_lost", False):
            options = {"max_attempts": 1_000_000 if task.max_retries is None else task.max_retries + 1}
        elif task.acks_late:
            options = {"max_attempts": 3}
        options["backoff"] = 0 if options["max_attempts"] > 1 else None
    options |= {"timeout": task.time_limit or None, **given}
    if per_second := rate(task.rate_limit):
        key = rate_limit_key(task.name).replace("{", "{{").replace("}", "}}")
        options["limit"] = [dibs.Limit(key, rate=1, per=1 / per_second), *_listed(options.get("limit"))]
    return options


def retention(conf: Any) -> timedelta | float | None:
    """Return how long ended tasks are kept, or None for dibs's defaults, which keep dead letters longer."""
    expires: timedelta | float | None = conf.result_expires
    return None if expires == timedelta(days=1) else expires or _FOR_EVER


def for_message(app: Any, message: Message, given: Mapping[str, Any]) -> dict[str, Any]:
    """Return the options with which to enqueue the message. `given` are those of this one call."""
    options = {"keep": app.retention, **app.declared_options(message.name)}
    for name in _HANDLER_ONLY:
        options.pop(name, None)
    if hard_limit := (message.headers.get("timelimit") or [None])[0]:
        options["timeout"] = hard_limit
    if "limit" in given:  # The rate limit holds beside the call's own limits.
        rated = [one for one in _listed(options.get("limit")) if one.key == rate_limit_key(message.name)]
        given = {**given, "limit": rated + _listed(given["limit"])}
    options |= given
    if eta := message.headers.get("eta"):
        options["run_at"] = moment(app, eta)
    if priority := message.properties.get("priority"):
        options["priority"] = -priority if app.low_priority_first else priority
    return options | {"queue": message.queue, "on_failure": app.death_hook(message.queue)}


def moment(app: Any, written: str) -> datetime:
    """Read an `eta` or `expires` header. One without a time zone is in the app's."""
    found: datetime = maybe_iso8601(written)
    return found if found.tzinfo else maybe_make_aware(found, app.timezone, naive_as_utc=False)


def template_arguments(task: Any, message: Message, options: Mapping[str, Any]) -> dict[str, Any]:
    """Return the arguments that the options' key templates name, which dibs looks for in the payload."""
    templates = [
        getattr(one, "key", one)
        for name in ("fair", "order", "debounce", "limit", "tags")
        for one in _listed(options.get(name))
    ]
    names = {
        field.partition(".")[0]
        for template in templates
        if isinstance(template, str)
        for _, field, _, _ in string.Formatter().parse(template)
        if field
    }
    if not names:
        return {}
    arguments = dict(message.kwargs)
    if task is not None:
        bound = inspect.signature(task.run).bind_partial(*message.args, **message.kwargs)
        bound.apply_defaults()
        arguments |= bound.arguments
    return {name: _plain(arguments[name]) for name in names & arguments.keys()}


def _plain(value: Any) -> Any:
    if isinstance(value, Mapping):
        return {str(key): _plain(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return pack(list(value))
    return value if value is None or isinstance(value, str | int | float) else str(value)


def _listed(value: Any) -> list[Any]:
    return [] if value is None else list(value) if isinstance(value, list | tuple | set) else [value]
