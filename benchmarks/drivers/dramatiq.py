import dramatiq
from dramatiq.brokers.redis import RedisBroker
from dramatiq.results import Results
from dramatiq.results.backends import RedisBackend

from benchmarks.drivers.probe import KEEP, URL, hit
from benchmarks.resp import Counter

WORKER = ["-m", "dramatiq", __name__, "--processes=1", "--threads=32"]

broker = RedisBroker(url=URL)
if KEEP:
    broker.add_middleware(Results(backend=RedisBackend(url=URL), store_results=True))
dramatiq.set_broker(broker)
redis = Counter(URL)


@dramatiq.actor
def noop(sent: float) -> int | None:
    value = hit(sent)
    return value if KEEP else None  # it logs a warning for each value that it cannot keep


one, setup = noop.send, broker.client.ping


def unacknowledged(total: int) -> int:
    return redis.ask("HLEN", "dramatiq:default.msgs")


def results() -> int:
    return redis.keys("[0-9a-f]" * 32)
