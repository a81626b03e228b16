"""A process that enqueues its share of the batches, and goes on from where it was killed."""

import contextlib
import itertools
import json
import math
import random
import signal
import sqlite3
import sys

import dibs
from tests.chaos import durable_handlers, handlers, operating, option_handlers
from tests.chaos.history import (
    ACCOUNTS,
    BYSTANDERS,
    MIXED,
    Acked,
    Ordered,
    Published,
    Sending,
    Streamed,
    Weighted,
    now,
)
from tests.chaos.member import NAME, history, mark, shared, start_thread
from tests.chaos.shapes import SHAPES, enqueue_large, enqueue_shape
from tests.stores import sql
from tests.support.waiting import wait_until

_CREDITS = MIXED // 10  # in each batch, on a SQL store
_FLOOD_EVERY = 19  # batches
_CHANNEL_EVERY = 7
_ORDER_EVERY = 3
_ROUNDS = 30  # in a flood


@contextlib.contextmanager
def batch(key, prefix):
    """Gives a function that adds a task, and the tasks so far. They are noted once they are stored."""
    refs = {}

    def add(handler, *arguments, label=None):
        label = label or f"{prefix}.{len(refs)}"
        if handler.name == "flow":
            handler = handler.using(headers={"origin": label})
        refs[label] = handler.enqueue(label, *arguments)
        return refs[label]

    with handlers.app.batch(key):
        yield add, refs
        sent = now()
        history.write(*(Sending(label, sent, index) for index, label in enumerate(refs)))
    acked = now()
    history.write(*(Acked(ref.id, label, acked) for label, ref in refs.items()))


def send_opening():
    """Enough large work to fill a slow link for several leases, behind tasks that only hold their leases."""
    with batch(None, "opening") as (add, _):
        for _ in range(BYSTANDERS):
            add(handlers.bystander)
    parents = []
    for number in range(4):
        with batch(None, f"opening-{number}") as (add, _):
            parents += enqueue_large(add, each=8)
    with batch(None, "opening-join") as (add, _):
        add(handlers.join, [parent.output for parent in parents])


