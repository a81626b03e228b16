import contextlib
import http.client
import socketserver
import sqlite3
import subprocess
import sys

import pytest

import dibs
from dibs.launch.monitor import serving
from tests.client.test_metrics import samples
from tests.support.waiting import free_port, wait_until


@pytest.fixture
def monitored(local_cli, tmp_path):
    (tmp_path / "shop.py").write_text("import dibs\napp = dibs.App()\napp.task(name='mail')(lambda: 1)")
    port, started = free_port(), []

    def get(path, **headers):
        with contextlib.closing(http.client.HTTPConnection("127.0.0.1", port, timeout=30)) as connection:
            try:
                connection.request("GET", path, headers=headers)
            except ConnectionRefusedError:
                return None, ""
            response = connection.getresponse()
            return response.status, response.read().decode()

    def start(**env):
        started.append(local_cli.start("worker", "shop:app", "--lease", "2", "--metrics", str(port), env=env))
        wait_until(lambda: get("/healthz")[0] == 200)
        return get

    yield start
    for worker in started:
        worker.kill()
        worker.communicate()


def test_health_follows_the_last_exchange_and_metrics_the_work(local_cli, monitored):
    get = monitored()
    local_cli("enqueue", "mail", "--wait")
    found = samples(get("/metrics")[1])
    assert (found["dibs_completed_total", "mail"], found["dibs_worker_healthy",]) == (1, 1)
    assert get("/metrics", Host="rebound.example")[0] == 403
    with contextlib.closing(sqlite3.connect("dibs.db", 30, isolation_level=None)) as lock:
        lock.execute("BEGIN IMMEDIATE")
        wait_until(lambda: get("/healthz")[0] == 503)
        assert samples(get("/metrics")[1])["dibs_worker_healthy",] == 0
    wait_until(lambda: get("/healthz")[0] == 200)


def test_a_token_guards_the_metrics_but_not_the_health_check(monitored):
    get = monitored(DIBS_TOKEN="s3cret\n")  # as read from a file
    offers = {"": 401, "Bearer é": 401, "Basic s3cret": 401, "Bearer s3cret": 200, "bearer s3cret": 200}
    assert {offer: get("/metrics", Authorization=offer)[0] for offer in offers} == offers
    assert get("/metrics")[0] == 401


@pytest.mark.parametrize(
    ("address", "token", "message"),
    [("0.0.0.0:1", "", "set DIBS_TOKEN"), ("nine", "", "not PORT"), ("1", "two words", "without spaces")],
)
def test_an_open_or_malformed_address_or_a_bad_token_is_refused(address, token, message, monkeypatch):
    monkeypatch.setenv("DIBS_TOKEN", token)
    monkeypatch.setattr(socketserver, "ThreadingTCPServer", None)  # should the guard fail, nothing listens
    with pytest.raises(dibs.ConfigError, match=message), serving(address, None, None):
        pass


def test_it_needs_no_extra_though_the_dashboard_does():
    code = "import sys; sys.modules['starlette'] = None; import dibs.launch.monitor; print('loaded')\n"
    code += "from dibs.web import create_app"
    done = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True)
    assert done.stdout == "loaded\n" and "dibs[web]" in done.stderr
