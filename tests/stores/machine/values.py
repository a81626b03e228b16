"""What the model holds. Whatever a store indexes or counts, the model works out afresh by looking."""

from dataclasses import dataclass, field

from dibs.core.records import KEEP_COMPLETED, KEEP_FAILED, InsertParams, Rule, Status

OPEN, OK, FAILED = "open", "ok", "failed"


@dataclass(eq=False)
class Task:
    insert_params: InsertParams
    order: int
    created_at: int
    run_at: int
    max_attempts: int | None
    limits: tuple[Rule, ...] | None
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
    progress: bytes | None = None
    result: bytes | None = None
    error: bytes | None = None
    sleeping: bool = False  # its due time had not come when the store last looked
    timeout_at: int | None = None  # of the wait for a signal
    spared_at: int | None = None  # when maintenance last found it old enough to delete, but needed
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
    def rank(self):
        return -self.insert_params.priority, self.run_at, self.order

    @property
    def keys(self):
        return [rule.key for rule in self.limits or ()]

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
        usual = KEEP_COMPLETED if self.status is Status.COMPLETED else KEEP_FAILED
        return self.finished_at + (usual if self.insert_params.keep is None else self.insert_params.keep)


@dataclass
class Claim:
    task: Task
    token: str
    lease: int
    until: int
    slots: list
    fence: int = 0
    cancelled_lease: bool = False


@dataclass
class Bucket:
    rule: Rule
    at: int
    tokens: float = 0.0
    held_until: int = 0

    def level(self, now):
        return min(self.rule.burst, self.tokens + (now - self.at) * self.rule.rate / self.rule.per)

    def price(self, cost):
        return min(cost, self.rule.burst)

    def affords_at(self, cost, now):
        short = self.price(cost) - self.level(now)
        return max(self.held_until, now + (short * self.rule.per / self.rule.rate if short > 0 else 0))

    def spend(self, cost, now):
        self.tokens, self.at = self.level(now) - self.price(cost), now

    def define(self, rule, now):
        self.tokens = self.level(now) if self.rule.rate else rule.burst
        self.rule, self.at = rule, now
