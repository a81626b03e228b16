"""Stopping, restarting and reloading `dibs worker`, and what it logs."""

import json
import os
import signal

import pytest

from tests.support.waiting import wait_until

pytestmark = pytest.mark.shared


@pytest.mark.stores("sqlite")
@pytest.mark.parametrize("number", [signal.SIGTERM, signal.SIGINT])
def test_a_signal_to_every_process_lets_running_tasks_finish(client, fleet, number):
    running, next_in_line = client.enqueue("stubborn"), client.enqueue("quick")
    worker = fleet.start("--concurrency", 1, "--lease", 2)
    child = fleet.wait("stubborn")
    os.killpg(worker.pid, number)
    os.killpg(child, number)
    wait_until(lambda: "stopping once" in fleet.log)
    expiry = client.get(running).lease_expires_at
    wait_until(lambda: client.get(running).lease_expires_at > expiry)
    fleet.flag("go")
    assert worker.wait(60) == 0
    assert (client.result(running, 0), client.get(next_in_line).status) == (child, "queued")
    assert fleet.pids("shutdown") == [child]


@pytest.mark.usually("redis")
def test_deploys_use_no_attempts(client, fleet):
    task = client.enqueue("stubborn", max_attempts=2)
    for deploy in (1, 2, 3):
        worker = fleet.start("--grace", 0, "--lease", 3600)
        child = fleet.wait("stubborn", deploy)
        worker.terminate()
        assert worker.wait(60) == 0
        assert (client.get(task).status, client.get(task).attempts, fleet.alive(child)) == (
            "queued",
            0,
            False,
        )


@pytest.mark.stores("sqlite")
def test_a_second_signal_ends_the_grace(client, fleet):
    tasks = [client.enqueue("stubborn"), client.enqueue("polite"), client.enqueue("stubborn", max_attempts=1)]
    worker = fleet.start("--grace", 3600)
    fleet.wait("stubborn", 2), fleet.wait("polite")
    worker.terminate()
    wait_until(lambda: "stopping once" in fleet.log)
    worker.terminate()
    assert worker.wait(60) == 0
    assert [task.status for task in client.get_many(tasks)] == ["queued", "queued", "dead_letter"]


@pytest.mark.stores("sqlite")
def test_a_new_name_waits_uncharged_for_a_worker_that_has_it(client, fleet, tmp_path):
    (tmp_path / "new.py").write_text("import dibs\napp = dibs.App()\napp.task(name='new')(lambda: 1)")
    task = client.enqueue("new")
    fleet.start()
    client.result(client.enqueue("quick"), 60)
    assert (client.explain(task).reason, client.get(task).attempts) == ("no_worker", 0)
    assert any("'new'" in finding.message for finding in client.doctor())
    fleet.start(target="new:app", cwd=tmp_path)
    assert client.result(task, 60) == 1


@pytest.mark.stores("sqlite")
def test_reload_picks_up_an_edit_and_outlives_a_broken_one(client, fleet, tmp_path):
    def write(expression):
        (tmp_path / "shop.py").write_text(
            f"import dibs\napp = dibs.App()\napp.task(name='v')(lambda: {expression})"
        )

    write("1")
    worker = fleet.start("--reload", target="shop:app", cwd=tmp_path)
    try:
        assert client.result(client.enqueue("v"), 60) == 1
        write("((")
        wait_until(lambda: "SyntaxError" in fleet.log)
        write("2")
        assert client.result(client.enqueue("v"), 60) == 2
    finally:
        worker.terminate()
    assert worker.wait(60) == 0
    wait_until(lambda: not client.workers())


HOSTILE = "\x1b[2J\n00:00:00 info    forged"


@pytest.mark.stores("sqlite")
def test_a_tasks_text_stays_text_in_the_log(client, fleet):
    task = client.enqueue("shout", {"text": HOSTILE})
    fleet.start("--until-idle").wait(60)
    assert f"shout {task.id}: said \\x1b[2J" in fleet.log
    assert "\x1b" not in fleet.log
    assert "\n00:00:00" not in fleet.log


@pytest.mark.stores("sqlite")
def test_json_logs_are_one_object_a_line_and_name_the_task(client, fleet):
    task = client.enqueue("shout", {"text": HOSTILE})
    fleet.start("--until-idle", "--json").wait(60)
    lines = [line for line in map(json.loads, fleet.log.splitlines()) if line.get("task_id") == task.id]
    assert [(line["logger"], line.get("event")) for line in lines] == [
        ("shop", None),
        ("dibs.worker", "dead_letter"),
    ]
    assert "Traceback" in lines[1]["detail"]


@pytest.mark.stores("sqlite")
@pytest.mark.parametrize(
    ("target", "message"),
    [("absent:app", "no module 'absent'"), ("os:app", "has no 'app'"), ("os:sep", "not a dibs.App")],
)
def test_a_wrong_app_is_refused_without_a_traceback(fleet, target, message):
    assert fleet.start(target=target).wait(60) == 1
    assert message in fleet.log
    assert "Traceback" not in fleet.log


@pytest.mark.stores("sqlite")
def test_one_signal_ends_a_worker_whose_startup_hook_hangs(fleet):
    fleet.flag("slow_startup")
    worker = fleet.start()
    child = fleet.wait("startup")
    worker.terminate()
    assert (worker.wait(30), fleet.alive(child)) == (0, False)


@pytest.mark.stores("sqlite")
def test_a_second_signal_ends_a_shutdown_hook_that_hangs(client, fleet):
    fleet.flag("slow_shutdown")
    worker = fleet.start("--grace", 3600)
    client.result(client.enqueue("quick"), 60)
    worker.terminate()
    child = fleet.wait("shutdown")
    worker.terminate()
    assert (worker.wait(30), fleet.alive(child)) == (0, False)


@pytest.mark.stores("sqlite")
def test_a_worker_on_memory_says_that_nothing_can_reach_it(fleet):
    worker = fleet.start("--until-idle", url="memory://")
    assert (worker.wait(60), fleet.pids("startup")) == (0, [worker.pid])
    assert "no other process can reach memory://" in fleet.log
