"""The values that cross the store contract.

Instants are microseconds since the Unix epoch by the store's clock, and durations are microseconds.
Every `bytes` field is opaque to the store.
"""

from __future__ import annotations

from enum import StrEnum

from msgspec import Struct

SECOND = 1_000_000
DAY = 86_400 * SECOND

DEFAULT_MAX_ATTEMPTS = 3
KEEP_COMPLETED = 7 * DAY
KEEP_FAILED = 30 * DAY
# Receipts last this long, so no client may resend for longer.
RESEND_WINDOW = 300 * SECOND
# How much of each kind of bulk work one call does.
BATCH_SIZE = 500
# The most tasks that one exchange claims, settles or renews, and the bytes at which it takes no more.
EXCHANGE_ROWS = 2_000
EXCHANGE_BYTES = 4 << 20
MAX_ENTRIES = 1_000
# Upper bounds of the run-time histogram; tally `run_le_<index>` counts one bucket, not a running sum.
RUN_BUCKETS = (10_000, 100_000, SECOND, 10 * SECOND, 60 * SECOND, 600 * SECOND)

# The errors that a store writes by itself. All others are JSON objects made by a client.
LOST = b"lost"
EXPIRED = b"expired"
UPSTREAM = b"upstream:"  # followed by the parent's id

SIGNAL = "signal:"  # a signal is kept as the step of this prefix and its name


class Status(StrEnum):
    """Where a task is in its life. The last four are final."""

    WAITING = "waiting"
    QUEUED = "queued"
    RUNNING = "running"
    RETRY_SCHEDULED = "retry_scheduled"
    COMPLETED = "completed"
    DEAD_LETTER = "dead_letter"
    CANCELLED = "cancelled"
    UPSTREAM_FAILED = "upstream_failed"

    @property
    def final(self) -> bool:
        return self in FINAL


FINAL = frozenset({Status.COMPLETED, Status.DEAD_LETTER, Status.CANCELLED, Status.UPSTREAM_FAILED})


class Place(StrEnum):
    """The one index that holds a task. It gives `Record.wake_at` its meaning."""

    READY = "ready"  # in its lane; wake_at: when it expires unstarted
    BACKLOG = "backlog"  # due, behind the limit `gate`; wake_at: as above
    PARKED = "parked"  # due, behind a ghost; wake_at: as above
    TIMER = "timer"  # due later; wake_at: run_at
    LEASED = "leased"  # running; wake_at: when the lease ends
    BLOCKED = "blocked"  # on edges or a signal; wake_at: when the wait for a signal times out
    FINAL = "final"  # wake_at: when to delete it


class Kind(StrEnum):
    """What a history entry records. The first six are also the ways a holder ends its attempt."""

    COMPLETED = "completed"
    FAILED = "failed"
    CRASHED = "crashed"
    RELEASED = "released"
    SUSPENDED = "suspended"
    UNSTARTED = "unstarted"
    LOST = "lost"
    CANCELLED = "cancelled"
    EXPIRED = "expired"
    UPSTREAM_FAILED = "upstream_failed"
    REPLAYED = "replayed"
    REVIVED = "revived"
    NOT_REVIVED = "not_revived"
    LINE = "line"


REFUNDED = frozenset({Kind.RELEASED, Kind.SUSPENDED, Kind.UNSTARTED})


class Verdict(StrEnum):
    """The store's answer about one task."""

    OK = "ok"
    MISSING = "missing"
    STALE = "stale"  # not the current token
    CANCELLED = "cancelled"  # the token of a ghost
    SKIPPED = "skipped"  # the task no longer matches the request's filter
    WRONG_STATE = "wrong_state"
    UNIQUE_TAKEN = "unique_taken"
    NEEDED = "needed"
    PARENT_GONE = "parent_gone"
    PARENT_FAILED = "parent_failed"
    CYCLE = "cycle"
    CONFLICT = "conflict"
    TIMED_OUT = "timed_out"  # the wait for this signal has timed out


class Action(StrEnum):
    CANCEL = "cancel"
    REPLAY = "replay"
    REPLAY_FRESH = "replay_fresh"
    DELETE = "delete"


class Rule(Struct, frozen=True, array_like=True):
    """A limit's definition, with its key filled in. Zero means no such bound."""

    key: str
    concurrency: int = 0
    rate: float = 0.0
    per: int = SECOND
    burst: float = 0.0


