import contextlib
import itertools
from datetime import UTC, datetime, timedelta
from zoneinfo import ZoneInfo

import pytest

import dibs
from dibs.testing import Harness
from tests.support.waiting import wait_until

pytestmark = pytest.mark.usually("sqlite")


@pytest.fixture
def tick(app):
    return app.task(name="tick")(lambda label="": label)


def ticks(client):
    return sorted(task.run_at for task in client.list(name="tick", limit=1_000))


def minutes(client):
    return [tick.hour * 60 + tick.minute for tick in ticks(client)]


def test_cron_nicknames_and_intervals_tick_on_time(queue, app, client, tick):
    app.schedule(tick, "@daily", tz="Asia/Tokyo", name="daily", payload={"label": "daily"})
    app.schedule(tick, every=timedelta(hours=8))
    queue.advance(timedelta(days=1))
    done = [(task.started_at.hour, task.result) for task in client.list()]
    assert done == [(0, ""), (16, ""), (15, "daily"), (8, "")]
    assert [(s.name, s.upcoming[0].hour) for s in client.schedules()] == [("daily", 15), ("tick", 8)]


def test_zero_and_seven_are_both_sunday(queue, app, client, tick):
    for day in "07":
        app.schedule(tick, f"0 9 * * {day}", name=day)
    queue.advance(timedelta(days=7))
    assert ticks(client) == [datetime(2030, 1, 6, 9, tzinfo=UTC)] * 2


@pytest.mark.parametrize(
    ("catch_up", "late", "fired"), [(1, 30, [1000]), (3, 30, [980, 990, 1000]), (0, 30, [1000]), (0, 90, [])]
)
def test_after_an_outage_only_the_last_ticks_run(queue, app, client, tick, catch_up, late, fired):
    app.schedule(tick, "*/10 * * * *", catch_up=catch_up)
    queue.run_until_idle()
    queue.jump(100 * 600 + late)
    queue.run_until_idle()
    assert (minutes(client), client.schedules()[0].skipped) == (fired, 100 - len(fired))


def test_a_tick_can_be_skipped_while_the_last_is_unfinished(queue, app, client):
    finished = []

    @app.task
    def slow():
        dibs.context().sleep("work", 150)
        finished.append(dibs.context().tick.minute)

    app.schedule(slow, every=60, skip_if_running=True)
    queue.advance(9 * 60 + 30)
    assert (finished, client.schedules()[0].skipped) == ([1, 4, 7], 6)


def test_a_handler_knows_which_tick_it_runs_for(queue, app):
    seen = []
    job = app.task(name="job")(lambda: seen.append(dibs.context().tick))
    app.schedule(job, "@daily", catch_up=2)
    queue.finish(job.enqueue())
    queue.jump(timedelta(days=3, hours=5))
    queue.run_until_idle()
    assert seen == [None, datetime(2030, 1, 3, tzinfo=UTC), datetime(2030, 1, 4, tzinfo=UTC)]


def test_a_failing_tick_does_not_stop_the_next(queue, app, client):
    app.schedule(app.task(name="tick", max_attempts=1)(lambda: 1 / 0), every=60, skip_if_running=True)
    queue.advance(180)
    assert client.count("dead_letter") == 3


@pytest.mark.parametrize(
    ("tz", "day", "cron", "local"),
    [
        ("Europe/Berlin", "2030-03-30", "30 2 * * *", ["02:30+0100", "03:00+0200", "02:30+0200"]),
        ("Europe/Berlin", "2030-10-26", "30 2 * * *", ["02:30+0200", "02:30+0200", "02:30+0100"]),
        ("America/New_York", "2030-03-10", "0 1-4 10 * *", ["01:00-0500", "03:00-0400", "04:00-0400"]),
        ("America/New_York", "2030-11-03", "0 1-3 3 * *", ["01:00-0400", "02:00-0500", "03:00-0500"]),
        ("Australia/Lord_Howe", "2030-10-05", "15 2 * * *", ["02:15+1030", "02:30+1100", "02:15+1100"]),
    ],
)
@pytest.mark.usually("sqlite")
def test_a_skipped_time_runs_next_and_a_repeated_one_once(url, tz, day, cron, local):
    with Harness(url=url, start=datetime.fromisoformat(day).replace(tzinfo=ZoneInfo(tz))) as queue:
        queue.app.schedule(queue.app.task(name="tick")(lambda: None), cron, tz=tz)
        for _ in range(3 * 24):  # Stop every so often, as a worker does, including inside the repeated hour.
            queue.advance(3_500)
        assert [f"{tick.astimezone(ZoneInfo(tz)):%H:%M%z}" for tick in ticks(queue.client)] == local


