"""The rows of the table, and what dibs aims for in each."""

import operator
from collections.abc import Iterator
from typing import NamedTuple

from benchmarks.contenders import CONTENDERS, STORES
from benchmarks.million import PILES


class Row(NamedTuple):
    title: str
    unit: str


ROWS = {
    "drain": Row("drain", "tasks/s"),
    "logging": Row("drain with the default logging", "tasks/s"),
    "defaults": Row("drain at dibs's defaults", "tasks/s"),
    "enqueue": Row("enqueue, one at a time", "tasks/s"),
    "bulk": Row("enqueue, 1,000 a call", "tasks/s"),
    "pickup": Row("median pickup", "ms"),
    "scaling": Row("tasks that sleep 10 ms", "tasks/s"),
    "idle": Row("idle worker", "% of a core"),
    "killed-worker": Row("restart after a killed worker, less the lease", "ms"),
    "killed-child": Row("restart after a killed child", "ms"),
    "behind": Row("claim and settle behind the pile, against an empty store", "x"),
    "stats": Row("`stats` with the pile", "ms"),
    "list": Row("first page of `list` with the pile", "ms"),
    "explain": Row("`explain` with the pile", "ms"),
    "memory": Row("worker memory while it drains the pile", "MB"),
    "bytes": Row("size of a stored task", "bytes"),
    "import": Row("import", "ms"),
}


class Target(NamedTuple):
    """The worst of `ours` is set against the best of `theirs`, or with none, against `bound` alone."""

    row: str
    store: str
    bound: float
    theirs: tuple[tuple[str, str], ...] = ()  # (row, who)
    ours: tuple[str, ...] = ("dibs",)
    # speed: their time over ours, at least. At most: growth, ours over theirs; excess, ours less theirs.
    kind: str = "speed"

    def score(self, ours: float, theirs: float) -> float:
        if self.kind == "excess":
            return ours - theirs
        return theirs / ours if self.kind == "speed" and ROWS[self.row].unit == "ms" else ours / theirs

    def met(self, score: float) -> bool:
        return (operator.ge if self.kind == "speed" else operator.le)(score, self.bound)


def _against(row: str, store: str, bound: float, *names: str) -> Target:
    rivals = names or [c.name for c in CONTENDERS if c.store == store and row in c.rows and c.rival]
    return Target(row, store, bound, tuple((row, name) for name in rivals if name != "dibs"))


def _targets() -> Iterator[Target]:
    yield _against("drain", "redis", 5, "BlitzQ", "ArdiQ")
    yield _against("drain", "redis", 2, "BullMQ")
    yield _against("drain", "sqlite", 15)
    yield _against("drain", "postgres", 2.5, "PgQueuer", "Awa")
    yield _against("drain", "postgres", 1, "graphile-worker")
    yield _against("defaults", "redis", 5, "Celery")
    yield _against("defaults", "redis", 3, "Dramatiq")
    for store in STORES:
        yield Target("logging", store, 0.85, (("drain", "dibs"),))
        yield _against("enqueue", store, 1)
        # Huey has no bulk call, so its best is one at a time.
        yield (
            Target("bulk", store, 1, (("enqueue", "Huey"),))
            if store == "sqlite"
            else _against("bulk", store, 1.2 if store == "postgres" else 1)
        )
        yield _against("pickup", store, 10 if store == "sqlite" else 1)
        yield Target("scaling", store, 3.6, (("scaling", "1 worker"),), ("4 workers",))
        for row, bound in (("idle", 1), ("killed-worker", 1_000), ("killed-child", 1_000)):
            yield Target(row, store, bound, kind="excess")
        for row, bound in (("behind", 1.5), ("stats", 50), ("list", 50), ("explain", 50)):
            yield Target(row, store, bound, ours=PILES, kind="excess")
        yield Target("memory", store, 1.1, (("memory", "early on"),), ("at the end",), "growth")
    yield Target("import", "", 30, (("import", "Huey"),), kind="excess")


TARGETS = sorted(_targets(), key=lambda target: list(ROWS).index(target.row))
