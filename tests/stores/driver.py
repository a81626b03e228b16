"""Short words for the calls of the store contract. Durations here are seconds, unless they are a field's."""

import secrets
from collections import Counter

from dibs.core.exchange import ClaimRequest, Exchange, Outcome, Renewal
from dibs.core.key_values import KeyValueQuery, KeyValueWrite
from dibs.core.queries import Query
from dibs.core.records import SECOND, Action, Change, Edit, InsertParams, Kind, Rule, Status, Verdict, Wait
from dibs.core.rotation import fair_hash
from dibs.core.writes import LogId, LogQuery, NewMessage, NewStep, Write, WriteBatch
from dibs.stores.contract import StepWrite

LEASE = 30


def token():
    return secrets.token_hex(16)


def insert_params(task_id, name="job", queue="default", payload=b"{}", **options):
    return InsertParams(task_id, name, queue, payload, fair_hash=fair_hash(options.get("fair")), **options)


def slots(count, key="k"):
    return (Rule(key, concurrency=count),)


def rate(amount, per=1, burst=None, key="k"):
    return (Rule(key, rate=float(amount), per=per * SECOND, burst=float(burst or amount)),)


def only(*names):
    """The options of a claim that asks for these names."""
    return {"names": dict.fromkeys(names)}


def claim_request(count=1, requester=None, turn=1, worker="w", lease=LEASE, **options):
    return ClaimRequest(
        requester or token(), turn, worker, lease * SECOND, [token() for _ in range(count)], **options
    )


def completion(job, result=b"1"):
    return Outcome(job.id, job.token, Kind.COMPLETED, Status.COMPLETED, result)


def step_write(task_id, token, name, value, inserts=(), messages=()):
    return StepWrite(Write(task_id, token, steps=[NewStep(name, value)]), inserts, messages)


def message(channel, data, **options):
    return NewMessage(token(), channel, data, **options)


def key_value_write(name, value=b"v", kind="kind", **fields):
    return KeyValueWrite(kind, name, value, 1 + secrets.randbelow(2**52), **fields)


def ids(tasks):
    return [task.id for task in tasks]


def all_seq_ranges(store, since=None, until=None, before=None):
    """The ranges of every page. Each must lie below `before` and below the one before it."""
    found, bound = [], before
    while True:
        page = store.seq_ranges(since, until, before)
        for lowest, highest in page.ranges:
            assert lowest <= highest, page
            assert bound is None or highest < bound, page
            found.append((lowest, highest))
            bound = lowest
        if (before := page.before) is None:
            return found


def all_ids_ending(store, suffix):
    found, start = set(), ""
    while start is not None:
        page, start = store.ids_ending(suffix, start)
        found.update(page)
    return found


def all_groups(store):
    found, start = [], ""
    while start is not None:
        _, page, start = store.groups(start)
        found += page
    return found


