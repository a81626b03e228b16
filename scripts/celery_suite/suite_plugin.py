"""The pytest plugin of `run.py`. It records outcomes, and swaps in dibs's app class and worker."""

import contextlib
import json
import os
import subprocess
import sys

import celery.contrib.testing.app
import celery.contrib.testing.worker
import pytest

ON_DIBS = os.environ["SUITE_ON"] == "dibs"
_not_passed = {}


@contextlib.contextmanager
def dibs_worker(app, **_):
    """Stand in for Celery's test worker, which also has one child process."""
    app.finalize()
    command = [sys.executable, "-m", "dibs", "worker", "suite_app:app", "--processes", "1", "--grace", "1"]
    with open(f"{os.environ['SUITE_RESULTS']}.log", "w") as log:
        worker = subprocess.Popen(command, stdout=log, stderr=log)
    try:
        assert app.send_task("celery.ping").get(timeout=60) == "pong"
        yield worker
    finally:
        worker.terminate()
        worker.wait()


if ON_DIBS:
    from dibs.contrib.celery import Celery

    celery.contrib.testing.app.Celery = Celery
    celery.contrib.testing.worker.start_worker = dibs_worker


def pytest_collection_modifyitems(items):
    # Some tests would wait for ever if they failed. All get the limit that most set for themselves.
    for item in items:
        item.add_marker(pytest.mark.timeout(300), append=False)


def pytest_runtest_logreport(report):
    if report.outcome == "rerun":
        _not_passed.pop(report.nodeid, None)
    elif not report.passed:
        _not_passed.setdefault(report.nodeid, report.outcome)
    if report.when == "teardown":
        with open(os.environ["SUITE_RESULTS"], "a") as results:
            print(json.dumps([report.nodeid, _not_passed.pop(report.nodeid, "passed")]), file=results)
