from datetime import UTC, datetime

import pytest

import dibs
from dibs.client import admin
from dibs.testing import Harness
from dibs.worker.sampler import Sampler

pytestmark = pytest.mark.shared
one_store = pytest.mark.stores("sqlite")


@one_store
def test_a_schedule_is_stored_paused_triggered_and_deleted(cli, client):
    times = "--cron", "0 9 * * 1", "--tz", "Europe/Berlin"
    said = cli("put-schedule", "report:42", "send", '{"n": 42}', *times, "--queue", "mail", "--tag", "c:{n}")
    assert "next ticks at" in said.stdout
    cli("put-schedule", "z\x1b[2J", "poll", "--every", "150s", "--skip-if-running")
    assert "already" in cli.error("put-schedule", "report:42", "x", *times, "--no-replace")["message"]
    assert "is paused" in cli("pause-schedule", "report:42").stdout
    listed = cli("schedules").stdout
    assert all(text in listed for text in ("0 9 * * 1 (Europe/Berlin)", "paused", "every 150s", "z\\x1b[2J"))
    task = client.get(cli("trigger-schedule", "report:42").stdout.strip())
    assert (task.name, task.payload, task.queue, task.tags) == ("send", {"n": 42}, "mail", ("c:42",))
    assert cli.json("resume-schedule", "report:42")["upcoming"]
    assert [one["task"] for one in cli.json("schedules", "--limit", "1")] == ["send"]
    assert [one["skip_if_running"] for one in cli.json("schedules", "--after", "report:42")] == [True]
    cli("delete-schedule", "report:42")
    assert cli.error("schedules", "report:42")["type"] == "ScheduleNotFound"


@one_store
def test_resuming_a_schedule_that_no_live_worker_declares_says_so(cli, url, namespace):
    with dibs.App(url, namespace=namespace) as app:
        app.schedule(app.task(name="tick")(lambda: None), "@daily")
        app.client.pause_schedule("tick")
    assert "once a worker that declares it is running" in cli("resume-schedule", "tick").stdout


@one_store
def test_the_history_is_listed_in_all_and_for_a_queue(cli, client, ended):
    assert "No worker has recorded" in cli("history").stdout
    Sampler(client._session).sample()
    ended("good", queue="mail")
    ended("bad", error="broken")
    assert "COMPLETED" in cli("history", "--period", "hour").stdout
    for flags, dead in (((), 1), (("--queue", "mail"), 0)):
        buckets = cli.json("history", *flags)["buckets"]
        assert [sum(one[figure] for one in buckets) for figure in ("completed", "dead_letter")] == [1, dead]
    assert "never had a task" in cli.error("history", "--queue", "mial")["message"]


def test_schedules_and_the_history_survive_an_export_and_import(url):
    def open_harness(minute):
        app = dibs.App()
        app.schedule(app.task(name="tick")(lambda label: None), every=60, payload={"label": "code"})
        return Harness(app, url=url, start=datetime(2030, 1, 1, 0, minute, tzinfo=UTC))

    lines = []
    with open_harness(0) as source:
        for name in ("running", "paused"):
            source.client.put_schedule(name, "tick", every=60, payload={"label": name}, catch_up=5)
        source.advance(60)
        for name in ("paused", "tick"):
            source.client.pause_schedule(name)
        before = source.client.schedules(1)[0]
        admin.export_tasks(source.client, lines.append)
    with open_harness(3) as target:
        target.client.enqueue("from before the import")
        claim = target.client.claim()
        target.client.complete(claim.task, claim.token)
        for _ in range(2):
            admin.import_tasks(target.client, lines)
        target.run_until_idle()
        assert target.client.schedules(1)[0] == before
        tasks = target.client.list(name="tick")
        ticks = sorted((task.payload["label"], task.run_at.minute) for task in tasks)
        assert ticks == [("code", 1), ("paused", 1), ("running", 1), ("running", 2), ("running", 3)]
        history = admin.stats_history(target.client, "hour")
        spans = history.buckets + history.gaps
        assert [(one.start.minute, one.completed) for one in spans if one.completed] == [(1, 3), (3, 2)]
