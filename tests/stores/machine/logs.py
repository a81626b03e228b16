"""Channels and streams, as plain lists that keep every entry they ever had."""

from dibs.core.writes import KEEP_EMPTY_CHANNEL, LogId, LogItem, LogPage


class Logs:
    def __init__(self):
        self.items = {}  # by LogId
        self._published = set()

    def append(self, log, data, now, keep=None):
        items = self.items.setdefault(log, [])
        expires_at = None if keep is None else max([now + keep, *(item.expires_at for item in items)])
        items.append(LogItem(items[-1].position + 1 if items else now, now, expires_at, data))

    def publish(self, message, now):
        """Returns whether the message is new."""
        is_new = message.request not in self._published
        if is_new:
            self._published.add(message.request)
            self.append(LogId("", message.channel), message.data, now, message.keep)
        return is_new

    def page(self, query, now, status=None):
        items = self.items.get(query.log)
        if not items:
            return LogPage(query.log, [], 0, 0, status)
        kept = [item for item in items if item.expires_at is None or item.expires_at > now]
        found = [item for item in kept if item.position > query.after][: query.limit]
        return LogPage(query.log, found, items[-1].position - len(kept), items[-1].position, status)

    def last(self, channel):
        items = self.items.get(LogId("", channel))
        return items[-1].position if items else 0

    def has_news(self, channel, position, now):
        """A reader that has begun must hear of messages that it has missed, but a new one has missed none."""
        items = self.items.get(LogId("", channel), [])
        return any(item.position > position and (position or item.expires_at > now) for item in items)

    def long_empty(self, now):
        channels = [(log, items[-1]) for log, items in self.items.items() if not log.task_id]
        return [log for log, last in channels if last.expires_at + KEEP_EMPTY_CHANNEL <= now]

    def delete_all_of(self, task_id):
        self.items = {log: items for log, items in self.items.items() if log.task_id != task_id}
