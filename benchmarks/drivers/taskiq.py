"""Taskiq, which is only in the rows that do not drain."""

from taskiq_redis import RedisAsyncResultBackend, RedisStreamBroker

from benchmarks.drivers.probe import URL, hit

WORKER = [
    *("-m", "taskiq", "worker", f"{__name__}:broker"),
    *("--workers=1", "--max-async-tasks=64", "--log-level=WARNING"),
]

broker = RedisStreamBroker(URL).with_result_backend(RedisAsyncResultBackend(URL))


@broker.task(task_name="noop")
async def noop(sent: float) -> int:
    return hit(sent)


one, setup = noop.kiq, broker.startup
