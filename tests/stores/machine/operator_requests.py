"""Random edits, searches, and reads and writes of shared values."""

import msgspec

from dibs.core.hooks import HOOKS
from dibs.core.key_values import KeyValueQuery, KeyValueWrite
from dibs.core.records import Edit
from tests.stores.machine.run_requests import HOOK_CHOICES

KINDS, ENTRY_NAMES = ["schedule", "schedule", "schedule", "other"], ["x", "Y", "é"]


class OperatorRequests:
    def edit(self, queues):
        """Mostly of a task that something holds back, since each kind of those is indexed in its own way."""
        seen = self.model.seen
        place = self.pick(None, *sorted({record.place for record in seen.values()}))
        sort = self.pick(
            lambda task: seen[task.id].place is place,
            lambda task: task.pending and task.keys,
            lambda task: task.pending and task.lines,
        )
        edit = Edit(self.fresh("request"), *self.task_ids(1, sort), self.data())
        edit.payload = self.pick(None, None, b"", self.data())
        edit.priority = self.pick(None, None, None, 0, 1, -1)
        edit.queue = self.pick(None, self.pick(*queues))
        if self.chance(0.3):
            edit.delay = self.seconds(0, 0, 1, 5)
        elif self.chance(0.3):
            same = [seen[edit.task_id].run_at] if edit.task_id in seen else []
            edit.run_at = self.pick(*same, self.model.now + self.seconds(-60, -2, 0, 2))
        return edit

    def period(self):
        times = [task.created_at for task in self.model.tasks.values()]
        return [self.pick(None, self.pick(self.model.now, *times) + self.pick(0, 1)) for _ in range(2)]

    def key_value_writes(self, task_names):
        now, writes = self.model.now, []
        for name in self.some(ENTRY_NAMES, 3):
            write = self._key_value_write(self.pick(*KINDS), name, self.data())
            current = self.model.key_values.version(write.kind, name, now)
            write.expect = self.pick(None, 0, 1, current, current, current)
            write.due_at = self.pick(None, 0, now, now, now + self.seconds(1, 5, 60))
            write.inserts = tuple(self.inserts(2)) if self.chance(0.5) else ()
            writes.append(write)
        if self.chance(0.3):
            hook = msgspec.json.encode(self.pick(*HOOK_CHOICES))
            writes.append(self._key_value_write(HOOKS, self.pick(*task_names), hook))
        return writes

    def key_value_queries(self):
        kind, limit = self.pick(*KINDS), self.pick(1, 2, 100, 100)
        return [
            KeyValueQuery(kind, names=tuple(self.some(ENTRY_NAMES, 3)), limit=limit),
            KeyValueQuery(kind, after=self.pick("", "", *ENTRY_NAMES), limit=limit),
            KeyValueQuery(kind, due=True, limit=limit),
        ]

    def _key_value_write(self, kind, name, value):
        version, ttl = self.random.randint(2, 2**52), self.seconds(None, None, 0, 2, 600)
        return KeyValueWrite(kind, name, None if self.chance(0.15) else value, version, ttl)
