"""Several connections use every feature at once, on so few keys that they keep meeting."""

import threading
from collections import Counter, defaultdict
from itertools import count, pairwise
from random import Random

import psycopg
import pytest

from dibs.core.exchange import Outcome, Renewal
from dibs.core.records import DAY, SECOND, Action, Edit, Kind, Rule, Status, Verdict, Wait
from dibs.errors import InvalidTask
from tests.stores.driver import LEASE, claim_request, completion, insert_params, message, token

pytestmark = pytest.mark.stores("postgres")

WORKERS, PRODUCERS = 4, 2
CHANNELS = ["left", "right"]
LIMITS = [Rule("one", 1), Rule("three", 3), Rule("rate", 0, 500.0, SECOND, 50.0)]
TABLES = "SELECT (SELECT count(*) FROM @lines), (SELECT count(*) FROM @marked), (SELECT count(*) FROM @locks)"
MISCOUNTED_BLOCKS = """
    SELECT block FROM (SELECT block, tasks FROM @seq_blocks UNION ALL SELECT seq / 256, -1 FROM @tasks) counts
    GROUP BY block HAVING sum(tasks) <> 0
"""


class Run:
    def __init__(self, q):
        self.q = q
        self.numbers = count()
        self.made = []
        self.guard = threading.Lock()
        self.running = Counter()  # by limit, order key, debounce key and unique string
        self.started = defaultdict(list)  # for each producer's own order key, its tasks' numbers
        self.last_sent, self.last_run = {}, {}  # for each producer's own debounce key
        self.done = False

    def new_task(self, random, producer):
        n, kind = next(self.numbers), random.random()
        options = {"name": random.choice("ab"), "payload": b"%d" % n, "max_attempts": 10_000}
        if kind < 0.15:
            return insert_params(f"own{n}", order=f"own{producer}", **options)
        if kind < 0.3:
            key = random.choice([f"own{producer}", "shared"])
            options |= {"name": "a", "order": random.choice([None, "o0"]), "order_skips_dead": True}
            quiet = random.choice([0, SECOND])
            return insert_params(f"own{n}", debounce=key, quiet=quiet, max_wait=3 * SECOND, **options)
        features = {
            "order": f"o{random.randrange(3)}",
            "limits": tuple(random.sample(LIMITS, random.randint(1, 2))),
            "unique": f"u{random.randrange(5)}",
            "after": tuple(set(random.sample(self.made[-20:], min(len(self.made), 2)))),
            "delay": SECOND,
            "expires": 20 * SECOND,
            "keep": 0,
            "runs_after_failure": True,
        }
        options |= {name: value for name, value in features.items() if random.random() < 0.3}
        return insert_params(f"t{n}", order_skips_dead=True, **options)

    def produce(self, producer, url, rounds):
        random = Random(producer)
        with psycopg.connect(url) as connection:
            for n in range(rounds):
                inserts = [self.new_task(random, producer) for _ in range(random.randint(1, 8))]
                # Two callers' transactions can deadlock over their own unique strings, so only one has any.
                joined = producer == 0 and random.random() < 0.6
                sent = [message(channel, b"%d %d" % (producer, n)) for channel in random.sample(CHANNELS, 2)]
                self.q.store.publish(sent, connection if joined else None)
                try:
                    self.q.store.enqueue(inserts, connection if joined else None)
                except InvalidTask:  # A parent has been deleted.
                    continue
                finally:
                    connection.commit()
                self.made += [task.id for task in inserts if task.id[0] == "t" and not task.unique]
                self.last_sent |= {task.debounce: task.payload for task in inserts if task.debounce}
                if self.made:
                    action, task_id = random.choice(list(Action)), random.choice(self.made[-30:])
                    self.q.change(action, task_id, descendants=random.random() < 0.5)
                    self.edit(random, random.choice(inserts).id)
                self.q.clock.advance(0.25)

    def edit(self, random, task_id):
        values = {"priority": random.randrange(3), "queue": random.choice("xy")}
        # A task with a later due time joins its order line later, and the others' order is checked.
        if task_id[0] == "t":
            values["delay"] = random.choice([0, SECOND])
        chosen = {name: value for name, value in values.items() if random.random() < 0.6}
        self.q.store.edit(Edit(token(), task_id, b"", **chosen))

    def bounds(self, job, record):
        found = {rule: rule.concurrency for rule in record.limits or () if rule.concurrency}
        keys = [("order", job.order), ("debounce", job.debounce), ("unique", record.unique)]
        return found | {key: 1 for key in keys if key[1]}

    def outcome(self, random, job):
        def end(kind, status, **fields):
            return Outcome(job.id, job.token, kind, status, b"x", **fields)

        kind = 1 if self.done else random.random()
        if kind < 0.15:
            return end(Kind.FAILED, Status.RETRY_SCHEDULED, delay=random.choice([0, SECOND]))
        if kind < 0.2 and job.id[0] == "t":
            return end(Kind.FAILED, Status.DEAD_LETTER)
        if kind < 0.25:
            return end(Kind.SUSPENDED, Status.WAITING, awaits="signal:go", delay=SECOND)
        if kind < 0.35:
            child = insert_params(f"child{next(self.numbers)}", spawned_by=job.id, keep=0)
            self.q.save_step(job.id, job.token, child.id, b"v", [child], [message("steps", b"")])
            self.q.store.watch(job.id, job.token, [child.id])
            return end(Kind.SUSPENDED, Status.WAITING, awaits="gather")
        if kind < 0.45:
            # The wait has no timeout, so a lost wake would leave the task unfinished.
            channel = random.choice(CHANNELS)
            wait = Wait(channels={channel: self.q.read(channel, limit=0).last})
            return end(Kind.SUSPENDED, Status.WAITING, wait=wait)
        if kind < 0.5:
            self.q.write(job, appends=[("out", b"chunk")])
            return end(Kind.CONTINUED, Status.QUEUED, payload=job.payload)
        return completion(job)

    def work(self, random, outcomes):
        """Make one exchange. Returns the outcomes of the tasks that it claimed."""
        wanted = claim_request(6, lease=LEASE * DAY // SECOND, full=True)
        reply = self.q.exchange(outcomes=outcomes, claim_request=wanted, maintenance=True, recover=True)
        assert set(reply.settled) <= {Verdict.OK, Verdict.CANCELLED}
        bounds = [self.bounds(job, record) for job, record in zip(reply.jobs, reply.records, strict=True)]
        with self.guard:
            for job, bound in zip(reply.jobs, bounds, strict=True):
                self.running.update(list(bound))
                assert all(self.running[key] <= most for key, most in bound.items()), job
                self.started[job.order].append(int(job.payload) if job.order else 0)
                self.last_run[job.debounce] = job.payload
        self.q.exchange(renewals=[Renewal(job.id, job.token) for job in reply.jobs], linger=True)
        outcomes = [self.outcome(random, job) for job in reply.jobs]
        with self.guard:
            self.running.subtract(key for bound in bounds for key in bound)
        return outcomes

    def work_until_done(self, worker):
        random, outcomes = Random(worker), []
        while outcomes or not self.done:
            outcomes = self.work(random, outcomes)


@pytest.mark.usefixtures("brief_generations")
@pytest.mark.parametrize("rounds", [40, pytest.param(600, marks=pytest.mark.long)])
def test_every_task_ends_and_nothing_deadlocks(
    store, reach, url, postgres_server, admin, named, background, rounds
):
    # The store catches a deadlock's error, so the server logs one only with this setting.
    url += "?options=-c%20log_lock_waits%3Don"
    log = postgres_server.folder / "postgres.log"
    logged = len(log.read_text())
    run = Run(q := reach(url))
    q.counts()
    workers = [background(run.work_until_done, n) for n in range(WORKERS)]
    try:
        for producer in [background(run.produce, n, url, rounds) for n in range(PRODUCERS)]:
            producer.result()
    finally:
        run.done = True
        for worker in workers:
            worker.result()
    for channel in CHANNELS:
        received = [data.split() for data in q.messages(channel, limit=2_000)]
        for producer in range(PRODUCERS):
            assert [int(n) for sender, n in received if int(sender) == producer] == list(range(rounds))
        q.publish(channel, b"last")
    for _ in range(1_000):
        if all(Status(status).final for status in q.counts()):
            break
        q.tick(1)
        outcomes = run.work(Random(), [])
        while outcomes:
            outcomes = run.work(Random(), outcomes)
    q.tick(60)

    assert [task for task in q.everything() if not task.status.final] == []
    assert [state for state in q.limit_states().values() if state.used or state.users] == []
    assert admin.execute(named(TABLES)).fetchone() == (0, 0, 0)
    assert admin.execute(named(MISCOUNTED_BLOCKS)).fetchall() == []
    q.audit()
    for key in (f"own{n}" for n in range(PRODUCERS)):
        assert len(set(run.started[key])) > 5
        assert all(a <= b for a, b in pairwise(run.started[key]))
        assert run.last_run[key] == run.last_sent[key]
    assert "deadlock" not in log.read_text()[logged:]
