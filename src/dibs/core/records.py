"""Tasks, steps and limits as they cross the store contract.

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
# A store remembers a request for this long, so no client may resend one for longer.
RESEND_WINDOW = 300 * SECOND
# The most rows that one call handles for each kind of bulk work, such as timers or deletions.
BATCH_SIZE = 500
# The most tasks that one exchange claims, settles or renews, and the bytes at which it takes no more.
EXCHANGE_ROWS = 2_000
EXCHANGE_BYTES = 4 << 20
# A limit keeps room for a waiter only if a claim has asked for the waiter's lane this recently.
ASKED_LATELY = 5 * SECOND
# Below this depth in a run, the link of a deleted task with one child is not kept.
LINKED_DEPTH = 100
GROUP_COUNT = 1_000  # A listing of groups counts this many tasks of each.
MAX_ENTRIES = 1_000  # A task's history keeps only its newest entries.
# The upper bounds of the run-time histogram. The tally `run_le_<index>` counts only its own bucket.
RUN_BUCKETS = (10_000, 100_000, SECOND, 10 * SECOND, 60 * SECOND, 600 * SECOND)

# The errors that a store writes by itself. All others are JSON objects made by a client.
LOST = b"lost"
EXPIRED = b"expired"
UPSTREAM = b"upstream:"  # followed by the parent's id
SPAWNER_CANCELLED = b"spawner:"  # followed by the id of the task that was cancelled with its descendants

SIGNAL = "signal:"  # A signal is stored as a step whose name has this prefix.
FORKING = SIGNAL + "$fork"  # A fork waits for this signal until its steps have been copied.
# An edit of the due time leaves a signal with this prefix, which ends the backoff of a step.
DUE_EDITED = SIGNAL + "$due:"
ROOT = "root:"  # The label of a spawned task is this prefix and the id of its root.
TAG = "tag:"  # Each of a task's tags is a label with this prefix.
# A store indexes a dead letter under this label while it blocks its line. `Record.labels` never has it.
BLOCKING = "blocking"


class Status(StrEnum):
    """Where a task is in its life. The last four are final."""

    WAITING = "waiting"
    """It waits for other tasks to end, or for a signal."""
    QUEUED = "queued"
    """It runs once it is due and a worker claims it."""
    RUNNING = "running"
    """A worker has claimed it."""
    RETRY_SCHEDULED = "retry_scheduled"
    """An attempt has failed, and another follows."""
    COMPLETED = "completed"
    """It ended with a result."""
    DEAD_LETTER = "dead_letter"
    """It failed and is not retried, unless it is replayed."""
    CANCELLED = "cancelled"
    """It was cancelled, or it expired before it started."""
    UPSTREAM_FAILED = "upstream_failed"
    """It did not run, because a task that it runs after ended without a result."""

    @property
    def final(self) -> bool:
        """Whether a task with this status has ended."""
        return self in FINAL


FINAL = frozenset({Status.COMPLETED, Status.DEAD_LETTER, Status.CANCELLED, Status.UPSTREAM_FAILED})


class Place(StrEnum):
    """Which of a store's indexes holds a task. Users see only its `Status`, which is coarser.

    The place gives `Record.wake_at` its meaning. In the first four, that is when the task expires.
    """

    READY = "ready"  # It is due and in its group, from which a claim takes it if its limits allow.
    BACKLOG = "backlog"  # It is due, but costs more than the burst of the limit `Record.gate`.
    BEHIND = "behind"  # It is due, but another task is first in its order line or its debounce line.
    PARKED = "parked"  # It is due, but a cancelled run of the same work may not have stopped yet.
    TIMER = "timer"  # It is due at `wake_at`.
    LEASED = "leased"  # It is running, and its lease ends at `wake_at`.
    BLOCKED = "blocked"  # It waits for other tasks, a signal or a message, and times out at `wake_at`.
    FINAL = "final"  # It has ended, and is deleted at `wake_at`, which is None while it blocks its line.


class Kind(StrEnum):
    """What a history entry records. The first seven are also the ways that a worker ends an attempt."""

    COMPLETED = "completed"
    FAILED = "failed"
    CRASHED = "crashed"  # The process that ran it died.
    RELEASED = "released"  # It was given back after it had started, as for a snooze or a shutdown.
    SUSPENDED = "suspended"  # Its handler reached a wait that is not over.
    CONTINUED = "continued"  # Its handler asked to start afresh with another payload.
    UNSTARTED = "unstarted"  # It was given back before its handler was called.
    LOST = "lost"  # Its lease ran out.
    CANCELLED = "cancelled"
    EXPIRED = "expired"
    UPSTREAM_FAILED = "upstream_failed"
    REPLAYED = "replayed"
    REVIVED = "revived"  # It runs again because the failed task that stopped it was replayed.
    NOT_REVIVED = "not_revived"
    EDITED = "edited"
    LINE = "line"  # a log line


# These endings do not count against `max_attempts`.
REFUNDED = frozenset({Kind.RELEASED, Kind.SUSPENDED, Kind.UNSTARTED})


class Verdict(StrEnum):
    """The store's answer about one task."""

    OK = "ok"
    MISSING = "missing"
    STALE = "stale"  # The token is not that of the task's current claim.
    CANCELLED = "cancelled"  # The token is that of a cancelled lease.
    SKIPPED = "skipped"  # The task no longer matches the request's filter.
    WRONG_STATE = "wrong_state"
    UNIQUE_TAKEN = "unique_taken"
    SUCCESSOR_PENDING = "successor_pending"  # A task with its debounce key has yet to start.
    NEEDED = "needed"  # An unfinished dependent needs its result.
    PARENT_GONE = "parent_gone"
    PARENT_FAILED = "parent_failed"
    CYCLE = "cycle"
    CONFLICT = "conflict"
    TIMED_OUT = "timed_out"  # The wait for this signal has timed out.


