"""A Celery app, as a project would write it. Its tasks and hooks note what happens in the file $EVENTS."""

import json
import logging
import os
import signal
import time
import traceback
from pathlib import Path

from celery import Task, shared_task, signals
from celery.exceptions import Ignore, Reject, SoftTimeLimitExceeded
from celery.utils.log import get_task_logger
from kombu import Exchange, Queue

import dibs
from dibs.contrib.celery import Celery

app = Celery("shop", set_as_current=False)
app.conf.update(
    task_routes={"shop.where": {"queue": "mail"}},
    task_queues=[Queue("celery"), Queue("media", Exchange("media", "topic"), routing_key="media.#")],
    result_extended=True,
    worker_concurrency=2,
)


def task(**options):
    return lambda function: app.task(name=f"shop.{function.__name__}", shared=False, **options)(function)


def note(about, event):
    if path := os.environ.get("EVENTS"):
        with open(path, "a") as events:
            events.write(json.dumps([about, event]) + "\n")


def noted(about):
    lines = Path(os.environ["EVENTS"]).read_text().splitlines()
    return [event for subject, event in map(json.loads, lines) if subject == about]


def wait_for(about, event):
    while event not in noted(about):
        time.sleep(0.02)


def crash():
    os.kill(os.getpid(), signal.SIGKILL)


class Declined(Exception):
    pass


class Hooked(Task):
    def __call__(self, *args, **kwargs):
        note(self.request.id, "call")
        return super().__call__(*args, **kwargs)

    def before_start(self, task_id, args, kwargs):
        note(task_id, "before_start")

    def on_success(self, retval, task_id, args, kwargs):
        note(task_id, f"on_success {retval}")

    def on_retry(self, exc, task_id, args, kwargs, einfo):
        note(task_id, f"on_retry {exc!r}")

    def on_failure(self, exc, task_id, args, kwargs, einfo):
        note(self.request.id, f"on_failure {type(exc).__name__}")

    def after_return(self, status, retval, task_id, args, kwargs, einfo):
        note(task_id, f"after_return {status}")


def _connect(name, subject):
    def receiver(**details):
        note(f"signals {subject(details)}", name)

    getattr(signals, name).connect(receiver, weak=False)


if os.environ.get("SHOP_WORKER"):
    for _name in ("task_prerun", "task_postrun", "task_failure"):
        _connect(_name, lambda details: details["task_id"])
    for _name in ("task_received", "task_retry", "task_revoked"):
        _connect(_name, lambda details: details["request"].id)
    signals.after_setup_logger.connect(
        lambda logger, **_: logger.addHandler(logging.FileHandler(os.devnull)), weak=False
    )
    _connect("task_success", lambda details: details["sender"].request.id)
    for _name in (
        *("celeryd_init", "after_setup_logger", "worker_init", "worker_ready", "worker_shutting_down"),
        *("worker_shutdown", "worker_process_init", "worker_process_shutdown"),
    ):
        _connect(_name, lambda details: os.getpid())


@shared_task(name="shop.add")
def add(x, y):
    return x + y


@task()
def echo(value=None):
    return value


@task()
def record(value, about):
    note(about, value)
    return value


@task()
def errback(request, error, trace, about):
    note(about, f"errback {type(error).__name__}")


@task(bind=True)
def where(self):
    get_task_logger(__name__).warning("looking around")
    request = self.request
    return {
        "queue": request.delivery_info["routing_key"],
        "headers": request.headers,
        "id": request.id,
        "ancestors": [request.parent_id, request.root_id],
    }


@task(bind=True, base=Hooked)
def fragile(self, how="raise", times=1):
    """Fail in this way in its first runs."""
    note(self.request.id, "run")
    if noted(self.request.id).count("run") <= times:
        if how == "crash":
            crash()
        if how == "hang":
            time.sleep(600)
        if how == "exit":
            raise SystemExit(3)
        if how == "reject":
            raise Reject("not now", requeue=True)
        raise Declined("card", 402)
    return "ok"


