"""The pool and its real children, driven by hand so that each race falls the same way every time."""

import math
import os
import signal
import time

import pytest

import dibs
from dibs.core import codec
from dibs.core.exchange import Job
from dibs.core.records import SECOND
from dibs.worker import pool as pools
from dibs.worker import wire
from dibs.worker.stops import Stop
from tests.support.waiting import wait_until

pytestmark = pytest.mark.stores("sqlite")


@pytest.fixture
def pool(fleet, monkeypatch):
    monkeypatch.setenv("EVENTS", str(fleet.events))
    monkeypatch.setattr(pools, "_STOP_WAIT", 0)
    app = dibs.App("memory://")  # as the supervisor read it, before any timeout was declared
    for name in ("stubborn", "quick", "timed_shell_out", "become_another_program"):
        app.task(name=name)(lambda: None)
    boot = wire.Boot("tests.worker.handlers:app", fleet.url, fleet.namespace, 1000, 3600, 30, False, False)
    pool = pools.Pool(app, boot, processes=1, max_tasks=math.inf, max_memory=math.inf)
    pool.open()
    yield pool
    fleet.flag("go")
    pool.close()


def far():
    return time.monotonic() + 3600


def job(name, token=None, suspect=False):
    return Job(name, token or name, 1, name, "default", b"{}", b"", 1, 3, (), suspect, False, 1)


def outcomes(pool, count=1):
    found = []

    def enough():
        pool.tick(far())
        found.extend(pool.collect(0))
        return len(found) >= count

    wait_until(enough)
    return {outcome.token: outcome for outcome in found}


def error(outcome):
    return codec.decode_error(outcome.data)


def test_a_child_that_hangs_up_while_the_engine_is_busy_is_killed(pool, fleet):
    pool.submit([job("become_another_program")], far())
    child = fleet.wait("exec")
    wait_until(lambda: pool.tick(far()) or not fleet.alive(child))
    assert outcomes(pool)["become_another_program"].kind == "crashed"


def test_cancelling_a_task_that_a_busy_child_has_not_read_spares_its_neighbour(pool, fleet):
    pool.submit([job("stubborn")], far())
    child = fleet.wait("stubborn")
    os.kill(child, signal.SIGSTOP)
    os.waitid(os.P_PID, child, os.WSTOPPED)
    pool.submit([job("quick")], far())
    pool.stop(["quick"], Stop.CANCELLED)
    pool.tick(far())
    os.kill(child, signal.SIGCONT)
    fleet.flag("go")
    assert outcomes(pool, 2)["stubborn"].kind == "completed"


def test_the_watchdogs_kill_is_no_crash_even_if_a_new_deadline_comes_first(pool, fleet):
    pool.submit([job("stubborn")], far())
    child = fleet.wait("stubborn")
    pool.submit([], time.monotonic())
    wait_until(lambda: not fleet.alive(child))
    pool.submit([], far())
    assert error(outcomes(pool)["stubborn"]).type == "LeaseLost"


def test_a_timeout_that_only_the_child_knows_still_ends_the_task_and_its_subprocess(pool, fleet):
    def started():  # on a busy machine the timeout may come first
        pool.submit([job("timed_shell_out")], far())
        outcome = outcomes(pool)["timed_shell_out"]
        return outcome.kind != "unstarted" and outcome

    assert "timeout of 0.05 s" in error(wait_until(started)).message
    wait_until(lambda: not any(map(fleet.alive, fleet.pids("subprocess"))))


def test_a_child_that_hangs_in_its_startup_hook_gives_its_task_back(pool, fleet):
    fleet.flag("slow_startup")
    pool.submit([job("quick", suspect=True)], far())
    child = fleet.wait("startup", 2)
    pool._children.start_limit = 0
    assert outcomes(pool)["quick"].kind == "unstarted"
    assert not fleet.alive(child)


def test_a_thousand_suspects_do_not_take_a_thousand_processes(pool, monkeypatch):
    monkeypatch.setattr(pools, "_MAX_SUSPECTS", 1)
    pool.submit([job("stubborn", str(n), suspect=True) for n in range(1000)], far())
    given_back = outcomes(pool, 999).values()
    assert [(outcome.kind, outcome.delay > 0) for outcome in given_back] == [("unstarted", True)] * 999
    assert max(outcome.delay for outcome in given_back) > 10 * SECOND  # or they would all be back at once


def test_large_results_are_read_a_few_at_a_time_so_that_renewals_get_their_turn(pool, fleet):
    pool.submit([job("megabyte", str(n)) for n in range(60)], far())
    fleet.wait("megabyte", 60)
    counts = []
    wait_until(lambda: counts.append(len(pool.collect(1))) or sum(counts) == 60, interval=0)
    assert max(counts) <= 10
