"""Stopped and short-lived children are dealt with, and no task or shortage ends the supervisor."""

import itertools
import os
import resource
import signal
import sys
import urllib.error
import urllib.request

import pytest

from tests.support.waiting import free_port, wait_until
from tests.worker import apps

pytestmark = pytest.mark.stores("sqlite")


def health(port):
    try:
        with urllib.request.urlopen(f"http://127.0.0.1:{port}/healthz") as reply:
            return reply.read().decode()
    except urllib.error.HTTPError as error:
        with error:
            return error.read().decode()


def test_a_stopped_child_is_unhealthy_until_it_is_resumed(client, fleet):
    task, port = client.enqueue("stubborn", max_attempts=1), free_port()
    fleet.start("--metrics", port)
    child = fleet.wait("stubborn")
    wait_until(lambda: os.kill(child, signal.SIGSTOP) or health(port) == "a child process is stopped\n")
    fleet.flag("go")
    assert client.result(task, 30) == child
    assert health(port) == "ok\n"
    assert f"child {child} was stopped" in fleet.log


def test_a_child_that_keeps_dying_after_its_start_is_restarted_less_and_less_often(fleet):
    source = """
        app.task(name="work")(lambda: 1)

        @app.on_startup
        def doom():
            def die():
                while not any(thread.name == "dibs-report" for thread in threading.enumerate()):
                    time.sleep(0.01)
                time.sleep(0.1)
                note("died", time.monotonic_ns())
                os._exit(3)

            threading.Thread(target=die).start()
    """
    apps.start(fleet, source)
    fleet.wait("died", 5)
    *_, last = (later - earlier for earlier, later in itertools.pairwise(fleet.pids("died")))
    assert last > 1.6e9


@pytest.mark.skipif(sys.platform != "linux", reason="needs prlimit")
def test_running_out_of_descriptors_only_delays_tasks(client, fleet):
    worker = fleet.start()
    client.result(client.enqueue("quick"), 60)
    limits = resource.prlimit(worker.pid, resource.RLIMIT_NOFILE)
    resource.prlimit(worker.pid, resource.RLIMIT_NOFILE, (3, limits[1]))
    for pid in apps.children_of(worker.pid):
        os.kill(pid, signal.SIGKILL)
    task = client.enqueue("alone", max_attempts=1)
    wait_until(lambda: "until the watchdog process can be started" in fleet.log)
    resource.prlimit(worker.pid, resource.RLIMIT_NOFILE, limits)
    assert client.result(task, 60) == fleet.wait("alone")


@pytest.mark.parametrize("garbage", [b"some text for a file", bytes(7) + b"\x01\xc1"])
def test_a_task_that_writes_to_its_childs_channel_costs_only_that_child(client, fleet, garbage):
    source = f"""
        @app.task(max_attempts=1)
        def scribble():
            os.write(int(sys.orig_argv[3]), {garbage!r})
            time.sleep(600)

        app.task(name="other")(lambda: 1)
    """
    guilty, other = client.enqueue("scribble"), client.enqueue("other")
    apps.drain(fleet, source, "--concurrency=1")
    assert (client.get(guilty).error.type, client.result(other, 0)) == ("WorkerCrashed", 1)


def test_a_fork_of_a_worker_without_children_can_be_terminated(client, fleet):
    source = """
        import multiprocessing

        @app.task
        def work():
            forking = multiprocessing.get_context("fork")
            begun = forking.Event()
            process = forking.Process(target=lambda: (begun.set(), time.sleep(20)))
            process.start(), begun.wait(), process.terminate(), process.join()
            return process.exitcode
    """
    task = client.enqueue("work")
    apps.drain(fleet, source, "--processes=0")
    assert client.result(task, 0) == -signal.SIGTERM


def test_a_starting_worker_is_reported_as_starting(client, fleet):
    fleet.flag("slow_startup")
    task = client.enqueue("quick")
    worker = fleet.start()
    assert wait_until(client.workers, 60)[0].starting
    assert "still starting" in client.explain(task).message
    assert any("1 still starting" in finding.message for finding in client.doctor())
    fleet.flag("go")
    client.result(task, 60)
    assert [(info.pid, info.starting) for info in client.workers()] == [(worker.pid, False)]


def test_a_worker_that_fails_to_start_is_not_listed(client, fleet):
    fleet.flag("broken")
    assert fleet.start().wait(60) == 1
    assert client.workers() == []
