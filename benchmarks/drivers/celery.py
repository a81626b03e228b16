from celery import Celery

from benchmarks.drivers.probe import KEEP, URL, hit
from benchmarks.resp import Counter

WORKER = [
    *("-m", "celery", "-A", __name__, "--quiet", "worker", "--pool=solo", "--concurrency=1"),
    *("--loglevel=WARNING", "--without-gossip", "--without-mingle", "--without-heartbeat"),
]

app = Celery(broker=URL, backend=URL if KEEP else None)
app.conf.update(task_acks_late=True, worker_prefetch_multiplier=128, task_ignore_result=not KEEP)
redis = Counter(URL)


@app.task(name="noop")
def noop(sent: float) -> int:
    return hit(sent)


one, setup = noop.delay, app.finalize


def unacknowledged(total: int) -> int:
    return redis.ask("LLEN", "celery") + redis.ask("HLEN", "unacked")


def results() -> int:
    return redis.keys("celery-task-meta-*")
