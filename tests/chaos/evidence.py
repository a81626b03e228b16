"""All that is known after a run: the histories, beside what the store has kept."""

import functools
import math
import sys
from itertools import pairwise

import msgspec

from dibs.core import codec
from dibs.core.records import SECOND, Kind, Rule, Status
from dibs.core.task_spec import read_spec
from tests.chaos.causes import LATEST_ARRIVAL, Causes
from tests.chaos.history import (
    EPOCH,
    LEASE,
    Acked,
    Changed,
    Deleting,
    Fault,
    Fleeting,
    Granted,
    Raised,
    Sending,
    Started,
    grouped,
    unstepped,
)
from tests.chaos.spans import Span, Spans

UNHEARD = " (unheard)"  # marks the token of a claim that its worker never heard of
_read_spec = functools.lru_cache(100)(read_spec)


class Attempt(msgspec.Struct, gc=False):
    """A claim that has ended, as the store tells it."""

    token: str
    worker: str
    began: int
    ended: int
    kind: Kind
    error: str | None = None  # its type


class Kept(msgspec.Struct, gc=False):
    id: str
    name: str
    label: str | None
    status: Status
    attempts: list[Attempt]
    result: list[int] | None = None
    tick: str | None = None  # from its metadata, because a step back can change its due time
    finished_at: int | None = None
    after: tuple[str, ...] = ()
    open_edges: int = 0
    failed_edges: int = 0
    skips: int = 0  # times that it ended as upstream_failed
    limits: tuple[Rule, ...] = ()
    steps: dict[str, int] = {}  # the fence that each was made under
    fair: str | None = None
    order: str | None = None
    order_skips_dead: bool = False
    debounce: str | None = None
    deleted_at: int | None = None  # no later than the deletion
    has_hook: bool = False
    hook_for: str | None = None  # the id of the task whose death enqueued it
    replays: int = 0
    channel: str | None = None
    says: tuple[int, ...] = ()  # the messages that it is to publish there
    number: int | None = None  # the value of the signal that it is to receive
    queue: str = "default"
    created_at: int = 0
    used: int = 0  # attempts, by the store's own count
    unique: str | None = None
    tags: tuple[str, ...] = ()
    origin: str | None = None  # its header of that name


def kept(bundle, epoch=EPOCH):
    task = bundle.record
    attempts = [
        Attempt(e.token, e.worker, e.started_at, e.at, e.kind, e.data and codec.decode_error(e.data).type)
        for e in bundle.entries
        if e.token
    ]
    if task.status is Status.COMPLETED:
        attempts.append(Attempt(task.token, task.worker, task.started_at, task.finished_at, Kind.COMPLETED))
    for attempt in attempts:
        attempt.began, attempt.ended = unstepped(attempt.began, epoch), unstepped(attempt.ended, epoch)
        attempt.worker = sys.intern(attempt.worker)
    payload, spec = msgspec.json.decode(task.payload), _read_spec(task.spec)
    return Kept(
        id=task.id,
        name=sys.intern(task.name),
        label=payload.get("label") or payload.get("item"),
        status=task.status,
        attempts=attempts,
        result=task.result and [item for item in msgspec.json.decode(task.result) if isinstance(item, int)],
        tick=spec.meta.get("tick"),
        finished_at=unstepped(task.finished_at, epoch),
        after=task.after,
        open_edges=task.open_edges,
        failed_edges=task.failed_edges,
        skips=sum(entry.kind is Kind.UPSTREAM_FAILED for entry in bundle.entries),
        limits=task.limits or (),
        steps={
            step.name.removeprefix("step:"): msgspec.json.decode(step.value)[0]
            for step in bundle.steps
            if step.name.startswith("step:")
        },
        fair=task.fair,
        order=task.order,
        order_skips_dead=task.order_skips_dead,
        debounce=task.debounce,
        has_hook=task.name in ("once", "doomed", "mended", "poisoned"),
        hook_for=payload.get("failure", {}).get("task_id"),
        replays=sum(entry.kind is Kind.REPLAYED for entry in bundle.entries),
        channel=payload.get("channel"),
        says=tuple(payload.get("messages", ())),
        number=payload.get("number"),
        queue=sys.intern(task.queue),
        created_at=unstepped(task.created_at, epoch),
        used=task.attempts,
        unique=task.unique,
        tags=spec.tags,
        origin=spec.headers.get("origin"),
    )


