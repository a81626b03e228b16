"""Which errors of a model or tool are worth another try, and how long to wait before it."""

from __future__ import annotations

from http import HTTPStatus
from typing import cast

from pydantic_ai.durable_exec import is_non_retryable, model_error_retry_after
from pydantic_ai.exceptions import ModelHTTPError

import dibs
from dibs.app.introspection import retry_predicate, running_step

DEFAULT_TRIES = 3
_PASSING_REFUSALS = {HTTPStatus.REQUEST_TIMEOUT, HTTPStatus.CONFLICT, HTTPStatus.TOO_MANY_REQUESTS}


def with_retry_rule(options: dibs.StepOptions) -> dibs.StepOptions:
    """Return the options with a `retry_on` that also refuses the errors which no try can mend."""
    if all(options.get(name) is None for name in ("max_attempts", "backoff", "retry_on")):
        return options
    tries, rule = options.get("max_attempts"), options.get("retry_on")
    allows = _may_pass if rule is None else retry_predicate(rule)
    return {
        **options,
        "max_attempts": DEFAULT_TRIES if tries is None else tries,
        "retry_on": lambda error: not is_non_retryable(error) and allows(error),
    }


def delayed_retry(task: dibs.Context, error: Exception, options: dibs.StepOptions) -> dibs.Retry | None:
    """Return what a step should raise so that its next try waits as long as the provider asked.

    The last try gets None, since a fallback model or the handler must then see the provider's own error.
    """
    backoff = options.get("backoff")
    cap = (backoff if isinstance(backoff, dibs.Backoff) else dibs.Backoff()).cap
    delay = model_error_retry_after(error, maximum=cast(float, cap))
    step = running_step(task)
    if delay is None or not step or step.tries >= (options.get("max_attempts") or 1):
        return None
    if not retry_predicate(options.get("retry_on"))(error):
        return None
    return dibs.Retry(max(delay, 0), f"{type(error).__name__}: {error}")


def _may_pass(error: BaseException) -> bool:
    # A bad key or a prompt that is too long is refused again.
    if isinstance(error, ModelHTTPError) and 400 <= error.status_code < 500:
        return error.status_code in _PASSING_REFUSALS
    return True
