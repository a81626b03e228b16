"""All that is known after a run: the histories, beside what the store has kept."""

import math
from collections import defaultdict

import msgspec

from dibs.core import codec
from dibs.core.records import Kind, Rule, Status
from tests.chaos.history import Acked, Deleting, Fault, Granted, Raised, Sending, Started, unstepped

UNHEARD = " (unheard)"  # marks the token of a claim that its worker never heard of


class Attempt(msgspec.Struct):
    """A claim that has ended, as the store tells it."""

    token: str
    worker: str
    began: int
    ended: int
    kind: Kind
    error: str | None = None  # its type


class Kept(msgspec.Struct):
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


def kept_in(store):
    tasks, after = [], 0
    while bundles := store.dump(after, 500):
        tasks += map(kept, bundles)
        after = bundles[-1].record.seq
    return tasks


def kept(bundle):
    task = bundle.record
    attempts = [
        Attempt(e.token, e.worker, e.started_at, e.at, e.kind, e.data and codec.decode_error(e.data).type)
        for e in bundle.entries
        if e.token
    ]
    if task.status is Status.COMPLETED:
        attempts.append(Attempt(task.token, task.worker, task.started_at, task.finished_at, Kind.COMPLETED))
    for attempt in attempts:
        attempt.began, attempt.ended = unstepped(attempt.began), unstepped(attempt.ended)
    payload = msgspec.json.decode(task.payload)
    return Kept(
        id=task.id,
        name=task.name,
        label=payload.get("label") or payload.get("item"),
        status=task.status,
        attempts=attempts,
        result=task.result and [item for item in msgspec.json.decode(task.result) if isinstance(item, int)],
        tick=msgspec.json.decode(task.spec or b"{}").get("meta", {}).get("tick"),
        finished_at=unstepped(task.finished_at),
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
    )


def grouped(items, key):
    groups = defaultdict(list)
    for item in items:
        groups[key(item)].append(item)
    return groups


class Evidence:
    """`balance` is None without an account. `locks`: on this store, a frozen client can hold up the rest."""

    def __init__(self, tasks, events, balance=None, locks=False):
        self.tasks = {task.id: task for task in tasks}
        self.balance = balance
        self.locks = locks
        self.events = grouped(events, type)
        self._add_deleted_tasks()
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

    def surely_before(self, label, other):
        """Whether the enqueue with the first label must have taken effect before the other."""
        first, second = self._sent[label], self._sent[other]
        if first.at == second.at and label.rpartition(".")[0] == other.rpartition(".")[0]:
            return first.index < second.index
        return self._acked.get(label, math.inf) < second.at

    def forward_steps(self, began, ended):
        steps = (fault for fault in self.events[Fault] if fault.kind == "clock forward")
        return [step for step in steps if step.began <= ended and began <= step.ended]

    def _add_deleted_tasks(self):
        for event in sorted(self.events[Deleting], key=lambda event: event.at):
            task = msgspec.json.decode(event.task, type=Kept)
            task.deleted_at = event.at
            self.tasks.setdefault(task.id, task)

    def _set_apart_claims_made_twice(self):
        """A long forward step expires receipts, so a resent claim may give its tokens to other tasks too.

        The worker never heard of the first tasks. Their lost leases still need a cause.
        """
        for task in self.tasks.values():
            for attempt in task.attempts:
                grant = self.grants.get(attempt.token)
                if grant and grant.id != task.id and self.forward_steps(attempt.began, grant.at):
                    attempt.token += UNHEARD
