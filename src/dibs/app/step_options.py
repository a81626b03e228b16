"""The options of a step: what `Context.using` may be given, and the checked form that they take."""

from __future__ import annotations

from collections.abc import Iterable, Mapping
from typing import Any, TypedDict

from msgspec import Struct

from dibs.app.definition import RetryOn
from dibs.app.retry_on import checked_retry_on
from dibs.core import options
from dibs.core.options import Backoff, Limit
from dibs.core.records import DEFAULT_MAX_ATTEMPTS, Rule
from dibs.core.validation import Duration
from dibs.errors import InvalidTask


class StepOptions(TypedDict, total=False):
    """The keywords of `Context.using`. Each may be left out, and None gives an option its default."""

    max_attempts: int | None
    """How many tries the step gets. The default is 3 if `backoff` or `retry_on` is given. With none of the
    three, an error goes straight to the handler.
    """
    backoff: Duration | Backoff | None
    """The wait between tries: a fixed duration, or a `Backoff`, which is the default."""
    retry_on: RetryOn | None
    """The errors that are worth another try. By default, all are."""
    timeout: Duration | None
    """How long one try may run. A coroutine is then cancelled, but a plain function cannot be interrupted."""
    limit: Limit | Iterable[Limit] | None
    """The limits that must all have room before each try. Their keys are filled from the task's payload."""
    cost: float | None
    """How much of each limit's rate a try uses. The default is 1."""


class ResolvedStepOptions(Struct, frozen=True):
    """Options that have been checked."""

    max_attempts: int | None  # None means that tries are neither repeated nor counted.
    backoff: Backoff
    retry_on: RetryOn | None
    timeout: float | None
    limits: tuple[Limit, ...]
    cost: float
    rules: tuple[Rule, ...] = ()  # the limits with their keys filled in


_DEFAULT_BACKOFF = Backoff()


def resolve(given: Mapping[str, Any]) -> ResolvedStepOptions:
    """Check the options, which mean for a try what they mean for a task's attempt."""
    if unknown := [name for name in given if name not in StepOptions.__annotations__]:
        known = ", ".join(StepOptions.__annotations__)
        raise InvalidTask(f"{unknown[0]}: not an option of a step; those are {known}")
    checked = options.resolve({name: value for name, value in given.items() if name != "retry_on"})
    retry_on = checked_retry_on(given.get("retry_on"))
    if given.get("cost") is not None and not checked.limit:
        raise InvalidTask("cost: it is taken from a limit, and this step has none; give it a limit too")
    is_retried = checked.backoff is not None or retry_on is not None
    return ResolvedStepOptions(
        checked.max_attempts or (DEFAULT_MAX_ATTEMPTS if is_retried else None),
        checked.backoff or _DEFAULT_BACKOFF,
        retry_on,
        checked.timeout,
        checked.limit or (),
        checked.cost,
    )