class InsertParams(Struct, gc=False):
    """A task to be stored."""

    id: str
    name: str
    queue: str
    payload: bytes
    spec: bytes = b""  # the options that only clients and workers read
    priority: int = 0
    delay: int = 0
    run_at: int | None = None  # wins over delay
    max_attempts: int | None = None
    keep: int | None = None
    digest: str | None = None  # of the payload, when the id derives from a key
    origin: int = 0  # tells a resend from a new request for the same derived id; below 2**52
    after: tuple[str, ...] = ()  # distinct ids
    runs_after_failure: bool = False  # runs even if a parent failed
    unique: str | None = None
    expires: int | None = None
    limits: tuple[Rule, ...] | None = None  # distinct keys; None: the handler's own may be attached
    cost: float = 1.0


class Record(Struct, gc=False):
    """All that a store holds on a task, but for its history, steps and edges."""

    id: str
    seq: int  # enqueue order
    name: str
    queue: str
    status: Status
    place: Place
    priority: int
    run_at: int
    created_at: int
    wake_at: int | None = None
    started_at: int | None = None  # of the latest claim
    finished_at: int | None = None
    attempts: int = 0
    max_attempts: int | None = None
    claims: int = 0  # since the last replay, less those given back unstarted
    worker: str | None = None  # of the latest claim
    token: str | None = None  # while running, and once completed
    fence: int = 0
    lease: int = 0
    keep: int | None = None
    digest: str | None = None
    origin: int = 0
    after: tuple[str, ...] = ()
    runs_after_failure: bool = False
    open_edges: int = 0  # edges in, of both kinds, whose parent has not ended
    failed_edges: int = 0  # `after` edges in whose parent ended without a result
    awaits: str | None = None  # the step it is suspended on; only a SIGNAL one matters to the store
    stopped_by: str | None = None  # the failed task whose replay revives this one
    unique: str | None = None
    expires: int | None = None
    limits: tuple[Rule, ...] | None = None
    cost: float = 1.0
    gate: str | None = None  # the limit whose backlog it is in, or heads
    suspect: bool = False  # its process died under it
    replayed: bool = False
    progress: bytes | None = None
    error: bytes | None = None
    spec: bytes = b""
    result: bytes | None = None
    payload: bytes = b""


class Stored(Struct):
    """The reply to an enqueue."""

    now: int
    # One per draft. None: stored as given and queued, or since deleted. Otherwise the task that answers
    # it: an earlier one with its id, the holder of its unique string, or itself if it has parents.
    records: list[Record | None]


class Job(Struct, array_like=True, gc=False):
    """A claimed task: just what running it takes."""

    id: str
    token: str
    fence: int
    name: str
    queue: str
    payload: bytes
    spec: bytes
    attempt: int
    max_attempts: int  # DEFAULT_MAX_ATTEMPTS where the task has none
    after: tuple[str, ...]
    suspect: bool
    has_no_limits: bool  # its `limits` is None
    cost: float


class Outcome(Struct, array_like=True, gc=False):
    """How an attempt ended, and the transition that the policy chose for it."""

    id: str
    token: str
    kind: Kind
    status: Status  # any but running, cancelled and upstream_failed
    data: bytes | None = None  # the result, the error, or why it was given back
    # Until it is due again; None keeps its due time, and so its turn. If waiting: the signal's timeout.
    delay: int | None = None
    awaits: str | None = None
    hold: str | None = None  # a limit to stop for `delay`
    limits: tuple[Rule, ...] | None = None  # to attach, if it has none
    stopped_by: str | None = None
    forget: tuple[str, ...] = ()  # steps to delete


class Renewal(Struct, array_like=True, gc=False):
    id: str
    token: str
    lease: int | None = None  # None: the claim's own length


class ClaimRequest(Struct):
    """A request for tasks."""

    requester: str  # with `turn`, names this request; a worker keeps one session and counts turns
    turn: int
    worker: str
    lease: int
    tokens: list[str]  # one for each task wanted, used in order
    names: dict[str, int | None] | None = None  # each with the max_attempts to stamp; None: any name
    queues: list[str] | None = None
    repeat: bool = False  # an earlier try went unanswered
    full: bool = False  # also return the Records
    # The claim may stop once its payloads add up to this, so one of any size can always be claimed.
    # PostgreSQL does not stop, so callers also ask for fewer tasks when payloads are large.
    max_bytes: int = EXCHANGE_BYTES
    unseen: bool = False  # no reply has reached anyone, so a resend may give back what exceeds max_bytes

    def filled_by(self, jobs: list[Job]) -> bool:
        """Whether the claim stopped at one of its bounds, so that another may find more."""
        return len(jobs) == len(self.tokens) or sum(len(job.payload) for job in jobs) >= self.max_bytes


