"""`dibs worker` when it, or a child, dies or freezes."""

import os
import signal

import pytest

from tests.support.waiting import wait_until

pytestmark = pytest.mark.shared


def test_a_killed_worker_takes_its_children_along_and_its_task_comes_back(client, fleet):
    task = client.enqueue("stubborn")
    first = fleet.start("--lease", 2, "--name", "same")
    child = fleet.wait("stubborn")
    first.kill()
    wait_until(lambda: not fleet.alive(child))
    fleet.flag("go")
    fleet.start("--name", "same")
    assert client.result(task, 60) != child
    assert [attempt.outcome for attempt in client.inspect(task).attempts] == ["lost", "completed"]


@pytest.mark.stores("sqlite")
@pytest.mark.parametrize("blow", [signal.SIGKILL, signal.SIGSTOP])
def test_a_child_that_holds_the_gil_does_not_outlive_its_supervisors_leases(client, fleet, blow):
    client.enqueue("shell_out")
    worker = fleet.start("--lease", 2)
    grandchild = fleet.wait("subprocess")
    client.enqueue("hog", {"seconds": 600})
    child = fleet.wait("hog")
    worker.send_signal(blow)
    wait_until(lambda: not fleet.alive(child) and not fleet.alive(grandchild))


def test_a_frozen_worker_stops_its_code_and_resumes_when_it_wakes(client, fleet):
    task = client.enqueue("stubborn")
    worker = fleet.start("--lease", 2)
    child = fleet.wait("stubborn")
    worker.send_signal(signal.SIGSTOP)
    wait_until(lambda: not fleet.alive(child))
    worker.send_signal(signal.SIGCONT)
    fleet.flag("go")
    assert client.result(task, 60) != child
    assert client.result(client.enqueue("echo", {"text": "again"}), 60) == "again"
    assert "crashed" not in [attempt.outcome for attempt in client.inspect(task).attempts]


@pytest.mark.stores("redis", "postgres")  # frozen at random, it could hold SQLite's write lock
def test_a_worker_that_wakes_after_its_replacement_changes_nothing(client, fleet):
    task = client.enqueue("stubborn")
    worker = fleet.start("--lease", 1, "--processes", 0)
    fleet.wait("stubborn")
    worker.send_signal(signal.SIGSTOP)
    claim = wait_until(lambda: client.claim("replacement"))
    client.complete(task, claim.token, "replacement")
    fleet.flag("go")
    worker.send_signal(signal.SIGCONT)
    wait_until(lambda: "was refused" in fleet.log)
    assert client.result(task) == "replacement"


@pytest.mark.parametrize("name", ["hog", "block_loop"])
@pytest.mark.stores("sqlite")
def test_a_handler_that_blocks_for_five_leases_runs_once(client, fleet, name):
    fleet.start("--lease", 1)
    fleet.start("--lease", 1)
    fleet.wait("startup", 2)
    task = client.enqueue(name, {"seconds": 5})
    client.result(task, 60)
    assert (len(fleet.pids(name)), client.get(task).attempts) == (1, 1)


@pytest.mark.usually("sqlite")
def test_only_the_task_that_kills_its_process_keeps_dying(client, fleet):
    guilty = client.enqueue("suicide")
    neighbours = [client.enqueue("stubborn") for _ in range(2)]
    fleet.start("--lease", 3600)
    fleet.wait("stubborn", 2)
    fleet.flag("die")
    wait_until(lambda: client.get(guilty).status.final, timeout=60)
    fleet.flag("go")
    assert len({client.result(task, 60) for task in neighbours}) == 2
    assert [client.get(task).attempts for task in (guilty, *neighbours)] == [3, 2, 2]
    assert str(client.get(guilty).error) == "WorkerCrashed: the process that ran it was killed by SIGSEGV"


def test_no_crash_starts_a_task_with_one_attempt_again(client, fleet):
    task = client.enqueue("stubborn", max_attempts=1)
    fleet.start()
    os.kill(fleet.wait("stubborn"), signal.SIGKILL)
    client.result(client.enqueue("quick", after=task, on_upstream_failure="run"), 60)
    assert (client.get(task).status, len(fleet.pids("stubborn"))) == ("dead_letter", 1)


@pytest.mark.stores("sqlite")
def test_a_claim_that_never_reached_a_handler_uses_no_attempt(client, fleet):
    fleet.start()
    child = fleet.wait("startup")
    client.result(client.enqueue("quick"), 60)
    os.kill(child, signal.SIGSTOP)
    task = client.enqueue("echo", {"text": "x" * 900_000}, max_attempts=1)
    wait_until(lambda: client.get(task).status == "running")
    os.kill(child, signal.SIGKILL)
    assert len(client.result(task, 60)) == 900_000


@pytest.mark.stores("sqlite")
def test_a_child_that_cannot_start_ends_a_new_worker_but_not_a_running_one(client, fleet):
    worker = fleet.start()
    child = client.result(client.enqueue("quick"), 60)
    fleet.flag("broken")
    assert fleet.start().wait(60) == 1
    assert "RuntimeError: no database" in fleet.log
    os.kill(child, signal.SIGKILL)
    fleet.wait("broken", 3)
    task = client.enqueue("quick", max_attempts=1)
    os.remove(f"{fleet.events}broken")
    assert client.result(task, 60) != child
    assert worker.poll() is None
