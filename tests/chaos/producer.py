"""A process that enqueues its share of the work at a steady pace, and goes on from where it was killed."""

import contextlib
import itertools
import json
import math
import random
import signal
import sys
import time

import dibs
from dibs.core.records import SECOND
from tests.chaos import durable_handlers, handlers, operating
from tests.chaos.history import BYSTANDERS, LEASE, Acked, Published, Sending, Streamed, Weighted, now
from tests.chaos.member import FOLDER, NAME, history, mark, start_thread
from tests.support.waiting import wait_until

_BATCH = 50
_SHAPES = {
    "plain": 600,
    "quick": 200,
    "nap": 40,
    "slow": 3,
    "once": 50,
    "flaky": 15,
    "flow": 8,
    "graph": 6,
    "doomed": 2,
    "narrow": 4,
    "paced": 1,
    "pay": 8,
    "large": 1,
    "line": 3,
    "valve": 2,
    "bundle": 6,
    "narrator": 8,
    "stubborn": 6,
    "callers": 3,
    "trunk": 4,
}
_PACE = dibs.Limit("pace", rate=20, per=1, burst=3)
_FLOOD_EVERY = 19  # batches
_CHANNEL_EVERY = 7
_ROUNDS = 30  # in a flood


def enqueue_shape(shape, rng, add, line):
    def join(*parents):
        return add(handlers.join, [parent.output for parent in parents])

    match shape:
        case "plain":
            add(handlers.plain)
        case "quick":
            add(handlers.nap)
        case "nap":
            add(handlers.nap, rng.uniform(0.05, 0.3))
        case "slow":  # it ends only if its lease is renewed
            add(rng.choice([handlers.plain, handlers.nap]), 1.2 * LEASE)
        case "once":
            add(handlers.once, rng.uniform(0, 0.15))
        case "flaky":
            add(handlers.flaky)
        case "flow":
            add(handlers.flow)
        case "graph":  # one parent is slow, so an edge that settled twice would start the join too soon
            root = add(handlers.flaky)
            join(join(root), join(root), add(handlers.nap, 0.3))
        case "doomed":
            join(join(add(handlers.doomed), add(handlers.nap, 0.1)))
        case "narrow":
            limit = dibs.Limit(f"door-{rng.randrange(3)}", concurrency=2)
            for _ in range(6):
                add(handlers.nap.using(limit=limit), 0.05)
        case "paced":
            for _ in range(6):
                add(handlers.plain.using(limit=_PACE))
        case "pay":
            add(handlers.pay)
        case "large":
            join(*enqueue_large(add, each=2))
        case "line":
            enqueue_line(rng, add, line)
        case "bundle":  # enough for a full call and a partial one
            for _ in range(11):
                add(handlers.bundled)
        case "narrator" | "stubborn" | "trunk":
            add(getattr(durable_handlers, shape))
        case "callers":
            for _ in range(4):
                add(durable_handlers.caller)
        case "valve":
            for _ in range(6):
                add(handlers.nap.using(limit=operating.VALVE), 0.05)


def enqueue_line(rng, add, line):
    """Tasks with one order key, which leave its line in every way that there is."""
    names = ["nap", "flaky", "flow", "mended", "poisoned", "unwanted", "withdrawn", "doomed"]
    # The last cannot end until the operator has dealt with the others, so the run waits for that.
    for name in [*rng.sample(names, len(names)), "plain"]:
        order = dibs.Order(line, on_dead="continue") if name == "doomed" else line
        add(getattr(handlers, name).using(order=order, priority=rng.randrange(3), fair=rng.choice("xyz")))


def enqueue_large(add, each):
    """Large results, payloads and step values, and a fan-in over the results.

    Returns the tasks with large payloads.
    """
    results = [add(handlers.large_result) for _ in range(each)]
    payloads = [add(handlers.large_payload, handlers.large_text(f"payload-{n}")) for n in range(each)]
    add(handlers.large_step)
    add(handlers.large_join, [parent.output for parent in results[:4]])
    return payloads


@contextlib.contextmanager
def batch(key, prefix):
    """Gives a function that adds a task, and the tasks so far. They are noted once they are stored."""
    refs = {}

    def add(handler, *arguments, label=None):
        label = label or f"{prefix}.{len(refs)}"
        refs[label] = handler.enqueue(label, *arguments)
        return refs[label]

    with handlers.app.batch(key):
        yield add, refs
        sent = now()
        history.write(*(Sending(label, sent, index) for index, label in enumerate(refs)))
    acked = now()
    history.write(*(Acked(ref.id, label, acked) for label, ref in refs.items()))


def send_opening():
    """Enough large work to fill every worker's slots, behind tasks that only hold their leases."""
    with batch(None, "opening") as (add, _):
        for _ in range(BYSTANDERS):
            add(handlers.bystander)
    parents = []
    for number in range(5):
        with batch(None, f"opening-{number}") as (add, _):
            parents += enqueue_large(add, each=8)
    with batch(None, "opening-join") as (add, _):
        add(handlers.join, [parent.output for parent in parents])


def send(seed, index, size, credits, sending):
    """Even batches have a key. Odd ones have none, so each sending of one is new work with new labels."""
    rng = random.Random(f"{seed}:{index}")
    key = None if index % 2 else f"batch-{index}"
    # Both producers use each of these keys, for two batches each.
    line, document = f"line-{index // 4}", f"document-{index // 4}"
    with batch(key, key or sending) as (add, refs):
        for number in credits:
            add(handlers.credit.using(key=str(number)), label=f"credit-{number}")
        # The first batches show every shape, however short the run.
        shapes = list(_SHAPES)[index::4] if index < 4 else []
        while shapes or len(refs) < size:
            shape = shapes.pop() if shapes else rng.choices(list(_SHAPES), list(_SHAPES.values()))[0]
            enqueue_shape(shape, rng, add, line)
    for ref in refs.values():
        if ref.name == "narrator":
            start_thread(follow, ref)
    if index % _CHANNEL_EVERY == 0:
        send_channel(f"channel-{index}")
    send_edits(f"{sending}.edit", document, line if index // 4 % 2 else None)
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


def main(share, shares, seed, tasks, credits, seconds):
    count = -(-tasks // _BATCH)
    cursor, begun = FOLDER / f"producer-{share}.cursor", FOLDER / "begun"
    cursor.touch()
    sendings = (f"{NAME}.{number}" for number in itertools.count())
    mark("ready")
    if share == 0 and not begun.exists():
        wait_until((FOLDER / "opening").exists, math.inf, 0.02)
        send_opening()
        mark("opened")
    wait_until(begun.exists, math.inf, 0.05)
    if share == 0:
        start_thread(operating.operate)

    def part(total, index):
        return range(total * index // count, total * (index + 1) // count)

    # One byte for each batch sent. The last is sent again, as by a producer that is unsure of it.
    for index in range(share, count, shares)[max(cursor.stat().st_size - 1, 0) :]:
        time.sleep(max(begun.stat().st_mtime + seconds * index / count - now() / SECOND, 0))
        for sending in sendings:
            with contextlib.suppress(dibs.StoreUnavailable):
                send(seed, index, len(part(tasks, index)), part(credits, index), sending)
                break
        with cursor.open("r+b") as file:
            file.truncate(index // shares + 1)
    mark("done")
    signal.pause()


if __name__ == "__main__":
    main(*json.loads(sys.argv[1]))