def send(seed, index, size, sending, shop):
    """Even batches have a key. Odd ones have none, so each sending of one is new work with new labels."""
    rng = random.Random(f"{seed}:{index}")
    key = None if index % 2 else f"batch-{index}"
    # Both producers use each of these keys, for two batches each.
    line, document = f"line-{index // 4}", f"document-{index // 4}"
    with batch(key, key or sending) as (add, refs):
        for number in range(index * _CREDITS, (index + 1) * _CREDITS) if shop else ():
            add(handlers.credit.using(key=str(number)), number % ACCOUNTS, label=f"credit-{number}")
        # The first batches show every shape, however short the run.
        shapes = list(SHAPES)[index::4] if index < 4 else []
        while shapes or len(refs) < min(size, MIXED):
            shape = shapes.pop() if shapes else rng.choices(list(SHAPES), list(SHAPES.values()))[0]
            enqueue_shape(shape, rng, add, line)
        while len(refs) < size:
            add(handlers.nap if len(refs) % 4 else handlers.plain)
    for ref in refs.values():
        if ref.name == "narrator":
            start_thread(follow, ref)
    if index % _CHANNEL_EVERY == 0:
        send_channel(f"channel-{index}")
    send_edits(f"{sending}.edit", document, line if index // 4 % 2 else None)
    send_unique(f"{sending}.sole", f"sole-{index // 4}")
    if shop and index % _ORDER_EVERY == 0:
        shop.order(f"{sending}.order", commits=index % 4 > 0)
    if index % _FLOOD_EVERY == 2:
        send_flood(f"flood-{index}", limited=bool(index % 2))


def follow(ref):
    """Read a stream as it is written, and go on from the last cursor after an outage."""
    kept, cursor = [], None
    while True:
        with contextlib.suppress(dibs.StoreUnavailable):
            for chunk in ref.stream(after=cursor):
                kept = [old for old in kept if not chunk.withdraws(old)] if chunk.reset else [*kept, chunk]
                cursor = chunk.cursor
            return history.write(Streamed(ref.id, [chunk.value for chunk in kept], live=True))


def send_channel(channel):
    """One message that comes early, and two tasks that publish more while two others read."""
    history.write(Published(channel, 0, now(), answered=False))
    handlers.app.client.publish(channel, 0, request_id=channel)
    history.write(Published(channel, 0, now(), answered=True))
    with batch(channel, channel) as (add, _):
        for selects, messages in [(False, [1, 2, 3]), (True, [4, 5, 6])]:
            add(durable_handlers.reader, channel, 7, selects, [])
            add(durable_handlers.announcer, channel, messages)


def send_edits(prefix, document, line):
    for label in (f"{prefix}-1", f"{prefix}-2"):
        history.write(Sending(label, now()))
        ref = handlers.reindex.using(order=line).enqueue(label, document)
        history.write(Acked(ref.id, label, now()))


def send_unique(label, unique):
    ref = option_handlers.sole.using(unique=unique).enqueue(label)
    history.write(Acked(ref.id, label, now()))


class Shop:
    """A program with a table and a connection of its own, in the queue's database."""

    def __init__(self, url):
        self._url = url
        self._connection = None
        self._outages = (dibs.StoreUnavailable, sqlite3.OperationalError)
        if not url.startswith("sqlite"):
            import psycopg

            self._outages += (psycopg.OperationalError,)

    def order(self, label, commits):
        """An order that an outage cuts off is not sent again. It may or may not have been stored."""
        try:
            connection = self._connection = self._connection or self._connect()
            connection.execute(f"INSERT INTO orders VALUES ('{label}')")
            ref = option_handlers.shipped.using(connection=connection).enqueue(label)
            (connection.commit if commits else connection.rollback)()
        except self._outages:
            self.close()
        else:
            history.write(Acked(ref.id, label, now()) if commits else Ordered(label, kept=False))

    def close(self):
        if self._connection:
            self._connection.close()
        self._connection = None

    def _connect(self):
        connection = sql.connect(self._url)
        if isinstance(connection, sqlite3.Connection):
            connection.execute("PRAGMA wal_autocheckpoint=0")  # docs/reference/sqlite.md says why.
        return connection


def send_flood(name, limited):
    """Three keys with different weights. Each key's tasks are older than all of the next key's."""
    weights = {f"{name}/{weight}": weight for weight in (1, 3, 2)}
    for key, weight in weights.items():
        handlers.app.client.set_share(key, weight)
        history.write(Weighted(key, weight))
    limit = dibs.Limit(name, concurrency=12) if limited else None
    with batch(name, name) as (add, _):
        for key, weight in weights.items():
            for _ in range(_ROUNDS * weight):
                add(handlers.flooded.using(fair=key, limit=limit))


def main(share, shares, seed, tasks, count):
    url = handlers.app.client._session.settings.url
    shop = None if url.startswith("redis") else Shop(url)
    cursor, begun = shared("cursors") / str(share), shared("begun")
    cursor.parent.mkdir(exist_ok=True)
    cursor.touch()
    sendings = (f"{NAME}.{number}" for number in itertools.count())
    mark("ready")
    if share == 0 and not begun.exists():
        wait_until(shared("opening").exists, math.inf, 0.02)
        send_opening()
        mark("opened")
    wait_until(begun.exists, math.inf, 0.05)
    if share == 0:
        start_thread(operating.operate)
    # One byte for each batch sent. The last is sent again, as by a producer that is unsure of it.
    for index in range(share, count, shares)[max(cursor.stat().st_size - 1, 0) :]:
        wait_until(lambda index=index: begun.stat().st_size > index, math.inf, 0.03)
        size = tasks * (index + 1) // count - tasks * index // count
        for sending in sendings:
            with contextlib.suppress(dibs.StoreUnavailable):
                send(seed, index, size, sending, shop)
                break
        with cursor.open("r+b") as file:
            file.truncate(index // shares + 1)
    mark("done")
    signal.pause()


if __name__ == "__main__":
    main(*json.loads(sys.argv[1]))
