"""`dibs serve`, and the examples, as real processes."""

import json
import os
import socket
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import httpx2
import pytest
from click.testing import CliRunner

from dibs.cli import main
from dibs.web import create_app
from tests.support.waiting import free_port, wait_until

EXAMPLES = Path(__file__).parents[2] / "examples"


@pytest.fixture
def env(client, url, namespace):
    return {**os.environ, "DIBS_URL": url, "DIBS_NAMESPACE": namespace, "DIBS_TOKEN": "secret"}


def connect(address):
    return httpx2.Client(
        base_url=address, headers={"authorization": "Bearer secret"}, timeout=50, trust_env=False
    )


@pytest.mark.stores("sqlite")
def test_it_serves_an_app_on_loopback_and_stops_without_waiting_for_claims(spawn, env, client, tmp_path):
    (tmp_path / "shop.py").write_text(
        "import dibs\napp = dibs.App()\n@app.task(queue='mail')\ndef send(to: str): ..."
    )
    command = (sys.executable, "-m", "dibs", "serve", "--port", "0", "--app", "shop:app", "--json")
    server = spawn(*command, env=env, cwd=tmp_path, stdout=subprocess.PIPE, stderr=subprocess.PIPE)
    address = json.loads(server.stdout.readline())["address"]
    assert address.startswith("http://127.0.0.1:")
    with connect(address) as http, ThreadPoolExecutor() as pool:
        assert http.get("/metrics", headers={"authorization": ""}).status_code == 401
        assert http.post("/api/v1/tasks", content=b" " * 9_000_000).status_code == 413
        assert (
            http.post("/api/v1/tasks", json={"name": "send", "payload": {"to": "a"}}).json()["queue"]
            == "mail"
        )
        # Any claim takes back expired tasks, which shows that this one has arrived.
        task = client.claim(lease=0.001).task
        waiting = pool.submit(http.post, "/api/v1/claims", json={"names": ["other"], "wait": 60})
        wait_until(lambda: client.get(task).status != "running")
        server.terminate()
        assert waiting.result().json() == {"claims": []}
    assert (server.wait(), server.stderr.read()) == (0, "")


@pytest.mark.parametrize("host", ["0.0.0.0", "::", "", "192.0.2.1", "localhost.test"])
def test_it_refuses_to_face_the_network_without_a_token(host, monkeypatch):
    monkeypatch.setenv("DIBS_TOKEN", "")
    monkeypatch.setattr(socket, "create_server", None)  # should the guard fail, nothing listens
    result = CliRunner().invoke(main, ["serve", "--url", "memory://", "--host", host])
    assert result.exit_code == 1 and "set DIBS_TOKEN" in result.stderr


def test_a_port_in_use_and_a_missing_extra_are_explained(monkeypatch):
    with socket.create_server(("127.0.0.1", 0)) as taken:
        arguments = ["serve", "--url", "memory://", "--port", str(taken.getsockname()[1])]
        assert "choose another --port" in CliRunner().invoke(main, arguments).stderr
        monkeypatch.setitem(sys.modules, "uvicorn", None)
        assert "dibs[web]" in CliRunner().invoke(main, arguments).stderr


@pytest.mark.stores("sqlite")
def test_the_node_worker_renews_reports_and_survives_a_lost_reply(spawn, serve, env, client):
    site, answers = create_app(client, token="secret"), {}

    async def losing_each_first_reply(scope, receive, send):
        async def garble(message):
            if message["type"] == "http.response.start":
                statuses = answers.setdefault(scope["path"].rpartition("/")[2], [])
                statuses.append(message["status"])
                message["status"] = message["status"] if statuses[1:] else 502
            await send(message)

        await site(scope, receive, garble)

    slow = client.enqueue("shout", {"text": "hi", "seconds": 2})
    bad = client.enqueue("shout", max_attempts=1)
    worker = EXAMPLES / "http_worker" / "worker.mjs"
    spawn("node", worker, serve(losing_each_first_reply), env={**env, "LEASE": "3"})
    assert (client.result(slow, 30), client.get(slow).attempts) == ("HI", 1)
    wait_until(lambda: answers.get("fail") == [200, 200])
    assert client.get(bad).error.type == "TypeError"
    assert answers["complete"] == [200, 200] and "renew" in answers


@pytest.mark.stores("sqlite")
def test_the_fastapi_example_runs_its_tasks_and_shows_them(spawn, env, client):
    port = free_port()
    command = (sys.executable, "-m", "uvicorn", "main:api", "--port", str(port))
    server = spawn(*command, cwd=EXAMPLES / "fastapi_app", env=env, stderr=subprocess.PIPE)
    assert any("Uvicorn running" in line for line in server.stderr)
    with connect(f"http://127.0.0.1:{port}") as http:
        first, again = (http.post("/orders", json={"number": 7, "cents": 1200}).json() for _ in range(2))
        assert first == again and client.result(first["task"], 30) == "order 7: charged 1200 cents"
        assert http.get("/orders/7").json()["status"] == "completed"
        assert http.post("/orders", json={"number": 7, "cents": 1}).status_code == 409
        assert "charging" in http.get(f"/queue/tasks/{first['task']}").text
    server.terminate()
    assert "Application shutdown complete" in server.stderr.read()
