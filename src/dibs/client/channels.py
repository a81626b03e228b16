"""Publishing to a channel, and reading one through a client. `app/events.py` has a task's own reads."""

from __future__ import annotations

import re
from typing import Any

from dibs.client import joining, reading, watch
from dibs.client.collector import open_collector
from dibs.client.enlisting import enlist_message
from dibs.client.session import StoreSession
from dibs.client.threads import call_store
from dibs.client.waiters import LogWaiter
from dibs.core import codec, validation
from dibs.core.events import Message
from dibs.core.ids import derive, new_id
from dibs.core.validation import Duration
from dibs.core.writes import KEEP_MESSAGES, LogId, LogItem, LogPage, LogQuery, NewMessage
from dibs.errors import InvalidTask, MessagesExpired, shown

MAX_READ = 10_000
_CURSOR = re.compile(r"[0-9]{1,18}")


def channel_name(channel: object) -> str:
    return validation.text("channel", channel, validation.MAX_KEY)


def position_of(cursor: object) -> int:
    """Return the position that a message's cursor stands for, or 0 for None."""
    if cursor is None:
        return 0
    if not (isinstance(cursor, str) and _CURSOR.fullmatch(cursor)):
        raise InvalidTask(f"after: expected the cursor of a message, got {shown(cursor)}")
    return int(cursor)


def overtaken(page: LogPage, position: int) -> MessagesExpired | None:
    """Return the error for a reader at this position, if it has missed messages. At 0, it has not begun."""
    return MessagesExpired(page.log.name, str(page.dropped)) if 0 < position < page.dropped else None


def prepare(
    session: StoreSession, channel: str, value: Any, keep: Duration | None, request_id: str | None
) -> NewMessage:
    name = channel_name(channel)
    return NewMessage(
        new_id()
        if request_id is None
        else derive("publish", name, validation.text("request_id", request_id)),
        name,
        codec.encode_sent(value, f"message for {shown(name)}", session.max_result),
        KEEP_MESSAGES if keep is None else validation.duration("keep", keep, positive=True),
    )


def publish(session: StoreSession, message: NewMessage, connection: Any) -> None:
    if enlist_message(session, message, connection) or _is_collected(session, message, connection):
        return
    if connection is None:
        session.call(lambda store: store.publish([message]))
    else:  # This is never resent: a failure has ended the caller's transaction.
        session.store.publish([message], joining.unwrapped(connection, "AsyncClient.publish"))


async def apublish(session: StoreSession, message: NewMessage, connection: Any) -> None:
    if framework := session.framework:
        is_enlisted = await framework.call(enlist_message, session, message, connection)
        if is_enlisted:
            return
    if _is_collected(session, message, connection):
        return
    if connection is None:
        await call_store(session, session.call, lambda store: store.publish([message]))
    else:
        await joining.acall(session.store, "publish", [message], connection)


def _is_collected(session: StoreSession, message: NewMessage, connection: Any) -> bool:
    """Hand the message to the step that is open, if there is one."""
    collector = open_collector(session, of_step=True)
    if collector:
        collector.add_message(message, connection)
    return collector is not None


def prepare_read(channel: str, after: str | None, limit: int, wait: Duration) -> LogWaiter:
    position = position_of(after)
    log, count = LogId("", channel_name(channel)), validation.integer("limit", limit, 1, MAX_READ)
    return LogWaiter(
        LogQuery(log, position, count),
        lambda page: bool(page.items or overtaken(page, position)),
        validation.seconds("wait", wait),
    )


def read(session: StoreSession, waiter: LogWaiter) -> list[Message]:
    if waiter.deadline <= waiter.began:
        (waiter.page,) = reading.logs(session, [waiter.query])
    elif not watch.wait(session, waiter):
        return []
    return _messages(session, waiter)


async def aread(session: StoreSession, waiter: LogWaiter) -> list[Message]:
    if not await watch.await_answer(session, waiter):
        return []
    if _is_short(waiter.page, waiter.page.items, waiter.query.limit):
        return await call_store(session, _messages, session, waiter)
    return _messages(session, waiter)


def _is_short(page: LogPage, items: list[LogItem], limit: int) -> bool:
    """Whether the store cut the page short for its size."""
    return 0 < len(items) < limit and items[-1].position < page.last


def _messages(session: StoreSession, waiter: LogWaiter) -> list[Message]:
    query, page = waiter.query, waiter.page
    if error := overtaken(page, query.after):
        raise error
    items = list(page.items)
    while _is_short(page, items, query.limit):
        (page,) = reading.logs(session, [LogQuery(query.log, items[-1].position, query.limit - len(items))])
        if not page.items or overtaken(page, items[-1].position):
            break  # The next read reports the gap.
        items += page.items
    return [
        Message(str(one.position), codec.decode_or_none(one.data), validation.moment(one.at)) for one in items
    ]
