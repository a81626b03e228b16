"""Fill each store with tagged tasks, and time a page of 100 for each kind of search."""

import argparse
import random
import statistics
import time
from datetime import datetime

import dibs
from benchmarks.servers import Servers
from dibs.core import building, codec, options, validation
from dibs.core.exchange import ClaimRequest, Exchange, Job, Outcome
from dibs.core.ids import new_id, new_ids, new_tokens
from dibs.core.records import EXCHANGE_ROWS, SECOND, InsertParams, Kind, Status

BATCH = 2_000
DAY = 86_400
TARGET = 0.05


def fill(client: dibs.Client, tasks: int) -> tuple[list[datetime], str]:
    """Return the time of each batch, and the root of a run that is spread over all of them.

    Of each 100 tasks, 29 complete, one dies and the rest stay queued. Half have the tag "plan:free", and each
    customer's tag is on about 200. "plan:trial" is on a tenth, none of which ends.
    """
    store, chance, times = client._session.store, random.Random(1), []
    root = client.enqueue("root", delay=DAY)
    customers = max(tasks // 200, 1)
    in_queue = {queue: options.resolve({"queue": queue}) for queue in ("dead", "done", "default")}
    errors = [codec.encode_error(dibs.TaskError("HTTPError", f"HTTP {code}")) for code in (401, 410, 503)]

    def new_task(task_id: str) -> InsertParams:
        kind = chance.random()
        queue = "dead" if kind < 0.01 else "done" if kind < 0.3 else "default"
        tags = (f"customer:{chance.randrange(customers)}",) + ("plan:free",) * (chance.random() < 0.5)
        run = root.id if chance.randrange(customers) == 0 else None
        # Inherited tags are stored as any others are, and have no templates to be checked and filled.
        inherited = building.Inherited(None, run, run, tags + ("plan:trial",) * (kind > 0.9))
        return building.insert_params(
            "work", b'{"n":1}', in_queue[queue], task_id=task_id, inherited=inherited
        )

    def outcome(job: Job) -> Outcome:
        if job.queue == "done":
            return Outcome(job.id, job.token, Kind.COMPLETED, Status.COMPLETED, b"null")
        return Outcome(job.id, job.token, Kind.FAILED, Status.DEAD_LETTER, chance.choice(errors))

    # This calls the store directly, as a worker does, since `Client.complete` ends only one task at a time.
    for first in range(0, tasks, BATCH):
        batch = [new_task(task_id) for task_id in new_ids(min(BATCH, tasks - first))]
        times.append(validation.moment(store.enqueue(batch).now))
        to_end = sum(task.queue != "default" for task in batch)
        while to_end:
            tokens = new_tokens(min(to_end, EXCHANGE_ROWS))
            claim = ClaimRequest(new_id(), 0, "fill", DAY * SECOND, tokens, queues=["done", "dead"])
            jobs = store.exchange(Exchange(claim_request=claim)).jobs
            store.exchange(Exchange(list(map(outcome, jobs))))
            to_end -= len(jobs)
    return times, root.id


def searches(times: list[datetime], root: str) -> tuple[dict[str, dict], dict[str, dict]]:
    """Return the searches that have the target, and those that no index answers."""
    middle = {"since": times[len(times) * 4 // 10], "until": times[len(times) * 6 // 10]}
    indexed = {
        "no filter": {},
        "rare tag": {"tag": "customer:0"},
        "common tag": {"tag": "plan:free"},
        "root": {"root_id": root},
        "period": middle,
        "oldest tasks": {"until": times[min(1, len(times) - 1)]},
        "rare tag, rare status": {"tag": "customer:0", "status": "dead_letter"},
        "rare tag, common status": {"tag": "customer:0", "status": "queued"},
        "common tag, rare status": {"tag": "plan:free", "status": "dead_letter"},
        "common tag, common status": {"tag": "plan:free", "status": "completed"},
        "root, rare status": {"root_id": root, "status": "dead_letter"},
        "period, rare status": {"status": "dead_letter", **middle},
        "rare tag, period": {"tag": "customer:0", **middle},
        "common tag, period": {"tag": "plan:free", **middle},
    }
    unindexed = {
        "error, status": {"error": "HTTP 503", "status": "dead_letter"},
        "error, rare tag": {"error": "HTTP 503", "tag": "customer:0"},
        "error": {"error": "HTTP 503"},
        "tag and status that share no task": {"tag": "plan:trial", "status": "dead_letter"},
        "short id": {"short_id": root[-8:]},
    }
    return indexed, unindexed


def main() -> None:
    stores = ["sqlite", "redis", "postgres"]
    parser = argparse.ArgumentParser("python -m benchmarks.searches", description=__doc__)
    parser.add_argument("--tasks", type=int, default=1_000_000, help="in each store (1,000,000)")
    parser.add_argument("--store", choices=stores, action="append", help="only this store (repeatable)")
    parser.add_argument("--repeat", type=int, default=9, help="samples of each search (9)")
    given = parser.parse_args()
    with Servers({}) as servers:
        for store in given.store or stores:
            with servers.fresh(store) as place, dibs.Client(place.url, timeout=120) as client:
                began = time.perf_counter()
                indexed, unindexed = searches(*fill(client, given.tasks))
                place.rest()
                print(f"{store}: {client.count():,} tasks, stored in {time.perf_counter() - began:.0f} s")
                print(f"  {'search':34}{'median':>8} {'worst':>8}    found")
                for name, filters in (indexed | unindexed).items():
                    samples = []
                    for _ in range(given.repeat):
                        began = time.perf_counter()
                        found = len(client.list(**filters))
                        samples.append(time.perf_counter() - began)
                    median = statistics.median(samples)
                    verdict = "" if name in unindexed else "met" if median < TARGET else "MISSED"
                    figures = f"{median * 1_000:8.1f} {max(samples) * 1_000:8.1f} ms {found:5}"
                    print(f"  {name:34}{figures}  {verdict}", flush=True)


if __name__ == "__main__":
    main()