class Driver:
    def __init__(self, store, clock):
        self.store = store
        self.clock = clock

    def put(self, task_id, **options):
        return self.store.enqueue([insert_params(task_id, **options)]).records[0]

    def put_many(self, count, stem="t", **options):
        inserts = [insert_params(f"{stem}{n}", **options) for n in range(count)]
        self.store.enqueue(inserts)
        return ids(inserts)

    def exchange(self, **request):
        return self.store.exchange(Exchange(**request))

    def claim(self, count=100, **options):
        return self.exchange(claim_request=claim_request(count, **options), maintenance=True).jobs

    def claim_all(self, **options):
        """Claim all that can start, as a worker does: it asks again while the store says `more`."""
        jobs = []
        for _ in range(20):
            reply = self.exchange(claim_request=claim_request(100, **options), maintenance=True)
            jobs += reply.jobs
            if not reply.more and len(reply.jobs) < 100:
                return jobs
        raise AssertionError("the claims never come to rest")

    def run(self, count, size=1, **options):
        """Start `count` tasks, up to `size` at a time. Each exchange completes those of the one before."""
        jobs, held = [], []
        while len(jobs) < count:
            asked = claim_request(min(size, count - len(jobs)), **options)
            held = self.exchange(outcomes=[completion(job) for job in held], claim_request=asked).jobs
            assert held, f"only {ids(jobs)} started"
            jobs += held
        self.exchange(outcomes=[completion(job) for job in held])
        return jobs

    def take(self, task_id, **options):
        """Claim the best task, which must be this one."""
        jobs = self.claim(1, **options)
        assert ids(jobs) == [task_id]
        return jobs[0]

    def start(self, task_id, **options):
        self.put(task_id, **options)
        return self.take(task_id, names={options.get("name", "job"): None})

    def send(self, outcome):
        return self.exchange(outcomes=[outcome]).settled[0]

    def end(self, job, kind, status, data=None, **fields):
        return self.send(Outcome(job.id, job.token, kind, status, data, **fields))

    def complete(self, job, result=b"1"):
        return self.send(completion(job, result))

    def retry(self, job, delay=0):
        return self.end(job, Kind.FAILED, Status.RETRY_SCHEDULED, b"oops", delay=delay * SECOND)

    def bury(self, job, **fields):
        return self.end(job, Kind.FAILED, Status.DEAD_LETTER, b"fatal", **fields)

    def release(self, job, **fields):
        return self.end(job, Kind.RELEASED, Status.QUEUED, **fields)

    def suspend(self, job, awaits, **fields):
        return self.end(job, Kind.SUSPENDED, Status.WAITING, awaits=awaits, **fields)

    def wait_for(self, job, delay=None, **things):
        return self.suspend(job, "select", wait=Wait(**things), delay=delay and delay * SECOND)

    def write_all(self, *writes):
        return self.store.write(WriteBatch(token(), 1, list(writes)))[1]

    def write(self, job, **parts):
        return self.write_all(Write(job.id, job.token, **parts))[0]

    def log(self, task_id, token, line):
        return self.write_all(Write(task_id, token, lines=[line]))[0].verdict

    def progress(self, task_id, token, data):
        return self.write_all(Write(task_id, token, progress=data))[0].verdict

    def save_step(self, *args, **options):
        return self.store.save_step(step_write(*args, **options))

    def publish(self, channel, *values, **options):
        self.store.publish([message(channel, data, **options) for data in values])

    def read(self, name, task_id="", **options):
        """A page of a channel, or of a task's log."""
        return self.store.read_logs([LogQuery(LogId(task_id, name), **options)])[1][0]

    def messages(self, name, task_id="", **options):
        return [item.data for item in self.read(name, task_id, **options).items]

    def renew(self, job, lease=None, linger=False):
        renewal = Renewal(job.id, job.token, lease and lease * SECOND)
        return tuple(self.exchange(renewals=[renewal], linger=linger).renewed[0])

    def change(self, action, task_id, **fields):
        return self.store.change(Change(token(), action, [task_id], **fields))[0]

    def cancel(self, task_id, **fields):
        return self.change(Action.CANCEL, task_id, **fields)

    def replay(self, task_id, fresh=False):
        return self.change(Action.REPLAY_FRESH if fresh else Action.REPLAY, task_id)

    def delete(self, task_id, **fields):
        return self.change(Action.DELETE, task_id, **fields)

    def edit(self, task_id, note=b"note", **fields):
        return self.store.edit(Edit(token(), task_id, note, **fields))

    def set_value(self, *args, **fields):
        return self.store.write_key_values([key_value_write(*args, **fields)])[0]

    def values(self, kind="kind", **query):
        """A page of key-value entries, as their values by name."""
        return {
            entry.name: entry.value
            for entry in self.store.read_key_values(KeyValueQuery(kind, **query)).entries
        }

    def labelled(self, label, **query):
        return ids(self.store.find(Query(label=label, **query)))

    def set_share(self, key, weight):
        self.store.set_share(token(), key, weight)

    def set_limit(self, limits):
        self.store.set_limit(token(), limits[0].key, limits[0])

    def clear_limit(self, key="k"):
        self.store.set_limit(token(), key, None)

    def gather(self, job, *parents):
        assert self.store.watch(job.id, job.token, parents) == (Verdict.OK, None)
        assert self.suspend(job, "gather") is Verdict.OK

    def tick(self, seconds=0):
        """Let time pass, then do all the maintenance and recovery. Returns how many exchanges that took."""
        self.clock.advance(seconds)
        for calls in range(1, 1_000):
            reply = self.exchange(maintenance=True, recover=True)
            if not reply.more and (reply.next_at is None or reply.next_at > reply.now):
                return calls
        raise AssertionError("maintenance never comes to rest")

    def get(self, task_id):
        return self.store.get([task_id])[0]

    def status(self, *task_ids):
        found = [task and task.status for task in self.store.get(task_ids)]
        return found[0] if len(found) == 1 else found

    def place(self, task_id):
        return self.get(task_id).place

    def blocker(self, task_id):
        blocker = self.store.detail(task_id).blocker
        return blocker and blocker.id

    def kinds(self, task_id):
        return [entry.kind for entry in self.store.detail(task_id).entries]

    def steps(self, task_id):
        return {step.name: step.value for step in self.store.steps(task_id)[1]}

    def limit_states(self):
        return {limit_state.rule.key: limit_state for limit_state in self.store.limit_states("", 10_000)}

    def counts(self):
        return +sum((Counter(lane.counts) for lane in self.store.queue_counts().lanes), Counter())

    def tallies(self):
        return +sum((Counter(lane.tallies) for lane in self.store.queue_counts().lanes), Counter())

    def everything(self):
        found = []
        while page := self.store.find(Query(before=found[-1].seq if found else None, limit=1_000)):
            found += page
        return found

    def copy_to(self, target, page=99):
        """Dump this store and load it into another, `page` tasks at a time."""
        after = 0
        target.store.load([], self.store.limit_states("", 99), self.store.queue_counts().fence)
        while bundles := self.store.dump(after, page):
            assert target.store.load(bundles) == [Verdict.OK] * len(bundles)
            after = bundles[-1].record.seq
        for log in self.store.logs(None, 99):
            target.store.load_log(self.read(log.name, log.task_id))
        return target

    def audit(self):
        """The figures that a store keeps up must equal a recount."""
        tasks, queue_counts = self.everything(), self.store.queue_counts()
        kept = {
            (lane.queue, lane.name, s): n for lane in queue_counts.lanes for s, n in lane.counts.items() if n
        }
        assert kept == Counter((task.queue, task.name, task.status) for task in tasks)
        due_later = [
            task
            for task in tasks
            if task.status in (Status.QUEUED, Status.RETRY_SCHEDULED) and task.run_at > queue_counts.now
        ]
        assert sum(lane.delayed for lane in queue_counts.lanes) == len(due_later)
        unfinished = [task for task in tasks if not task.status.final]
        permits = [permit for task in unfinished for permit in (task.wanted, *task.permits) if permit]
        users = Counter(rule.key for user in (*unfinished, *permits) for rule in user.limits or ())
        assert {
            key: limit_state.users for key, limit_state in self.limit_states().items() if limit_state.users
        } == users
