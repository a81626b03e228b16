"""Fills a namespace with every kind of key, on this dibs or, as a program, on the dibs of format 1."""

import sys

from dibs.stores import open_store
from dibs.stores.contract import Settings

NOW = 1_700_000_000_000_000
SECOND = 1_000_000
WORKER_TTL = 60 * SECOND
PLAIN_TASKS = 1_200


def tell(store, records, new_task, claim_request, put_key_value, save_step):
    def put(task_id, name="other", **options):
        store.enqueue([new_task(task_id, name, "default", b"\xffpayload", **options)])

    def start(task_id, **options):
        put(task_id, task_id, **options)
        request = claim_request(task_id, 1, "w", 600 * SECOND, [task_id], {task_id: None})
        assert store.exchange(records.Exchange([], [], request)).jobs

    def end(task_id, kind, status):
        outcome = records.Outcome(task_id, task_id, records.Kind(kind), records.Status(status), b"1")
        assert store.exchange(records.Exchange([outcome])).settled == ["ok"]

    store.enqueue([new_task(f"t{n}", "job", "default", b"x" * 100) for n in range(PLAIN_TASKS)])
    for n in range(600):
        put(f"limited{n}", limits=(records.Rule(f"k{n}", 1),))
    shared = (records.Rule("shared", 2), records.Rule("another", 9))
    for n in range(6):
        put(
            f"backlog{n}",
            f"backlog{n % 2}",
            priority=n // 4,
            limits=shared,
            cost=2.0,
            expires=n * 900 * SECOND or None,
        )
    put("timer", delay=900 * SECOND, limits=shared)
    put("unique", unique="other")
    start("retried", limits=(records.Rule("retried", 1),))
    save_step("retried", "retried", "step", b"\xffvalue")
    end("retried", "failed", "retry_scheduled")
    start("running", digest="d")
    store.signal("running", "signal:go", b"1")
    start("done")
    end("done", "completed", "completed")
    start("dead")
    end("dead", "failed", "dead_letter")
    # The fourteenth field says that the task runs even if a parent fails.
    store.enqueue(
        [new_task("child", "child", "default", b"", b"", 0, 0, None, None, None, None, 0, ("running",), True)]
    )
    start("cancelled", unique="u", limits=(records.Rule("one", 1),))
    store.change(records.Change("request", records.Action.CANCEL, ["cancelled"]))
    put("parked", "parked", unique="u")
    put_key_value("schedule", "nightly", b"cursor", 9_000 * SECOND)
    put_key_value("worker", "w", b'{"name": "caf\xc3\xa9"}', WORKER_TTL)


if __name__ == "__main__":
    from dibs import records

    old = open_store(Settings(sys.argv[1], "dibs", 30, lambda: NOW))
    tell(old, records, records.Draft, records.Demand, old.put_cell, old.save_step)
