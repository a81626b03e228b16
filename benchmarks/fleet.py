"""Count the connections that many workers hold, and the CPU time that they cost their server."""

import argparse
import contextlib
import sys
import tempfile
import time
from collections.abc import Callable, Iterator
from pathlib import Path

import psycopg
import redis

from benchmarks.drivers import dibs_fleet
from benchmarks.environments import variables
from benchmarks.processes import Tree, server_cpu
from tests.support.postgres_server import DURABLE, PostgresServer
from tests.support.redis_server import RedisServer
from tests.support.waiting import wait_until

SLOTS = 16
SECONDS = 10
_SESSIONS = "SELECT count(*) - 1 FROM pg_stat_activity WHERE backend_type = 'client backend'"


@contextlib.contextmanager
def server_of(store: str, folder: Path) -> Iterator[tuple[str, int, Callable[[], int]]]:
    """Give a server's URL and process id, and a function that counts the connections of others."""
    if store == "redis":
        with RedisServer(folder) as server, redis.Redis.from_url(server.url) as own:
            yield server.url, server.process.pid, lambda: own.info("clients")["connected_clients"] - 1
    else:
        with (
            PostgresServer(folder, *DURABLE, "max_connections=2500") as server,
            psycopg.connect(server.url, autocommit=True) as own,
        ):
            yield server.url, server.process.pid, lambda: own.execute(_SESSIONS).fetchone()[0]


def measure(store: str, workers: int, rate: int, folder: Path) -> Iterator[str]:
    app, client = dibs_fleet.app, dibs_fleet.app.client
    with server_of(store, folder) as (url, pid, connections), contextlib.ExitStack() as undo:
        app.configure(url)
        undo.callback(app.close)
        client.stats()
        ours = connections()
        command = [sys.executable, "-m", "dibs", "worker", f"{dibs_fleet.__name__}:app", "--quiet"]
        for started in range(workers):
            undo.callback(Tree(command, folder / "log", env=variables() | {"DIBS_URL": url}).kill)
            # Only a few start at once, or none would get enough of a processor to start in time.
            wait_until(lambda started=started: len(client.workers()) > started - 3, 60, 0.1)
        wait_until(lambda: sum(not worker.starting for worker in client.workers()) == workers, 60, 0.1)

        def drain() -> None:
            wait_until(lambda: client.count("completed") == client.count(), 300, 0.2)

        def trickle() -> None:
            began = time.monotonic()
            for number in range(SECONDS * rate):
                time.sleep(max(began + number / rate - time.monotonic(), 0))
                dibs_fleet.plain.enqueue()
            drain()

        def flood() -> None:
            with app.batch():
                for _ in range(2 * SLOTS * workers):
                    dibs_fleet.stepping.enqueue()
            drain()

        phases = {
            "idle": lambda: time.sleep(SECONDS),
            f"{rate} plain tasks a second": trickle,
            "every slot stores a step and enqueues": flood,
        }
        for name, phase in phases.items():
            began, spent, lost = time.monotonic(), server_cpu(pid), client.stats().totals.recovered
            phase()
            seconds = time.monotonic() - began
            share, lost = (server_cpu(pid) - spent) / seconds, client.stats().totals.recovered - lost
            # Pools keep their connections, so the count at the end is also the highest.
            yield f"| {store} | {name} | {seconds:.0f} | {connections() - ours:,} | {share:.1%} | {lost:,} |"


def main() -> None:
    parser = argparse.ArgumentParser("python -m benchmarks.fleet", description=__doc__)
    parser.add_argument("--store", nargs="+", choices=["redis", "postgres"], default=["redis", "postgres"])
    parser.add_argument("--workers", type=int, default=100, help="each has one child, and 16 slots (100)")
    parser.add_argument("--rate", type=int, default=20, help="tasks a second in the second phase (20)")
    arguments = parser.parse_args()
    print("| store | work | seconds | connections | server CPU, of one core | leases lost |")
    print("| --- " * 6 + "|")
    for store in arguments.store:
        with tempfile.TemporaryDirectory(prefix="dibs-fleet-") as folder:
            for row in measure(store, arguments.workers, arguments.rate, Path(folder)):
                print(row, flush=True)


if __name__ == "__main__":
    main()
