from huey import SqliteHuey

from benchmarks.drivers.probe import KEEP, SETTINGS, URL, hit

WORKER = ["-m", "huey.bin.huey_consumer", f"{__name__}.huey", "--quiet", *SETTINGS.get("flags", [])]

huey = SqliteHuey(filename=URL.removeprefix("sqlite:///"), fsync=True, results=KEEP)


@huey.task()
def noop(sent: float) -> int:
    return hit(sent)


one, setup, results = noop, huey.pending_count, huey.result_count


def unacknowledged(total: int) -> int:
    # It deletes a task on taking it, so only a result shows that one has ended.
    return total - huey.result_count() if KEEP else huey.pending_count()
