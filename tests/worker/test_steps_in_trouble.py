"""A shutdown or an unreachable store makes no step run twice, and sends no handler down another branch."""

import threading

import pytest
import redis

import dibs
from tests.support.redis_server import RedisServer
from tests.support.waiting import wait_until

SHOP = """
import asyncio, os, time
import dibs
from tests.worker.handlers import app, note

def pay(step):
    note(f"paid{step}")
    # The first step lasts until the worker has used half of its grace.
    while step == 0 and not dibs.context()._draining:
        time.sleep(0.01)

@app.task
def plain():
    for step in range(2):
        dibs.context().step(str(step), pay, step)

@app.task
async def grouped():
    async def branch(name):
        for step in range(2):
            await dibs.context().astep(f"{name}{step}", pay, step)

    async with asyncio.TaskGroup() as group:
        group.create_task(branch("a"))
        group.create_task(branch("b"))
"""


@pytest.mark.stores("sqlite")
@pytest.mark.parametrize("processes", [0, 1])
def test_no_step_begins_in_the_second_half_of_the_grace(client, fleet, tmp_path, monkeypatch, processes):
    (tmp_path / "shop.py").write_text(SHOP)
    monkeypatch.setenv("PYTHONPATH", str(tmp_path))
    tasks = [client.enqueue("plain"), client.enqueue("grouped"), client.enqueue("plain", max_attempts=1)]
    worker = fleet.start("--grace", 4, "--processes", processes, target="shop:app")
    fleet.wait("paid0", 4)
    worker.terminate()
    assert worker.wait(60) == 0
    assert [(t.status, t.attempts) for t in client.get_many(tasks)] == [("queued", 0)] * 2 + [
        ("completed", 1)
    ]
    assert len(fleet.pids("paid1")) == 1
    assert fleet.start("--until-idle", target="shop:app").wait(60) == 0
    assert (len(fleet.pids("paid0")), len(fleet.pids("paid1")), client.count("completed")) == (4, 4, 3)


class LockedRedis:
    """A server that can refuse new logins, while the worker's own connection stays logged in."""

    def __init__(self, server):
        self.admin = redis.Redis(port=server.port)
        self.admin.execute_command("ACL", "SETUSER", "handlers", "on", ">old", "~*", "&*", "+@all")
        self.url = server.url
        self.handlers_url = f"redis://handlers:old@127.0.0.1:{server.port}"

    def change_password(self, password):
        self.admin.execute_command("ACL", "SETUSER", "handlers", "resetpass", f">{password}")
        self.admin.execute_command("CLIENT", "KILL", "USER", "handlers")

    def refusals(self):
        return sum(entry["count"] for entry in self.admin.acl_log())


@pytest.fixture
def locked(tmp_path):
    with RedisServer(tmp_path) as server:
        yield LockedRedis(server)


def run_with_handlers_on(url, app, **options):
    """The engine keeps the session that it was given, as a supervisor keeps its connection."""
    worker = dibs.Worker(app, **options).__enter__()
    app._session = dibs.Client(url, timeout=0.3)._session
    return worker


def test_a_changed_password_dead_letters_no_task_that_reads_a_parent(locked):
    app = dibs.App(locked.url)
    parent = app.task(name="parent")(lambda: 7)
    child = app.task(name="child", max_attempts=5)(lambda n: n + 1)
    ref = child.using(delay=0.5).enqueue(parent.enqueue().output)
    locked.change_password("new")
    worker = run_with_handlers_on(locked.handlers_url, app, lease=1)
    wait_until(lambda: app.client.stats().totals.started > 2 or ref.get().status.final)
    locked.change_password("old")
    assert (app.client.result(ref, 30), ref.get().attempts) == (8, 1)
    worker.__exit__()


@pytest.mark.parametrize("outlasts_lease", [False, True])
def test_a_step_that_cannot_be_saved_is_not_taken_for_a_failure(locked, outlasts_lease):
    app, paid, caught = dibs.App(locked.url), [], threading.Event()

    def card():
        paid.append("card")
        if len(paid) == 1:
            locked.change_password("new")

    def checkout():
        try:
            dibs.context().step("card", card)
        except Exception:
            caught.set()
            locked.change_password("old")
            dibs.context().step("wallet", paid.append, "wallet")

    handler = app.task(checkout)
    worker = run_with_handlers_on(locked.handlers_url, app, lease=2 if outlasts_lease else 30)
    task = app.client.enqueue(handler.name)
    if not outlasts_lease:
        wait_until(lambda: locked.refusals() > 1)
        locked.change_password("old")
    app.client.result(task, 30)
    worker.__exit__()
    assert (paid, caught.is_set()) == (["card"] * (1 + outlasts_lease), outlasts_lease)
