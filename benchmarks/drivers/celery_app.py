"""The Celery app of `benchmarks.celery_app`. Only its import differs between the two contenders."""

import os
import time

if os.environ["CONTENDER"] == "dibs":
    from dibs.contrib.celery import Celery
else:
    from celery import Celery

app = Celery("benchmark", broker=os.environ["REDIS"], backend=os.environ["REDIS"])
_has_started = False


@app.task(name="add")
def add(x: int, y: int) -> int:
    global _has_started
    if not _has_started:
        _has_started = True
        with open(os.environ["STARTS"], "a") as starts:
            starts.write(f"{time.time()}\n")
    return x + y


def fill(tasks: int) -> None:
    """Enqueue the tasks, and print the id of each."""
    for number in range(tasks):
        print(add.delay(number, 1).id)


def check(ids: dict[int, str]) -> None:
    """Check the results of these tasks, which are keyed by their first arguments."""
    assert all(app.AsyncResult(task_id).result == number + 1 for number, task_id in ids.items())
