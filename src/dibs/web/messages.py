"""The API's requests and answers. Its checks and its OpenAPI document both come from these."""

from __future__ import annotations

from datetime import datetime
from typing import Annotated, Any, Literal

from msgspec import Meta, Struct

from dibs import Claim, Message, Status
from dibs.client.admin import MAX_KEY, MAX_NAME, MAX_WEIGHT, MIN_WEIGHT

MAX_WAIT = 60

Name = Annotated[str, Meta(min_length=1, max_length=MAX_NAME)]
Key = Annotated[str, Meta(min_length=1, max_length=MAX_KEY)]
Seconds = Annotated[float, Meta(ge=0, description="Seconds.")]
Span = Annotated[float, Meta(gt=0, description="Seconds.")]
Count = Annotated[int, Meta(ge=1, le=2**31 - 1)]
Batch = Annotated[int, Meta(ge=1, le=1_000)]
Instant = Annotated[datetime, Meta(tz=True)]
Priority = Annotated[int, Meta(gt=-(2**31), lt=2**31)]
RequestId = Annotated[Name, Meta(description="Repeats with this id take effect once.")]


class Strict(Struct, forbid_unknown_fields=True):
    pass


class Write(Strict, kw_only=True):
    request_id: RequestId | None = None


class Backoff(Strict):
    base: Seconds = 1.0
    factor: Annotated[float, Meta(ge=1)] = 2.0
    cap: Seconds = 3600.0
    jitter: Annotated[float, Meta(ge=0, le=1)] = 0.25


class Limit(Strict):
    """Give a concurrency, a rate or both."""

    key: Key
    concurrency: Count | None = None
    rate: Annotated[float, Meta(gt=0)] | None = None
    per: Span = 1.0
    burst: Annotated[float, Meta(gt=0)] | None = None


class Order(Strict):
    """Tasks with one key run one at a time, in enqueue order."""

    key: Key
    on_dead: Literal["block", "continue"] = "block"


class Debounce(Strict):
    """A pending task with this name and key takes the payload. max_wait defaults to ten times quiet."""

    key: Key
    quiet: Seconds
    max_wait: Seconds | None = None


class TaskFields(Write, kw_only=True):
    payload: dict[str, Any] | None = None
    queue: Name | None = None
    priority: Priority | None = None
    delay: Seconds | None = None
    max_attempts: Count | None = None
    backoff: Seconds | Backoff | None = None
    timeout: Span | None = None
    keep: Seconds | None = None
    unique: Key | None = None
    expires: Span | None = None
    limit: Limit | list[Limit] | None = None
    cost: Annotated[float, Meta(ge=0)] | None = None
    fair: Key | None = None
    order: Key | Order | None = None
    debounce: Debounce | None = None
    on_failure: Name | None = None
    tags: list[Name] | None = None
    headers: dict[str, str] | None = None


class Enqueue(TaskFields):
    name: Name
    run_at: Instant | None = None
    key: Key | None = None
    after: str | list[str] | None = None
    on_upstream_failure: Literal["skip", "run"] | None = None


class Filters(Strict, kw_only=True):
    status: Status | None = None
    queue: Name | None = None
    name: Name | None = None
    key: Key | None = None
    tag: Name | None = None
    root_id: Name | None = None
    since: Annotated[Instant, Meta(description="Enqueued at this time or later.")] | None = None
    until: Annotated[Instant, Meta(description="Enqueued before this time.")] | None = None
    error: Annotated[str, Meta(description="Text in the latest error's type or message.")] | None = None
    short_id: Annotated[str, Meta(description="The last 4 or more characters of the id.")] | None = None
    blocking: Annotated[bool, Meta(description="Only dead letters that block their order keys.")] = False


class Search(Filters):
    limit: Batch = 100
    cursor: Annotated[str, Meta(pattern="^[0-9]{1,15}$")] | None = None


class CountQuery(Filters):
    action: Literal["cancel", "replay", "purge"] | None = None