@task(bind=True, base=Hooked, acks_late=True)
def late(self, how):
    return fragile.run.__func__(self, how)


@task(bind=True, base=Hooked, acks_late=True)
def late_and_retried(self):
    fragile.run.__func__(self, "crash")
    if not self.request.retries:
        raise self.retry(countdown=0)
    return "ok"


class Rescues(Task):
    def on_failure(self, exc, task_id, args, kwargs, einfo):
        note(task_id, "on_failure")
        if args[0] == "break the hook":
            raise RuntimeError("the hook itself is broken")
        self.retry(countdown=0)


@task(bind=True, base=Rescues)
def rescued(self, how):
    return fragile.run.__func__(self, how)


@task(bind=True, soft_time_limit=0.02)
def chatty(self):
    try:
        while True:
            self.update_state(state="PROGRESS", meta={})
    except SoftTimeLimitExceeded as error:
        return [frame.filename for frame in traceback.extract_tb(error.__traceback__)]


@task(bind=True, base=Hooked, max_attempts=2, backoff=0)
def persistent(self, times):
    return fragile.run.__func__(self, "raise", times)


class CrashesAfterwards(Task):
    def after_return(self, status, retval, task_id, args, kwargs, einfo):
        if "crashed" not in noted(task_id):
            note(task_id, "crashed")
            crash()


@task(base=CrashesAfterwards, acks_late=True)
def crashes_before_sending():
    return 1


@app.dibs.middleware
def crash_before_the_outcome(ctx):
    yield
    if ctx.name == "shop.crashes_after_sending" and not noted(ctx.id):
        note(ctx.id, "crashed")
        crash()


@task(bind=True, base=Hooked)
def crashes_after_sending(self):
    note(self.request.id, "run")
    return 1


@task(bind=True, base=Hooked, max_retries=2)
def stubborn(self, until, countdown=0, **changes):
    dibs.context().step("once", lambda: note(self.request.id, "step"))
    if self.request.retries < until:
        raise self.retry(exc=Declined(self.request.retries), countdown=countdown, **changes)
    return [self.request.retries, self.request.delivery_info["routing_key"]]


@task(bind=True)
def counts_down(self, left):
    if left:
        raise self.retry(args=[left - 1], countdown=0)
    return self.request.retries


@task(bind=True, autoretry_for=(Declined,), default_retry_delay=0)
def automatic(self):
    def charge():
        if not self.request.retries:
            raise Declined
        return "charged"

    return dibs.context().step("charge", charge)


@task(bind=True, soft_time_limit=0.05)
def sleeper(self):
    try:
        note(self.request.id, "sleeping")
        time.sleep(600)
    except SoftTimeLimitExceeded:
        return "cleaned up"
    finally:
        note(self.request.id, "unwound")


@task(bind=True, track_started=True)
def gated(self):
    wait_for(self.request.id, "go on")
    self.update_state(state="PROGRESS", meta={"done": 1})
    wait_for(self.request.id, "finish")
    return "finished"


@task(bind=True)
def own_ending(self):
    self.update_state(state="SUCCESS", meta="set by hand")
    raise Ignore


@task(bind=True)
def replaced(self, x):
    return self.replace(add.s(x, 1) | add.s(10))


@task(rate_limit="1/h")
def rare():
    return "ran"


@task()
def unstorable(size):
    return "x" * size if size else object()


@task(fair="{tenant}", tags=["order:{order.id}"])
def native(tenant, order, nap=False):
    ctx = dibs.context()
    if nap:
        ctx.sleep("nap", 0.01)
        if not noted(ctx.id):
            note(ctx.id, "snoozed")
            raise dibs.Snooze(0)
    return [ctx.fair, list(ctx.tags)]


@task(max_attempts=100, backoff=0)
def sturdy(value):
    time.sleep(0.01)
    return value


@task()
def waits_for_another():
    return add.delay(1, 1).get()
