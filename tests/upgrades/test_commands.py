"""`dibs migrate` and `dibs worker`, on a store that older workers still use."""

import contextlib
import json
import os
import pty
import subprocess
import sys
import urllib.error
import urllib.request

import pytest
from click.testing import CliRunner

from dibs.cli import main
from dibs.stores.migrations import REVISION
from tests.support.format_one import ROOT
from tests.support.waiting import free_port, wait_until

pytestmark = pytest.mark.stores("sqlite")


@pytest.fixture
def start(url, namespace, tmp_path):
    """Starts a command, whose standard error goes to the file `log` unless another is given."""
    with contextlib.ExitStack() as stack:
        log = stack.enter_context((tmp_path / "log").open("w"))

        def start(*arguments, stderr=log):
            command = [sys.executable, "-m", "dibs", *arguments, "--url", url, "--namespace", namespace]
            env = os.environ | {"EVENTS": str(tmp_path / "events"), "TERM": "xterm"}
            process = subprocess.Popen(command, cwd=ROOT, env=env, stdout=subprocess.PIPE, stderr=stderr)
            stack.enter_context(process)
            stack.callback(process.kill)
            return process

        yield start


def test_migrate_names_the_old_workers_once_and_goes_on_when_they_stop(old, new, start, tmp_path):
    old.start_worker("old-1")
    process = start("migrate", "--json")
    wait_until((tmp_path / "log").read_text)
    old.stop_workers()
    assert json.loads(process.communicate(timeout=60)[0]) == {"revision": REVISION}
    assert process.returncode == 0
    assert "'old-1'" in json.loads((tmp_path / "log").read_text())["warning"]
    assert new._session.store.migrate().finished


def test_migrate_draws_a_bar_on_a_terminal(old, start):
    old.enqueue("work", ["label"] * 1_100)
    ours, theirs = pty.openpty()
    process = start("migrate", stderr=theirs)
    os.close(theirs)
    drawn = b""
    with contextlib.suppress(OSError), open(ours, "rb", buffering=0) as terminal:
        while chunk := terminal.read(4096):
            drawn += chunk
    assert process.communicate(timeout=60)[0].decode() == f"The store is at revision {REVISION}.\n"
    assert b"100%" in drawn


def test_migrate_warns_when_it_has_to_create_the_file(url):
    first, second = (CliRunner().invoke(main, ["migrate", "--url", url]) for _ in range(2))
    assert first.stdout == second.stdout == f"The store is at revision {REVISION}.\n"
    assert ("there is no store at" in first.stderr, second.stderr) == (True, "")


def test_a_waiting_worker_says_for_whom_once_is_unhealthy_and_can_be_stopped(old, new, start, tmp_path):
    old.start_worker("old-1")
    port = free_port()
    process = start("worker", "tests.worker.handlers:app", "--metrics", f"127.0.0.1:{port}")
    wait_until(lambda: "'old-1'" in (tmp_path / "log").read_text(), timeout=60)
    with pytest.raises(urllib.error.HTTPError, match="503") as refusal:
        urllib.request.urlopen(f"http://127.0.0.1:{port}/healthz")
    with refusal.value as response:
        assert "'old-1'" in response.read().decode()
    process.terminate()
    assert process.wait(30) == 0
    assert (tmp_path / "log").read_text().count("'old-1'") == 1
    assert new._session.store.migrate().waiting_for == ["old-1"]
