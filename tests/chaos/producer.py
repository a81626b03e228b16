"""A process that enqueues its share of the work at a steady pace, and goes on from where it was killed."""

import contextlib
import itertools
import json
import random
import signal
import sys
import time

import dibs
from tests.chaos import handlers
from tests.chaos.history import LEASE, Acked
from tests.chaos.member import FOLDER, NAME, history, mark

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
}
_PACE = dibs.Limit("pace", rate=20, per=1, burst=3)


def enqueue_shape(shape, rng, add):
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


def send(seed, index, size, credits, sending):
    """Even batches have a key. Odd ones have none, so each sending of one is new work with new labels."""
    rng, refs = random.Random(f"{seed}:{index}"), {}
    key = None if index % 2 else f"batch-{index}"

    def add(handler, *arguments, label=None):
        label = label or f"{key or sending}.{len(refs)}"
        refs[label] = handler.enqueue(label, *arguments)
        return refs[label]

    with handlers.app.batch(key):
        for number in credits:
            add(handlers.credit.using(key=str(number)), label=f"credit-{number}")
        # The first batches show every shape, however short the run.
        shapes = list(_SHAPES)[index::4] if index < 4 else []
        while shapes or len(refs) < size:
            shape = shapes.pop() if shapes else rng.choices(list(_SHAPES), list(_SHAPES.values()))[0]
            enqueue_shape(shape, rng, add)
    history.write(*(Acked(ref.id, label) for label, ref in refs.items()))


def main(share, shares, seed, tasks, credits, seconds):
    count = -(-tasks // _BATCH)
    cursor, begun = FOLDER / f"producer-{share}.cursor", FOLDER / "begun"
    cursor.touch()
    sendings = (f"{NAME}.{number}" for number in itertools.count())
    mark("ready")
    while not begun.exists():
        time.sleep(0.02)

    def part(total, index):
        return range(total * index // count, total * (index + 1) // count)

    # One byte for each batch sent. The last is sent again, as by a producer that is unsure of it.
    for index in range(share, count, shares)[max(cursor.stat().st_size - 1, 0) :]:
        time.sleep(max(begun.stat().st_mtime + seconds * index / count - time.time(), 0))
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
