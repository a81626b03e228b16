"""Choosing the store, finding tasks, the worker's signals, Django, eager mode, and what is refused."""

import json
import subprocess
import sys
import textwrap

import celery
import pytest
from celery.exceptions import ImproperlyConfigured
from kombu import serialization
from kombu.common import Broadcast

import dibs
from dibs.app.introspection import load_app
from dibs.contrib.celery import Celery
from dibs.testing import Harness
from tests.contrib.celery.conftest import start_worker
from tests.support.waiting import wait_until


def make(broker="memory://", **settings):
    app = Celery("test", broker=broker, set_as_current=False)
    app.conf.update(settings)
    return app


def add(x, y):
    return x + y


def test_the_store_is_dibs_url_or_else_the_broker(monkeypatch, tmp_path):
    url = f"sqlite:///{tmp_path}/a.db"
    assert make(f"sqla+{url}").dibs.client.url == url
    late = make(None)
    early = late.dibs
    late.conf.broker_url = url
    assert late.dibs is early and early.client.url == url
    with pytest.raises(dibs.ConfigError, match="DIBS_URL"):
        make("amqp://broker.invalid").send_task("add")
    monkeypatch.setenv("DIBS_URL", url)
    assert make("amqp://broker.invalid").dibs.client.url == url


@pytest.mark.parametrize(
    ("broker", "priority"), [("redis://broker.invalid", -3), ("amqp://broker.invalid", 3)]
)
def test_priorities_keep_the_direction_that_the_broker_gave_them(monkeypatch, broker, priority):
    monkeypatch.setenv("DIBS_URL", "memory://")
    with make(broker) as app:
        app.send_task("add", priority=3)
        assert [task.priority for task in app.dibs.client.list()] == [priority]


def test_eager_mode_needs_no_store():
    app = make("amqp://broker.invalid", task_always_eager=True)
    task = app.task(add, shared=False)
    assert (task.s(1, 2) | task.s(3)).delay().get() == 6
    assert celery.chord([task.s([1], [2])], task.s([[4]]), app=app)().get() == [[1, 2], [4]]

    @app.task(shared=False)
    def durable():
        return dibs.context().step("sum", lambda: task.delay(1, 1).get(disable_sync_subtasks=False))

    assert durable.delay().get() == 2


def test_retry_on_has_dibs_retry_those_errors_alone():
    app, runs = make(), []

    @app.task(retry_on=KeyError, shared=False)
    def lookup(error):
        runs.append(error)
        raise {"key": KeyError, "value": ValueError}[error]

    with Harness(app.load_tasks()) as harness:
        results = [lookup.delay("key"), lookup.delay("value")]
        harness.advance(60)
        assert [result.state for result in results] == ["FAILURE"] * 2
    assert sorted(runs) == ["key", "key", "key", "value"]


def test_the_harness_runs_celery_tasks_on_its_own_clock():
    app = make(result_expires=60)

    @app.task(bind=True, shared=False)
    def patient(self):
        if not self.request.retries:
            raise self.retry(countdown=3_600)
        return "done"

    with Harness(app.load_tasks()) as harness:
        result = patient.delay()
        harness.finish(app.dibs.handlers[patient.name].ref(result.id.replace("-", "")))
        assert result.result == "done"
        harness.advance(61)
        assert app.dibs.client.count() == 0


@pytest.mark.parametrize("setting", ["task_serializer", "result_serializer"])
def test_a_worker_refuses_pickle_with_the_way_out(setting):
    with pytest.raises(ImproperlyConfigured, match=f"{setting}: .*register_type"):
        dibs.Worker(make(**{setting: "pickle"}).load_tasks()).run(until_idle=True)


def test_pickle_is_neither_sent_nor_read_but_other_serializers_are():
    app = make(accept_content=["pickle", "application/x-reversed"])
    task = app.task(add, shared=False)
    with pytest.raises(ImproperlyConfigured, match="pickle"):
        task.apply_async([1, 2], serializer="pickle")
    codec = (lambda value: json.dumps(value).encode()[::-1], lambda data: json.loads(data[::-1]))
    serialization.register("reversed", *codec, "application/x-reversed", "binary")
    with Harness(app.load_tasks()) as harness:
        result = task.apply_async([1, 2], serializer="reversed")
        # This is a pickle of the list [1, 2].
        pickled = "application/x-python-serialize;binary;base64;gAJdcQAoSwFLAmUu"
        forged = app.dibs.client.enqueue(task.name, {"args": pickled})
        harness.run_until_idle()
        assert result.result == 3
        assert app.dibs.client.get(forged).error.type == "ContentDisallowed"


