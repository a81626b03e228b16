"""Random requests, drawn from so few values that they keep running into each other."""

from itertools import count

from msgspec.structs import replace

from dibs.core.exchange import ClaimRequest, Outcome, Peek, Renewal, subscription_id
from dibs.core.records import SECOND, Action, Change, InsertParams, Kind, Rule, Status
from dibs.core.rotation import fair_hash
from tests.stores.machine.operator_requests import OperatorRequests
from tests.stores.machine.run_requests import HOOK_CHOICES, LABELS, SIGNALS, STEPS, RunRequests

NAMES, QUEUES = ["mail", "mail", "sync"], ["main", "main", "main", "slow"]
PLAIN_QUEUE = "plain"  # its tasks have none of the options that keep a store from its short cuts
# A pool of workers is the names and the queues that it asks for.
ONE_NAME_POOLS = [({"mail": None}, None), ({"sync": 4}, None)]
PLAIN_POOLS = [
    (None, [PLAIN_QUEUE]),
    ({"mail": 1, "sync": None}, [PLAIN_QUEUE]),
    ({"mail": None}, [PLAIN_QUEUE]),
]
# Every rate, cost and pause is a binary fraction, so that the model's floats are exact.
RULES = {
    "slots": [Rule("slots", 1), Rule("slots", 1), Rule("slots", 2)],
    "rate": [Rule("rate", 0, 1.0, SECOND, 2.0), Rule("rate", 0, 1.0, 4 * SECOND, 1.0)],
    "both": [Rule("both", 2, 2.0, 4 * SECOND, 3.0), Rule("both", 1)],
    "wide": [Rule("wide", 3), Rule("wide", 0, 2.0, SECOND, 4.0)],
}
OVERRIDES = [(0, 2.0, SECOND, 1.0), (0, 1.0, SECOND, 4.0), (1,), (3,), (3, 1.0, 2 * SECOND, 4.0)]
FAIR_KEYS = ["acme", "bolt", "cogs"]
FEATURES = ["delay", "key", "after", "unique", "expires", "limits", "keep", "fair", "order", "debounce"]
FEATURES += ["spawned", "tags", "hook"]


