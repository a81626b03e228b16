"""The part of the model that docs/internals/runs.md describes: writes, permits, waits, links and hooks."""

from types import SimpleNamespace

import msgspec

from dibs.core.hooks import HOOKS, failure_payload
from dibs.core.records import SIGNAL, Hook, InsertParams, Kind, Status, Step, Verdict
from dibs.core.writes import LogId, Written
from tests.stores.machine.logs import Logs
from tests.stores.machine.values import OPEN

HOOKED = "a death enqueued its hook"
WOKEN_BY_A_MESSAGE = "a message woke a task"
REFUSED_A_PERMIT = "a step was refused its permit"
OUTLIVED_ITS_TASK = "a link outlived its task"


class Runs:
    def __init__(self):
        self.logs = Logs()
        self.links = {}  # child -> spawner
        self._owed_hooks = []

    def write(self, write, answer):
        """The right answer to one write. The store's own `answer` settles whether a limit had a waiter."""
        if write.token is not None:
            verdict = self.guard(write.task_id, write.token)
        elif write.task_id not in self.tasks:
            verdict = Verdict.MISSING
        else:
            claimed = self.tasks[write.task_id].was_claimed
            verdict = Verdict.WRONG_STATE if write.steps and claimed else Verdict.OK
        return self._write(write, answer.permits) if verdict is Verdict.OK else Written(verdict)

    def save_step(self, step):
        write, name = step.write, step.write.steps[0].name
        if (verdict := self.guard(write.task_id, write.token)) is not Verdict.OK:
            return verdict, None
        steps = self.tasks[write.task_id].steps
        if name not in steps:
            answers = zip(step.inserts, self.enqueue(step.inserts), strict=True)
            self._write(write, [])
            steps[name].aliases = {new.id: other for new, other in answers if other not in (None, new.id)}
            self.publish(step.messages)
        return verdict, steps[name]

    def signal(self, task_id, name, value):
        task = self.tasks.get(task_id)
        if task is None:
            return Verdict.MISSING
        if name in task.steps:
            kept = task.steps[name].value
            return Verdict.OK if kept == value else Verdict.CONFLICT if kept else Verdict.TIMED_OUT
        if task.status.final:
            return Verdict.WRONG_STATE
        task.steps[name] = Step(name, value, self.now)
        if task.status is Status.WAITING and name in (task.wait.signals if task.wait else [task.awaits]):
            self._wake(task)
        return Verdict.OK

    def publish(self, messages):
        for channel in {message.channel for message in messages if self.logs.publish(message, self.now)}:
            for task in self.waiting_on(channel):
                if self.logs.last(channel) > task.wait.channels[channel]:
                    self.reached.add(WOKEN_BY_A_MESSAGE)
                    self._wake(task)

    def waiting_on(self, channel):
        return [task for task in self.tasks.values() if task.wait and channel in task.wait.channels]

    def _wait_is_over(self, task, wait):
        return (
            any(name in task.steps for name in wait.signals)
            or any(task.parents[parent] != OPEN for parent in wait.tasks)
            or any(self.logs.has_news(*item, self.now) for item in wait.channels.items())
        )

    def _was_woken_in_vain(self, task):
        """Maintenance may wake a new reader for messages that have expired."""
        passed = any(self.logs.last(channel) > position for channel, position in task.wait.channels.items())
        return passed and self.seen[task.id].status is not Status.WAITING

    def _write(self, write, permits_answered):
        task = self.tasks[write.task_id]
        task.history += [Kind.LINE] * len(write.lines)
        task.progress = task.progress if write.progress is None else write.progress
        for name, data in write.appends:
            self.logs.append(LogId(task.id, name), data, self.now)
        for name in write.forget:
            task.steps.pop(name, None)
        existing = [task.steps[new.name] for new in write.steps if new.name in task.steps]
        for new in write.steps:
            task.steps.setdefault(new.name, Step(new.name, new.value, new.at or self.now, info=new.info))
        self._unwatch(task, write.unwatch)
        for key, amount in write.corrections:
            if key in self.buckets and self.buckets[key].rule.rate:
                self.buckets[key].take(amount, self.now)
                self._forget_limits([key])
        self._release(task, [permit for permit in task.permits if permit.step in write.release])
        asked = zip(write.acquire, permits_answered, strict=True)
        return Written(Verdict.OK, existing, [self._acquire(task, *pair) for pair in asked])

    def _acquire(self, task, permit, answered):
        if any(held.step == permit.step for held in task.permits):
            return 0
        self._define_limits(permit.limits)
        buckets = {rule.key: self.buckets[rule.key] for rule in permit.limits}
        rivals = [t for t in self.ready() if t.priority >= task.priority and buckets.keys() & t.keys]
        has_waiter = any(rival.is_waiter or answered is None for rival in rivals)
        has_slots = all(self.free_slots(key) > 0 for key in buckets)
        opens_at = max(bucket.affords_at(permit.cost, self.now) for bucket in buckets.values())
        if has_waiter or not has_slots or opens_at > self.now:
            self.reached.add(REFUSED_A_PERMIT)
            self._forget_limits(buckets)
            return opens_at if has_slots and not has_waiter else None
        for bucket in buckets.values():
            bucket.spend(permit.cost, self.now)
        task.permits += (permit,)
        self.claims[task.token].slots += buckets
        return 0

    def _release(self, task, permits):
        task.permits = tuple(permit for permit in task.permits if permit not in permits)
        for key in [rule.key for permit in permits for rule in permit.limits]:
            self.claims[task.token].slots.remove(key)
            self._forget_limits([key])

    def _unwatch(self, task, parents):
        for parent in {*parents} - {*task.insert_params.after}:
            task.parents.pop(parent, None)

    def _continue(self, task, outcome):
        task.payload, task.spec, task.attempts, task.error = outcome.payload, outcome.spec, 0, None
        task.steps = {name: step for name, step in task.steps.items() if name.startswith(SIGNAL)}
        self._unwatch(task, task.parents)

    def _prune_links(self):
        while unused := self.links.keys() - self.tasks.keys() - {*self.links.values()}:
            self.links = {child: parent for child, parent in self.links.items() if child not in unused}
        if self.links.keys() - self.tasks.keys():
            self.reached.add(OUTLIVED_ITS_TASK)

    def _owe_hook(self, dead):
        name = dead.insert_params.name
        handlers = self.key_values.live(HOOKS, self.now).get(name)
        if hook := dead.insert_params.on_failure or (
            handlers and msgspec.json.decode(handlers.value, type=Hook)
        ):
            payload = failure_payload(
                SimpleNamespace(id=dead.id, name=name, payload=dead.payload, error=dead.error)
            )
            params = InsertParams("", hook.name, hook.queue, payload, priority=hook.priority, fair=dead.fair)
            params.fair_hash = dead.insert_params.fair_hash
            self._owed_hooks.append(params)

    def store_hooks(self):
        """Only the store knows the ids of the hooks that a call has made, and their order."""
        made = [record for record in reversed(self.seen.values()) if record.id not in self.tasks]
        owed, self._owed_hooks = self._owed_hooks, []
        assert sorted(task.payload for task in made) == sorted(params.payload for params in owed), (
            "one hook each"
        )
        for record in made:
            params = next(params for params in owed if params.payload == record.payload and not params.id)
            params.id, params.origin = record.id, record.origin
            self._store(params)
            self.reached.add(HOOKED)
