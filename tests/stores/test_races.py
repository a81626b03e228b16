"""Promises hold while calls overlap. The clock stands still, so that no timer hides a lost wake-up."""

import threading
from collections import Counter, defaultdict
from concurrent.futures import ThreadPoolExecutor
from random import Random

import pytest

from dibs.core.exchange import Outcome
from dibs.core.records import Kind, Status, Verdict
from tests.stores.driver import claim_request, completion, insert_params, only, slots

POOLS = [{}, only("a"), only("b")]
LIMITS = {"x": 1, "y": 2, "z": 3}


class Runs:
    """What the workers have started, and what each of them is running now."""

    def __init__(self):
        self.lock = threading.Lock()
        self.inserts = {}
        self.running = Counter()
        self.started = defaultdict(list)
        self.edited = set()  # the tasks whose payloads an edit has changed

    def keys(self, job):
        limits = {rule.key: rule.concurrency for rule in self.inserts[job.id].limits or ()}
        return limits | {key: 1 for key in (job.order, job.debounce) if key}

    def start(self, job):
        with self.lock:
            for key, most in self.keys(job).items():
                self.running[key] += 1
                assert self.running[key] <= most, (key, job.id)
                self.started[key].append(int(job.payload))

    def end(self, job):
        with self.lock:
            self.running.subtract(list(self.keys(job)))


def random_insert(random, producer, number):
    """Each producer has its own order and debounce keys, so that their right order is known."""
    options = {"name": random.choice("ab"), "fair": random.choice([None, "f", "g"])}
    keys = random.sample(list(LIMITS), random.choice([0, 1, 1, 2]))
    options["limits"] = tuple(rule for key in keys for rule in slots(LIMITS[key], key))
    if (kind := random.choice(["order", "order", "debounce", None])) == "debounce":
        options |= {"name": "a", "debounce": f"debounce{producer}"}
    elif kind:
        options["order"] = f"order{producer}.{number % 2}"
    payload, priority = b"%d" % number, random.choice([0, 0, 1])
    return insert_params(f"t{producer}.{number}", payload=payload, priority=priority, **options)


def edit(q, runs, random):
    """Edit one of the newest tasks of any producer, which is likely to be in another thread's call."""
    params = random.choice(list(runs.inserts.values())[-12:])
    values = {"priority": random.randrange(3), "queue": random.choice("xy"), "delay": 0}
    # The edited payload is the same number. A debounced task's is left to its producer.
    values |= {} if params.debounce else {"payload": params.payload + b" "}
    chosen = {name: value for name, value in values.items() if random.random() < 0.6}
    if q.edit(params.id, **chosen) is Verdict.OK and "payload" in chosen:
        runs.edited.add(params.id)


def work(q, runs, random, pool, held):
    """Send one exchange, as a worker does, and return the jobs that it brought."""
    outcomes = []
    for job in held:
        runs.end(job)
        retry = Outcome(job.id, job.token, Kind.FAILED, Status.RETRY_SCHEDULED, b"oops", delay=0)
        outcomes.append(retry if random.random() < 0.15 else completion(job))
    asked = claim_request(random.choice([1, 3]), **pool)
    edited = runs.edited.copy()
    jobs = q.exchange(outcomes=outcomes, claim_request=asked, maintenance=random.random() < 0.3).jobs
    for job in jobs:
        assert job.payload.endswith(b" ") or job.id not in edited
        runs.start(job)
    return jobs


@pytest.mark.shared
@pytest.mark.parametrize(
    "seeds", [range(1), pytest.param(range(1, 21), marks=pytest.mark.long)], ids=["short", "long"]
)
def test_overlapping_calls_break_no_order_exceed_no_limit_and_strand_no_task(another, seeds):
    for seed in seeds:
        race(another(), Random(seed))


def race(q, random):
    runs, cancelled = Runs(), set()

    def produce_and_work(producer, random):
        held = []
        for number in range(0, 60, 2):
            inserts = [random_insert(random, producer, number + n) for n in range(2)]
            runs.inserts |= {params.id: params for params in inserts}
            q.store.enqueue(inserts)
            if random.random() < 0.2 and not inserts[0].debounce:
                cancelled.add(inserts[0].id)
                q.cancel(inserts[0].id)
            edit(q, runs, random)
            held = work(q, runs, random, POOLS[producer % len(POOLS)], held)
        return held

    q.store.queue_counts()  # The first call creates the store.
    with ThreadPoolExecutor(4) as pool:
        futures = [pool.submit(produce_and_work, n, Random(random.random())) for n in range(4)]
        held = [job for future in futures for job in future.result()]
    while held := work(q, runs, random, {}, held) or work(q, runs, random, {}, []):
        pass

    assert [task.id for task in q.everything() if not task.status.final] == []
    assert runs.edited
    expected = defaultdict(list)
    for params in runs.inserts.values():
        if params.id not in cancelled and (key := params.order or params.debounce):
            expected[key].append(int(params.payload))
    for key, numbers in expected.items():
        started = runs.started[key]
        assert started == sorted(started), key
        assert set(numbers[-1:] if key.startswith("debounce") else numbers) <= set(started), key
    assert not any(limit_state.used for limit_state in q.limit_states().values())
    q.audit()
