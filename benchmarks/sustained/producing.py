"""What a producer does in a sustained run. Each function returns how many arrivals of each kind it sent."""

import asyncio
import itertools
import time
from collections.abc import Awaitable, Callable
from pathlib import Path

from benchmarks.sustained import starts
from benchmarks.sustained.mix import ENQUEUED, STARTS, Arrival, arrivals

Submit = Callable[[list[Arrival]], Awaitable[object]]

CALL_SIZE = 250  # the most arrivals that a producer sends at once
BACKLOG = 500, 5_000  # the fewest and the most starts that are kept waiting at saturation


async def paced(
    submit: Submit, part: str, producer: int, producers: int, began: float, ends: float, rate: float
) -> list[int]:
    """Send each arrival when it is due. Those that fell due during a call go together in the next."""
    sent = [0] * len(ENQUEUED)
    coming = itertools.takewhile(lambda one: one.due < ends, arrivals(part, producer, producers, began, rate))
    arrival = next(coming, None)
    while arrival:
        # uvloop rounds a shorter sleep down to none, which would spin.
        while (early := arrival.due - time.time()) > 0:
            await asyncio.sleep(max(early, 0.001))
        batch, now = [], time.time()
        while arrival and arrival.due <= now and len(batch) < CALL_SIZE:
            batch.append(arrival)
            sent[arrival.kind] += 1
            arrival = next(coming, None)
        await submit(batch)
    return sent


async def saturating(
    submit: Submit, part: str, producer: int, producers: int, began: float, ends: float
) -> list[int]:
    """Keep a second's work waiting, so that workers never idle and producers take only their share."""
    sent, owed = [0] * len(ENQUEUED), 0
    coming = arrivals(part, producer, producers, began, rate=1)
    while time.time() < ends:
        done = starts.count(Path())
        if owed * producers - done > min(max(done / (time.time() - began), BACKLOG[0]), BACKLOG[1]):
            await asyncio.sleep(0.01)
            continue
        batch = list(itertools.islice(coming, CALL_SIZE))
        for arrival in batch:
            sent[arrival.kind] += 1
            owed += len(STARTS[arrival.kind])
        await submit(batch)
    return sent