class Action(StrEnum):
    """What an operator can do to a task."""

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


class Permit(Struct, frozen=True, array_like=True):
    """What a step needs from its limits. Their keys differ from each other and from the task's own."""

    step: str
    limits: tuple[Rule, ...]
    cost: float = 1.0


class Wait(Struct, frozen=True, array_like=True):
    """The things that a suspended task waits for. Any one of them wakes it."""

    signals: tuple[str, ...] = ()  # the names of their steps
    channels: dict[str, int] = {}  # Each maps to the position after which it waits for an entry.
    tasks: tuple[str, ...] = ()  # It has gathered each of them.


class Hook(Struct, frozen=True, array_like=True):
    """The task to enqueue when another becomes a dead letter."""

    name: str
    queue: str = "default"
    priority: int = 0


class InsertParams(Struct, gc=False):
    """A new task. `core/fast_paths.py` says which of these fields a store's fast paths may meet."""

    id: str
    name: str
    queue: str
    payload: bytes
    spec: bytes = b""  # the options that only clients and workers read
    priority: int = 0
    delay: int = 0
    run_at: int | None = None  # If this is set, `delay` is ignored.
    max_attempts: int | None = None
    keep: int | None = None
    digest: str | None = None  # of the payload, when the id derives from a key
    # A random number below 2**52. It tells a resend from a new request for the same derived id.
    origin: int = 0
    after: tuple[str, ...] = ()  # the distinct ids of its parents
    runs_after_failure: bool = False
    unique: str | None = None
    expires: int | None = None
    # Their keys are distinct. None means that a worker may attach the limits that the handler declares.
    limits: tuple[Rule, ...] | None = None
    cost: float = 1.0
    fair: str | None = None
    fair_hash: int = 0  # `rotation.fair_hash(fair)`
    order: str | None = None
    order_skips_dead: bool = False  # As a dead letter it leaves its line instead of blocking it.
    debounce: str | None = None  # Only tasks with the same name share a debounce key.
    # With `debounce`, these two give the due time: see `core/lines.py`.
    quiet: int = 0
    max_wait: int = 0
    spawned_by: str | None = None
    labels: tuple[str, ...] = ()  # distinct strings by which `Query.label` finds it
    on_failure: Hook | None = None


