"""Streams as Server-Sent Events, and channels over HTTP."""

import json
import socket
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor

import httpx2
import pytest

import dibs
from dibs.client.watch import _watches
from dibs.web import create_app, events
from tests.support.waiting import wait_until
from tests.web.conftest import visit

pytestmark = pytest.mark.stores("memory")


def parse(lines):
    """Yield each event as a dict of its fields. A comment has the field ""."""
    event = {}
    for line in lines:
        if line:
            field, _, value = line.partition(": ")
            event[field] = json.loads(value) if field == "data" else value
        elif "retry" not in event:
            yield event
        event = event if line else {}


def test_a_reader_follows_a_retry_through_a_reconnect(app, serve, monkeypatch):
    monkeypatch.setattr(events, "_KEEP_ALIVE", 0)
    monkeypatch.setattr(events, "_STOP_CHECK", 0.01)
    go_on = threading.Event()

    @app.task(backoff=0)
    def job():
        ctx = dibs.context()
        ctx.emit("one\n\nevent: end")
        if ctx.attempt == 1:
            go_on.wait()
            raise ConnectionError
        ctx.emit({"n": 2})

    address = f"{serve(create_app(app))}/api/v1/tasks/{job.enqueue().id}/stream"
    with dibs.Worker(app), httpx2.Client(trust_env=False, timeout=30) as http:
        try:
            with http.stream("GET", address) as response:
                assert response.headers["content-type"].startswith("text/event-stream")
                found = parse(response.iter_lines())
                first = next(event for event in found if "id" in event)
                assert next(found) == {"": "keep-alive"}
            wait_until(lambda: not _watches[app._session]._running)  # Hanging up has ended the wait.
        finally:
            go_on.set()
        response = http.get(address, params={"after": "0"}, headers={"Last-Event-ID": first["id"]})
    rest = [event for event in parse(response.iter_lines()) if "event" in event]
    assert [(event["event"], event["data"].get("value")) for event in [first, *rest]] == [
        ("chunk", "one\n\nevent: end"),
        ("reset", None),
        ("chunk", "one\n\nevent: end"),
        ("chunk", {"n": 2}),
        ("end", None),
    ]
    assert (rest[0]["data"]["part"], rest[-1]["data"]) == (first["data"]["part"], {"status": "completed"})


def test_a_stream_is_refused_as_other_reads_are(client):
    path = f"/api/v1/tasks/{client.enqueue('job').id}/stream"
    with visit(create_app(client, token="secret", read_only=True)) as http:
        assert http.get(path).status_code == 401
        http.headers["authorization"] = "Bearer secret"
        assert http.get(path, headers={"origin": "http://other.test"}).status_code == 403
        assert http.get("/api/v1/tasks/0123/stream").status_code == 404
        assert http.get(path, headers={"last-event-id": "soon"}).status_code == 422
        assert http.head(path).status_code == 200


def test_messages_are_published_once_and_waited_for(api, client):
    def read(**query):
        return api.http.get("/api/v1/messages", params={"channel": "order/7", **query})

    with ThreadPoolExecutor() as pool:
        waiting = pool.submit(read, wait=30)
        wait_until(lambda: client._session in _watches and _watches[client._session]._schedule)
        for _ in range(2):
            assert api("/messages", channel="order/7", value=[1], request_id="r") == {"channel": "order/7"}
        (message,) = waiting.result().json()["messages"]
    assert message["value"] == [1]
    assert read(after=message["cursor"]).json() == {"messages": []}
    assert (read(after="1").status_code, read(after="x").status_code) == (409, 422)


@pytest.mark.stores("sqlite")
def test_an_open_stream_does_not_hold_up_the_server_that_mounts_it(client, url, namespace, spawn, tmp_path):
    (tmp_path / "site_.py").write_text(
        f"import dibs.web\nsite = dibs.web.create_app(dibs.Client({url!r}, namespace={namespace!r}))"
    )
    path = f"/api/v1/tasks/{client.enqueue('job').id}/stream"
    with socket.create_server(("127.0.0.1", 0)) as listener:
        fd, address = listener.fileno(), f"http://127.0.0.1:{listener.getsockname()[1]}"
        code = f"uvicorn.Server(uvicorn.Config('site_:site')).run([socket.socket(fileno={fd})])"
        command = (sys.executable, "-c", f"import socket, uvicorn; {code}")
        server = spawn(*command, cwd=tmp_path, pass_fds=[fd], stderr=subprocess.DEVNULL)
        with httpx2.stream("GET", address + path, trust_env=False, timeout=30) as response:
            server.terminate()
            assert response.read() == b"retry: 1000\n\n"
    server.wait(30)
