"""The dashboard, on real WSGI and ASGI servers."""

import asyncio
import gc
import http.client
import socket
import threading
import time
from urllib.parse import urlencode

import pytest
import uvicorn
from bank import tasks
from django.contrib.auth.models import Permission, User
from django.core.asgi import get_asgi_application
from django.core.servers.basehttp import ThreadedWSGIServer, WSGIRequestHandler
from django.core.wsgi import get_wsgi_application
from django.test import Client


@pytest.fixture(scope="module", params=["wsgi", "asgi"])
def port(request):
    if request.param == "wsgi":
        with ThreadedWSGIServer(("127.0.0.1", 0), WSGIRequestHandler) as server:
            server.set_app(get_wsgi_application())
            threading.Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
            yield server.server_port
            server.shutdown()
        return
    with socket.create_server(("127.0.0.1", 0)) as listening:
        server = uvicorn.Server(uvicorn.Config(get_asgi_application(), lifespan="off", log_level="error"))
        thread = threading.Thread(target=server.run, args=[[listening]], daemon=True)
        thread.start()
        yield listening.getsockname()[1]
        server.should_exit = True
        thread.join(30)
        assert not thread.is_alive()


@pytest.fixture
def ask(port):
    def ask(path, user=None, form=None, origin=f"http://127.0.0.1:{port}"):
        headers = {"Origin": origin, "Content-Type": "application/x-www-form-urlencoded"}
        if user:
            (browser := Client()).force_login(user)
            headers["Cookie"] = f"sessionid={browser.cookies['sessionid'].value}"
        web = http.client.HTTPConnection("127.0.0.1", port, timeout=30)
        web.request("GET" if form is None else "POST", path, form and urlencode(form), headers)
        return web.getresponse()

    return ask


def user(is_staff=True):
    return User.objects.create(username=str(time.time_ns()), is_staff=is_staff)


@pytest.mark.parametrize("path", ["", "tasks", "api/v1/stats", "metrics"])
def test_only_staff_get_in(ask, path):
    for stranger in (None, user(is_staff=False)):
        assert ask(f"/ops/queue/{path}", stranger).headers["Location"].startswith("/admin/login/")
    assert ask(f"/ops/queue/{path}", user()).status == 200


def test_staff_can_act_but_another_site_cannot(ask):
    ref, staff = tasks.note.enqueue("héllo"), user()
    page = ask(f"/ops/queue/tasks/{ref.id}", staff).read().decode()
    assert "héllo" in page and f'action="/ops/queue/tasks/{ref.id}/cancel?' in page
    assert ask("/ops/queue/static/style.css", staff).read().endswith(b"}\n")
    cancel = f"/ops/queue/tasks/{ref.id}/cancel"
    assert ask(cancel, staff, {"back": "/"}, origin="http://elsewhere.invalid").status == 403
    assert (
        ask(f"/ops/queue/api/v1/tasks/{ref.id}/cancel", staff, {}, "http://elsewhere.invalid").status == 403
    )
    assert ref.get().status == "queued"
    assert ask(cancel, staff, {"back": "/"}).headers["Location"].startswith("/ops/queue/")
    assert ref.get().status == "cancelled"


def test_a_permission_and_read_only(ask):
    ref, staff = tasks.note.enqueue("a"), user()
    assert ask("/view/", staff).status == 403
    staff.user_permissions.add(Permission.objects.get(codename="view_account"))
    assert ask("/view/", staff).status == 200
    assert ask(f"/view/tasks/{ref.id}/cancel", staff, {"back": "/"}).status == 403


def test_a_stream_is_sent_as_it_happens(ask):
    ref = tasks.note.enqueue("a")
    events = ask(f"/ops/queue/api/v1/tasks/{ref.id}/stream", user())
    assert events.readline() == b"retry: 1000\n"
    ref.cancel()
    assert b"event: end" in events.read()


def test_a_stream_that_its_reader_leaves_is_ended():
    def is_serving():
        return any(is_stream(found) and not found.done() for found in gc.get_objects())

    def is_stream(found):
        return type(found) is asyncio.Task and found.get_coro().__name__ == "cancellable"

    (browser := Client()).force_login(user())
    events = browser.get(f"/ops/queue/api/v1/tasks/{tasks.note.enqueue('a').id}/stream")
    assert next(iter(events)).startswith(b"retry") and is_serving()
    events.close()
    deadline = time.monotonic() + 20
    while is_serving():
        assert time.monotonic() < deadline
