"""The part of the model that docs/internals/operating.md describes: edits and stored schedules."""

from msgspec.structs import replace

from dibs.core.records import Kind, Status, Verdict

POSTPONED_IN_ITS_LINE = "an edit postponed a task that kept its place in its order line"
FIRED = "an entry moved on together with its tasks"


class Operations:
    def edit(self, edit):
        task = self.tasks.get(edit.task_id)
        if task is None:
            return Verdict.MISSING
        if task.status in (Status.RUNNING, Status.COMPLETED):
            return Verdict.WRONG_STATE
        if task.status.final and (edit.run_at, edit.delay) != (None, None):
            return Verdict.CONFLICT
        task.history.append(Kind.EDITED)
        given = {"queue": edit.queue, "priority": edit.priority}
        task.insert_params = replace(task.insert_params, **{k: v for k, v in given.items() if v is not None})
        if edit.payload is not None:
            task.payload = edit.payload
        was_due_at = task.run_at
        if edit.delay is not None:
            task.run_at = self.now + edit.delay
        elif edit.run_at is not None:
            task.run_at = edit.run_at
        if task.due or (task.pending and task.run_at != was_due_at):
            self._queue(task, task.status)
            if task.sleeping and self.lines.holds(task, task.order_line):
                self.reached.add(POSTPONED_IN_ITS_LINE)
        return Verdict.OK

    def write_key_values(self, writes):
        return [self._write_key_value(write) for write in writes]

    def _write_key_value(self, write):
        version = self.key_values.version(write.kind, write.name, self.now)
        if version == write.version:
            return True
        if write.expect is not None and write.expect != version:
            return False
        self.enqueue(write.inserts)
        self.key_values.put(write, self.now)
        if write.expect and write.inserts:
            self.reached.add(FIRED)
        return True