class ChangeMany(Filters, kw_only=True):
    """as_of comes from a count. No task that was enqueued, or that ended, after that count is changed."""

    as_of: str
    request_id: RequestId | None = None


class CancelMany(ChangeMany, kw_only=True):
    """as_of comes from a count. No task that was enqueued or replayed after that count is cancelled."""

    reason: str | None = None


class ReplayMany(ChangeMany, kw_only=True):
    """as_of comes from a count. No task that ended after that count is replayed."""

    fresh: bool = False


class TenantQuery(Strict):
    cursor: str | None = None


class StepSearch(Strict):
    after: str | None = None
    limit: Batch = 100


# The names and docstrings of these classes are published in the OpenAPI document, so they must not change.
class Demand(Write):
    """The same worker and request_id get the same claims, tokens too: make the id random."""

    worker: Name = "http"
    lease: Span = 30
    names: list[Name] | None = None
    queues: list[Name] | None = None
    max: Batch = 1
    wait: Annotated[Seconds, Meta(description=f"Seconds to wait for a task; cut to {MAX_WAIT}.")] = 0


class Held(Write):
    token: str


class Renew(Held):
    lease: Span | None = None


class Complete(Held):
    result: Any = None


class Failure(Strict):
    message: str
    type: str = "Error"
    traceback: str | None = None


class Fail(Held):
    error: str | Failure
    retry: bool = True


class Release(Held):
    delay: Seconds = 0


class Cancel(Write):
    reason: str | None = None
    descendants: bool = False


class Fork(Write):
    """payload replaces the whole payload, and steps the values of the steps that it names."""

    from_step: Name | None = None
    payload: dict[str, Any] | None = None
    steps: dict[str, Any] | None = None


class Edit(Write):
    """payload replaces the whole payload. A delay of 0 makes the task due now."""

    payload: dict[str, Any] | None = None
    run_at: Instant | None = None
    delay: Seconds | None = None
    priority: Priority | None = None
    queue: Name | None = None


class Replay(Write):
    fresh: bool = False


class Signal(Write):
    name: Name
    value: Any = None


class Publish(Write):
    channel: Key
    value: Any = None
    keep: Span | None = None


class Published(Struct):
    channel: str


class ChannelQuery(Strict):
    channel: Key
    after: Annotated[str, Meta(pattern="^[0-9]{1,18}$", description="A message's cursor.")] | None = None
    limit: Batch = 100
    wait: Annotated[int, Meta(ge=0, description=f"Seconds to wait for one, {MAX_WAIT} at most.")] = 0


class Messages(Struct):
    messages: list[Message]


class StreamQuery(Strict):
    after: Annotated[str, Meta(description="A chunk's cursor.")] | None = None


class Lane(Write):
    """A queue, a name or both; with neither, everything."""

    queue: Name | None = None
    name: Name | None = None


class Resume(Lane):
    """With exact, only the pause that was set with this queue and name is lifted, and none within it."""

    exact: bool = False


class Delete(Write):
    pass


class KeyPage(Strict):
    limit: Batch = 100
    after: Key | None = None


class SetShare(Write):
    """A weight of null restores the default, 1."""

    key: Key
    weight: Annotated[float, Meta(ge=MIN_WEIGHT, le=MAX_WEIGHT)] | None


class SetLimit(Write):
    """Give a concurrency, a rate or both. The one left out stays as the code declares it."""

    key: Key
    concurrency: Count | None = None
    rate: Annotated[float, Meta(gt=0)] | None = None
    per: Span | None = None
    burst: Annotated[float, Meta(gt=0)] | None = None


class ClearLimit(Write):
    key: Key


class Deleted(Struct):
    id: str


class Claims(Struct):
    claims: list[Claim]


class Lease(Struct):
    id: str
    expires_at: datetime


class Cause(Struct, omit_defaults=True):
    type: str
    message: str
    task_id: str | None = None


class Problem(Struct):
    error: Cause
