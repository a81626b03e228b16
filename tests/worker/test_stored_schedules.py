"""Stored schedules, hooks for some queues, and the history, with real workers."""

import itertools
import os
import signal
from datetime import timedelta

import pytest

import dibs
from dibs.client import admin
from tests.support.waiting import wait_until


@pytest.mark.shared
def test_each_tick_fires_once_while_workers_die_and_the_schedule_is_replaced(fleet, client):
    def put(name, version=0):
        # No worker has this handler, so each worker's only part is to fire the ticks.
        client.put_schedule(name, name, every=0.1, catch_up=1_000, payload={"version": version})

    def more_ticks():
        enough, versions = client.count(name="a") + 4, itertools.count()
        wait_until(lambda: put("b", next(versions)) or client.count(name="a") >= enough, interval=0.03)

    workers = [fleet.start("--processes", 0) for _ in range(3)]
    wait_until(lambda: sum(not worker.starting for worker in client.workers()) == 3, 60, 0.1)
    put("a")
    for worker in workers:
        more_ticks()
        os.killpg(worker.pid, signal.SIGKILL)
        worker.wait()
    # The ticks that came while no worker was alive are caught up by the next.
    last = client.get_schedule("a").upcoming[0]
    fleet.start("--processes", 0)
    wait_until(lambda: all(one.last_tick > last for one in client.schedules()), 60, 0.1)
    for name in "ab":
        client.pause_schedule(name)
        ticks = sorted(task.run_at for task in client.list(name=name, limit=1_000))
        assert {later - earlier for earlier, later in itertools.pairwise(ticks)} == {timedelta(seconds=0.1)}


@pytest.mark.stores("sqlite")
def test_a_worker_that_runs_until_idle_first_fires_what_is_due(app, clock):
    app._session.clock = clock
    app.task(name="other")(lambda: None)
    # These are several batches of tasks that the worker cannot run, so only the ticks keep it from stopping.
    for name in "abc":
        app.client.put_schedule(name, "tick", every=1, catch_up=1_000)
    clock.advance(1_000)
    dibs.Worker(app).run(until_idle=True)
    assert app.client.count() == 3_000


@pytest.mark.stores("memory")
def test_declaring_a_schedule_warns_only_while_a_worker_runs(app, recwarn):
    tick = app.task(name="tick")(lambda: None)
    with dibs.Worker(app), pytest.warns(RuntimeWarning, match="after its worker has started") as caught:
        app.schedule(tick, "@daily", name="late")
    app.schedule(tick, "@daily", name="between workers")
    assert (caught[0].filename, list(recwarn)) == (__file__, [])


@pytest.mark.stores("memory")
@pytest.mark.parametrize(
    ("served", "expected"),
    [
        (["mail"], ["all"]),
        (["mail", "video"], ["all", "load", "unload"]),
        (None, ["all", "load", "g", "unload"]),
    ],
)
def test_a_hook_for_some_queues_runs_only_in_their_workers(app, served, expected):
    calls = []
    app.task(name="job")(lambda: None)
    app.on_startup(lambda: calls.append("all"))
    app.on_startup(queues=["gpu", "video"])(lambda: calls.append("load"))
    app.on_startup(lambda: calls.append("g"), queues="gpu")
    app.on_shutdown(queues=["video"])(lambda: calls.append("unload"))
    dibs.Worker(app, queues=served).run(until_idle=True)
    assert calls == expected


@pytest.mark.stores("sqlite")
@pytest.mark.parametrize("processes", [0, 1])
def test_the_command_tells_its_processes_which_queues_it_serves(fleet, tmp_path, processes):
    (tmp_path / "models.py").write_text(
        "import pathlib, dibs\n"
        "app = dibs.App()\n"
        "app.task(name='job')(lambda: None).using(queue='gpu').enqueue()\n"
        "for queue in ('gpu', 'mail'):\n"
        "    app.on_startup(pathlib.Path(f'{queue}.loaded').touch, queues=[queue])\n"
    )
    arguments = "--queue", "gpu", "--processes", processes, "--until-idle"
    assert fleet.start(*arguments, target="models:app", cwd=tmp_path).wait(60) == 0
    assert [path.name for path in tmp_path.glob("*.loaded")] == ["gpu.loaded"]


@pytest.mark.stores("memory")
def test_a_hook_that_could_never_run_is_refused(app):
    with pytest.raises(dibs.InvalidTask, match="at least one"):
        app.on_startup(queues=[])
    with pytest.raises(dibs.InvalidTask, match="write queues="):
        app.on_startup(["gpu"])


@pytest.mark.shared
@pytest.mark.usually("sqlite")
def test_the_history_outlasts_workers_that_stop_or_are_killed(fleet, client):
    def completed():
        return sum(bucket.completed for bucket in admin.stats_history(client, "week").buckets)

    for count, ending in ((1, signal.SIGKILL), (2, signal.SIGTERM)):
        worker = fleet.start("--processes", 0)
        client.result(client.enqueue("quick"), 60)
        worker.send_signal(ending)
        worker.wait(60)
        assert completed() == count
    client.purge()
    assert (client.count(), completed()) == (0, 2)
