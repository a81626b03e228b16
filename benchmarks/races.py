"""The measurements that are made in the same way for dibs and for every peer."""

import statistics
import time

from benchmarks.contenders import Contender
from benchmarks.environments import Failed, output, variables
from benchmarks.rig import Options, Rig

_WARM_UP = 3
_IMPORT = """
import sys, time
began = time.perf_counter()
import {}
print((time.perf_counter() - began) * 1000)
if heavy := {{"click", "rich", "redis", "hiredis", "psycopg", "sqlite3"}} & set(sys.modules):
    print(*heavy)
"""


def install(who: Contender, options: Options, url: str) -> None:
    with Rig(who, url, options):
        pass


def drain(who: Contender, url: str, options: Options) -> float:
    """Tasks a second, from the first handler's start until the store has every acknowledgement."""
    total = options.sized(who.tasks)
    with Rig(who, url, options, total) as rig:
        rig.ask("fill", total)
        if (stored := rig.ask("unacknowledged", total)) != total:
            raise Failed(f"the store holds {stored:,} of {total:,} tasks")
        rig.start_worker()
        # The store is not polled while it is busy with the work.
        rig.await_marks("last")
        return total / finish(rig, who, total, 0.002)


def finish(rig: Rig, who: Contender, total: int, pause: float) -> float:
    """Wait for the last acknowledgement, check the counts, and return the seconds since the first start."""
    ended = rig.until(lambda: rig.ask("unacknowledged", total) == 0, "the wait for acknowledgements", pause)
    if extra := rig.marks("extra"):
        raise Failed(f"{len(extra):,} handler runs too many")
    if who.keep and (kept := rig.ask("results")) != total:
        raise Failed(f"kept {kept:,} of {total:,} results")
    return ended - min(rig.marks("first"))[0]


def enqueue(who: Contender, url: str, options: Options, size: int = 1) -> float:
    with Rig(who, url, options) as rig:
        return rig.ask("rate", size, 0.8 * options.scale)


def bulk(who: Contender, url: str, options: Options) -> float:
    return enqueue(who, url, options, 1_000)


def pickup(who: Contender, url: str, options: Options) -> float:
    """Median milliseconds from before the enqueue to the handler's first line, for tasks 20-40 ms apart."""
    count = options.sized(50, least=3)
    with Rig(who, url, options) as rig:
        rig.start_worker()
        rig.ask("trickle", _WARM_UP)
        rig.await_marks("pickup", _WARM_UP)
        time.sleep(0.1)
        rig.ask("trickle", count)
        delays = rig.await_marks("pickup", _WARM_UP + count)[_WARM_UP:]
    return statistics.median(delay for delay, _ in delays) * 1_000


def import_time(driver: str, options: Options) -> float:
    """Milliseconds, as the median of five new processes; that leaves out one which compiles."""
    command = options.interpreter(driver), "-c", _IMPORT.format(driver)
    replies = [output(*command, env=variables(), timeout=options.timeout).split() for _ in range(5)]
    if driver == "dibs" and (heavy := replies[0][1:]):
        raise Failed(f"it loads {', '.join(heavy)}")
    return statistics.median(float(reply[0]) for reply in replies)


RACES = {
    "drain": drain,
    "logging": drain,
    "defaults": drain,
    "enqueue": enqueue,
    "bulk": bulk,
    "pickup": pickup,
}
