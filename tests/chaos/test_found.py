"""Faults of the queue that chaos runs have found, each made to happen on purpose."""

import subprocess
import sys

import pytest

from dibs import Status
from dibs.client import admin, export, key_values
from tests.support.waiting import wait_until

APP = """
import pathlib, time, dibs
app = dibs.App()

@app.task
def stubborn():
    while not dibs.context().cancelled:
        time.sleep(0.01)
    pathlib.Path("told").touch()
    time.sleep(600)

@app.task(max_attempts=1)
def bystander():
    time.sleep(1.5)
"""


@pytest.mark.stores("sqlite")
def test_a_child_that_may_be_killed_for_a_lost_lease_gets_no_new_task(client, url, namespace, tmp_path):
    (tmp_path / "shop.py").write_text(APP)
    command = ["worker", "shop:app", "--url", url, "--namespace", namespace, "--lease", "8"]
    with subprocess.Popen([sys.executable, "-m", "dibs", *command], cwd=tmp_path) as worker:
        try:
            lost = client.enqueue("stubborn")
            token = wait_until(lambda: client._session.store.get([lost.id])[0].token)
            client.release(lost.id, token, delay=3600)
            wait_until((tmp_path / "told").exists)

            task = client.enqueue("bystander")
            wait_until(lambda: client.get(task.id).status.final)
            assert client.get(task.id).status is Status.COMPLETED
        finally:
            worker.kill()


def record_tries(monkeypatch, store, method):
    """Return a list that gets, for each call of the store's method, a function that delivers it again."""
    send, tries = getattr(store, method), []

    def record(*arguments):
        tries.append(lambda: send(*arguments))
        return send(*arguments)

    monkeypatch.setattr(store, method, record)
    return tries


@pytest.mark.parametrize("ends_paused", [False, True])
def test_a_try_that_arrives_late_does_not_undo_a_later_pause_or_resume(client, monkeypatch, ends_paused):
    """After a partition, TCP still delivers a try that the client has given up on and sent again."""
    tries = record_tries(monkeypatch, client._session.store, "pause")
    changes = [lambda: client.pause("mail"), lambda: client.resume("mail", exact=True)]
    for change in changes[::-1] if ends_paused else changes:
        change()

    tries[0]()
    assert bool(client.stats().pauses) == ends_paused


def test_a_late_try_of_an_import_does_not_pause_a_queue_again(client, monkeypatch):
    client.pause("mail")
    lines = list(export.export(client._session))
    client.resume("mail")
    tries = record_tries(monkeypatch, client._session.store, "pause")
    export.Import(client._session, lambda _: None).run(lines)
    client.resume("mail")

    tries[0]()
    assert not client.stats().pauses


def test_a_late_try_does_not_delete_a_schedule_that_was_put_again(client, monkeypatch):
    client.put_schedule("report", "send", every=60)
    tries = record_tries(monkeypatch, client._session.store, "write_key_values")
    client.delete_schedule("report")
    client.put_schedule("report", "send", every=90)

    tries[0]()
    assert [schedule.every for schedule in client.schedules()] == [90]


def test_a_late_try_does_not_bring_back_a_schedule_that_was_deleted(client, monkeypatch):
    tries = record_tries(monkeypatch, client._session.store, "write_key_values")
    client.put_schedule("report", "send", every=60)
    client.delete_schedule("report")

    assert tries[0]() == [True]
    assert not client.schedules()


def test_a_late_try_does_not_put_back_an_older_value(client, monkeypatch):
    tries = record_tries(monkeypatch, client._session.store, "write_key_values")
    admin.put_value(client, "key", b"older", 60)
    admin.put_value(client, "key", b"newer", 60)

    tries[0]()
    assert admin.get_value(client, "key") == b"newer"


def test_a_late_try_of_a_refused_write_is_refused_again(client, monkeypatch):
    session = client._session
    key_values.put(session.store, "kind", "name", b"taken")
    tries = record_tries(monkeypatch, session.store, "write_key_values")
    assert key_values.send(session, [key_values.change("kind", "name", b"late", expect=0)]) == [False]
    key_values.put(session.store, "kind", "name", None)

    assert tries[0]() == [False]
    assert key_values.get(session.store, "kind", "name")[1] is None


def test_a_schedule_that_changes_before_each_write_can_still_be_deleted(client, monkeypatch):
    client.put_schedule("report", "send", every=60)
    store = client._session.store
    send = store.write_key_values

    def tick_first(writes):
        _, entry = key_values.get(store, writes[0].kind, "report")
        send([key_values.change(writes[0].kind, "report", entry.value)])
        return send(writes)

    monkeypatch.setattr(store, "write_key_values", tick_first)
    client.delete_schedule("report")
    assert not client.schedules()
