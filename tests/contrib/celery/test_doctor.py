"""`dibs doctor --app`."""

import logging
import sys
import types

import celery
import pytest
from celery import bootsteps, signals
from celery.app import defaults
from celery.schedules import crontab
from kombu import Queue
from kombu.common import Broadcast

import dibs
from dibs.contrib.celery import Celery, doctor, honoured
from tests.cli.conftest import Terminal


@pytest.fixture
def app():
    made = Celery("doctor", broker="memory://", set_as_current=False)
    yield made
    made.close()


def nothing(): ...


def messages(app, topic):
    return [finding.message for finding in doctor.examine(app) if finding.topic == topic]


def run(monkeypatch, app, *arguments, status=0):
    monkeypatch.setitem(sys.modules, "examined", types.SimpleNamespace(app=app))
    return Terminal({}).json("doctor", "--app", "examined:app", *arguments, status=status)


def test_each_of_celerys_settings_is_either_honoured_or_reported():
    app = Celery(set_as_current=False)
    others = sorted(defaults.DEFAULTS.keys() - honoured.SETTINGS)
    app.conf.update(dict.fromkeys(others, "a secret"))
    found = [finding.message for finding in doctor._settings(app)]
    assert sorted(message.split()[0] for message in found) == others
    assert not any("a secret" in message for message in found)


def test_honoured_settings_and_defaults_are_not_reported(app):
    app.conf.update(task_time_limit=5, task_acks_late=True, worker_prefetch_multiplier=4, timezone="UTC")
    assert messages(app, "setting") == []


@pytest.mark.parametrize(
    ("settings", "namespace", "expected"),
    [
        (
            {"task_time_limt": 1, "redbeat_lock_key": "k", "crontab": crontab},
            None,
            "redbeat_lock_key task_time_limt",
        ),
        ({"CELERYD_PREFETCH_MULTIPLIER": 1, "CELERY_ACKS_LATE": True}, None, "worker_prefetch_multiplier"),
        ({"CELERY_TASK_COMPRESSION": "gzip", "CELERY_TASK_ACKS_LATE": True}, "CELERY", "task_compression"),
        ({"CELERY_ONCE": {}, "CELERY_TIME_LIMIT": 1}, "CELERY", "CELERY_ONCE CELERY_TIME_LIMIT"),
    ],
)
def test_settings_are_found_under_each_style_of_name(app, settings, namespace, expected):
    app.config_from_object(type("Config", (), settings), namespace=namespace)
    assert [message.split()[0] for message in messages(app, "setting")] == expected.split()


def test_task_attributes_signals_queues_and_extensions_are_reported(app):
    app.task(name="plain", shared=False, acks_late=True, rate_limit="1/s", mine=1)(nothing)
    app.task(name="odd", shared=False, compression="gzip", Request="x:Y")(nothing)
    app.conf.task_queues = [Queue("celery", queue_arguments={"x-message-ttl": 1}), Broadcast("all")]
    app.steps["worker"].add(type("Probe", (bootsteps.Step,), {"__module__": "shop"}))

    def alive(**_): ...

    signals.heartbeat_sent.connect(alive)
    signals.task_prerun.connect(alive)
    try:
        (signal,) = [message for message in messages(app, "signal") if "alive" in message]
    finally:
        signals.heartbeat_sent.disconnect(alive)
        signals.task_prerun.disconnect(alive)
    assert signal.startswith("heartbeat_sent is never sent")
    assert [one.partition(" is")[0] for one in messages(app, "task")] == [
        "Request of odd",
        "compression of odd",
    ]
    ttl, broadcast = messages(app, "queue")
    assert ttl.startswith("x-message-ttl") and "'all' broadcasts" in broadcast
    assert "bootstep shop.Probe never runs" in messages(app, "extension")[0]


def test_the_command_lists_all_that_would_stop_a_worker_and_exits_with_1(monkeypatch):
    app = Celery(broker="amqp://127.0.0.1:1//", set_as_current=False)
    app.conf.update(task_serializer="pickle", beat_schedule={"a": {"task": "a", "schedule": "daily"}})
    found = run(monkeypatch, app, status=1)
    assert [one["topic"] for one in found if one["level"] == "danger"] == ["pickle", "schedule", "store"]


def test_the_command_takes_celerys_own_app_before_its_import_is_changed(monkeypatch):
    app = celery.Celery(broker="memory://", backend="rpc://", set_as_current=False)
    found = [one["message"] for one in run(monkeypatch, app)]
    assert found[0].startswith("result_backend is not honoured") and "import Celery" in found[-1]


def test_the_command_checks_the_store_of_a_dibs_app(monkeypatch, tmp_path):
    (found,) = run(monkeypatch, dibs.App(f"sqlite:///{tmp_path}/mine.db"))
    assert "mine.db" in found["message"]


def test_a_worker_warns_of_the_findings_as_it_starts(app, caplog):
    app.conf.worker_prefetch_multiplier = 1
    with caplog.at_level(logging.WARNING):
        dibs.Worker(app.__dibs_app__()).run(until_idle=True)
    assert sum("worker_prefetch_multiplier is not honoured" in one for one in caplog.messages) == 1
