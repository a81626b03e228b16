import time

from huey import SqliteHuey

from benchmarks.drivers.probe import KEEP, SETTINGS, URL, hit, mark
from benchmarks.sustained.mix import Arrival
from benchmarks.sustained.starts import record_plain

WORKER = ["-m", "huey.bin.huey_consumer", f"{__name__}.huey", "--quiet", *SETTINGS.get("flags", [])]

huey = SqliteHuey(filename=URL.removeprefix("sqlite:///"), fsync=True, results=KEEP, timeout=120)
huey.on_startup("ready")(lambda: mark("ready", time.time()))


@huey.task()
def noop(sent: float) -> int:
    return hit(sent)


@huey.task()
def plain(order: dict) -> int:
    return record_plain(order)


one, setup, results = noop, huey.pending_count, huey.result_count
unfinished, retained = huey.pending_count, huey.result_count


def submit(batch: list[Arrival]) -> None:
    for arrival in batch:
        plain(arrival.payload())


def unacknowledged(total: int) -> int:
    # It deletes a task on taking it, so only a result shows that one has ended.
    return total - huey.result_count() if KEEP else huey.pending_count()