class Evidence:
    """`balance` is None without an account. `locks`: on this store, a frozen client can hold up the rest."""

    def __init__(self, tasks, events, balance=None, locks=False):
        self.tasks = {task.id: task for task in tasks}
        self.balance = balance
        self.locks = locks
        self.events = grouped(events, type)
        faults = grouped(self.events[Fault], lambda fault: fault.kind)
        self.steps_back, self.steps_forward = Spans(faults["clock back"]), Spans(faults["clock forward"])
        # The times in which the store's clock may have been a day behind.
        self.behind = Spans(
            Span(back.began, min((s.ended for s in self.steps_forward.after(back.ended)), default=math.inf))
            for back in faults["clock back"]
        )
        self._add_deleted_tasks()
        # The ids of the tasks that retention has deleted, as it was meant to.
        self.retired = {event.id for event in self.events[Fleeting] if event.id not in self.tasks}
        self._named = grouped(self.tasks.values(), lambda task: task.name)
        children = sorted((t for t in self.named("nap") if "/" in t.label), key=lambda task: task.label)
        self.families = grouped(children, lambda task: task.label.partition("/")[0])  # by a flow's label
        # A resent claim is heard of twice. The first hearing is the one to keep.
        self.grants = {grant.token: grant for grant in sorted(self.events[Granted], key=lambda g: -g.at)}
        self._set_apart_claims_made_twice()
        self.attempts = {attempt.token: attempt for task in self.tasks.values() for attempt in task.attempts}
        self.grants_of = grouped(self.grants.values(), lambda grant: grant.id)
        self.starts = {start.token: start for start in self.events[Started]}
        self.starts_of = grouped(self.events[Started], lambda start: start.id)
        self.raised = {event.token: event for event in self.events[Raised]}
        # A batch with a key may be sent many times. It was stored between its first sending and first reply.
        self._sent = {event.label: event for event in sorted(self.events[Sending], key=lambda e: -e.at)}
        self._acked = {ack.label: ack.at for ack in sorted(self.events[Acked], key=lambda ack: -ack.at)}
        self.causes = Causes(self)

    def named(self, *names):
        return [task for name in names for task in self._named[name]]

    def surely_before(self, label, other):
        """Whether the enqueue with the first label must have taken effect before the other."""
        first, second = self._sent[label], self._sent[other]
        if first.at == second.at and label.rpartition(".")[0] == other.rpartition(".")[0]:
            return first.index < second.index
        return self._acked.get(label, math.inf) < second.at

    def forward_steps(self, began, ended):
        return self.steps_forward.during(began, ended)

    def repeats(self, sent, answered):
        """How often a call may have taken effect again, because a forward step expired its receipt."""
        # A call that took this long may have given up on a try, which can still arrive after the answer.
        is_slow = answered - sent > LEASE * SECOND
        return len(self.forward_steps(sent, answered + is_slow * LATEST_ARRIVAL))

    def may_have_come_late(self, label):
        """Whether the enqueue with this label may have taken effect again after it was answered."""
        sent, answered = self._sent[label].at, self._acked.get(label, math.inf)
        return answered - sent > LEASE * SECOND and answered < math.inf and self.repeats(sent, answered)

    def settings(self, key):
        """Yield (value, since, until) for each time in which an override or a pause was surely in force."""
        notes = [change for change in self.events[Changed] if change.key == key]
        notes.sort(key=lambda change: (change.began, bool(change.ended)))
        changes, doubted_until = {change.began: change for change in notes}, -math.inf
        for began, until in pairwise([*changes, math.inf]):
            change = changes[began]
            if change.value and change.ended and began > doubted_until:
                yield change.value, change.ended, until
            # A change whose sender was killed or gave up may still arrive after the next one.
            if not change.ended or self.repeats(began, change.ended):
                doubted_until = until + LATEST_ARRIVAL

    def _add_deleted_tasks(self):
        lives = {}
        for event in sorted(self.events[Deleting], key=lambda event: event.at):
            task = msgspec.json.decode(event.task, type=Kept)
            task.deleted_at = event.at
            lives.setdefault((task.id, task.created_at), task)
        for task in lives.values():
            first = self.tasks.setdefault(task.id, task)
            # A forward step expires the receipt that keeps a resent enqueue from storing it again.
            if first is not task and self.forward_steps(first.deleted_at or math.inf, task.created_at):
                first.attempts += task.attempts
                first.replays += 1

    def _set_apart_claims_made_twice(self):
        """A long forward step expires receipts, so a resent claim may give its tokens to other tasks too.

        The worker never heard of one of the two sets. Their lost leases still need a cause.
        """
        for task in self.tasks.values():
            for attempt in task.attempts:
                grant = self.grants.get(attempt.token)
                if grant and grant.id != task.id and self.forward_steps(*sorted([attempt.began, grant.at])):
                    attempt.token += UNHEARD
