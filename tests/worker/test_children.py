"""What a supervisor does with its children: sharing out, isolating, killing and replacing."""

import pytest

from tests.support.waiting import wait_until

pytestmark = pytest.mark.stores("sqlite")


def test_a_timeout_kills_the_handler_and_its_subprocess_and_refills_the_slot(client, fleet):
    stuck = [client.enqueue(name, timeout=0.5) for name in ("shell_out", "ashell_out")]
    after = client.enqueue("quick")
    fleet.start("--concurrency", 1)
    client.result(after, 60)
    assert [task.error.type for task in client.get_many(stuck)] == ["TimeoutError"] * 2
    wait_until(lambda: [fleet.alive(pid) for pid in fleet.pids("subprocess")] == [False, False])


def test_a_timeout_kills_a_handler_that_holds_the_gil(client, fleet):
    task = client.enqueue("hog", {"seconds": 600}, timeout=0.2, max_attempts=1)
    assert fleet.start("--until-idle").wait(60) == 0
    assert client.get(task).error.type == "TimeoutError"


def test_a_return_that_held_the_gil_past_the_timeout_does_not_count(client, fleet):
    task = client.enqueue("hog", {"seconds": 1}, timeout=0.7, max_attempts=1)
    fleet.start("--until-idle").wait(60)
    assert client.get(task).error.type == "TimeoutError"


def test_a_stuck_tasks_neighbours_finish_before_it_is_killed(client, fleet):
    neighbour, stuck = client.enqueue("stubborn"), client.enqueue("shell_out", timeout=0.1)
    fleet.start("--concurrency", 2)
    old = fleet.wait("stubborn")
    assert client.result(client.enqueue("quick"), 60) != old
    assert client.get(stuck).status == "running"
    fleet.flag("go")
    assert client.result(neighbour, 60) == old
    wait_until(lambda: client.get(stuck).status.final)
    assert (client.get(stuck).error.type, fleet.alive(old)) == ("TimeoutError", False)


def test_an_isolated_task_has_a_process_to_itself_and_is_killed_on_time(client, fleet):
    neighbour = client.enqueue("stubborn")
    tasks = [client.enqueue("alone") for _ in range(2)]
    endless = client.enqueue("alone", {"forever": True}, timeout=0.1, max_attempts=1)
    fleet.start()
    assert len({fleet.wait("stubborn"), *(client.result(task, 60) for task in tasks)}) == 3
    wait_until(lambda: client.get(endless).status.final and not any(map(fleet.alive, fleet.pids("alone"))))
    assert (client.get(endless).error.type, client.get(neighbour).status) == ("TimeoutError", "running")


def test_a_cancelled_task_that_will_not_stop_is_killed_after_the_grace(client, fleet):
    task = client.enqueue("stubborn")
    fleet.start("--grace", 0, "--concurrency", 1)
    child = fleet.wait("stubborn")
    client.cancel(task)
    assert client.result(client.enqueue("quick"), 60) != child
    wait_until(lambda: not fleet.alive(child))


def test_tasks_are_spread_over_the_children(client, fleet):
    for _ in range(4):
        client.enqueue("stubborn")
    worker = fleet.start("--processes", 2)
    fleet.wait("stubborn", 4)
    assert sorted(fleet.pids("stubborn")) == sorted(2 * fleet.pids("startup"))
    assert worker.pid not in fleet.pids("stubborn")


@pytest.mark.parametrize("bound", [("--max-tasks", 3), ("--max-memory", 150)])
def test_children_are_replaced_between_tasks(client, fleet, bound):
    tasks = [client.enqueue("leak", {"megabytes": 50}, max_attempts=1) for _ in range(7)]
    assert fleet.start("--concurrency", 1, "--until-idle", *bound).wait(60) == 0
    pids = [client.result(task, 0) for task in tasks]
    assert max(map(pids.count, pids)) in (2, 3)
    assert set(pids) <= set(fleet.pids("shutdown"))


def test_a_handlers_subprocess_can_be_terminated(client, fleet):
    fleet.start()
    assert client.result(client.enqueue("terminate_subprocess"), 60) == -15


def test_a_handlers_fork_ends_when_it_leaves_the_handler(client, fleet):
    tasks = [client.enqueue("fork", {"code": code}) for code in (None, 0, 7)]
    fleet.start("--concurrency", 1)
    assert [client.result(task, 30) for task in tasks] == [0, 0, 7]
