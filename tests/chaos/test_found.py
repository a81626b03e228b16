"""Faults of the queue that chaos runs have found, each made to happen on purpose."""

import subprocess
import sys

import pytest

from dibs import Status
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


@pytest.mark.parametrize("ends_paused", [False, True])
def test_a_try_that_arrives_late_does_not_undo_a_later_pause_or_resume(client, monkeypatch, ends_paused):
    """After a partition, TCP still delivers a try that the client has given up on and sent again."""
    store, tries = client._session.store, []
    send = store.pause
    monkeypatch.setattr(store, "pause", lambda *arguments: (tries.append(arguments), send(*arguments)))
    changes = [lambda: client.pause("mail"), lambda: client.resume("mail", exact=True)]
    for change in changes[::-1] if ends_paused else changes:
        change()

    send(*tries[0])
    assert bool(client.stats().pauses) == ends_paused
