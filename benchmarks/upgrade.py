"""Fill each store with mixed tasks through the dibs of format 1, and time its migration.

The fill and the migration each run in a process of their own, so that the peak memory is the migration's.
"""

import argparse
import json
import resource
import subprocess
import sys
import tempfile
import time

import dibs

BATCH = 1_000
DAY = 86_400


def fill(url: str, tasks: int) -> None:
    """Of each ten tasks, three complete, one is cancelled, one waits for a parent and five stay queued."""
    from dibs.records import Exchange, Kind, Outcome, Status  # Only the dibs of format 1 has this module.

    client = dibs.Client(url, timeout=120)
    parent = client.enqueue("parent", delay=DAY)
    limit = dibs.Limit("tenant:{tenant}", concurrency=5)

    def new_task(n: int) -> dibs.NewTask:
        options = [
            *[{"queue": "done"}] * 3,
            {"queue": "cancelled"},
            {"after": parent},
            {"delay": DAY},
            {"limit": limit},
            {"key": f"order {n}"},
            {},
            {},
        ]
        return dibs.NewTask("work", {"n": n, "tenant": n // 10 % 100}, **options[n % 10])

    for first in range(1, tasks, BATCH):
        client.enqueue_many(map(new_task, range(first, min(first + BATCH, tasks))))
        claims = client.claim_many(BATCH, lease=DAY, queues=["done"])
        # One call for all of them, since `complete` would wait for the disk once for each.
        outcomes = [Outcome(c.task.id, c.token, Kind.COMPLETED, Status.COMPLETED, b"null") for c in claims]
        client._link.store.exchange(Exchange(outcomes))
        client.cancel_many(queue="cancelled")
    client.claim_many(100, lease=DAY, queues=["default"])
    print(json.dumps(client.stats().counts))


def migrate(url: str) -> None:
    client = dibs.Client(url, timeout=120)
    store, steps = client._session.store, []
    finished, activity = False, "the first step"
    while not finished:
        began = time.perf_counter()
        progress = store.migrate()
        steps.append((time.perf_counter() - began, activity))
        finished, activity = progress.finished, progress.activity
    figures = {"seconds": sum(took for took, _ in steps), "steps": len(steps), "longest": max(steps)}
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * (1 if sys.platform == "darwin" else 1024)
    print(json.dumps({**figures, "peak": peak, "counts": client.stats().counts}))


def in_process(call: str, env: dict[str, str] | None = None) -> dict:
    program = f"from benchmarks import upgrade; upgrade.{call}"
    return json.loads(subprocess.check_output([sys.executable, "-c", program], env=env))


def main() -> None:
    from benchmarks.servers import Servers
    from tests.support import format_one

    stores = ["sqlite", "redis", "postgres"]
    parser = argparse.ArgumentParser("python -m benchmarks.upgrade", description=__doc__)
    parser.add_argument("--tasks", type=int, default=1_000_000, help="in each store (1,000,000)")
    parser.add_argument("--store", choices=stores, action="append", help="only this store (repeatable)")
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder, Servers({}) as servers:
        old = format_one.environment(folder)
        for store in options.store or stores:
            with servers.fresh(store) as place:
                counts = in_process(f"fill({place.url!r}, {options.tasks})", old)
                place.rest()
                size = place.size()
                found = in_process(f"migrate({place.url!r})")
                if found["counts"] != counts:
                    sys.exit(f"{store}: the counts were {counts}, and are now {found['counts']}")
                longest, activity = found["longest"]
                print(
                    f"{store}: {sum(counts.values()):,} tasks in {found['seconds']:.2f} s and "
                    f"{found['steps']:,} steps; longest step {longest * 1_000:.0f} ms ({activity}); "
                    f"peak memory of the migrating process {found['peak'] >> 20} MB; "
                    f"store {size >> 20} MB before, {place.size() >> 20} MB after",
                    flush=True,
                )


if __name__ == "__main__":
    main()
