"""What the web side of the project does. Each is run in a process of its own by `manage.py shell`."""

import asyncio
import contextlib
import os
import socket
import subprocess
import sys
from datetime import datetime, timedelta
from pathlib import Path

import pytest
from django.conf import settings
from django.core.exceptions import ImproperlyConfigured
from django.core.management import CommandError, call_command
from django.db import transaction
from django.test import Client, override_settings
from django.utils import timezone

import dibs
from dibs.contrib.django.interface import InvalidTask
from shop import tasks
from shop.interface import backends, exceptions, signals, task

queue = backends["default"].client
call_command("migrate", run_syncdb=True, verbosity=0)


def work(*flags):
    with subprocess.Popen([sys.executable, sys.argv[0], "dibs_worker", "--until-idle", *flags]) as worker:
        try:
            assert worker.wait(100) == 0
        finally:
            worker.kill()
    return worker.pid


def ended(result):
    result.refresh()
    return (
        result.return_value if result.status == "SUCCESSFUL" else [e.exception_class for e in result.errors]
    )


def from_request_to_result():
    web = Client(raise_request_exception=False)
    assert web.post("/buy/nothing").status_code == 500 and queue.count() == 0
    confirmed = tasks.confirm.get_result(web.post("/buy/tea").content.decode())
    assert (confirmed.status, confirmed.kwargs, confirmed.attempts) == ("READY", {"prefix": "ok"}, 0)
    assert (queue.get(confirmed.id).queue, queue.get(confirmed.id).priority) == ("mail", 5)
    counted, flaky = asyncio.run(tasks.count.aenqueue()), tasks.flaky.enqueue()
    assert asyncio.run(tasks.count.aget_result(counted.id)).id == counted.id
    declined, picky, unstorable = tasks.decline.enqueue(), tasks.picky.enqueue(), tasks.unstorable.enqueue()
    later = tasks.count.using(run_after=timezone.now() + timedelta(hours=1)).enqueue()
    moved = tasks.elsewhere.using(backend="default").enqueue()
    report = queue.enqueue("shop.reports.report")
    strangers = [
        queue.enqueue(name, {"args": args})
        for name, args in (("shop.trap.spring", []), ("shop.tasks.undeclared", []), ("os.mkdir", ["sprung"]))
    ]

    split = tasks.split.using(fair="{kwargs.tenant}", order="splits").enqueue(tenant=7)
    with pytest.raises(InvalidTask, match=r"write \{kwargs.tenant\}"):
        tasks.split.using(fair="{tenant}")

    supervisor = work()

    assert queue.get(split.id).order == "splits"
    assert [(child.fair, child.order) for child in queue.get_many(ended(split))] == [("7", None)] * 2
    assert ended(confirmed) == ["ok tea", supervisor]
    assert confirmed.enqueued_at <= confirmed.started_at <= confirmed.finished_at
    assert (ended(counted), ended(moved)) == (1, "moved")
    assert backends["default"].get_result(report.id).return_value == "reported"
    assert ended(flaky) == [2, flaky.id, "builtins.KeyError"] and flaky.attempts == 2
    assert (ended(declined), ended(picky)) == ([tasks.Declined] * 2, [tasks.Declined])
    assert ended(unstorable) == [dibs.Fatal]
    assert (ended(later), later.status) == ([], "READY")
    heard = [line.split() for line in Path("signals").read_text().splitlines()]
    for result, starts in ((flaky, 2), (declined, 2), (picky, 1), (unstorable, 1), (counted, 1)):
        assert [said for who, said in heard if who == result.id] == ["RUNNING"] * starts + [result.status]
    for stranger in strangers:
        assert (queue.get(stranger).status, queue.get(stranger).attempts) == ("queued", 0)
        with pytest.raises(exceptions.TaskResultDoesNotExist, match="does not declare"):
            backends["default"].get_result(stranger.id)
    assert not os.path.exists("sprung")


def connections_and_faults():
    tasks.count.enqueue(), tasks.leave_open.enqueue()
    first, second = tasks.leftovers.enqueue(), tasks.leftovers.enqueue()
    hung, crashed = tasks.hang.enqueue(), tasks.crash.enqueue()
    mail = tasks.count.using(queue_name="mail").enqueue()

    work("--concurrency", "1", "--queue", "default")

    assert ended(first) == ended(second) == [0, False, 0]
    assert ended(crashed) == [dibs.TaskFailed] and crashed.status == "FAILED"
    assert ended(hung) and hung.status == "FAILED"
    assert queue.get(mail.id).status == "queued"


def commits_and_refusals():
    heard = []
    signals.task_enqueued.connect(lambda task_result, **_: heard.append(task_result.id), weak=False)
    with transaction.atomic():
        items = ["a"]
        kept = tasks.confirm.enqueue(items, "ok")
        items.append("changed later")
        with contextlib.suppress(KeyError), transaction.atomic():
            tasks.count.enqueue()
            raise KeyError
        with contextlib.suppress(KeyError), transaction.atomic(using="other"):
            tasks.count.enqueue()
            raise KeyError
        with pytest.raises(dibs.InvalidTask, match="nan"):
            tasks.confirm.enqueue(float("nan"), "ok")
        assert (queue.count(), heard, kept.enqueued_at) == (0, [], None)
        eager = tasks.count.using(backend="eager").enqueue()
        assert backends["eager"].client.count() == 1
    assert [(t.id, t.payload["args"]) for t in queue.list()] == [(kept.id, [["a"], "ok"])]
    assert heard == [eager.id, kept.id] and kept.enqueued_at

    assert (
        tasks.count.using(key="k").enqueue().id == tasks.count.using(key="k").using(priority=1).enqueue().id
    )
    noon = tasks.count.using(run_after=datetime(2100, 1, 1, 12)).enqueue()
    assert queue.get(noon.id).run_at.hour == 3 and noon.enqueued_at.tzinfo is None
    queue.cancel(noon.id, "not needed")
    assert ended(noon) == [dibs.TaskFailed] and "not needed" in noon.errors[0].traceback

    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    probe = tasks.probe.using(backend="eager").enqueue(port)
    work("--backend", "eager", "--lease", "1m", "--metrics", str(port), "--name", "w1")
    assert ended(eager) == 0 and 'dibs_worker_running{worker="w1"}' in ended(probe)

    with pytest.raises(exceptions.TaskResultDoesNotExist):
        tasks.count.get_result("nope")
    with pytest.raises(exceptions.TaskException, match="max_attempts"):
        task(max_attempts=0)(tasks.undeclared)
    for flags, cause in (
        ("--backend inline", "DibsBackend"),
        ("--queue x", "QUEUES"),
        ("--lease 0", "lease"),
        ("--grace soon", "'--grace'.* not a duration"),
        ("--processes 0 --max-tasks 1", "need --processes 1"),
    ):
        with pytest.raises(CommandError, match=cause):
            call_command("dibs_worker", *flags.split())
    with pytest.raises(CommandError, match="--concurrency"):
        call_command("dibs_worker", concurrency=0)
    mistyped = {"default": {**settings.TASKS["default"], "OPTIONS": {"url": "memory://"}}}
    with (
        override_settings(TASKS=mistyped),
        pytest.raises(ImproperlyConfigured, match="'url' is not one of URL"),
    ):
        backends["default"]
