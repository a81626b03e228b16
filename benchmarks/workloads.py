"""The tasks that the scheduling benchmarks put in a store.

Only workers and producers call `options`, and each passes its own `dibs`, which may be an older version.
"""

from collections.abc import Callable
from types import ModuleType
from typing import Any, NamedTuple

SLOTS = 200
TENANTS = 500
LANES = 2_000
ROOM = 1_000_000  # a concurrency that is never reached


class Workload(NamedTuple):
    """The counts are multiples of the run's size."""

    # The options of task number `n`. Besides those of dibs, `name` chooses the handler, `fails` fails the
    # first attempt, and `dependent` adds a second task that waits for this one.
    options: Callable[[ModuleType, int, int], dict[str, Any]]
    stored: float = 1
    measured: float = 1  # how many tasks run before the clock stops
    names: int = 1
    paused: str | None = None  # a queue
    flags: tuple[str, ...] = ()  # for the worker


def _own_limit(dibs: ModuleType, n: int, size: int, concurrency: int) -> Any:
    """Each tenant's tasks are next to each other, so a low concurrency is reached at once."""
    return dibs.Limit(f"tenant:{n * TENANTS // size}", concurrency)


def _beside_large_lane(dibs: ModuleType, n: int, size: int) -> dict[str, Any]:
    """The large lane is older and more urgent, and has many keys, so it is first in every index."""
    return {"queue": "large", "priority": 1, "fair": f"k{n % size}"} if n < 3 * size else {}


WORKLOADS = {
    "plain": Workload(lambda dibs, n, size: {}),
    "limit": Workload(lambda dibs, n, size: {"limit": dibs.Limit("api", ROOM)}),
    "full-limit": Workload(lambda dibs, n, size: {"limit": dibs.Limit("api", SLOTS // 2)}),
    "tenants": Workload(lambda dibs, n, size: {"limit": dibs.Limit(f"tenant:{n % TENANTS}", ROOM)}),
    "full-tenants": Workload(lambda dibs, n, size: {"limit": _own_limit(dibs, n, size, 1)}),
    "two-limits": Workload(
        lambda dibs, n, size: {"limit": [_own_limit(dibs, n, size, 2), dibs.Limit("api", SLOTS // 2)]}
    ),
    "parents": Workload(lambda dibs, n, size: {"dependent": True}, stored=0.5),
    "fair": Workload(lambda dibs, n, size: {"fair": f"k{n % size}"}, stored=2, measured=2),
    "order": Workload(lambda dibs, n, size: {"order": f"k{n % size}"}, stored=2, measured=2),
    # The second enqueue of each key replaces the payload of the first.
    "debounce": Workload(
        lambda dibs, n, size: {"debounce": dibs.Debounce(f"k{n % size}", quiet=0.001)}, stored=2
    ),
    "queues": Workload(lambda dibs, n, size: {"queue": f"q{n % LANES}"}),
    "names": Workload(lambda dibs, n, size: {"name": f"work{n % LANES}"}, names=LANES),
    "limit-queues": Workload(
        lambda dibs, n, size: {"queue": f"q{n % LANES}", "limit": dibs.Limit("api", SLOTS // 2)}
    ),
    "few-keys": Workload(lambda dibs, n, size: {"fair": f"k{n % 100}"}, stored=2),
    "many-keys": Workload(lambda dibs, n, size: {"fair": f"k{n}"}, stored=10),
    "paused": Workload(_beside_large_lane, stored=4, paused="large"),
    "unserved": Workload(_beside_large_lane, stored=4, flags=("--queue", "default")),
    "retries": Workload(lambda dibs, n, size: {"fails": True, "backoff": 0.01}),
    "timers": Workload(lambda dibs, n, size: {"delay": 0.001}),
}
