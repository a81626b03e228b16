"""Random writes, permits, waits and messages."""

from dibs.core.records import DAY, SECOND, SIGNAL, Hook, Permit, Wait
from dibs.core.writes import LogId, LogQuery, NewMessage, NewStep, Write

SIGNALS = [f"{SIGNAL}go", f"{SIGNAL}stop"]
STEPS = ["one", "two"]
CHANNELS, STREAM = ["news", "orders"], "stream"
LABELS = ["run1", "run2"]
HOOK_CHOICES = [Hook("sync", "main", 1), Hook("alert", "slow")]


class RunRequests:
    def write(self, job, with_permits=False):
        write = Write(job.id, job.token)
        write.lines = [self.data() for _ in range(self.pick(0, 0, 1, 2))]
        write.progress = self.pick(None, None, self.data())
        write.appends = [(STREAM, self.data()) for _ in range(self.pick(0, 1, 2))]
        write.steps = [
            NewStep(name, self.data(), self.data()) for name in self.some(STEPS, 2)[self.pick(0, 1) :]
        ]
        write.forget = self.some(STEPS + SIGNALS, 2) if self.chance(0.2) else []
        write.unwatch = self.some(self.watched(job), 2) if self.chance(0.3) else []
        if with_permits:
            write.corrections = [
                (key, self.pick(-4.0, -0.5, 1.0)) for key in self.limit_keys() if self.chance(0.1)
            ]
            write.release = self.some(STEPS, 2) if self.chance(0.4) else []
            write.acquire = [permit for step in self.some(STEPS, 2) if (permit := self.permit(job, step))]
        return write

    def operators_write(self):
        (task_id,) = self.task_ids(1)
        steps = [NewStep(self.pick(*STEPS), self.data(), at=self.pick(0, 5))]
        return Write(task_id, None, [self.data()], steps=self.pick([], steps))

    def permit(self, job, step):
        task = self.model.tasks.get(job.id)
        limits = tuple(rule for rule in self.limits() if task and rule.key not in task.own_keys)
        return Permit(step, limits, self.pick(0.5, 1.0, 2.0)) if limits else None

    def watched(self, job):
        claim = self.model.claims.get(job.token)
        return [parent for parent in claim.task.parents if parent not in job.after] if claim else []

    def wait(self, job):
        lasts = {channel: self.model.logs.last(channel) for channel in self.some(CHANNELS, 2)}
        channels = {
            channel: self.pick(last, last, last, max(last - 1, 0), 0) for channel, last in lasts.items()
        }
        return Wait(tuple(self.some(SIGNALS, 2)[1:]), channels, tuple(self.some(self.watched(job), 2)))

    def messages(self):
        keeps = [SECOND, 5 * SECOND, 7 * DAY]
        return [
            NewMessage(self.fresh("message"), self.pick(*CHANNELS), self.data(), self.pick(*keeps))
            for _ in range(self.pick(1, 1, 3))
        ]

    def log_query(self):
        log = self.pick(LogId("nobody", STREAM), *self.model.logs.items)
        positions = [item.position for item in self.model.logs.items.get(log, [])]
        return LogQuery(log, self.pick(0, *positions), self.pick(1, 2, 100))
