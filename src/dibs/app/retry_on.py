"""`retry_on`: which errors are worth another attempt of a task, or another try of a step."""

from __future__ import annotations

import contextlib
import inspect
import logging
from typing import Any, cast, get_args

from dibs.app import callables, causes
from dibs.app.control import EndRun, Retry, Snooze
from dibs.app.definition import RetryOn
from dibs.errors import InvalidTask, shown

log = logging.getLogger("dibs.worker")


def checked_retry_on(rule: Any) -> RetryOn | None:
    """Return the rule as one exception class, a flat tuple of them, or a predicate."""
    if rule is None or (isinstance(rule, type) and issubclass(rule, BaseException)):
        return rule
    if isinstance(rule, tuple | list | set | frozenset) or get_args(rule):
        members = tuple(map(checked_retry_on, get_args(rule) or rule))
        if all(isinstance(member, type | tuple) for member in members):
            return tuple(kind for one in members for kind in (one if isinstance(one, tuple) else [one]))  # type: ignore[misc]
    elif callable(rule) and not isinstance(rule, type):
        if inspect.iscoroutinefunction(rule):
            raise InvalidTask("retry_on: the predicate is never awaited; write a plain def")
        try:
            callables.signature_of(rule, follow_wrapped=False).bind(None)
        except TypeError:
            raise InvalidTask("retry_on: the predicate must take one argument, the exception") from None
        except ValueError:  # Some built-in functions have no signature to check.
            pass
        return cast(RetryOn, rule)
    raise InvalidTask(f"retry_on: expected exception classes or one predicate, got {shown(rule)}")


def may_retry(error: BaseException, rule: RetryOn | None, owner: str) -> bool:
    """Whether the rule allows a retry after this error. `owner` names the rule's task or step."""
    try:
        return rule is None or _is_retryable(error, rule)
    except BaseException:
        log.exception("retry_on of %s raised, so it is retried as usual", owner)
        return True


def _is_retryable(error: BaseException, rule: Any) -> bool:
    """A class also matches what the error was raised `from`. A group needs each of its members to match."""
    if isinstance(error, Retry | Snooze | EndRun):
        return True
    is_group = isinstance(error, BaseExceptionGroup)
    if isinstance(rule, type | tuple):
        if isinstance(error, rule):
            return True
        cause = error.__cause__
        # The last test ends a chain of causes that leads back to the error.
        if cause and not causes.overlap([error], causes.explicit(cause)) and not is_group:
            return not isinstance(cause, Retry | Snooze | EndRun) and _is_retryable(cause, rule)
    else:
        # A predicate that was written for single errors may read an attribute that a group lacks.
        with contextlib.suppress(AttributeError) if is_group else contextlib.nullcontext():
            if rule(error):
                return True
    return isinstance(error, BaseExceptionGroup) and all(_is_retryable(one, rule) for one in error.exceptions)