def test_what_dibs_cannot_do_is_refused():
    app = make(task_queues=[Broadcast("all")])
    with pytest.raises(dibs.Unsupported, match="broadcasts"):
        app.send_task("add", queue="all")
    with pytest.raises(dibs.Unsupported, match="events"):
        app.task(add, shared=False).send_event("task-progress")
    with pytest.raises(dibs.ConfigError, match="dibs worker"):
        app.Worker()


def test_an_apps_own_attribute_is_not_taken_for_an_option():
    class Paged(celery.Task):
        limit = 10

    app = make()
    app.task(add, name="based", base=Paged, limit=100, shared=False)
    app.task(add, name="opted out", limit=100, dibs={}, shared=False)
    app.load_tasks()
    app.task(add, name="unclear", limit=100, shared=False)
    with pytest.raises(dibs.InvalidTask, match=r"(?s)'unclear'.*dibs=\{\}"):
        app.load_tasks()


def test_celerys_own_app_is_told_which_import_to_change(tmp_path, monkeypatch):
    (tmp_path / "unchanged.py").write_text("import celery\napp = celery.Celery(set_as_current=False)")
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "path", [*sys.path])
    with pytest.raises(dibs.ConfigError, match=r"from dibs\.contrib\.celery import Celery"):
        load_app("unchanged:app")


def test_worker_signals_are_sent_in_the_processes_that_need_them(tmp_path):
    events, url = tmp_path / "events", f"sqlite:///{tmp_path}/queue.db"
    events.touch()
    environment = {"DIBS_URL": url, "EVENTS": str(events), "SHOP_WORKER": "1"}
    worker = start_worker("tests.contrib.celery.shop:app", tmp_path, environment, "--processes", "1")
    try:
        with dibs.Client(url) as client:
            (info,) = wait_until(lambda: [one for one in client.workers() if not one.starting], 60)
        wait_until(lambda: "worker_ready" in events.read_text())
    finally:
        worker.terminate()
    assert (worker.wait(60), info.processes, info.concurrency) == (0, 1, 1)
    assert "shop.add" in (tmp_path / "log").read_text()  # The app's own log handler has not replaced this.
    by_process = {}
    for subject, name in map(json.loads, events.read_text().splitlines()):
        by_process.setdefault(subject, []).append(name)
    set_up = ["celeryd_init", "after_setup_logger", "worker_init"]
    assert list(by_process.values()) == [
        [*set_up, "worker_ready", "worker_shutting_down", "worker_shutdown"],
        [*set_up, "worker_process_init", "worker_process_shutdown"],
    ]


DJANGO_PROJECT = {
    "proj/__init__.py": "from proj.celery import app",
    "proj/celery.py": """
        import os
        from dibs.contrib.celery import Celery

        os.environ.setdefault("DJANGO_SETTINGS_MODULE", "proj.settings")
        app = Celery("proj")
        app.config_from_object("django.conf:settings", namespace="CELERY")
        app.autodiscover_tasks()
    """,
    "proj/settings.py": """
        INSTALLED_APPS = ["billing"]
        DATABASES = {"default": {"ENGINE": "django.db.backends.sqlite3", "NAME": "site.db"}}
        CELERY_BROKER_URL = "sqlite:///queue.db"
        CELERY_TASK_ROUTES = {"billing.*": {"queue": "billing"}}
    """,
    "billing/__init__.py": "",
    "billing/tasks.py": """
        from celery import shared_task
        from django.db import connection

        @shared_task
        def query():
            was_closed = connection.connection is None
            connection.cursor().execute("SELECT 1")
            return was_closed
    """,
    "main.py": """
        import subprocess, sys
        import django, proj
        from django.db import transaction

        django.setup()
        from billing.tasks import query

        results = [query.delay(), query.delay()]
        with transaction.atomic():
            query.delay_on_commit()
            assert proj.app.dibs.client.count() == 2
        flags = ["--until-idle", "--processes", "1", "--queue", "billing"]
        subprocess.run([sys.executable, "-m", "dibs", "worker", "proj.celery:app", *flags], check=True)
        print([result.result for result in results], proj.app.dibs.client.count("completed"))
    """,
}


def test_a_django_project_is_set_up_and_its_connections_are_closed_between_tasks(tmp_path, monkeypatch):
    monkeypatch.delenv("DJANGO_SETTINGS_MODULE", raising=False)
    for name, text in DJANGO_PROJECT.items():
        (tmp_path / name).parent.mkdir(exist_ok=True)
        (tmp_path / name).write_text(textwrap.dedent(text))
    done = subprocess.run([sys.executable, "main.py"], cwd=tmp_path, capture_output=True, text=True)
    assert done.stdout == "[True, True] 3\n", done.stderr
