"""What each thread or process in a race does. Also the app for `dibs worker`."""

import asyncio

import dibs
from tests.concurrency.tally import Tally

SLOTS = 16
LEASE = 150  # outlasts any stall of a busy machine, which would be a fair cause for a second run


def count(n: int, path: str, crowd: int) -> int:
    """The first runs wait until `crowd` have begun, so that no worker can sit the race out."""
    Tally(path).count(n)
    Tally(path).wait_for(crowd)
    return n


async def acount(n: int, path: str, crowd: int) -> int:
    Tally(path).count(n)
    # Few at a time can wait in the loop's own threads, but all have been counted by then.
    await asyncio.to_thread(Tally(path).wait_for, crowd)
    return n


def make_app(url=None, namespace=None):
    app = dibs.App(url, namespace=namespace, timeout=60)
    app.task(count)
    app.task(acount)
    return app


app = make_app()


def run(client, claim, tally):
    tally.count(claim.task.payload["n"])
    client.complete(claim.task, claim.token, claim.task.payload["n"])


def drain(app, barrier, tally, batch):
    claims = app.client.claim_many(batch, lease=LEASE)
    barrier.wait()
    while claims:
        for claim in claims:
            run(app.client, claim, tally)
        claims = app.client.claim_many(batch, lease=LEASE)


def enqueue_and_drain(app, barrier, tally, total):
    barrier.wait()
    for n in range(total):
        app.client.enqueue("count", {"n": n}, key=str(n))
        if claim := app.client.claim(lease=LEASE):
            run(app.client, claim, tally)


def work(app, barrier):
    barrier.wait()
    dibs.Worker(app, concurrency=SLOTS, lease=LEASE).run(until_idle=True)


def claim_atomically(app, barrier, tally, rounds):
    for _ in range(rounds):
        barrier.wait()
        if claim := app.client.claim(lease=LEASE):
            run(app.client, claim, tally)


def claim_by_reading_then_writing(app, barrier, tally, rounds):
    """Wrong on purpose: picks a task, marks it running, and takes for granted that the mark was its own.

    Each task must have a queue to itself, which is how the write names it.
    """
    for _ in range(rounds):
        picked = app.client.list("queued").items[-1]
        barrier.wait()  # everyone has read before anyone writes
        marked = app.client.claim(lease=LEASE, queues=[picked.queue])
        tally.count(picked.payload["n"])
        if marked:
            app.client.complete(picked, marked.token, picked.payload["n"])


def in_own_process(url, namespace, racer, *args):
    with make_app(url, namespace) as app:
        racer(app, *args)
