"""macOS and Windows, imitated by removing from a subprocess the names that they lack."""

import os
import subprocess
import sys

import pytest

from tests.worker import apps
from tests.worker.conftest import ROOT

WINDOWS = """
import asyncio, os, select, selectors, signal, socket, subprocess, sys

for module, names in {
    os: "fork register_at_fork killpg waitid setsid getpgid getuid geteuid fchmod WNOHANG WUNTRACED",
    select: "poll POLLIN POLLOUT",
    selectors: "PollSelector",
    signal: "SIGHUP SIGKILL SIGALRM SIGSTOP SIGCONT SIGQUIT SIGUSR1 pthread_sigmask setitimer alarm",
}.items():
    for name in names.split():
        vars(module).pop(name, None)
sys.modules.update(resource=None, fcntl=None)

import dibs
from click.testing import CliRunner
from dibs.cli import COMMANDS, main

def run(*arguments, status=0):
    result = CliRunner().invoke(main, arguments, catch_exceptions=False)
    assert result.exit_code == status, (arguments, result.output)
    return result.output

task = dibs.Client().enqueue("work")
asyncio.run(dibs.AsyncClient().enqueue("work"))
run("--help")
for command in COMMANDS:
    run(command, "--help")
assert task.id in run("list", "--json")
for command in ("enqueue work", f"show {task.id}", "stats", "workers", f"cancel {task.id}", "claim"):
    run(*command.split())
for command in ("worker shop:app", "demo"):
    assert "WSL" in run(*command.split(), status=1)

import threading, urllib.request
from tests.support.waiting import free_port, wait_until

def probe():
    def answers():
        try:
            return urllib.request.urlopen(f"http://127.0.0.1:{port}/healthz").status == 200
        except OSError:
            return False

    try:
        print("served" * wait_until(answers), file=sys.__stdout__, flush=True)
    finally:
        os._exit(0)

run("export", sys.argv[1])
port = free_port()
threading.Thread(target=probe).start()
run("serve", "--port", str(port))
"""


@pytest.mark.shared
def test_everything_but_workers_runs_without_the_names_that_windows_lacks(client, url, namespace, tmp_path):
    environment = os.environ | {"DIBS_URL": url, "DIBS_NAMESPACE": namespace}
    command = [sys.executable, "-c", WINDOWS, tmp_path / "export"]
    ended = subprocess.run(command, env=environment, capture_output=True, text=True, timeout=90, cwd=ROOT)
    assert ended.stdout == "served\n", ended.stderr
    assert client.count() == 3


@pytest.mark.stores("sqlite")
def test_without_waitid_a_timed_out_tasks_subprocess_is_dead_before_the_retry(client, fleet):
    source = """
        vars(os).pop("waitid", None)

        @app.task(timeout=1, backoff=0)
        async def work():
            if os.path.exists("pid"):
                ps = subprocess.run(["ps", "-o", "stat=", "-p", open("pid").read()], capture_output=True)
                return ps.stdout.decode().strip()[:1]
            with open("pid", "w") as file:
                file.write(str(subprocess.Popen(["sleep", "60"]).pid))
            await asyncio.Event().wait()
    """
    task = client.enqueue("work")
    apps.drain(fleet, source)
    assert client.result(task, 0) in ("", "Z")
