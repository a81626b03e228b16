"""Sentry under `dibs worker`, with real child processes."""

import signal

import pytest
import sentry_sdk

from tests.contrib.sentry import recording
from tests.contrib.sentry.recording import error, functions
from tests.support.waiting import wait_until
from tests.worker.conftest import fleet  # noqa: F401

pytestmark = [pytest.mark.shared, pytest.mark.usually("sqlite")]

APP = "tests.contrib.sentry.worker_app:app"


@pytest.fixture
def start(fleet, monkeypatch):  # noqa: F811
    def start(where, *arguments):
        monkeypatch.setenv("SENTRY_INIT", where)
        return fleet.start(*arguments, target=APP)

    return start


@pytest.fixture
def events(fleet):  # noqa: F811
    return lambda: recording.items(f"{fleet.events}.sentry", "event")


@pytest.mark.parametrize(
    ("where", "processes"),
    [("module", 1), *(pytest.param("hook", count, marks=pytest.mark.long) for count in (0, 1))],
)
def test_each_failed_attempt_is_one_event_and_is_flushed(start, events, client, where, processes):
    task = client.enqueue("fail")
    assert start(where, "--until-idle", "--processes", processes).wait(60) == 0
    assert [(event["tags"]["dibs.task_id"], functions(event)) for event in events()] == [
        (task.id, ["fail"])
    ] * 2


@pytest.mark.parametrize("where", ["hook", pytest.param("module", marks=pytest.mark.long)])
def test_a_crash_is_one_event_in_the_trace_of_the_enqueue(start, events, client, sentry, where):
    sentry()
    # The worker is stopping before the next child is ready.
    task = client.enqueue("crash", {"stop_worker": True})
    assert start(where).wait(60) == 0
    (event,) = events()
    assert (event["tags"]["dibs.task_id"], error(event)["type"]) == (task.id, "WorkerCrashed")
    assert "SIGKILL" in error(event)["value"]
    assert sentry_sdk.get_traceparent().startswith(event["contexts"]["trace"]["trace_id"])


@pytest.mark.parametrize("where", ["module", pytest.param("hook", marks=pytest.mark.long)])
def test_a_kill_for_a_timeout_is_one_event_that_shows_where_the_handler_was(start, events, client, where):
    client.enqueue("stuck")
    assert start(where, "--until-idle").wait(60) == 0
    (event,) = events()
    assert (error(event)["type"], functions(event)[:2]) == ("TimeoutError", ["stuck", "hang"])


@pytest.mark.long
def test_no_failure_is_lost_when_the_child_that_is_told_of_it_crashes_too(start, events, client):
    ids = {client.enqueue("crash").id for _ in range(3)}
    assert start("hook", "--until-idle", "--concurrency", 1).wait(60) == 0
    assert {event["tags"]["dibs.task_id"] for event in events()} == ids
    assert len({event["event_id"] for event in events()}) == 3


@pytest.mark.long
def test_a_crash_with_no_children_is_reported_by_the_next_worker(start, events, client):
    task = client.enqueue("crash")
    assert start("hook", "--processes", 0, "--lease", 1).wait(60) == -signal.SIGKILL
    worker = start("hook")
    wait_until(lambda: client.get(task.id).finished_at, timeout=60)
    worker.send_signal(signal.SIGTERM)
    assert worker.wait(60) == 0
    assert [error(event)["type"] for event in events()] == ["LeaseExpired"]


@pytest.mark.long
def test_the_crash_of_a_bulk_call_is_one_event(start, events, client):
    ids = [client.enqueue("crash_all", {"item": item}).id for item in range(3)]
    assert start("module", "--until-idle").wait(60) == 0
    assert [event["contexts"]["dibs"]["task_ids"] for event in events()] == [ids]


@pytest.mark.long
def test_a_task_that_is_killed_for_a_cancel_is_no_event(start, events, client, fleet):  # noqa: F811
    task = client.enqueue("deaf")
    worker = start("module", "--grace", 0)
    child = fleet.wait("deaf")
    client.cancel(task.id)
    wait_until(lambda: not fleet.alive(child))
    worker.send_signal(signal.SIGTERM)
    assert worker.wait(60) == 0
    assert events() == []


@pytest.mark.long
def test_a_celery_task_has_one_event_though_the_sdk_watches_celery_too(fleet, events, client):  # noqa: F811
    client.enqueue("crash", queue="celery")
    client.enqueue("flaky", queue="celery")
    worker = fleet.start("--until-idle", "--processes", 1, target="tests.contrib.sentry.celery_app:app")
    assert worker.wait(60) == 0
    assert [error(event)["type"] for event in events()] == ["WorkerCrashed", "ValueError"]
    assert [event["tags"]["dibs.task"] for event in events()] == ["crash", "flaky"]