class Exchange(Struct):
    outcomes: list[Outcome] = []
    renewals: list[Renewal] = []
    claim_request: ClaimRequest | None = None
    maintenance: bool = False
    recover: bool = False
    linger: bool = False  # renewals extend ghosts too: the sender's code is still running
    apart: bool = False  # the outcomes may be settled beside the rest, and not before it
    # A demand whose reply has not arrived. The tasks that it took are renewed, but not returned.
    undelivered: ClaimRequest | None = None
    # After the clock has stepped back: limits to move to the present, if they were last used in the future.
    rewind: list[str] | None = None
    recover_until: int | None = None  # Recover nothing if the store's time is later: its clock has stepped.


class Reply(Struct):
    now: int
    settled: list[Verdict]  # one per outcome
    renewed: list[tuple[Verdict, int]]  # one per renewal, with the new expiry or 0
    jobs: list[Job]  # best first
    records: list[Record]  # one per job, if the demand was `full`
    # The earliest instant at which upkeep or recovery has work; at most `now` if some was left undone.
    # It may be too early, never too late. Deleting receipts and cells does not count.
    # It means nothing unless the exchange had `maintenance`.
    next_at: int | None
    more: bool  # edges are left to settle, or the claim stopped at its stride
    cancels: int  # grows whenever a running task is cancelled

    @property
    def overdue(self) -> bool:
        """After upkeep: whether some was left undone, or a lease has expired."""
        return self.next_at is not None and self.next_at <= self.now


class Entry(Struct, array_like=True):
    """One line of a task's history."""

    at: int
    kind: Kind
    data: bytes | None = None
    # The rest is set when the entry ends an attempt.
    attempt: int = 0
    worker: str | None = None
    started_at: int | None = None
    token: str | None = None


class Step(Struct, array_like=True):
    name: str
    value: bytes
    at: int
    aliases: dict[str, str] = {}  # draft id -> the unique holder that answered in its stead


class Change(Struct):
    """An operator's action on up to BATCH_SIZE tasks."""

    request: str
    action: Action
    ids: list[str]
    error: bytes | None = None  # a cancellation's reason
    status: Status | None = None  # skip tasks in any other
    older_than: int | None = None  # skip tasks that ended less than this long ago


class Query(Struct):
    status: Status | None = None
    queue: str | None = None
    name: str | None = None
    before: int | None = None  # a seq
    limit: int = 100
    slim: bool = False  # payload and result are left unread


class Lane(Struct):
    """The figures of one (queue, name)."""

    queue: str
    name: str
    counts: dict[str, int]  # by status; zeros may be left out
    delayed: int  # queued or retry_scheduled, and not yet due
    # The earliest due time among its overdue timers, the heads of its 16 highest priorities, and the heads
    # of its backlogs behind limits.
    oldest: int | None
    # Running totals, zeros left out: started, wait_time, completed, run_time, run_le_<index>,
    # retried, dead_letter, recovered, stale.
    tallies: dict[str, int]


class QueueCounts(Struct):
    now: int
    lanes: list[Lane]  # every lane that has ever held a task
    pauses: list[tuple[str, str]]  # (queue, name), where "" matches any
    fence: int


class LimitState(Struct):
    """A limit's state."""

    rule: Rule
    used: int = 0
    tokens: float = 0.0  # as of `at`
    at: int = 0
    held_until: int = 0
    users: int = 0  # unfinished tasks that name it


class Edge(Struct, array_like=True):
    """The task at the other end of an edge."""

    id: str
    name: str
    status: Status


class Detail(Struct):
    """One task with its surroundings, as of one instant."""

    now: int
    record: Record
    entries: list[Entry]  # oldest first
    steps: list[Step]  # by time, then name
    # Up to 100 each. Parents: those that have failed, then unfinished, then completed.
    parents: list[Edge]
    dependents: list[Edge]
    limit_states: list[LimitState]  # of its limits that exist, in its own order
    paused: bool
    ahead: int  # if ready: the tasks before it in the lanes of its queue, counted up to 1,000
    # Where the next page starts, if `entries` or `steps` holds only the first.
    more_entries: str | None = None
    more_steps: str | None = None


class KeyValue(Struct):
    """A small shared value: a worker's announcement, or a schedule's cursor."""

    name: str
    value: bytes
    version: int
    at: int


class Bundle(Struct):
    """A task as it is exported."""

    record: Record
    entries: list[Entry] = []
    steps: list[Step] = []
    gathered: list[str] = []  # parents by `watch`, sorted
    # Where the next page starts, if `entries` or `steps` holds only the first.
    more_entries: str | None = None
    more_steps: str | None = None


class Finding(Struct, frozen=True):
    """One line of `dibs doctor`."""

    level: str  # "ok", "warning" or "danger"
    topic: str
    message: str
