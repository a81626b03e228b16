"""What stored schedules cost an idle worker, with ten of them and with very many, on each store.

It also times one put_schedule and one page of the list, and how fast a worker fires them when all are due.
"""

import argparse
import inspect
import logging
import multiprocessing
import statistics
import time
from collections import Counter
from collections.abc import Callable
from datetime import UTC, datetime
from multiprocessing.connection import Connection
from typing import NamedTuple

import dibs
from benchmarks.servers import Place, Servers
from dibs.client import key_values, schedules
from dibs.core.records import BATCH_SIZE, DAY
from dibs.stores.contract import Store
from tests.support.waiting import wait_until

STORES = ["sqlite", "redis", "postgres"]
FEW = 10
# This ticks once a year, about half a year from now.
CRON = f"0 9 1 {(datetime.now(UTC).month + 5) % 12 + 1} *"


class Figures(NamedTuple):
    worker_cpu: float  # milliseconds in each idle second
    server_cpu: float  # the same
    calls: float  # store calls in each idle second
    put: float  # milliseconds
    page: float  # milliseconds for 100 schedules, or all if there are fewer
    ticks: float  # fired in a second


def run_worker(url: str, parent: Connection) -> None:
    """Run a worker, and answer each true message with its CPU seconds and its store calls so far."""
    logging.getLogger("dibs").setLevel(logging.ERROR)
    app, calls = dibs.App(url), Counter[str]()
    app.task(name="other")(lambda: None)
    store = app._session.store

    def counted(name: str, method: Callable) -> Callable:
        return lambda *args, **kwargs: calls.update([name]) or method(*args, **kwargs)

    for name, _ in inspect.getmembers(Store, inspect.isfunction):
        if not name.startswith("_"):
            setattr(store, name, counted(name, getattr(store, name)))
    with app, dibs.Worker(app):
        while parent.recv():
            parent.send((time.process_time(), calls.total()))


def fill(client: dibs.Client, count: int, overdue: bool) -> None:
    """Store what `count` calls of put_schedule would, a batch at a time."""
    store = client._session.store
    client.put_schedule("model", "report", CRON, tz="Europe/Berlin", payload={"customer": 42})
    now, entry = key_values.get(store, schedules.SCHEDULE, "model")
    client.delete_schedule("model")
    schedule = schedules.decoded(entry).replacing(None, now - 365 * DAY if overdue else now)
    for start in range(0, count, BATCH_SIZE):
        numbers = range(start, min(start + BATCH_SIZE, count))
        store.write_key_values([schedules.as_write(f"report:{n:06}", schedule, None) for n in numbers])


def milliseconds(call: Callable[[int], object]) -> float:
    times = []
    for number in range(21):
        began = time.perf_counter()
        call(number)
        times.append(time.perf_counter() - began)
    return 1_000 * statistics.median(times)


def measure(place: Place, count: int, seconds: float) -> Figures:
    context = multiprocessing.get_context("spawn")
    ours, theirs = context.Pipe()
    worker = context.Process(target=run_worker, args=(place.url, theirs))

    def totals() -> tuple[float, ...]:
        ours.send(True)
        return *ours.recv(), place.cpu(), time.monotonic()

    with dibs.Client(place.url, timeout=120) as client:
        fill(client, count, overdue=False)
        place.rest()
        name = f"report:{count // 2:06}"
        put = milliseconds(lambda n: client.put_schedule(name, "report", CRON, payload={"customer": n}))
        page = milliseconds(lambda _: client.schedules(limit=100, after=name))
        worker.start()
        theirs.close()
        try:
            totals()
            time.sleep(min(seconds, 2))  # The first exchanges prepare statements and open connections.
            before = totals()
            time.sleep(seconds)
            cpu, calls, server, elapsed = (b - a for a, b in zip(before, totals(), strict=True))
            ours.send(False)
            worker.join(60)
        finally:
            worker.kill()
        fill(client, count, overdue=True)
        place.rest()
    return Figures(
        1_000 * cpu / elapsed, 1_000 * server / elapsed, calls / elapsed, put, page, fire(place.url, count)
    )


def fire(url: str, count: int) -> float:
    """Return how many ticks a second one worker fires, from its start. It runs none of their tasks."""
    with dibs.App(url, timeout=120) as app:
        app.task(name="other")(lambda: None)
        began = time.monotonic()
        with dibs.Worker(app):
            wait_until(lambda: app.client.count() >= count, timeout=900, interval=0.05)
            elapsed = time.monotonic() - began
        if (fired := app.client.count()) != count:
            raise SystemExit(f"{count:,} schedules fired {fired:,} ticks")
    return count / elapsed


def main() -> None:
    parser = argparse.ArgumentParser("python -m benchmarks.schedules", description=__doc__)
    parser.add_argument("--store", nargs="+", choices=STORES, default=STORES)
    parser.add_argument("--size", type=int, default=100_000, help="the larger number of schedules (100,000)")
    parser.add_argument("--seconds", type=float, default=20, help="for which the worker idles (20)")
    parser.add_argument("--repeat", type=int, default=3, help="samples, whose medians are shown (3)")
    arguments = parser.parse_args()

    logging.getLogger("dibs").setLevel(logging.ERROR)
    print("On SQLite, the worker's CPU includes the store's.\n")
    columns = "idle worker, CPU ms/s", "server, CPU ms/s", "store calls/s", "put, ms", "page, ms", "ticks/s"
    print(f"| store | schedules | {' | '.join(columns)} |")
    print("| --- " * (2 + len(columns)) + "|")
    with Servers({}) as servers:
        for store in arguments.store:
            samples: dict[int, list[Figures]] = {FEW: [], arguments.size: []}
            for _ in range(arguments.repeat):
                for count, taken in samples.items():
                    with servers.fresh(store) as place:
                        taken.append(measure(place, count, arguments.seconds))
            for count, taken in samples.items():
                *medians, ticks = map(statistics.median, zip(*taken, strict=True))
                # With so few, the rate would only measure how long a worker takes to start.
                shown = [f"{median:.2f}" for median in medians] + [f"{ticks:,.0f}" if count > FEW else ""]
                print(f"| {store} | {count:,} | {' | '.join(shown)} |", flush=True)


if __name__ == "__main__":
    main()
