"""The values of an exchange, which is a worker's one call to its store. Units are as in `records`."""

from __future__ import annotations

from hashlib import sha256

import msgspec
from msgspec import Struct

from dibs.core.records import (
    EXCHANGE_BYTES,
    Kind,
    Permit,
    Record,
    Rule,
    Status,
    Verdict,
    Wait,
)


class Job(Struct, array_like=True, gc=False):
    """A claimed task, with only the fields that a worker needs to run it."""

    id: str
    token: str
    fence: int
    name: str
    queue: str
    payload: bytes
    spec: bytes
    attempt: int
    max_attempts: int  # DEFAULT_MAX_ATTEMPTS where the task has none
    # A store may leave out of its reply any of these that end the job with their defaults.
    after: tuple[str, ...] = ()
    suspect: bool = False  # Its last process died, so it is to run in a process of its own.
    has_no_limits: bool = True  # The worker must attach the handler's limits, if it declares any.
    cost: float = 1.0
    has_steps: bool = False  # False means that it surely has none, apart from signals.
    fair: str | None = None
    order: str | None = None
    debounce: str | None = None


class Outcome(Struct, array_like=True, gc=False):
    """How an attempt ended, and the transition that `core/retry.py` chose for it."""

    id: str
    token: str
    kind: Kind
    status: Status  # any but running, cancelled and upstream_failed
    data: bytes | None = None  # the result, the error, or why it was given back
    # The time until it is due again. None keeps its due time, and so its place in the queue.
    # For a task that is to wait, it is the time until that wait times out.
    delay: int | None = None
    awaits: str | None = None
    hold: str | None = None  # the key of a limit that is to start no task for `delay`
    limits: tuple[Rule, ...] | None = None  # the limits to attach to a task that has none
    stopped_by: str | None = None
    # The stored steps to delete with this outcome, by name, so that the next run tries them again.
    forget: tuple[str, ...] = ()
    # With the status waiting, and in place of what `awaits` would say.
    wait: Wait | None = None
    wanted: Permit | None = None  # with the status queued
    # With the kind continued.
    payload: bytes | None = None
    spec: bytes | None = None
    # About how many parents the run gained. Only the worker reads this, to size its batches.
    gathered: int = 0


class Renewal(Struct, array_like=True, gc=False):
    """A request to extend one lease."""

    id: str
    token: str
    lease: int | None = None  # None means the length that the task was claimed with.


class ClaimRequest(Struct):
    """A request for tasks."""

    # These two identify the request when it is resent. A worker keeps one id, and counts its requests.
    requester: str
    turn: int  # the number of this request. It has nothing to do with the turns of fair keys.
    worker: str
    lease: int
    tokens: list[str]  # one for each task wanted, used in order
    # The names to claim, or None for any. Each maps to the max_attempts for a task that has none of its own.
    names: dict[str, int | None] | None = None
    queues: list[str] | None = None
    repeat: bool = False  # An earlier try of this request was not answered.
    full: bool = False  # The reply is to hold whole records as well as jobs.
    # The claim may stop once its payloads add up to this, so one of any size can always be claimed.
    max_bytes: int = EXCHANGE_BYTES
    # `subscription_id(names, queues)`, from a caller that sends the same ones often. Others leave it empty.
    subscription: str = ""

    def subscription_id(self) -> str:
        """The id under which a store remembers what this request asks for."""
        return self.subscription or subscription_id(self.names, self.queues)

    def filled_by(self, jobs: list[Job]) -> bool:
        """Whether the claim stopped at one of its bounds, so that another may find more."""
        return len(jobs) == len(self.tokens) or sum(len(job.payload) for job in jobs) >= self.max_bytes


def subscription_id(names: dict[str, int | None] | None, queues: list[str] | None) -> str:
    """Return an id that is the same for all claim requests with these names and queues."""
    return sha256(msgspec.json.encode([names, queues and sorted(queues)], order="sorted")).hexdigest()[:32]


class Peek(Struct):
    """A question about the tasks that a claim would find, which a worker asks before it fills a bulk call."""

    names: dict[str, int]  # Each name maps to the most tasks that are worth counting.
    queues: list[str] | None = None


class Exchange(Struct):
    """All that a worker tells and asks a store in one call. `Store.exchange` gives the order."""

    outcomes: list[Outcome] = []
    renewals: list[Renewal] = []
    claim_request: ClaimRequest | None = None
    maintenance: bool = False  # Make timers due, expire tasks, and delete what is old.
    recover: bool = False  # Take back the tasks whose leases have run out.
    linger: bool = False  # The renewals also extend cancelled leases, since their code is still running.
    # A claim whose reply has not arrived. The tasks that it took are renewed, but not returned.
    undelivered: ClaimRequest | None = None
    # After the clock has stepped back: limits to move to the present, if they were last used in the future.
    rewind: list[str] | None = None
    recover_until: int | None = None  # Recover nothing if the store's time is later: its clock has stepped.
    peek: Peek | None = None
    # The claim will probably be filled whatever the other parts do, so a store may make it at the same time
    # as those. If it is not filled after all, that store's reply says `more`.
    overlap: bool = False
    # Maintenance may put off deleting old tasks and idle limits for this long, so as to do more at once.
    deletion_slack: int = 0


class Reply(Struct):
    """The reply to an `Exchange`."""

    now: int
    settled: list[Verdict]  # one per outcome
    renewed: list[tuple[Verdict, int]]  # one per renewal, with the new expiry or 0
    jobs: list[Job]  # best first
    records: list[Record]  # one per job, if the claim request was `full`
    # The earliest instant at which maintenance or recovery has work; at most `now` if some was left undone.
    # It may be too early, never too late. Deleting receipts, key-value entries and subscriptions does not
    # count. When a limit is to be reviewed counts only with a claim request and no `overlap`.
    # It means nothing unless the exchange had `maintenance`. Deletions may count `deletion_slack` late.
    next_at: int | None
    more: bool  # Edges are left to settle, or the claim gave up after passing over `BATCH_SIZE` tasks.
    cancels: int  # This grows whenever a running task is cancelled, so a worker knows to renew and ask.
    # For each name of the `Peek` that has ready tasks in open groups of unpaused lanes, after the claim:
    # how many, up to the most that was asked for, and the earliest due time among those counted.
    peeked: dict[str, tuple[int, int]] = {}
    # The ids of the running tasks that this exchange recovered, in any order. A resend does not repeat them.
    recovered: list[str] = []

    @property
    def overdue(self) -> bool:
        """Whether maintenance was left undone, or a lease has expired."""
        return self.next_at is not None and self.next_at <= self.now
