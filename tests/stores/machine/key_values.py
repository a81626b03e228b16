"""Shared values, as one plain dictionary that keeps even those that have expired."""

from math import inf

from dibs.core.key_values import KeyValue


class KeyValues:
    def __init__(self):
        self._entries = {}  # (kind, name) -> (entry, when it expires)

    def live(self, kind, now):
        """The entries that have not expired, by name."""
        return {entry.name: entry for entry, until in self._of_kind(kind) if until > now}

    def version(self, kind, name, now):
        entry = self.live(kind, now).get(name)
        return entry.version if entry else 0

    def put(self, write, now):
        self._entries.pop((write.kind, write.name), None)
        if write.value is not None:
            entry = KeyValue(write.name, write.value, write.version, now, write.due_at)
            self._entries[write.kind, write.name] = entry, inf if write.ttl is None else now + write.ttl

    def matching(self, query, now):
        live = self.live(query.kind, now)
        if query.names is not None:
            return [live[name] for name in query.names if name in live]
        by_name = sorted(live.values(), key=lambda entry: entry.name.encode())
        if query.due:
            due = [entry for entry in by_name if entry.due_at is not None and entry.due_at <= now]
            return sorted(due, key=lambda entry: entry.due_at)
        return [entry for entry in by_name if entry.name.encode() > query.after.encode()]

    def next_dues(self, kind, now):
        """Each lawful `next_due`: that of the live entries, or an earlier one of an expired entry."""
        coming = [(entry.due_at, until) for entry, until in self._of_kind(kind) if (entry.due_at or 0) > now]
        surely = min((at for at, until in coming if until > now), default=None)
        return {surely, *(at for at, _ in coming if surely is None or at < surely)}

    def _of_kind(self, kind):
        return [kept for (its_kind, _), kept in self._entries.items() if its_kind == kind]