@pytest.fixture
def deploy(queue, url):
    """Start a real worker, of another version of the app, on the harness's store and clock."""

    @contextlib.contextmanager
    def deploy(label="", **schedule):
        with dibs.App(url, namespace=queue.client.namespace) as app:
            app._session.clock = queue.app._session.clock
            tick = app.task(name="tick")(lambda label: label)
            if schedule:
                app.schedule(tick, payload={"label": label}, **schedule)
            with dibs.Worker(app, queues=["nothing"], lease=3) as worker:
                yield worker
        queue.jump(0.001)  # This passes the expiry of its announcement.

    return deploy


@pytest.mark.shared
def test_a_changed_or_removed_schedule_stops_ticking_at_its_old_times(queue, client, deploy):
    with deploy(cron="1 * * * *"):
        pass
    queue.jump(300)
    with deploy(cron="2,10 * * * *"):
        assert [schedule.cron for schedule in client.schedules()] == ["2,10 * * * *"]
    queue.jump(600)
    with deploy("another payload", cron="2,10 * * * *"):
        assert minutes(client) == [10]
    queue.jump(7_200)
    with deploy():
        assert (minutes(client), client.schedules()) == ([10], [])


@pytest.mark.shared
def test_new_times_still_wait_for_the_last_tick(queue, client, deploy):
    for every in (60, 60, 30, 30):
        with deploy(every=every, skip_if_running=True):
            pass
        queue.jump(60)
    assert minutes(client) == [1]


@pytest.mark.shared
def test_in_a_rolling_deploy_the_newer_definition_fires_until_it_is_rolled_back(queue, client, deploy):
    def labels():
        return [task.payload["label"] for task in client.list()]

    with deploy("old", every=1):
        with deploy("new", every=1):
            queue.jump(1)
            wait_until(labels)
        queue.jump(1)
        wait_until(lambda: labels()[1:])
    assert labels() == ["old", "new"]


@pytest.mark.shared
def test_each_tick_fires_once_however_many_workers_run(url, client):
    with contextlib.ExitStack() as stack:
        for _ in range(4):
            app = stack.enter_context(dibs.App(url, namespace=client.namespace))
            app.schedule(app.task(name="tick")(lambda: None), every=0.05, catch_up=1_000)
            stack.enter_context(dibs.Worker(app))
        wait_until(lambda: app.client.count() >= 20, interval=0.1)
    gaps = {later - earlier for earlier, later in itertools.pairwise(ticks(client))}
    assert gaps == {timedelta(seconds=0.05)}


@pytest.mark.stores("memory")
@pytest.mark.parametrize(
    ("schedule", "message"),
    [
        ({}, "either cron or every"),
        ({"cron": "@daily", "every": 1}, "either cron or every"),
        ({"cron": "61 * * * *"}, "cron: '61"),
        ({"cron": "@daily", "tz": "Mars/Olympus"}, "tz:"),
        ({"every": 0}, "every:"),
        ({"every": 1, "catch_up": -1}, "catch_up:"),
        ({"every": 1, "payload": {"lable": 1}}, "'lable'"),
        ({"every": 1, "name": "taken"}, "already has a schedule"),
    ],
)
def test_a_bad_schedule_is_refused_where_it_is_declared(app, tick, schedule, message):
    app.schedule(tick, every=60, name="taken")
    with pytest.raises(dibs.InvalidTask, match=message):
        app.schedule(tick, **schedule)
