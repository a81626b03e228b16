"""Who is measured, at which settings, in which rows."""

from dataclasses import dataclass, field, replace
from typing import Any

STORES = {"redis": "Redis", "sqlite": "SQLite", "postgres": "PostgreSQL"}


@dataclass(frozen=True)
class Contender:
    name: str
    driver: str
    store: str
    about: str
    rows: tuple[str, ...]
    tasks: int  # about what it drains in 1.5 s on two cores
    keep: bool = True
    rival: bool = True  # False: shown, but no target is set against it
    settings: dict[str, Any] = field(default_factory=dict)


def dibs(store: str, tasks: int = 0, handler: str = "function", slots: int = 16, **more: Any) -> Contender:
    about = f"one child, {slots:,} slots, {'`async def`' if handler == 'coroutine' else 'plain `def`'}, "
    about += "a log line for each task" if more.get("logging") else "`--quiet`"
    flags = ["--concurrency", str(slots), *more.pop("flags", [])]
    rows = ("drain", "enqueue", "bulk", "pickup") if slots > 16 else ("defaults",)
    return Contender(
        "dibs", "dibs", store, about, rows, tasks, settings={"handler": handler, "flags": flags, **more}
    )


def _quiet_and_logged(store: str, tasks: int) -> list[Contender]:
    """dibs with `--quiet`, and with its default logging, which goes to a file."""
    quiet, logged = (dibs(store, tasks, "coroutine", 1_000, logging=logging) for logging in (False, True))
    return [quiet, replace(logged, rows=("logging",))]


def _both(peer: Contender, tasks_without: int, *also: str) -> list[Contender]:
    """The peer with results kept, as dibs keeps them, and without."""
    name, rows = f"{peer.name}, no results", (peer.rows[0], *also)
    return [peer, replace(peer, name=name, rows=rows, tasks=tasks_without, keep=False, rival=False)]


def _graphile(local_queue: int, *rows: str) -> Contender:
    about = f"on Node, 24 jobs at once, local queue of {local_queue:,}, batched completions and failures"
    worker = {"concurrentJobs": 24, "maxPoolSize": 25, "localQueue": {"size": local_queue}}
    worker |= {"completeJobBatchDelay": 0, "failJobBatchDelay": 0}
    return Contender(
        "graphile-worker",
        "graphile",
        "postgres",
        about,
        rows,
        40_000,
        keep=False,
        settings={"worker": worker},
    )


_SINGLE = ("enqueue", "pickup")
_ALL = ("drain", "bulk", *_SINGLE)
_HUEY = Contender(
    "Huey", "huey", "sqlite", "1 thread, `synchronous=FULL`, 100 ms poll", ("drain", *_SINGLE), 1_500
)

CONTENDERS = [
    *_quiet_and_logged("redis", 40_000),
    dibs("redis", 12_000, logging=True),
    *_both(Contender("BlitzQ", "blitzq", "redis", "reliable mode, concurrency 2,000", _ALL, 16_000), 24_000),
    *_both(Contender("ArdiQ", "ardiq", "redis", "concurrency 1,000", _ALL, 14_000), 16_000),
    *_both(Contender("BullMQ", "bullmq", "redis", "on Node, concurrency 100", _ALL, 20_000), 20_000),
    *_both(
        Contender(
            "Celery", "celery", "redis", "solo pool, late ack, prefetch 128", ("defaults", *_SINGLE), 1_000
        ),
        1_500,
        "enqueue",  # its producer subscribes to each result
    ),
    *_both(Contender("Dramatiq", "dramatiq", "redis", "32 threads", ("defaults", *_SINGLE), 2_200), 4_000),
    Contender("Taskiq", "taskiq", "redis", "stream broker, 64 tasks", _SINGLE, 0),
    *_quiet_and_logged("sqlite", 40_000),
    *_both(_HUEY, 2_500),
    replace(
        _HUEY,
        name="Huey, 10 ms poll",
        about="1 thread, `synchronous=FULL`, 10 ms poll with no backoff",
        rows=("pickup",),
        rival=False,
        settings={"flags": ["--delay=0.01", "--backoff=1"]},
    ),
    *_quiet_and_logged("postgres", 25_000),
    Contender("PgQueuer", "pgqueuer", "postgres", "asyncpg, batch 1,000", _ALL, 15_000, keep=False),
    # Its manual's benchmark has a local queue of 500. A larger one drains a full queue sooner.
    _graphile(5_000, "drain"),
    _graphile(500, "bulk", *_SINGLE),
    Contender("Awa", "awa", "postgres", "1,000 workers, COPY", _ALL, 8_000, keep=False),
]

# The best peers of each store, which run the plain part of `benchmarks.sustained`.
_BEST = ("BlitzQ", "Huey, 10 ms poll", "PgQueuer", "graphile-worker")
SUSTAINED_PEERS = [who for who in CONTENDERS if who.name in _BEST and "pickup" in who.rows]