class Requests(RunRequests, OperatorRequests):
    def __init__(self, model, random):
        self.model = model
        self.random = random
        self._numbers = count(1)
        self._turns = {"a": count(1), "b": count(1)}
        # Each run leans on a few features, since a deep bug needs many tasks that share one.
        self._odds = {feature: random.choice([0.05, 0.25, 0.7]) for feature in FEATURES}
        self._contended = self.pick(*RULES, "wide")
        # Most claims come from these few pools of workers, so that each one's cursors get far.
        self._pools = [(None, None), *ONE_NAME_POOLS, self._pool()]

    def pick(self, *options):
        return self.random.choice(options)

    def chance(self, odds):
        return self.random.random() < odds

    def some(self, options, most):
        return self.random.sample(list(options), min(len(options), self.random.randint(1, most)))

    def fresh(self, stem):
        return f"{stem}{next(self._numbers)}"

    def data(self):
        return self.fresh("data").encode()

    def result(self):
        size = self.pick(0, 1, 64, 65)
        return self.pick(None, b"null", self.data(), *[self.random.randbytes(size)] * 4)

    def seconds(self, *options):
        chosen = self.pick(*options)
        return chosen and round(chosen * SECOND)

    def task_ids(self, most, prefer=lambda task: True):
        """Mostly tasks of the preferred sort, now and then any, and rarely one that does not exist."""
        tasks = self.model.tasks
        likely = [task.id for task in tasks.values() if prefer(task)][-8:]
        return self.some(likely if likely and self.chance(0.85) else [*tasks, "nobody"], most)

    def inserts(self, most):
        inserts = []
        for _ in range(self.random.randint(1, most)):
            inserts.append(self._insert_params([insert_params.id for insert_params in inserts]))
        return inserts

    def plain_inserts(self):
        inserts, name = [], self.pick(*NAMES)
        for _ in range(self.pick(1, 2, 3)):
            insert_params = InsertParams(self.fresh("t"), name, PLAIN_QUEUE, self.data())
            if self.chance(0.7):
                insert_params.spec, insert_params.priority = (
                    self.pick(b"", self.data()),
                    self.pick(0, 0, 1, -1),
                )
                insert_params.max_attempts, insert_params.keep = (
                    self.pick(None, 1, 2),
                    self.seconds(None, 0, 0, 2),
                )
            inserts.append(self._with_fair_key(insert_params) if self.chance(0.1) else insert_params)
        return inserts

    def contenders(self):
        """Tasks of several lanes, keys and costs that share a limit."""
        key = self._contended
        shared = self.pick(*RULES[key])
        inserts = []
        for _ in range(self.pick(2, 4, 6)):
            own = [rule for rule in self.limits() if rule.key != key and self.chance(0.3)]
            insert_params = InsertParams(self.fresh("t"), self.pick(*NAMES[1:]), self.pick(*QUEUES), b"")
            insert_params.limits, insert_params.cost = (shared, *own), self.pick(0.5, 0.5, 1.0, 2.0)
            insert_params.priority = self.pick(0, 0, 1)
            inserts.append(
                self._with_fair_key(insert_params) if self.chance(self._odds["fair"]) else insert_params
            )
        return inserts

    def chain(self, parent):
        child = InsertParams(self.fresh("t"), NAMES[0], QUEUES[0], b"", after=(parent,))
        return [child, InsertParams(self.fresh("t"), NAMES[0], QUEUES[0], b"", after=(child.id,))]

    def _insert_params(self, siblings):
        uses = {feature for feature, odds in self._odds.items() if self.chance(odds)}
        if "debounce" in uses:
            uses -= {"key", "after", "unique"}
        insert_params = InsertParams(
            self.fresh("t"), self.pick(*NAMES), self.pick(*QUEUES), self.data(), self.data()
        )
        insert_params.priority, insert_params.max_attempts = (
            self.pick(0, 0, 0, 1, -1),
            self.pick(None, None, 1, 2),
        )
        if "delay" in uses:
            insert_params.delay = self.seconds(1, 2, 10)
            insert_params.run_at = self.pick(None, None, self.model.now + self.seconds(-2, 0, 1))
        if "key" in uses and self.chance(0.5):
            insert_params.id, insert_params.origin = self.pick("k1", "k2", "k3"), next(self._numbers)
            insert_params.digest = "other" if self.chance(0.25) else "same"
        if "after" in uses:
            parents = self.task_ids(2, lambda task: not task.status.final)
            insert_params.after = tuple(self.some(dict.fromkeys([*parents, *siblings]), 2))
            insert_params.runs_after_failure = self.chance(0.25)
        if "unique" in uses:
            insert_params.unique = self.pick("u1", "u2", "u3")
        if "expires" in uses:
            insert_params.expires = self.seconds(1, 5, 60)
        if "limits" in uses:
            insert_params.limits, insert_params.cost = self.limits(), self.pick(1.0, 1.0, 0.5, 2.0)
        if "keep" in uses:
            insert_params.keep = self.seconds(0, 2, 30)
        if "order" in uses:
            insert_params.order, insert_params.order_skips_dead = (
                self.pick("o1", "o1", "o2"),
                self.chance(0.4),
            )
        if "debounce" in uses:
            insert_params.debounce = self.pick("d1", "d1", "d2")
            insert_params.quiet = self.seconds(0, 0, 0.25, 1, 2)
            insert_params.max_wait = insert_params.quiet + self.seconds(0, 1, 30)
        if "spawned" in uses:
            (spawner,) = self.task_ids(1, lambda task: task.cancels_spawned or self.chance(0.3))
            insert_params.spawned_by = None if spawner == insert_params.id else spawner
        if uses & {"spawned", "tags"}:
            insert_params.labels = tuple(self.some(LABELS, 2))
        if "hook" in uses:
            insert_params.on_failure = self.pick(*HOOK_CHOICES)
        return self._with_fair_key(insert_params) if "fair" in uses else insert_params

    def _with_fair_key(self, insert_params):
        insert_params.fair = self.pick(*FAIR_KEYS)
        insert_params.fair_hash = fair_hash(insert_params.fair)
        return insert_params

    def limit_keys(self):
        return list(RULES)

    def limits(self):
        return tuple(
            self.pick(*RULES[key]) for key in self.random.sample(list(RULES), self.pick(0, 1, 1, 1, 2, 2))
        )

    def _pool(self):
        names = {name: self.pick(None, 1, 4) for name in self.some(NAMES, 2)}
        return self.pick(None, names), self.pick(None, [self.pick(*QUEUES)])

    def claim_request(self, fewest=0, pool=None):
        requester = self.pick(*self._turns)
        tokens = [
            f"{next(self._numbers):032x}" for _ in range(max(fewest, self.pick(0, 1, 1, 1, 2, 2, 3, 3, 8, 8)))
        ]
        claim_request = ClaimRequest(
            requester, next(self._turns[requester]), f"w{requester}", self.seconds(2, 5, 30), tokens
        )
        pool = pool or self.pick(self._pools[0], self._pools[0], *self._pools, self._pool())
        claim_request.names, claim_request.queues = pool
        if self.chance(0.7):
            claim_request.subscription = subscription_id(*pool)
        claim_request.repeat, claim_request.full = self.chance(0.1), self.chance(0.2)
        return claim_request

    def again(self, claim_request):
        tokens = [f"{next(self._numbers):032x}" for _ in claim_request.tokens]
        return replace(claim_request, turn=next(self._turns[claim_request.requester]), tokens=tokens)

    def peek(self):
        return Peek({name: self.pick(1, 2, 99) for name in self.some(NAMES, 2)}, self._pool()[1])

    def share(self):
        return self.pick(*FAIR_KEYS), self.pick(None, 0.25, 0.5, 1.5, 2.0, 3.0)

    def override(self):
        overridden = [key for key, bucket in self.model.buckets.items() if bucket.override]
        if overridden and self.chance(0.5):
            return self.pick(*overridden), None
        key = self.pick(*RULES)
        return key, self.pick(None, *(Rule(key, *bounds) for bounds in OVERRIDES))

    def completion(self, job):
        return Outcome(job.id, job.token, Kind.COMPLETED, Status.COMPLETED, self.result())

    def renewal(self, job):
        return Renewal(job.id, job.token, self.seconds(None, None, 1, 60))

    def outcome(self, job):
        def end(kind, status, **fields):
            return Outcome(job.id, job.token, kind, status, self.data(), **fields)

        watched = self.watched(job)
        failure, delay = self.pick(Kind.FAILED, Kind.FAILED, Kind.CRASHED), self.seconds(None, 0, 1, 5)
        forget = tuple(self.some(STEPS + SIGNALS, 2)) if self.chance(0.2) else ()
        gather = end(Kind.SUSPENDED, Status.WAITING, awaits="gather", delay=self.seconds(None, None, 2))
        select = end(Kind.SUSPENDED, Status.WAITING, awaits="select", delay=delay, wait=self.wait(job))
        if watched and self.chance(0.7):
            return self.pick(
                gather, select, end(Kind.FAILED, Status.DEAD_LETTER, stopped_by=self.pick(*watched))
            )
        return self.pick(
            *[self.completion(job)] * 6,
            *[end(failure, Status.DEAD_LETTER, forget=forget)] * 3,
            end(failure, Status.RETRY_SCHEDULED, delay=delay, forget=forget),
            end(Kind.RELEASED, Status.QUEUED, delay=delay),
            end(Kind.RELEASED, Status.QUEUED, delay=self.seconds(1, 5), hold=self.pick(*RULES)),
            end(Kind.UNSTARTED, Status.QUEUED, limits=self.pick(None, self.limits())),
            end(Kind.SUSPENDED, Status.QUEUED, delay=self.seconds(1, 5), awaits="sleep"),
            end(Kind.SUSPENDED, Status.WAITING, delay=delay, awaits=self.pick(*SIGNALS)),
            *[end(Kind.SUSPENDED, Status.QUEUED, delay=delay, wanted=self.permit(job, STEPS[0]))] * 2,
            end(Kind.CONTINUED, Status.QUEUED, payload=self.data(), spec=self.data(), forget=forget),
            gather,
            *[select] * 2,
        )

    def change(self):
        action = self.pick(Action.CANCEL, Action.CANCEL, Action.REPLAY, Action.REPLAY, *Action)
        statuses = [status for status in Status if status.final != (action is Action.CANCEL)]
        if self.chance(0.4):
            statuses = [Status.RUNNING if action is Action.CANCEL else Status.CANCELLED]
        change = Change(self.fresh("request"), action, self.task_ids(2, lambda task: task.status in statuses))
        blockers = [task.id for task in self.model.tasks.values() if task.blocks]
        if blockers and action is not Action.CANCEL and self.chance(0.5):
            change.ids = [self.pick(*blockers)]
        related = [task.id for task in self.model.tasks.values() if task.status is Status.UPSTREAM_FAILED]
        related += [task.stopped_by for task in self.model.tasks.values() if task.stopped_by]
        if related and action is not Action.CANCEL and self.chance(0.6):
            change.ids = self.some(dict.fromkeys(related), 2)
        culprits = [task.stopped_by for task in self.model.tasks.values() if task.stopped_by]
        if culprits and action is Action.REPLAY and self.chance(0.5):
            change.ids = [self.pick(*culprits)]
        change.descendants = action is Action.CANCEL and self.chance(0.4)
        change.error = self.data() if action is Action.CANCEL else None
        if self.chance(0.1):
            change.status = self.pick(*statuses)
        if self.chance(0.1):
            change.older_than = self.seconds(0, 2)
        return change
