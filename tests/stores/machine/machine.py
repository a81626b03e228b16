"""Sends each random request to a store and to the model, and compares all that can be seen afterwards."""

from collections import Counter
from copy import deepcopy
from itertools import count
from operator import attrgetter
from random import Random

import pytest
from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, initialize, invariant, rule
from msgspec.structs import replace

from dibs.core.exchange import Exchange, Outcome
from dibs.core.queries import Query
from dibs.core.records import BLOCKING, DAY, RESEND_WINDOW, SECOND, Action, Change, Kind, Share, Status
from dibs.core.writes import LogQuery, NewStep, WriteBatch
from dibs.errors import InvalidTask, KeyConflict
from dibs.stores.contract import StepWrite
from tests.stores.driver import all_groups, all_ids_ending, all_seq_ranges
from tests.stores.machine import checks, claims, waiters
from tests.stores.machine.model import Model
from tests.stores.machine.requests import (
    NAMES,
    ONE_NAME_POOLS,
    PLAIN_POOLS,
    PLAIN_QUEUE,
    QUEUES,
    Requests,
)
from tests.stores.machine.run_requests import LABELS, SIGNALS, STEPS
from tests.stores.machine.values import FAILED

# One weighted rule, because Hypothesis switches whole rules off, and a run without claims shows little.
WEIGHTS = {
    "exchange": 12,
    "enqueue": 5,
    "drain": 1,
    "contend": 2,
    "supersede": 2,
    "wait": 4,
    "change": 5,
    "edit": 4,
    "resend": 3,
    "watch": 2,
    "save_step": 1,
    "write": 3,
    "publish": 2,
    "signal": 1,
    "pause": 1,
    "set_share": 1,
    "set_limit": 1,
    "write_key_values": 2,
    "browse": 1,
}
STEADY = "a batch completed and another claimed, without maintenance"
SEEDS = st.integers(0, 2**32)


