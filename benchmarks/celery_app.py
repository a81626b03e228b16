"""Drain one Celery app on Celery's prefork pool and on dibs, with as many processes, and compare them."""

import argparse
import contextlib
import os
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterator
from pathlib import Path

import dibs
from benchmarks.processes import Tree
from benchmarks.resp import Counter
from benchmarks.servers import Servers

APP = "benchmarks.drivers.celery_app"
TARGET = 1.5
POLL = 0.02
PATIENCE = 120  # Seconds for which a worker may finish nothing.


def worker_command(contender: str, processes: int, prefetch: int) -> list[str]:
    if contender == "dibs":
        return [sys.executable, "-m", "dibs", "worker", f"{APP}:app", f"--processes={processes}", "--quiet"]
    return [
        *(sys.executable, "-m", "celery", "-A", f"{APP}:app", "--quiet", "worker", "--loglevel=WARNING"),
        *("--pool=prefork", f"--concurrency={processes}", f"--prefetch-multiplier={prefetch}"),
        *("--without-gossip", "--without-mingle", "--without-heartbeat"),
    ]


@contextlib.contextmanager
def result_counter(contender: str, url: str, tasks: int) -> Iterator[Callable[[], int]]:
    """Yield a cheap way to count the stored results, which is exact once they are all there."""
    if contender == "dibs":
        with dibs.Client(url) as client:
            yield lambda: client.stats().counts[dibs.Status.COMPLETED]
    else:
        with contextlib.closing(Counter(url)) as redis:
            # Nearly every key is a result, so the slow count is needed only at the very end.
            yield lambda: keys if (keys := redis.ask("DBSIZE")) < tasks else redis.keys("celery-task-meta-*")


def measure(servers: Servers, contender: str, options: argparse.Namespace) -> tuple[float, float]:
    """Return the tasks a second, and the CPU seconds that the worker and Redis used for each."""
    tasks = options.tasks
    with servers.fresh("redis") as place, tempfile.TemporaryDirectory() as folder:
        starts, log = Path(folder, "starts"), Path(folder, "log")
        # These variables would outrank the app's own URL.
        env = {key: value for key, value in os.environ.items() if not key.startswith(("CELERY", "DIBS_"))}
        env |= {"CONTENDER": contender, "REDIS": place.url, "STARTS": str(starts)}

        def call(code: str) -> str:
            program = f"import {APP} as app; app.{code}"
            return subprocess.check_output([sys.executable, "-c", program], env=env, text=True)

        ids = call(f"fill({tasks})").split()
        worker = Tree(worker_command(contender, options.processes, options.prefetch), log, env=env)
        try:
            with result_counter(contender, place.url, tasks) as count:
                wait(worker, log, lambda: int(starts.exists()), 1)
                cpu = worker.cpu() + place.cpu()
                wait(worker, log, count, tasks)
                seconds = time.time() - min(map(float, starts.read_text().split()))
                cpu = worker.cpu() + place.cpu() - cpu
        finally:
            worker.kill()
        call(f"check({dict(list(enumerate(ids))[:: max(tasks // 100, 1)])})")
    return tasks / seconds, cpu / tasks


def wait(worker: Tree, log: Path, count: Callable[[], int], wanted: int) -> None:
    seen, moved_at = 0, time.monotonic()
    while (now := count()) < wanted:
        if now > seen:
            seen, moved_at = now, time.monotonic()
        if worker.ended() or time.monotonic() > moved_at + PATIENCE:
            sys.exit(f"the worker has stopped at {now:,} of {wanted:,}:\n{log.read_text()}")
        time.sleep(POLL)


def main() -> None:
    parser = argparse.ArgumentParser("python -m benchmarks.celery_app", description=__doc__)
    parser.add_argument("--tasks", type=int, default=20_000, help="in each sample (20,000)")
    parser.add_argument("--processes", type=int, default=os.cpu_count(), help="for each (one for each core)")
    parser.add_argument("--prefetch", type=int, default=4, help="Celery's multiplier (4, its default)")
    parser.add_argument("--repeat", type=int, default=3, help="samples of each (3)")
    options = parser.parse_args()
    samples: dict[str, list[tuple[float, float]]] = {"celery": [], "dibs": []}
    with Servers({}) as servers:
        for _ in range(options.repeat):
            for contender, taken in samples.items():
                taken.append(measure(servers, contender, options))
    medians = {}
    for contender, taken in samples.items():
        rates, cpus = zip(*taken, strict=True)
        medians[contender] = statistics.median(rates)
        print(
            f"{contender}: {medians[contender]:,.0f} tasks/s (from {min(rates):,.0f} to {max(rates):,.0f}), "
            f"{statistics.median(cpus) * 1e6:,.0f} µs of CPU a task"
        )
    ratio = medians["dibs"] / medians["celery"]
    print(f"dibs is {ratio:.2f} times as fast with {options.processes} processes; the target is {TARGET}")


if __name__ == "__main__":
    main()
