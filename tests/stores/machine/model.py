"""The store contract, said a second time without a store's code.

Where the contract leaves a choice, the model takes the store's from `seen` if it is a lawful one.
"""

from collections import Counter, defaultdict

from dibs.core.exchange import Outcome
from dibs.core.records import (
    DEFAULT_MAX_ATTEMPTS,
    EXPIRED,
    LOST,
    RUN_BUCKETS,
    SECOND,
    SIGNAL,
    SPAWNER_CANCELLED,
    UPSTREAM,
    Action,
    Kind,
    Place,
    Rule,
    Status,
    Verdict,
    Wait,
)
from dibs.errors import InvalidTask, KeyConflict
from tests.stores.machine.key_values import KeyValues
from tests.stores.machine.lines import Lines
from tests.stores.machine.operations import Operations
from tests.stores.machine.runs import Runs
from tests.stores.machine.values import FAILED, OPEN, Bucket, Claim, Task, debounce_line

LONGEST_REPRIEVE = 3_600 * SECOND
ABSORBED = "an enqueue replaced the payload of a pending task"
BORN_CANCELLED = "a task was stored as cancelled, like its spawner"
GRANTED_BY_A_CLAIM = "a claim granted the permit that its task wanted"
KEPT_ITS_PLACE = "a dead letter was replayed ahead of others in its line"


