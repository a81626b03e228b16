"""`DibsIntegration`, and the observer through which it sees enqueues, runs and failures."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator, Sequence
from typing import TYPE_CHECKING

import sentry_sdk
from sentry_sdk.integrations import Integration
from sentry_sdk.scope import add_global_event_processor, use_isolation_scope

from dibs import Context
from dibs.app.introspection import FailedAttempt, Observer, add_observer, enqueue_metadata
from dibs.contrib.sentry import events, tracing

if TYPE_CHECKING:
    from sentry_sdk._types import Event, Hint


class DibsIntegration(Integration):
    """Pass this in the `integrations` of `sentry_sdk.init`, in producers and in workers.

    With `send_payloads`, events have the task's payload and headers. By default they have them only if
    `send_default_pii` is on, which is an option of version 2 of the SDK.
    """

    identifier = "dibs"
    """The name under which the SDK knows it."""

    def __init__(self, *, send_payloads: bool | None = None) -> None:
        self.send_payloads = send_payloads
        """Whether events have the task's payload and headers, or None to follow `send_default_pii`."""
        self.scope = sentry_sdk.get_isolation_scope()
        """What each run's scope is copied from, so that it has the tags which were set beside `init`."""

    @staticmethod
    def setup_once() -> None:
        """Start to observe this process. The SDK calls this."""
        add_observer(_SentryObserver())
        add_global_event_processor(_without_repeats)


def _enabled() -> DibsIntegration | None:
    integration: DibsIntegration | None = sentry_sdk.get_client().get_integration(DibsIntegration)
    return integration


def _without_repeats(event: Event, hint: Hint) -> Event | None:
    """Drop the event that the logging integration makes of the worker's own line about a failure."""
    record = hint.get("log_record")
    if record and record.name == "dibs.worker" and _enabled():
        return None if getattr(record, "event", None) in ("dead_letter", "crashed") else event
    return event


@contextlib.contextmanager
def _own_scope(integration: DibsIntegration) -> Iterator[sentry_sdk.Scope]:
    with use_isolation_scope(integration.scope), sentry_sdk.isolation_scope() as scope:
        scope.clear_breadcrumbs()
        yield scope


class _SentryObserver(Observer):
    def enqueuing(self, name: str, queue: str | None) -> dict[str, str]:
        return tracing.publish(name, queue) if _enabled() else {}

    @contextlib.contextmanager
    def running(self, ctx: Context) -> Iterator[None]:
        if not (integration := _enabled()):
            yield
            return
        with _own_scope(integration) as scope:
            scope.set_tags(events.tags(ctx.id, ctx.name, ctx.queue))
            # No caller enqueued a schedule's task, and its ticks must not all share the worker's trace.
            metadata = {} if ctx.tick else enqueue_metadata(ctx)
            with tracing.processing(ctx, metadata):
                yield

    def failed(self, attempts: Sequence[FailedAttempt], exception: BaseException | None) -> None:
        if not (integration := _enabled()):
            return
        send_payloads = integration.send_payloads
        if send_payloads is None:
            send_payloads = bool(sentry_sdk.get_client().options.get("send_default_pii"))
        event, hint = events.build(attempts, exception, send_payloads)
        with contextlib.ExitStack() as stack:
            if not tracing.mark_failed():  # The run's process has died, and its scope with it.
                stack.enter_context(_own_scope(integration))
                tracing.continue_trace(attempts[0].metadata)
            # The scope's tags outrank the event's, and in a bulk call they name its first task.
            with sentry_sdk.new_scope() as scope:
                scope.set_tags(events.tags(attempts[0].task_id, attempts[0].name, attempts[0].queue))
                sentry_sdk.capture_event(event, hint)

    def flush(self) -> None:
        if _enabled():
            sentry_sdk.flush()