class StoreMachine(RuleBasedStateMachine):
    def __init__(self, store, clock, reached, note):
        super().__init__()
        store.drop()
        self.store, self.clock, self.note = store, clock, note
        self.reached = reached
        self.model = Model(clock.now, reached)
        self.jobs = []  # every job handed out, whether or not its token still holds
        self.resends = []  # (when first sent, how to send it again)
        self.cancels, self.cancelled_leases, self.detailed = 0, set(), {}
        self.batches, self.latest_batch = count(1), None
        self.blockers = []  # the dead letters that blocked their lines when last looked for
        self.spawners = set()  # every id that a link has ever pointed to

    @initialize(seed=SEEDS)
    def begin(self, seed):
        self.ask = Requests(self.model, Random(seed))
        self.enqueue()

    @rule(seed=SEEDS)
    def act(self, seed):
        # Hypothesis often draws a seed twice; chained to those before it, it still gives a new request.
        self.ask.random.seed(self.ask.random.getrandbits(64) + seed)
        (action,) = self.ask.random.choices(list(WEIGHTS), WEIGHTS.values())
        getattr(self, action)()

    @invariant()
    def agrees_with_the_model(self):
        model, store = self.model, self.store
        waiters.forget_waiters(model)
        checks.records(model)
        checks.lines(model)
        checks.queue_counts(model, store.queue_counts())
        checks.limit_states(model, store.limit_states("", 100))
        if queries := [LogQuery(log) for log in model.logs.items]:
            checks.logs(model, queries, store.read_logs(queries))
        self.spawners |= {*model.links.values()}
        if spawners := sorted(self.spawners):
            checks.links(model, spawners, store.spawned(spawners))
        if (blockers := [task for task in model.tasks.values() if task.blocks]) != self.blockers:
            self.blockers = blockers
            checks.page(model, Query(label=BLOCKING), store.find(Query(label=BLOCKING)))
        children = Counter(parent for task in model.tasks.values() for parent in task.parents)
        for task in model.tasks.values():
            state = model.seen[task.id], len(task.history), list(task.steps), children[task.id]
            state += model.lines.blocker(task), task.is_waiter
            if self.detailed.get(task.id) != state:
                self.detailed[task.id] = state
                checks.detail(model, task, store.detail(task.id))
                self.reached.update([task.status, state[0].place, *task.history])

    def wait(self):
        leap = self.ask.chance(0.05)
        leaps = 3_600 * SECOND, 7 * DAY, 30 * DAY
        self._pass(self.ask.pick(*leaps) if leap else self.ask.seconds(0.25, 1, 1, 2, 5, 30))

    def enqueue(self, inserts=None):
        inserts = inserts or self.ask.inserts(4)

        def send():
            if answers := self._both("enqueue", (inserts,), lambda model: model.enqueue(inserts)):
                stored, expected = answers
                assert [record and record.id for record in stored.records] == expected
                # A debounce may change a task after an earlier item of the call has been answered with it.
                if not any(insert_params.debounce for insert_params in inserts[1:]):
                    assert stored.records == [task_id and self.model.seen[task_id] for task_id in expected]

        self._send(send)

    def exchange(self):
        ask = self.ask
        request = Exchange(maintenance=ask.chance(0.7), recover=ask.chance(0.5), linger=ask.chance(0.5))
        request.outcomes = [ask.outcome(job) for job in self._some_jobs(ask.pick(0, 1, 1, 3))]
        request.renewals = [ask.renewal(job) for job in self._some_jobs(ask.pick(0, 0, 2))]
        request.claim_request = ask.claim_request() if ask.chance(0.75) else None
        request.peek = ask.peek() if ask.chance(0.2) else None
        self._send_exchange(request)

    def contend(self):
        """As pools of workers at one limit: each asks in turn, while its slots and tokens come free."""
        ask = self.ask
        self.enqueue(ask.contenders())
        for _ in range(5):
            self._pass(ask.seconds(0, 0, 0.5, 1, 2))
            held = [job for job in self.jobs if job.token in self.model.claims and not job.has_no_limits]
            outcomes = [ask.completion(job) for job in held if ask.chance(0.6)]
            claim_request = ask.claim_request(pool=ask.pick(None, *ONE_NAME_POOLS, *ONE_NAME_POOLS))
            self._send_exchange(Exchange(outcomes, claim_request=claim_request, maintenance=ask.chance(0.5)))

    def supersede(self):
        """End a running task, enqueue another with all of its keys, and then replay the first."""
        ask = self.ask
        if ask.chance(0.4):
            self.enqueue([replace(ask.plain_inserts()[0], order=ask.fresh("order"), priority=1)])
            self._send_exchange(Exchange(claim_request=ask.claim_request(2, PLAIN_POOLS[0])))
        keyed = [c for c in self.model.claims.values() if c.task.lines or c.task.insert_params.unique]
        for claim in ask.some(keyed, 1):
            task = claim.task
            if ask.chance(0.5):
                self._exchange(Exchange([Outcome(task.id, claim.token, Kind.FAILED, Status.DEAD_LETTER)]))
            else:
                self.change(Change(ask.fresh("request"), Action.CANCEL, [task.id]))
            self.enqueue([replace(task.insert_params, id=ask.fresh("t"), payload=ask.data())])
            self.agrees_with_the_model()
            self.change(Change(ask.fresh("request"), Action.REPLAY, [task.id]))

    def drain(self):
        """As a worker with a backlog: complete what it holds, claim more, and seldom do maintenance."""
        ask = self.ask
        for _ in range(2):
            self.enqueue(ask.plain_inserts())
            held = [job for job in self.jobs if job.queue == PLAIN_QUEUE and job.token in self.model.claims]
            claim_request = replace(ask.claim_request(2, ask.pick(*PLAIN_POOLS)), repeat=False, full=False)
            request = Exchange(
                [ask.completion(job) for job in held],
                claim_request=claim_request,
                maintenance=ask.chance(0.3),
            )
            if len(self._send_exchange(request).jobs) > 1 and len(held) > 1 and not request.maintenance:
                self.reached.add(STEADY)

    def browse(self):
        ask, seen = self.ask, list(self.model.seen.values())
        start, limit = ask.pick(None, ask.pick(0, *(record.seq for record in seen))), ask.pick(1, 2, 100)
        for status in (Status.QUEUED, Status.RUNNING, ask.pick(*Status)):
            query = Query(status, ask.pick(None, None, *QUEUES), ask.pick(None, None, *NAMES), start, limit)
            checks.page(self.model, query, self.store.find(query))
        for label in (ask.pick(*LABELS), BLOCKING):
            query = Query(label=label, before=start, limit=limit)
            checks.page(self.model, query, self.store.find(query))
        search = *ask.period(), start
        checks.seq_ranges(self.model, *search, all_seq_ranges(self.store, *search))
        suffix = ask.pick("1", "2", "12")
        assert all_ids_ending(self.store, suffix) == {r.id for r in seen if r.id.endswith(suffix)}
        self._check_groups()
        self._check_key_values()
        queries = [ask.log_query(), ask.log_query()]
        checks.logs(self.model, queries, self.store.read_logs(queries))
        assert {*self.store.logs(None, 1_000)} == self.model.logs.items.keys()
        later = [record for record in reversed(seen) if record.seq > (start or 0)]
        assert [bundle.record for bundle in self.store.dump(start or 0, limit)] == later[:limit]

    def change(self, change=None):
        change = change or self.ask.change()
        self.reached.update(
            self._send_once(
                "change", change, lambda _: [self.model.change(change, one) for one in change.ids]
            )
        )

    def edit(self):
        edit = self.ask.edit([*QUEUES, PLAIN_QUEUE])
        self._send_once("edit", edit, self.model.edit)
        self._check_groups()

    def resend(self):
        recent = [
            send for at, send in self.resends[-self.ask.pick(4, 40) :] if self.clock.now - at < RESEND_WINDOW
        ]
        if recent:
            self.ask.pick(*recent)()

    def watch(self):
        """As a handler gathers: it may make tasks first, and it often ends its attempt next."""
        ask = self.ask
        for job in self._some_jobs(1):
            parents = ask.task_ids(2, lambda task: task.state == FAILED or ask.chance(0.3))
            if ask.chance(0.15):
                chain = ask.chain(job.id)
                self._both("enqueue", (chain,), lambda model, chain=chain: model.enqueue(chain))
                parents = [chain[-1].id]
            elif ask.chance(0.2):
                parents = ask.task_ids(1, lambda task: task.lines and not task.status.final)
            parents += ["gone"] * ask.chance(0.1)
            answer = self._call("watch", job.id, job.token, parents)
            assert answer == self.model.watch(job.id, job.token, parents, answer)
            self.model.follow_parents()
            self.reached.add(answer[0])
            if ask.chance(0.5):
                self._exchange(Exchange([ask.outcome(job)]))

    def save_step(self):
        ask = self.ask
        for job in self._some_jobs(1):
            write = replace(ask.write(job), steps=[NewStep(ask.pick(*STEPS), ask.data())], forget=[])
            step = StepWrite(write, ask.pick([], ask.inserts(2)), ask.pick([], ask.messages()))

            def send(step=step):
                if answers := self._both("save_step", (step,), lambda model: model.save_step(step)):
                    (verdict, stored), expected = answers
                    assert (verdict, checks.unplaced(stored)) == expected

            self._send(send)

    def write(self):
        ask, model = self.ask, self.model
        # Only the first asks for permits, since a store may serve those of one batch in any order.
        writes = [ask.write(job, with_permits=not n) for n, job in enumerate(self._some_jobs(3))]
        writes += [ask.operators_write()] * ask.chance(0.3)
        batch = WriteBatch("writer", next(self.batches), list({one.task_id: one for one in writes}.values()))
        now, answers = self._call("write", batch)
        self.latest_batch = batch
        assert now == model.now
        for write, answer in zip(batch.writes, answers, strict=True):
            expected = model.write(write, answer)
            assert (answer.verdict, answer.permits) == (expected.verdict, expected.permits)
            existing = sorted(map(checks.unplaced, answer.existing), key=attrgetter("name"))
            assert existing == sorted(expected.existing, key=attrgetter("name"))

        def resend():
            again = self._call("write", batch)[1]
            gist = attrgetter("verdict", "permits")
            assert batch is not self.latest_batch or list(map(gist, again)) == list(map(gist, answers))

        self.resends.append((now, resend))

    def publish(self):
        messages = self.ask.messages()
        self._send(lambda: self._agree("publish", (messages,)))

    def signal(self):
        (task_id,) = self.ask.task_ids(
            1, lambda task: task.awaits in SIGNALS or task.status is Status.RUNNING
        )
        args = task_id, self.ask.pick(*SIGNALS), self.ask.pick(b"yes", b"")
        self._send(lambda: self._agree("signal", args))
        if self.ask.chance(0.3):
            self._agree("signal", (*args[:2], b"maybe"))

    def pause(self):
        pauses = self.model.pauses
        resume = bool(pauses) and self.ask.chance(0.8)
        lane = (
            self.ask.pick(*sorted(pauses))
            if resume
            else (self.ask.pick("", *QUEUES), self.ask.pick("", *NAMES))
        )
        self._call("pause", *lane, not resume)
        (pauses.remove if resume else pauses.add)(lane)

    def set_share(self):
        request, (key, weight) = self.ask.fresh("request"), self.ask.share()
        self.model.weights[key] = weight
        self.model.weights = {key: weight for key, weight in sorted(self.model.weights.items()) if weight}

        def send():
            self._call("set_share", request, key, weight)
            assert self.store.shares("", 100) == [Share(*item) for item in self.model.weights.items()]

        self._send(send)

    def set_limit(self):
        request, (key, override) = self.ask.fresh("request"), self.ask.override()
        self._send(lambda: self._call("set_limit", request, key, override))
        kept = [limit_state.rule.key for limit_state in self.store.limit_states("", 100)]
        self.model.set_limit(key, override, key in kept)

    def write_key_values(self):
        writes = self.ask.key_value_writes(NAMES)
        self._send(lambda: self._agree("write_key_values", (writes,)))
        self._check_key_values()

    def _check_key_values(self):
        for query in self.ask.key_value_queries():
            checks.key_values(self.model, query, self.store.read_key_values(query))

    def _check_groups(self):
        checks.groups(self.model, all_groups(self.store), lambda task_id: self.store.detail(task_id).waits_at)

    def _pass(self, duration):
        self.note(f"the clock moves on {duration / SECOND} s")
        self.clock.now = self.model.now = self.clock.now + duration

    def _send_exchange(self, request):
        again = replace(
            request, claim_request=request.claim_request and replace(request.claim_request, repeat=True)
        )
        self.resends.append((self.clock.now, lambda: self._exchange(again)))
        reply = latest = self._exchange(request)
        # A store may answer `more` instead of going on, but a worker that asks again must get to the end.
        asked, tries = request.claim_request, 0
        while asked and latest.more and not asked.filled_by(latest.jobs):
            asked, tries = self.ask.again(asked), tries + 1
            assert tries < 5, "the claims never come to rest"
            latest = self._exchange(Exchange(claim_request=asked, maintenance=request.maintenance))
        return reply

    def _exchange(self, request):
        model, claim_request = self.model, request.claim_request
        reply = self._call("exchange", request)
        if reply.more:
            assert not self._call("exchange", Exchange()).more
        assert reply.now == model.now
        assert reply.settled == [model.settle(outcome) for outcome in request.outcomes]
        assert list(map(tuple, reply.renewed)) == [model.renew(r, request.linger) for r in request.renewals]
        self.reached.update(reply.settled)
        assert reply.cancels >= self.cancels + bool(self._cancelled_leases() - self.cancelled_leases)
        self.cancels, self.cancelled_leases = reply.cancels, self._cancelled_leases()
        assert sorted(reply.recovered) == sorted(model.recover() if request.recover else [])
        model.store_hooks()
        if request.maintenance:
            model.maintenance()
            self._follow_deleted_channels()
        model.follow_parents()
        left = claims.follow_claim(model, claim_request, reply) if claim_request else []
        assert claim_request or not reply.jobs
        assert reply.records == [model.seen[job.id] for job in reply.jobs if claim_request.full] or reply.more
        if request.maintenance:
            checks.next_at(model, reply, waiters.wake_times(model, left))
        if request.peek and not reply.more:
            claims.check_peek(model, request.peek, reply.peeked)
        model.follow_parents()
        self.jobs += [job for job in reply.jobs if job not in self.jobs]
        return reply

    def _follow_deleted_channels(self):
        """A store may keep an empty channel for longer than it has to, but never for less."""
        for log in self.model.logs.long_empty(self.clock.now):
            if not self.model.waiting_on(log.name) and not self.store.read_logs([LogQuery(log)])[1][0].last:
                del self.model.logs.items[log]

    def _cancelled_leases(self):
        return {token for token, claim in self.model.claims.items() if claim.cancelled_lease}

    def _some_jobs(self, most):
        """Mostly jobs that are still held. A token is sent only for as long as a client may resend it."""
        model = self.model
        held = [job for job in self.jobs if job.token in model.claims]
        since = model.now - RESEND_WINDOW
        recent = [
            job for job in self.jobs[-10:] if model.endings.get(job.token, (None, model.now))[1] > since
        ]
        return self.ask.some(recent if self.ask.chance(0.25) else held, most) if most else []

    def _send(self, send):
        send()
        self.resends.append((self.clock.now, send))

    def _send_once(self, method, request, on_model):
        """Send a request of which any resend gets the first answer, and return that."""
        answer = self._call(method, request)
        assert answer == on_model(request)
        self.model.follow_parents()
        self.resends.append((self.clock.now, lambda: self._agree(method, (request,), lambda _: answer)))
        return answer

    def _call(self, method, *args):
        self.note(f"{method}{args}")
        try:
            return getattr(self.store, method)(*args)
        finally:
            self.model.seen = {record.id: record for record in self.store.find(Query(limit=1_000))}

    def _both(self, method, args, on_model):
        """The store's answer and the model's, or None if both refuse."""
        try:
            answer = self._call(method, *args)
        except (InvalidTask, KeyConflict) as refusal:
            with pytest.raises(type(refusal)):
                on_model(deepcopy(self.model))
            self.reached.add(type(refusal))
            return None
        expected = on_model(self.model)
        self.model.follow_parents()
        return answer, expected

    def _agree(self, method, args, on_model=None):
        if answers := self._both(method, args, on_model or (lambda model: getattr(model, method)(*args))):
            assert answers[0] == answers[1]
            if method == "signal":
                self.reached.add(answers[0])
