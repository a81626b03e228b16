"""The app of test_workers.py. $SENTRY_INIT says where it sets Sentry up."""

import os
import signal
import threading
from pathlib import Path

import dibs
from tests.contrib.sentry import recording

app = dibs.App()


def set_up():
    # Without the default integrations, only dibs flushes at the exit.
    recording.init(f"{os.environ['EVENTS']}.sentry", until_flush=True, default_integrations=False)


if os.environ.get("SENTRY_INIT") == "module":
    set_up()
elif os.environ.get("SENTRY_INIT") == "hook":
    app.on_startup(set_up)


def hang():
    threading.Event().wait()


@app.task(max_attempts=2, backoff=0)
def fail():
    raise ValueError("no good")


@app.task(max_attempts=1)
def crash(stop_worker=False):
    if stop_worker:
        os.kill(os.getppid(), signal.SIGTERM)
    os.kill(os.getpid(), signal.SIGKILL)


@app.bulk_task(size=3, max_attempts=1)
def crash_all(items: list[int]) -> None:
    os.kill(os.getpid(), signal.SIGKILL)


@app.task(max_attempts=1, timeout=0.2)
def stuck():
    hang()


@app.task(max_attempts=1, isolate=True)
def deaf():
    with Path(os.environ["EVENTS"]).open("a") as events:
        events.write(f"deaf {os.getpid()}\n")
    hang()