class Record(Struct, gc=False):
    """All that a store holds on a task, except its history, steps and edges."""

    id: str
    seq: int  # its position in enqueue order
    name: str
    queue: str
    status: Status
    place: Place
    priority: int
    run_at: int
    created_at: int
    wake_at: int | None = None  # See `Place`.
    started_at: int | None = None  # of the latest claim
    finished_at: int | None = None
    attempts: int = 0
    max_attempts: int | None = None
    claims: int = 0  # since the last replay, not counting those given back unstarted
    worker: str | None = None  # of the latest claim
    token: str | None = None  # It is kept after completion, so that a resent completion is recognised.
    fence: int = 0
    lease: int = 0  # the length of the latest claim's lease
    keep: int | None = None
    digest: str | None = None
    origin: int = 0
    after: tuple[str, ...] = ()
    runs_after_failure: bool = False
    open_edges: int = 0  # how many of its parents and gathered tasks have not ended
    failed_edges: int = 0  # how many of its parents ended without a result
    awaits: str | None = None  # the wait that suspended it; a store acts on this only if it is a signal
    stopped_by: str | None = None  # the failed task whose replay revives this one
    unique: str | None = None
    expires: int | None = None
    limits: tuple[Rule, ...] | None = None
    cost: float = 1.0
    gate: str | None = None  # the key of the limit in whose backlog it is, or which has let it out of that
    suspect: bool = False  # Its last process died, so its next attempt runs in a process of its own.
    replayed: bool = False
    progress: bytes | None = None
    error: bytes | None = None
    spec: bytes = b""
    result: bytes | None = None
    payload: bytes = b""
    fair: str | None = None
    fair_hash: int = 0
    order: str | None = None
    order_skips_dead: bool = False
    debounce: str | None = None
    # Its positions in its two lines, while it is in them. The lowest position in a line is first.
    order_position: int | None = None
    debounce_position: int | None = None
    spawned_by: str | None = None
    labels: tuple[str, ...] = ()
    on_failure: Hook | None = None
    cancels_spawned: bool = False  # It was cancelled with its descendants.
    wait: Wait | None = None  # It is set only while the task is blocked.
    wanted: Permit | None = None  # the permit that its next claim is to grant
    permits: tuple[Permit, ...] = ()  # those that it holds while it runs


class Stored(Struct):
    """The reply to an enqueue."""

    now: int
    # One item for each new task. It is None if the task was stored as given and queued, or has since been
    # deleted. Otherwise it is the earlier task with its id or its unique string, the pending task that took
    # its payload, or itself if it has parents or was stored as cancelled.
    records: list[Record | None]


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


class Step(Struct, array_like=True, gc=False):
    """A value that is stored for a task under a name: a step's result or failure, a wait, or a signal."""

    name: str
    value: bytes
    at: int
    # For each task that the step enqueued whose unique string was taken: its id, and that of the holder.
    aliases: dict[str, str] = {}
    info: bytes = b""  # when it started, its tries and so on, which only clients read
    position: int = 0  # Steps sort by this and then by name. A step that is loaded with none takes `at`.

    @property
    def cursor(self) -> str:
        """The `start` of the page of steps that follows this one."""
        return f"{self.position}:{self.name}"


class Change(Struct):
    """An operator's action on up to BATCH_SIZE tasks."""

    request: str  # identifies it when it is resent
    action: Action
    ids: list[str]
    error: bytes | None = None  # a cancellation's reason
    status: Status | None = None  # Tasks in any other status are skipped.
    older_than: int | None = None  # Tasks that ended less than this long ago are skipped.
    descendants: bool = False  # A cancel also sets `cancels_spawned`, even of a task that is final.


class Edit(Struct):
    """An operator's change to one task. A field that is None stays as it is."""

    request: str  # identifies it when it is resent
    task_id: str
    note: bytes  # the data of the history entry
    payload: bytes | None = None
    run_at: int | None = None
    delay: int | None = None  # It sets `run_at` to this long from now, and is never given with that.
    priority: int | None = None
    queue: str | None = None


class LimitState(Struct):
    """How much of a limit is in use. `core/token_bucket.py` has the arithmetic."""

    rule: Rule  # the one in force
    used: int = 0  # concurrency slots
    tokens: float = 0.0  # what was left of the rate at the instant `at`
    at: int = 0
    held_until: int = 0  # Until then it starts no task.
    users: int = 0  # unfinished tasks that name it
    # While an operator has set the limit: what they set, and what the latest task declared.
    override: Rule | None = None
    declared: Rule | None = None


class Share(Struct, array_like=True):
    """The weight that an operator has given a fair key."""

    key: str
    weight: float


class Bundle(Struct):
    """A task as it is exported."""

    record: Record
    entries: list[Entry] = []
    steps: list[Step] = []
    gathered: list[str] = []  # the sorted ids of the tasks that it has gathered
    # Where the next page starts, if `entries` or `steps` holds only the first.
    more_entries: str | None = None
    more_steps: str | None = None
    # The ids that its link leads up through: those of deleted tasks, and last the first that is not one.
    ancestors: list[str] = []


class Finding(Struct, frozen=True):
    """The result of one check by `Client.doctor`."""

    level: str
    """One of "ok", "warning" and "danger"."""
    topic: str
    """What was checked, such as "workers"."""
    message: str
    """What was found, with the remedy if there is one."""