class Model(Runs, Operations):
    def __init__(self, now, reached):
        super().__init__()
        self.now = now
        self.reached = reached  # what the runs came across, so that a test can tell they went deep
        self.seen = {}  # the store's records after the call that is being followed
        self.tasks = {}
        self.claims = {}  # by token, cancelled leases included
        self.endings = {}  # token -> (kind, when)
        self.buckets = {}
        self.lines = Lines()
        self.weights = {}
        self.subscriptions = {}
        self.pauses = set()
        self.key_values = KeyValues()
        self.deleted = set()  # (id, origin)
        self.absorbed = {}  # the id of an enqueue -> that of the task that took its payload
        self.turns = {}  # session -> (turn, the tokens it used)
        self.tallies = defaultdict(Counter)
        self.stored = self.fence = 0
        self._blamed = []

    def holder(self, unique):
        return unique and next((t for t in self.unfinished() if t.insert_params.unique == unique), None)

    def unfinished(self):
        return [task for task in self.tasks.values() if not task.status.final]

    def ready(self):
        due = [task for task in self.tasks.values() if task.due]
        return [task for task in due if not self.has_cancelled_lease(task) and not self.lines.blocker(task)]

    def asked_for(self, task, within, surely):
        times = [
            s.asked_at if surely else s.perhaps_asked_at for s in self.subscriptions.values() if s.wants(task)
        ]
        return any(at is not None and self.now - at <= within for at in times)

    def children(self, task):
        return [child for child in self.tasks.values() if task.id in child.parents]

    def has_cancelled_lease(self, task):
        cancelled_leases = [claim.task for claim in self.claims.values() if claim.cancelled_lease]
        return task in cancelled_leases or any(
            g.insert_params.unique and g.insert_params.unique == task.insert_params.unique
            for g in cancelled_leases
        )

    def paused(self, task):
        return any(queue in ("", task.lane[0]) and name in ("", task.lane[1]) for queue, name in self.pauses)

    def overdue(self, task):
        return task.expires_at is not None and task.expires_at <= self.now

    def needed(self, task):
        return bool(self.children(task)) or any(claim.task is task for claim in self.claims.values())

    def used(self, key):
        return sum(claim.slots.count(key) for claim in self.claims.values())

    def free_slots(self, key):
        return (self.buckets[key].rule.concurrency or float("inf")) - self.used(key)

    def users(self, key):
        return sum(task.used_keys.count(key) for task in self.unfinished())

    def guard(self, task_id, token):
        if task_id not in self.tasks:
            return Verdict.MISSING
        claim = self.claims.get(token)
        if claim and claim.task.id == task_id:
            return Verdict.CANCELLED if claim.cancelled_lease else Verdict.OK
        self.tallies[self.tasks[task_id].lane]["stale"] += 1
        return Verdict.STALE

    def enqueue(self, inserts):
        """The id that answers each new task, or None. A refusal leaves the model half changed."""
        return [self._store(insert_params) for insert_params in inserts]

    def start(self, task, token, claim_request):
        for key in task.keys:
            self.buckets[key].spend(task.cost_at(key), self.now)
        self.claims[token] = Claim(
            task, token, claim_request.lease, self.now + claim_request.lease, task.keys
        )
        self.tallies[task.lane].update(started=1, wait_time=self.now - task.run_at)
        task.status, task.token, task.awaits = Status.RUNNING, token, None
        task.worker, task.started_at = claim_request.worker, self.now
        task.was_claimed, task.is_waiter, task.was_too_costly = True, False, False
        if task.wanted:
            task.permits, task.wanted = (task.wanted,), None
            self.reached.add(GRANTED_BY_A_CLAIM)
        task.attempts += 1
        task.claims += 1
        task.max_attempts = task.max_attempts or (claim_request.names or {}).get(task.insert_params.name)

    def settle(self, outcome):
        if self.endings.get(outcome.token, [None])[0] is outcome.kind:
            return Verdict.OK
        verdict = self.guard(outcome.id, outcome.token)
        if verdict in (Verdict.OK, Verdict.CANCELLED):
            self._end(self.claims[outcome.token], outcome)
        return verdict

    def renew(self, renewal, linger):
        verdict = self.guard(renewal.id, renewal.token)
        if verdict is Verdict.OK or (verdict is Verdict.CANCELLED and linger):
            claim = self.claims[renewal.token]
            claim.until = self.now + (renewal.lease or claim.lease)
            return verdict, claim.until
        return verdict, 0

    def recover(self):
        expired = [claim for claim in self.claims.values() if claim.until <= self.now]
        recovered = [claim.task.id for claim in expired if not claim.cancelled_lease]
        for claim in expired:
            task = claim.task
            spent = task.attempts >= (task.max_attempts or DEFAULT_MAX_ATTEMPTS)
            self.tallies[task.lane]["recovered"] += not claim.cancelled_lease
            status = Status.DEAD_LETTER if spent else Status.RETRY_SCHEDULED
            self._end(claim, Outcome(task.id, claim.token, Kind.LOST, status, LOST))
        return recovered

    def maintenance(self):
        old = self._old()
        for task in self.unfinished():
            if task.sleeping and not task.debounce_line:
                task.cause = "its timer", task.age
            task.sleeping = task.run_at > self.now
            timed_out = task.timeout_at is not None and task.timeout_at <= self.now
            if timed_out or (task.wait and self._was_woken_in_vain(task)):
                self._wake(task)
            if self.overdue(task):
                self.cancel(task, Kind.EXPIRED, EXPIRED)
        self._forget_limits(list(self.buckets))
        for task in self._old():
            if self.needed(task) and (task.spared_at is None or task.id in self.seen):
                task.spared_at = self.now
        # A task that was needed may be looked at again only later, and so may one that has just expired.
        owed = [t for t in old if t.spared_at is None or t.spared_at + LONGEST_REPRIEVE <= self.now]
        while gone := [t for t in self._old() if not self.needed(t) and (t in owed or t.id not in self.seen)]:
            for task in gone:
                self._delete(task)

    def follow_parents(self):
        while behind := [
            (task, parent)
            for task in self.tasks.values()
            for parent, state in task.parents.items()
            if self.tasks[parent].state != state
        ]:
            # Two tasks may come back wanting one unique string; either may win it.
            task, parent = min(behind, key=lambda pair: self._seen_final(pair[0]))
            state = task.parents[parent] = self.tasks[parent].state
            if task.wait:
                if parent in task.wait.tasks and state != OPEN:
                    self._wake(task)
            elif task.status is Status.WAITING and not (task.awaits or "").startswith(SIGNAL):
                self._judge(task)
                task.cause = (parent, task.seq) if len(task.parents) == 1 else None
            elif state != FAILED and (task.status is Status.UPSTREAM_FAILED or task.stopped_by == parent):
                self._restart(task, Kind.REVIVED)
        while self._blamed:
            assert self.tasks[self._blamed.pop()].state == FAILED, "only a failed parent is blamed"
        self.fill_lines()

    def fill_lines(self):
        ordered = [task for task in self.ready() if task.order_line]
        self.lines.admit([task for task in ordered if not self.lines.holds(task, task.order_line)], self.seen)
        for task in self.tasks.values():
            task.cause = None

    def set_limit(self, key, override, kept):
        bucket = self._bucket(key)
        bucket.define(bucket.declared, override, self.now)
        if not kept:
            self._forget_limits([key])

    def change(self, change, task_id):
        task = self.tasks.get(task_id)
        if task is None:
            return Verdict.MISSING
        young = not task.status.final or self.now - task.finished_at < (change.older_than or 0)
        if change.status not in (None, task.status) or (change.older_than is not None and young):
            return Verdict.SKIPPED
        if change.action is Action.CANCEL:
            task.cancels_spawned |= change.descendants
            return (
                Verdict.WRONG_STATE if task.status.final else self.cancel(task, Kind.CANCELLED, change.error)
            )
        if not task.status.final:
            return Verdict.WRONG_STATE
        if change.action is Action.DELETE:
            return Verdict.NEEDED if self.needed(task) else self._delete(task)
        completed = task.status is Status.COMPLETED
        if completed and any(not child.status.final for child in self.children(task)):
            return Verdict.NEEDED
        return self._restart(task, Kind.REPLAYED, fresh=completed or change.action is Action.REPLAY_FRESH)

    def cancel(self, task, kind, error):
        if task.status is Status.RUNNING:
            self.claims[task.token].cancelled_lease = True
            self.lines.hand_over(self.claims[task.token])
        task.history.append(kind)
        task.error = error
        self._finish(task, Status.CANCELLED)
        return Verdict.OK

    def watch(self, task_id, token, parents, answer):
        if (verdict := self.guard(task_id, token)) is not Verdict.OK:
            return verdict, None
        if gone := [parent for parent in parents if parent not in self.tasks]:
            return Verdict.PARENT_GONE, gone[0]
        for parent in parents:
            # A store may or may not search on through a cancelled lease that is first in a line.
            if task_id in self._ancestors(parent, cancelled_leases=answer == (Verdict.CYCLE, parent)):
                return Verdict.CYCLE, parent
        self.tasks[task_id].parents |= self._states(parents)
        return Verdict.OK, None

    def _ancestors(self, task_id, cancelled_leases):
        found = [task_id]
        for ancestor in found:
            task = self.tasks[ancestor]
            found += {*task.parents, *(t.id for t in self.lines.waited_for(task, cancelled_leases))} - {
                *found
            }
        return found

    def _store(self, insert_params):
        if taker := self.absorbed.get(insert_params.id):
            return taker if taker in self.tasks else None
        if (insert_params.id, insert_params.origin) in self.deleted:
            return None
        if twin := self.tasks.get(insert_params.id):
            if twin.insert_params.digest != insert_params.digest:
                raise KeyConflict(insert_params.id)
            return twin.id
        if holder := self.holder(insert_params.unique):
            return holder.id
        if not set(insert_params.after) <= self.tasks.keys():
            raise InvalidTask("after")
        run_at = self.now + insert_params.delay if insert_params.run_at is None else insert_params.run_at
        if line := debounce_line(insert_params):
            run_at = max(run_at, self.now + insert_params.quiet)
            if (last := self.lines.last(line)) and not last.claims and not last.replayed:
                return self._absorb(last, insert_params, run_at)
        self.stored += 1
        given = insert_params.max_attempts, insert_params.limits, insert_params.payload, insert_params.spec
        task = Task(insert_params, self.stored, self.now, run_at, *given, cause=("its enqueue", self.stored))
        self.tasks[task.id] = task
        self.lines.join(task, line)
        self._define_limits(task.limits)
        task.parents = self._states(insert_params.after)
        if spawner := insert_params.spawned_by:
            self.links[task.id] = spawner
            self._prune_links()
        if spawner in self.tasks and self.tasks[spawner].cancels_spawned:
            self.reached.add(BORN_CANCELLED)
            self.cancel(task, Kind.CANCELLED, SPAWNER_CANCELLED + spawner.encode())
        elif task.parents:
            self._judge(task)
        else:
            self._queue(task, Status.QUEUED)
            return None
        return task.id

    def _absorb(self, task, insert_params, wanted_at):
        self.reached.add(ABSORBED)
        self.absorbed[insert_params.id] = task.id
        task.payload, task.cause = insert_params.payload, None
        due = min(wanted_at, max(task.created_at + insert_params.max_wait, task.run_at))
        if max(due, task.run_at) > self.now:
            task.run_at = due
        if due > self.now:
            self._queue(task, Status.QUEUED)
            self.lines.leave(task, task.order_line)
        elif task.sleeping and task.id in self.seen:
            task.sleeping = self.seen[task.id].place is Place.TIMER  # It may be left to maintenance.
        return task.id

    def _end(self, claim, outcome):
        self.lines.leave(claim, *claim.task.lines)
        if not claim.cancelled_lease:
            self.endings[claim.token] = outcome.kind, self.now
            claim.task.permits = ()
            self._apply(claim.task, outcome)
        del self.claims[claim.token]
        self._forget_limits(claim.slots)

    def _apply(self, task, outcome):
        kind, tallies = outcome.kind, self.tallies[task.lane]
        if kind not in (Kind.RELEASED, Kind.UNSTARTED, Kind.LOST):
            task.suspect = kind is Kind.CRASHED
        if kind is Kind.COMPLETED:
            took = self.now - task.started_at
            bucket = sum(bound < took for bound in RUN_BUCKETS)
            tallies.update({"completed": 1, "run_time": took, f"run_le_{bucket}": 1})
            task.result, task.error, task.parents = outcome.data, None, {}
            self._finish(task, Status.COMPLETED)
            return
        task.history.append(kind)
        task.token, task.awaits = None, outcome.awaits
        if kind in (Kind.FAILED, Kind.CRASHED, Kind.LOST):
            task.error = outcome.data
        elif kind is Kind.CONTINUED:
            self._continue(task, outcome)
        else:
            task.attempts -= 1
        task.claims -= kind is Kind.UNSTARTED
        if not task.claims:
            task.started_at = task.worker = None
        if task.limits is None and outcome.limits is not None:
            task.limits = outcome.limits
            self._define_limits(task.limits)
        later = None if outcome.delay is None else self.now + outcome.delay
        if outcome.hold:
            bucket = self._bucket(outcome.hold)
            bucket.held_until = max(bucket.held_until, later)
        for name in outcome.forget:
            task.steps.pop(name, None)

        if outcome.status is Status.DEAD_LETTER:
            tallies["dead_letter"] += 1
            task.stopped_by = outcome.stopped_by
            self._finish(task, Status.DEAD_LETTER)
            self._owe_hook(task)
            if task.stopped_by and self.tasks[task.stopped_by].state != FAILED:
                self._restart(task, Kind.REVIVED)
        elif outcome.status is not Status.WAITING:
            tallies["retried"] += outcome.status is Status.RETRY_SCHEDULED
            task.run_at = later or min(task.run_at, self.now)
            self._queue(task, outcome.status)
            task.wanted = outcome.wanted
            self._define_limits(task.wanted and task.wanted.limits)
        elif outcome.wait or outcome.awaits.startswith(SIGNAL):
            task.status, task.wait, task.timeout_at = Status.WAITING, outcome.wait, later
            if self._wait_is_over(task, outcome.wait or Wait((outcome.awaits,))):
                self._wake(task)
        else:
            task.timeout_at = later
            self._judge(task)

    def _judge(self, task):
        failed = [parent for parent in task.insert_params.after if task.parents[parent] == FAILED]
        if failed and not task.insert_params.runs_after_failure:
            blamed = getattr(self.seen.get(task.id), "stopped_by", None)
            task.stopped_by = blamed if blamed in task.insert_params.after else failed[0]
            self._blamed.append(task.stopped_by)
            task.error = UPSTREAM + task.stopped_by.encode()
            task.history.append(Kind.UPSTREAM_FAILED)
            self._finish(task, Status.UPSTREAM_FAILED)
        elif OPEN in task.parents.values():
            task.status = Status.WAITING
        else:
            self._wake(task)

    def _restart(self, task, kind, fresh=False):
        if self.holder(task.insert_params.unique):
            return Verdict.UNIQUE_TAKEN
        if (last := self.lines.last(task.debounce_line)) and not last.claims:
            return Verdict.SUCCESSOR_PENDING
        if not set(task.insert_params.after) <= self.tasks.keys():
            return Verdict.PARENT_GONE
        if (
            FAILED in self._states(task.insert_params.after).values()
            and not task.insert_params.runs_after_failure
        ):
            return Verdict.PARENT_FAILED
        task.history += [Kind.COMPLETED, kind] if task.status is Status.COMPLETED else [kind]
        task.parents = self._states(task.insert_params.after if fresh else task.parents)
        if fresh:
            task.steps = {}
            self.logs.delete_all_of(task.id)
        if task.blocks and len(self.lines.members[task.order_line]) > 1:
            self.reached.add(KEPT_ITS_PLACE)
        self.lines.join(task, task.debounce_line)
        task.attempts, task.claims, task.replayed, task.cancels_spawned = 0, 0, True, False
        task.started_at = task.finished_at = task.spared_at = task.worker = task.token = None
        task.result = task.error = task.progress = task.stopped_by = None
        if kind is Kind.REPLAYED:
            task.run_at = self.now
        self._define_limits(task.limits, only_forgotten=True)
        self._judge(task)
        return Verdict.OK

    def _wake(self, task):
        task.run_at = max(task.run_at, self.now)
        task.awaits = task.wait = task.timeout_at = None
        self._queue(task, Status.QUEUED)

    def _queue(self, task, status):
        task.status, task.sleeping, task.is_waiter = status, task.run_at > self.now, False

    def _finish(self, task, status):
        task.status, task.finished_at, task.awaits, task.timeout_at = status, self.now, None, None
        task.token = task.token if status is Status.COMPLETED else None
        self.lines.leave(task, *([task.debounce_line] if task.blocks else task.lines))
        keys, task.wait, task.wanted, task.permits = task.used_keys, None, None, ()
        self._forget_limits(keys)

    def _delete(self, task):
        del self.tasks[task.id]
        self.logs.delete_all_of(task.id)
        self._prune_links()
        self.lines.leave(task, task.order_line)
        self.deleted.add((task.id, task.insert_params.origin))
        return Verdict.OK

    def _old(self):
        final = [task for task in self.tasks.values() if task.status.final and not task.blocks]
        return [task for task in final if task.kept_until <= self.now]

    def _states(self, parents):
        return {parent: self.tasks[parent].state for parent in parents}

    def _seen_final(self, task):
        return task.id not in self.seen or self.seen[task.id].status.final

    def _bucket(self, key):
        return self.buckets.setdefault(key, Bucket(Rule(key), self.now))

    def _define_limits(self, rules, only_forgotten=False):
        for rule in rules or ():
            bucket = self._bucket(rule.key)
            if not only_forgotten or bucket.declared == Rule(rule.key):
                bucket.define(rule, bucket.override, self.now)

    def _forget_limits(self, keys):
        for key in {*keys}:
            bucket = self.buckets[key]
            idle = bucket.affords_at(bucket.rule.burst, self.now) <= self.now
            if idle and not bucket.override and not self.used(key) and not self.users(key):
                del self.buckets[key]
