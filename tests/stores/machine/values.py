"""What the model holds. Whatever a store indexes or counts, the model works out afresh by looking."""

from dataclasses import dataclass, field

from msgspec.structs import replace

from dibs.core.records import KEEP_COMPLETED, KEEP_FAILED, InsertParams, Permit, Rule, Status, Wait

OPEN, OK, FAILED = "open", "ok", "failed"


def debounce_line(insert_params):
    return insert_params.debounce and (insert_params.name, insert_params.debounce)


@dataclass(eq=False)
class Task:
    insert_params: InsertParams
    seq: int
    created_at: int
    run_at: int
    max_attempts: int | None
    limits: tuple[Rule, ...] | None
    payload: bytes
    spec: bytes
    status: Status = Status.WAITING
    started_at: int | None = None
    finished_at: int | None = None
    attempts: int = 0
    claims: int = 0
    worker: str | None = None
    token: str | None = None
    awaits: str | None = None
    stopped_by: str | None = None
    suspect: bool = False
    replayed: bool = False
    was_claimed: bool = False
    cancels_spawned: bool = False
    wait: Wait | None = None
    wanted: Permit | None = None
    permits: tuple[Permit, ...] = ()
    progress: bytes | None = None
    result: bytes | None = None
    error: bytes | None = None
    sleeping: bool = False  # its due time had not come when the store last looked
    timeout_at: int | None = None  # of its wait
    spared_at: int | None = None  # when maintenance last found it old enough to delete, but needed
    cause: tuple | None = None  # what made it due in this call, and its rank among those that this did
    is_waiter: bool = False  # Its one limit is known to have refused it, and not to have freed it.
    was_too_costly: bool = False  # A claim may have moved it to a backlog.
    parents: dict = field(default_factory=dict)  # id -> the state that this task last saw it in
    steps: dict = field(default_factory=dict)
    history: list = field(default_factory=list)

    @property
    def id(self):
        return self.insert_params.id

    @property
    def lane(self):
        return self.insert_params.queue, self.insert_params.name

    @property
    def priority(self):
        return self.insert_params.priority

    @property
    def fair(self):
        return self.insert_params.fair

    @property
    def age(self):
        return self.run_at, self.seq

    def cost_at(self, key):
        return self.insert_params.cost if key in self.own_keys else self.wanted.cost

    @property
    def order_line(self):
        return self.insert_params.order

    @property
    def debounce_line(self):
        return debounce_line(self.insert_params)

    @property
    def lines(self):
        return [line for line in (self.debounce_line, self.order_line) if line]

    @property
    def blocks(self):
        """Whether it is a dead letter that keeps its place in its order line."""
        params = self.insert_params
        return self.status is Status.DEAD_LETTER and bool(params.order) and not params.order_skips_dead

    @property
    def own_keys(self):
        return [rule.key for rule in self.limits or ()]

    @property
    def keys(self):
        """Those of the limits from which its next claim takes."""
        return [*self.own_keys, *(rule.key for rule in self.wanted.limits)] if self.wanted else self.own_keys

    @property
    def used_keys(self):
        return [*self.keys, *(rule.key for permit in self.permits for rule in permit.limits)]

    @property
    def state(self):
        return OK if self.status is Status.COMPLETED else FAILED if self.status.final else OPEN

    @property
    def pending(self):
        return self.status in (Status.QUEUED, Status.RETRY_SCHEDULED)

    @property
    def due(self):
        return self.pending and not self.sleeping

    @property
    def expires_at(self):
        if self.due and self.insert_params.expires is not None and not self.claims:
            return self.run_at + self.insert_params.expires
        return None

    @property
    def kept_until(self):
        if self.blocks:
            return None
        usual = KEEP_COMPLETED if self.status is Status.COMPLETED else KEEP_FAILED
        return self.finished_at + (usual if self.insert_params.keep is None else self.insert_params.keep)


@dataclass(eq=False)
class Claim:
    task: Task
    token: str
    lease: int
    until: int
    slots: list
    fence: int = 0
    cancelled_lease: bool = False


@dataclass
class Subscription:
    names: dict | None
    queues: list | None
    asked_at: int | None = None
    perhaps_asked_at: int | None = None  # This also counts resends, which a store is free to ignore.
    cursors: dict = field(default_factory=dict)  # priority -> every cursor that the store may have

    def wants(self, task):
        queue, name = task.lane
        return (self.names is None or name in self.names) and (self.queues is None or queue in self.queues)


@dataclass
class Bucket:
    declared: Rule
    at: int
    tokens: float = 0.0
    held_until: int = 0
    override: Rule | None = None

    @property
    def rule(self):
        if not self.override:
            return self.declared
        rated = self.override if self.override.rate else self.declared
        return replace(rated, concurrency=self.override.concurrency or self.declared.concurrency)

    def exceeded_by(self, cost):
        return bool(self.rule.rate) and cost > self.rule.burst

    def level(self, now):
        return min(self.rule.burst, self.tokens + (now - self.at) * self.rule.rate / self.rule.per)

    def price(self, cost):
        return min(cost, self.rule.burst)

    def affords_at(self, cost, now):
        short = self.price(cost) - self.level(now)
        return max(self.held_until, now + (short * self.rule.per / self.rule.rate if short > 0 else 0))

    def spend(self, cost, now):
        self.take(self.price(cost), now)

    def take(self, amount, now):
        self.tokens, self.at = min(self.rule.burst, self.level(now) - amount), now

    def define(self, declared, override, now):
        level = self.level(now) if self.rule.rate else None
        self.declared, self.override, self.at = declared, override, now
        self.tokens = self.rule.burst if level is None else level
