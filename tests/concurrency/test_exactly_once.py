"""Several clients or workers on one store, with every run counted outside the queue."""

import subprocess
import sys

import pytest

from dibs import NewTask
from tests.concurrency import racers
from tests.concurrency.racers import LEASE, SLOTS


def enqueue(app, tally, total, crowd=0, names=("count", "acount")):
    shared = {"path": str(tally.path), "crowd": crowd}
    app.client.enqueue_many(NewTask(names[n % len(names)], {"n": n, **shared}) for n in range(total))


def assert_the_queue_is_content(app, total):
    stats = app.client.stats()
    assert {status: n for status, n in stats.counts.items() if n} == {"completed": total}
    assert (stats.totals.started, stats.totals.completed, stats.totals.stale) == (total, total, 0)
    assert all(task.result == task.payload["n"] for task in app.client.list(limit=total))


def assert_exactly_once(app, tally, total):
    tally.assert_exactly_once(total)
    assert_the_queue_is_content(app, total)


class Races:
    """Each subclass says what `race` runs on."""

    @pytest.mark.parametrize("batch", [1, 7])
    def test_clients_run_each_task_once(self, app, race, tally, batch):
        enqueue(app, tally, 400)
        race(4, racers.drain, tally, batch)
        assert_exactly_once(app, tally, 400)

    @pytest.mark.usually("postgres")
    def test_clients_that_all_enqueue_the_same_keys_run_each_once(self, app, race, tally):
        race(4, racers.enqueue_and_drain, tally, 100)
        assert_exactly_once(app, tally, 100)

    def test_workers_run_each_task_once(self, app, race, tally):
        enqueue(app, tally, 1_000, crowd=4 * SLOTS)
        race(4, racers.work)
        assert_exactly_once(app, tally, 1_000)

    def test_claims_made_in_lockstep_take_different_tasks(self, app, race, tally):
        app.client.enqueue_many(NewTask("count", {"n": n}, queue=f"q{n}") for n in range(10))
        race(3, racers.claim_atomically, tally, 10)
        assert_exactly_once(app, tally, 10)

    def test_the_check_catches_a_claim_that_reads_then_writes(self, app, race, tally):
        app.client.enqueue_many(NewTask("count", {"n": n}, queue=f"q{n}") for n in range(10))
        race(3, racers.claim_by_reading_then_writing, tally, 10)
        # The queue's own figures show nothing amiss, which is why runs are counted outside it.
        assert_the_queue_is_content(app, 10)
        with pytest.raises(AssertionError, match="10 of 10 tasks ran more than once"):
            assert_exactly_once(app, tally, 10)


@pytest.mark.usually("sqlite", "redis")
class TestThreads(Races):
    @pytest.fixture
    def race(self, threads):
        return threads


@pytest.mark.shared
class TestProcesses(Races):
    @pytest.fixture
    def race(self, processes):
        return processes


def test_the_check_catches_a_lost_task(tally):
    for n in (0, 2):
        tally.count(n)
    with pytest.raises(AssertionError, match=r"1 tasks never ran.*\[1\]"):
        tally.assert_exactly_once(3)


@pytest.fixture
def commands(app, url, namespace, pytestconfig):
    """Runs several `dibs worker` commands until they are idle."""
    started = []

    def commands(size, *options):
        command = [sys.executable, "-m", "dibs", "worker", "tests.concurrency.racers:app", *options]
        command += ["--url", url, "--namespace", namespace, "--until-idle", "--quiet"]
        command += ["--concurrency", str(SLOTS), "--lease", str(LEASE)]
        started.extend(subprocess.Popen(command, cwd=pytestconfig.rootpath) for _ in range(size))
        assert [worker.wait() for worker in started] == [0] * size

    yield commands
    for worker in started:
        worker.kill()
        worker.wait()


@pytest.mark.shared
def test_worker_commands_with_several_children_run_each_task_once(app, commands, tally):
    enqueue(app, tally, 1_000, crowd=2 * 2 * SLOTS)
    commands(2, "--processes", "2")
    assert_exactly_once(app, tally, 1_000)


@pytest.mark.shared
@pytest.mark.usually("postgres")
def test_eight_worker_commands_race_over_twenty_thousand_tasks(app, commands, tally):
    enqueue(app, tally, 20_000, crowd=8 * SLOTS, names=["count"])
    commands(8)
    assert_exactly_once(app, tally, 20_000)


@pytest.mark.long
@pytest.mark.shared
@pytest.mark.timeout(900)
def test_eight_clients_race_over_twenty_thousand_tasks_one_at_a_time(app, processes, tally):
    enqueue(app, tally, 20_000)
    processes(8, racers.drain, tally, 1)
    assert_exactly_once(app, tally, 20_000)
