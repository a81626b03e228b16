"""The work of a sustained run. The harness and every driver import this, so it needs no library."""

import random
from collections.abc import Iterator
from enum import IntEnum
from typing import Any, NamedTuple

TENANTS = 1_000
TENANT_LIMIT = 5  # tasks at once
STEPS = 3
PARENTS = 3
BACKOFF = 1.0
SCHEDULES = 100
TICK_EVERY = 10


class Kind(IntEnum):
    """What started. Each arrival is of one of the first four kinds, and the others follow from those."""

    PLAIN = 0
    FAILING = 1  # the first attempt, which raises
    STEPPED = 2
    PARENT = 3
    RETRY = 4
    STEP = 5
    DEPENDENT = 6
    TICK = 7


ENQUEUED = (Kind.PLAIN, Kind.FAILING, Kind.STEPPED, Kind.PARENT)
TASKS = (*ENQUEUED, Kind.DEPENDENT, Kind.TICK)

# The starts that one arrival must lead to.
STARTS = {
    Kind.PLAIN: [Kind.PLAIN],
    Kind.FAILING: [Kind.FAILING, Kind.RETRY],
    Kind.STEPPED: [Kind.STEPPED, *[Kind.STEP] * STEPS],
    Kind.PARENT: [*[Kind.PARENT] * PARENTS, Kind.DEPENDENT],
}

# The arrivals that make 100 tasks, in each part of the benchmark.
PARTS = {
    "mix": [*[Kind.PLAIN] * 81, *[Kind.FAILING] * 5, *[Kind.STEPPED] * 10, Kind.PARENT],
    "plain": [Kind.PLAIN] * 100,
}

ITEMS = [
    {"sku": f"SKU-{7919 * n:06d}", "title": f"Article {n} of the catalogue", "count": n, "price": n + 0.99}
    for n in range(1, 7)
]


class Arrival(NamedTuple):
    number: int
    kind: Kind
    due: float  # when it should be enqueued
    tenant: str
    note: str

    def payload(self) -> dict[str, Any]:
        """About 1,000 bytes as JSON."""
        return {"number": self.number, "due": self.due, "tenant": self.tenant, "note": self.note} | {
            "items": ITEMS
        }


def arrivals(part: str, producer: int, producers: int, began: float, rate: float) -> Iterator[Arrival]:
    """One producer's share of a Poisson process of `rate` tasks a second. It is the same in every run."""
    chance, kinds = random.Random(producer), list(PARTS[part])
    own_rate = rate * len(kinds) / 100 / producers
    number, due = producer, began
    while True:
        chance.shuffle(kinds)
        for kind in kinds:
            due += chance.expovariate(own_rate)
            # The busiest tenant has 1% of the tasks, which is 15 times as many as the quietest.
            tenant = f"tenant-{int(TENANTS * chance.random() ** 1.5)}"
            yield Arrival(number, kind, due, tenant, chance.randbytes(220).hex())
            number += producers
