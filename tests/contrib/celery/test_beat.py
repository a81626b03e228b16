"""`beat_schedule` and `add_periodic_task`, fired by dibs's scheduler."""

import random
from datetime import UTC, datetime, timedelta
from decimal import Decimal
from zoneinfo import ZoneInfo

import pytest
from celery import schedules
from celery.beat import BeatLazyFunc
from celery.schedules import crontab

import dibs
from dibs.contrib.celery import Celery
from dibs.contrib.celery.beat.times import times
from dibs.core.cron import Times
from dibs.core.validation import instant, moment
from dibs.testing import Harness


@pytest.fixture
def celery(url, namespace):
    app = Celery("beat", broker=url, set_as_current=False)
    app.dibs.configure(url, namespace=namespace)
    app.calls = []

    @app.task(name="note", bind=True, shared=False)
    def note(self, *args, **kwargs):
        app.calls.append((args, kwargs, self.request))

    yield app
    app.close()


def ticks(schedule, zone, after, count):
    when = times(schedule, ZoneInfo(zone))
    return [
        moment(tick) for tick in Times(when["cron"], None, when["tz"]).upcoming(instant("", after), count)
    ]


def test_a_crontab_ticks_when_celery_itself_says_that_it_is_due():
    choices = {
        "minute": ["*", "*/7", 0, "10-20/5", [3, 4, 5, 59]],
        "hour": ["*", "*/5", 0, "22-3", "9,17"],
        "day_of_week": ["*", "mon-fri", "sat,sun", 0, "*/2", "fri-mon"],
        "day_of_month": ["*", "1-7", "*/2", 13, "2-30/3"],
        "month_of_year": ["*", "*/3", 2, "11-2"],
    }
    chance = random.Random(1)
    app = Celery(set_as_current=False)
    app.conf.timezone = zone = "Asia/Kolkata"
    for _ in range(150):
        fields = {name: chance.choice(values) for name, values in choices.items()}
        last = datetime(2026, 1, 1, 0, 0, 30, tzinfo=UTC) + timedelta(minutes=chance.randrange(500_000))
        for tick in ticks(crontab(**fields), zone, last, 3):
            local = last.astimezone(ZoneInfo(zone))
            theirs = crontab(**fields, app=app, nowfun=lambda now=local: now)
            assert tick == last + theirs.remaining_estimate(local), fields
            last = tick


def test_a_crontab_for_every_hour_also_ticks_in_the_hour_that_the_clocks_repeat():
    start = datetime(2026, 10, 24, 23, 50, tzinfo=UTC)
    found = ticks(crontab(minute="*/30"), "Europe/Berlin", start, 6)
    assert found == [start + timedelta(minutes=10 + 30 * n) for n in range(6)]


@pytest.mark.usually("sqlite")
def test_an_entry_is_sent_with_its_arguments_options_and_route(celery):
    celery.conf.update(timezone="Asia/Tokyo", task_routes={"note": {"queue": "reports"}})
    celery.conf.beat_schedule = {
        "nightly": {
            "task": "note",
            "schedule": crontab(hour=3, minute=30),
            "args": (1, Decimal("2.5")),
            "kwargs": {"full": True},
            "options": {"headers": {"who": "ops"}, "priority": 4},
        }
    }
    app = celery.__dibs_app__()
    with Harness(celery.__dibs_app__()) as harness:
        harness.advance(timedelta(days=2))
        (info,) = app.client.schedules()
        assert {task.queue for task in app.client.list()} == {"reports"}
    assert (info.name, info.cron, info.tz) == ("nightly", "30 3 * * *", "Asia/Tokyo")
    assert [call[:2] for call in celery.calls] == [((1, Decimal("2.5")), {"full": True})] * 2
    first, second = (call[2] for call in celery.calls)
    assert first.headers["who"] == "ops" and first.delivery_info["priority"] == 4 and first.id != second.id


@pytest.mark.usually("sqlite")
def test_add_periodic_task_takes_intervals_long_calls_and_lazy_arguments(celery):
    note, counter = celery.tasks["note"], iter(range(100))
    celery.add_periodic_task(3600.0, note.s("x" * 300))
    celery.add_periodic_task(timedelta(hours=2), note.s(BeatLazyFunc(next, counter)), name="lazy")
    celery.add_periodic_task(schedules.schedule(timedelta(hours=4)), note.s(), kwargs={"n": 1}, name="object")
    with Harness(celery.__dibs_app__()) as harness:
        harness.advance(timedelta(hours=4))
    calls = sorted((call[:2] for call in celery.calls), key=str)
    assert calls == [(("x" * 300,), {})] * 4 + [((), {"n": 1}), ((0,), {}), ((1,), {})]


@pytest.mark.stores("sqlite")
def test_expires_counts_from_the_tick_and_not_from_when_a_worker_was_free(celery):
    celery.conf.beat_schedule = {"e": {"task": "note", "schedule": 3600, "options": {"expires": 7200}}}
    app = celery.__dibs_app__()
    with Harness(app) as harness:
        harness.advance(3600)
    assert datetime.fromisoformat(celery.calls[0][2].expires).timestamp() % 3600 == 0


@pytest.mark.usually("sqlite")
def test_a_tick_that_fails_just_after_its_send_still_sends_the_task_once(celery):
    errors, runs = [ConnectionError()], []

    class Unlucky(celery.Task):
        def apply_async(self, *args, **kwargs):
            sent = super().apply_async(*args, **kwargs)
            if errors:
                raise errors.pop()
            return sent

    @celery.task(name="once", base=Unlucky, shared=False)
    def once():
        runs.append(1)

    celery.conf.beat_schedule = {"once": {"task": "once", "schedule": 10**9}}
    app = celery.__dibs_app__()
    with Harness(app) as harness:
        harness.advance(1)
        app.client.trigger_schedule("once")
        harness.advance(600)
    assert (errors, runs) == ([], [1])


class Weekdays(crontab):
    def is_due(self, last_run_at):
        return super().is_due(last_run_at)


@pytest.mark.parametrize(
    ("entry", "reason"),
    [
        ({"schedule": schedules.solar.__new__(schedules.solar)}, "no solar schedules"),
        ({"schedule": Weekdays()}, "is a Weekdays"),
        ({"schedule": "hourly"}, "is a str"),
        ({"schedule": crontab(nowfun=datetime.now)}, "cannot call nowfun"),
        ({"schedule": crontab(minute=[])}, "never comes round"),
        ({"schedule": 0}, "every"),
        ({"schedule": 60, "enabled": False}, "its key 'enabled'"),
        ({}, "give it a 'schedule'"),
    ],
)
def test_an_entry_that_cannot_be_honoured_is_refused_with_the_reason(entry, reason):
    app = Celery(broker="memory://", set_as_current=False)
    app.conf.beat_schedule = {"odd": {"task": "note", **entry}}
    with pytest.raises(dibs.ConfigError, match=f"beat_schedule 'odd': .*{reason}"):
        app.__dibs_app__()


def test_celerys_own_beat_is_refused():
    with pytest.raises(dibs.ConfigError, match="run no beat"):
        Celery(set_as_current=False).Beat()
