"""Hang-ups, prompts, debuggers and streams that nobody reads."""

import os
import pty
import signal
import subprocess
import sys

import pytest

from tests.support.waiting import wait_until
from tests.worker import apps

pytestmark = pytest.mark.stores("sqlite")

PRINTS = """
    @app.task(max_attempts=1)
    def work():
        note("work")
        wait_for("go")
        print("to stdout")
        print("to stderr", file=sys.stderr)
        return "done"
"""


@pytest.fixture
def terminal():
    """The keyboard's end of a terminal, and a prefix that makes a command its foreground job."""
    keyboard, device = pty.openpty()
    attach = (
        f"import fcntl, termios; tty = os.open({os.ttyname(device)!r}, os.O_RDWR)\n"
        "fcntl.ioctl(tty, termios.TIOCSCTTY, 0); signal.signal(signal.SIGHUP, signal.SIG_DFL)\n"
        "for n in range(3): os.dup2(tty, n)"
    )
    with open(keyboard, "r+b", buffering=0) as keys, open(device, "rb"):
        yield keys, apps.after(attach)


@pytest.mark.parametrize("flags", [[], ["--processes=0"], ["--reload"]])
@pytest.mark.usually("sqlite")
def test_closing_the_terminal_drains_and_leaves_no_process(client, fleet, terminal, flags):
    keys, prefix = terminal
    running = client.enqueue("work")
    worker = apps.start(fleet, PRINTS, "--concurrency=1", "--grace=600", "--lease=4", *flags, prefix=prefix)
    fleet.wait("work")
    others = apps.descendants_of(worker.pid)
    keys.close()
    for pid in (worker.pid, *others):
        os.kill(pid, signal.SIGHUP)
    # The task keeps its lease through two renewals, so the signals did not end the grace.
    for _ in range(2):
        expiry = client.get(running).lease_expires_at
        wait_until(lambda: client.get(running).lease_expires_at != expiry)  # noqa: B023
    fleet.flag("go")
    assert worker.wait(60) == 0
    assert client.result(running, 0) == "done"
    assert not any(map(fleet.alive, others))


def test_worker_run_drains_on_a_hangup_and_a_second_does_not_hurry_it(client, fleet):
    task = client.enqueue("work")
    source = """
        @app.task(max_attempts=1)
        def work():
            for _ in range(4):
                os.kill(os.getpid(), signal.SIGHUP)
                time.sleep(0.25)
            return dibs.context().cancelled

        signal.signal(signal.SIGHUP, signal.SIG_DFL)
        dibs.Worker(app).run()
    """
    apps.write(fleet.folder, source)
    environment = os.environ | {"DIBS_URL": fleet.url, "DIBS_NAMESPACE": fleet.namespace}
    subprocess.run([sys.executable, fleet.folder / "shop.py"], env=environment, check=True, timeout=60)
    assert client.result(task, 0) is False


@pytest.mark.parametrize("handler", ["signal.SIG_IGN", "lambda *_: None"])
def test_a_hangup_that_is_ignored_or_handled_stops_nothing(client, fleet, handler):
    source = f"signal.signal(signal.SIGHUP, {handler})\napp.task(name='pid')(lambda: os.getpid())"
    worker = apps.start(fleet, source, "--processes=0")
    for _ in range(3):
        assert client.result(client.enqueue("pid"), 60) == worker.pid
        worker.send_signal(signal.SIGHUP)


def test_a_prompt_on_the_terminal_fails_and_its_neighbour_goes_on(client, fleet, terminal):
    source = """
        @app.task
        def prompt():
            return subprocess.run(["sh", "-c", "read answer < /dev/tty"]).returncode
    """
    neighbour = client.enqueue("work")
    apps.start(fleet, [PRINTS, source], prefix=terminal[1])
    assert client.result(client.enqueue("prompt"), 60) != 0
    fleet.flag("go")
    assert client.result(neighbour, 60) == "done"


DEBUGS = """
    @app.task(max_attempts=1)
    def work():
        note("work")
        breakpoint()
        return "done"
"""


def test_a_breakpoint_in_a_child_says_how_to_get_a_debugger(client, fleet, monkeypatch):
    monkeypatch.delenv("PYTHONBREAKPOINT", raising=False)
    task = client.enqueue("work")
    apps.drain(fleet, DEBUGS)
    assert "--processes 0" in client.get(task).error.message


def test_a_breakpoint_without_children_reads_the_terminal_even_under_reload(client, fleet, terminal):
    task = client.enqueue("work")
    worker = apps.start(fleet, DEBUGS, "--processes=0", "--reload", "--until-idle", "-q", prefix=terminal[1])
    fleet.wait("work")
    terminal[0].write(b"continue\n")
    assert (worker.wait(60), client.result(task, 0)) == (0, "done")


@pytest.mark.parametrize(
    ("damage", "processes"),
    [("os.closerange(0, 3)", 1), ("r, w = os.pipe(); os.dup2(w, 1); os.dup2(w, 2)", 1), ("", 0)],
)
def test_closed_and_broken_streams_fail_no_task_and_end_no_worker(client, fleet, damage, processes):
    source = """
        @app.task(max_attempts=1)
        def close():
            sys.stdout.close(), sys.stderr.close()
    """
    tasks = [client.enqueue(name) for name in ("close", "work")]
    fleet.flag("go")
    apps.drain(
        fleet, [PRINTS, source], "--concurrency=1", "--processes", processes, prefix=apps.after(damage)
    )
    assert [client.result(task, 0) for task in tasks] == [None, "done"]
