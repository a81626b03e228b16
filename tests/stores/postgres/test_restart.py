import subprocess
import sys
import threading
from contextlib import suppress

import pytest

import dibs
from tests.support.postgres_server import DURABLE, PostgresServer
from tests.support.waiting import wait_until

pytestmark = pytest.mark.stores("postgres")

SHOP = """
import dibs

app = dibs.App({url!r})

@app.task(name="echo", max_attempts=9)
def echo(n: int) -> int:
    return n
"""


def test_a_crash_under_load_loses_no_acknowledged_task(store_kind, tmp_path, background, reach):
    acknowledged, done = {}, threading.Event()

    def produce(client):
        n = 0
        while not done.wait(0.005):
            n += 1
            with suppress(dibs.StoreUnavailable):
                acknowledged[client.enqueue("echo", {"n": n}).id] = n

    def finished():
        counts = client.stats().counts
        return counts[dibs.Status.COMPLETED], sum(counts.values())

    with PostgresServer(tmp_path, *DURABLE) as server, dibs.Client(server.url, timeout=90) as client:
        (tmp_path / "shop.py").write_text(SHOP.format(url=server.url))
        worker = subprocess.Popen([sys.executable, "-m", "dibs", "worker", "shop:app"], cwd=tmp_path)
        try:
            producers = [background(produce, client) for _ in range(2)]
            wait_until(lambda: finished()[0] > 50, 60, 0.05)
            server.restart()
            before = finished()[0]
            wait_until(lambda: finished()[0] > before + 50, 60, 0.05)
            done.set()
            for producer in producers:
                producer.result()
            wait_until(lambda: len(set(finished())) == 1, 90, 0.05)
        finally:
            done.set()
            worker.terminate()
            worker.wait(60)
        assert [task.result for task in client.get_many(list(acknowledged))] == list(acknowledged.values())

        for setting, level in (("on", "ok"), ("off", "danger")):
            findings = reach(f"{server.url}?options=-csynchronous_commit%3D{setting}").store.diagnose()
            assert [finding.level for finding in findings if finding.topic == "persistence"] == [level]
