"""The manual's autoscaling query, on a real Prometheus that scrapes two sources."""

import contextlib
import json
import re
import subprocess
from pathlib import Path

import httpx2
import pytest

import dibs
from dibs.web import create_app
from tests.support.waiting import free_port, wait_until

MANUAL = Path(__file__).parents[2] / "docs/how-to/scaling.md"


@pytest.fixture
def demand(client, serve, spawn, tmp_path):
    """Gives the query's samples. Its minute is shortened to a second."""
    (query,) = re.findall(r"query: (.+)", MANUAL.read_text())
    assert "[1m:10s]" in query
    address = f"127.0.0.1:{free_port()}"

    def ask():
        with contextlib.suppress(httpx2.TransportError):
            reply = http.get("/api/v1/query", params={"query": query.replace("[1m:10s]", "[1s:200ms]")})
            if reply.status_code != 503:
                return [float(sample["value"][1]) for sample in reply.json()["data"]["result"]]
        return None  # It is still starting.

    with httpx2.Client(base_url=f"http://{address}", trust_env=False) as http:
        targets = [serve(create_app(client)).removeprefix("http://") for _ in range(2)]
        job = {"job_name": "dibs", "scrape_interval": "300ms", "static_configs": [{"targets": targets}]}
        (tmp_path / "prometheus.yml").write_text(json.dumps({"scrape_configs": [job]}))
        flags = ["--config.file=prometheus.yml", "--storage.tsdb.path=.", f"--web.listen-address={address}"]
        spawn("prometheus", *flags, cwd=tmp_path, stderr=subprocess.DEVNULL)
        yield ask


@pytest.mark.stores("sqlite")
def test_the_query_counts_the_slots_in_use_once_and_no_task_that_is_held_back(client, demand):
    def enqueue(name, count, queue="mail", **options):
        client.enqueue_many([dibs.NewTask(name, queue=queue, **options) for _ in range(count)])

    enqueue("plain", 5)
    enqueue("limited", 100, limit=dibs.Limit("smtp", concurrency=2))
    enqueue("ordered", 100, order="customer:7")
    enqueue("paused", 100)
    enqueue("elsewhere", 9, queue="reports")
    client.pause(name="paused")
    claims = client.claim_many(100, lease=600)
    assert len(claims) == 5 + 2 + 1 + 9
    wait_until(lambda: demand() == [5 + 2 + 1], 60, 0.2)

    for claim in claims:
        client.complete(claim.task.id, claim.token)
    wait_until(lambda: demand() == [0], 60, 0.2)
