"""Bulk calls that are cancelled, time out, crash or are shut down."""

import asyncio
import threading

import pytest

import dibs
from dibs.core import retry
from dibs.core.exchange import ClaimRequest, Exchange, Job
from dibs.core.ids import new_tokens
from dibs.core.records import SECOND, Kind
from dibs.worker import bulk_calls
from dibs.worker.runner import Runner
from tests.support.waiting import wait_until
from tests.worker import apps

pytestmark = pytest.mark.stores("sqlite")


def outcomes(client, task):
    return [attempt.outcome for attempt in client.inspect(task).attempts]


def test_a_call_is_stopped_only_once_all_of_its_tasks_are_cancelled(app):
    contexts, stopped = [], threading.Event()

    @app.bulk_task(size=2)
    async def job(items):
        contexts.append(dibs.context())
        try:
            await asyncio.Event().wait()
        finally:
            stopped.set()

    first, second = job.enqueue(1), job.enqueue(2)
    with dibs.Worker(app, grace=0):
        (ctx,) = wait_until(lambda: contexts)
        first.cancel()
        wait_until(lambda: ctx.members[0].cancelled)
        assert (ctx.cancelled, ctx.members[1].cancelled, ctx.members[0].stop_reason) == (
            False,
            False,
            "cancelled",
        )
        second.cancel()
        assert stopped.wait(60)


def test_a_task_that_loses_its_lease_harms_no_other(app):
    tokens, store = [], app._session.store

    @app.bulk_task(size=2, max_attempts=1)
    def job(items):
        members = dibs.context().members
        tokens.append(store.get([members[0].id])[0].token)
        app.client.complete(members[0].id, tokens[0], "taken over")
        wait_until(lambda: members[0].stop_reason == "lost")
        return ["mine"] * 2

    refs = [job.enqueue(1), job.enqueue(2)]
    dibs.Worker(app, lease=2).run(until_idle=True)
    assert [ref.result(0) for ref in refs] == ["taken over", "mine"]


def test_each_task_has_its_own_timeout(app):
    @app.bulk_task(size=2, max_attempts=1)
    def job(items):
        wait_until(lambda: dibs.context().members[0].cancelled)
        return items

    hasty, patient = job.using(timeout=0.05).enqueue(1), job.enqueue(2)
    dibs.Worker(app).run(until_idle=True)
    assert (hasty.get().error.type, patient.result(0)) == ("TimeoutError", 2)


def test_a_shutdown_gives_back_each_task_by_its_own_policy(app):
    began = threading.Event()

    @app.bulk_task(size=2)
    def job(items):
        began.set()
        wait_until(lambda: dibs.context().cancelled)
        return []

    refs = [job.enqueue(1), job.using(max_attempts=1).enqueue(2)]
    with dibs.Worker(app, grace=0):
        assert began.wait(60)
    assert [(ref.get().status, ref.get().attempts) for ref in refs] == [("queued", 0), ("dead_letter", 1)]
    assert refs[1].get().error.type == "Interrupted"


SOURCE = """
@app.bulk_task(size=3, wait=0, max_attempts=2, backoff=3600)
def job(orders: list[str]) -> list[int]:
    note("call")
    if "crash" in orders:
        os._exit(3)
    if "hang" in orders:
        wait_for("never")
    while "watch" in orders and not dibs.context().members[0].cancelled:
        time.sleep(0.01)
    return [len(orders)] * len(orders)
"""


def enqueue(client, *orders, **options):
    return [client.enqueue("job", {"item": order}, **options) for order in orders]


def test_after_a_crash_each_task_runs_alone_so_only_the_guilty_one_dies(client, fleet):
    guilty, *others = enqueue(client, "crash", "a", "b")
    apps.drain(fleet, SOURCE)
    assert [outcomes(client, task) for task in (guilty, *others)] == [
        ["crashed", "crashed"],
        *[["crashed", "completed"]] * 2,
    ]
    assert [client.result(task, 0) for task in others] == [1, 1]
    assert len(set(fleet.pids("call"))) == 4


def test_a_child_hears_of_one_cancelled_task_and_finishes_the_others(client, fleet):
    cancelled, other = enqueue(client, "watch", "a")
    apps.start(fleet, SOURCE, "--grace", 0, "--concurrency", 1)
    fleet.wait("call")
    client.cancel(cancelled)
    assert (client.result(other, 60), outcomes(client, other)) == (2, ["completed"])


def test_a_call_that_will_not_stop_is_killed_and_each_task_follows_its_policy(client, fleet):
    tasks = enqueue(client, "hang", timeout=0.1) + enqueue(client, "a", timeout=0.2, max_attempts=1)
    apps.start(fleet, SOURCE)
    wait_until(lambda: client.get(tasks[1]).status.final, timeout=60)
    assert [(client.get(task).status, client.get(task).error.message) for task in tasks] == [
        ("retry_scheduled", "it ran past its timeout of 0.1 s"),
        ("dead_letter", "it ran past its timeout of 0.2 s"),
    ]
    assert not fleet.alive(fleet.wait("call"))


@pytest.mark.parametrize("is_bulk_now", [False, True])
def test_a_job_is_given_back_if_the_code_on_disk_has_changed_its_handlers_kind(is_bulk_now):
    app, reported = dibs.App(), []
    handler = (app.bulk_task(size=2, name="job") if is_bulk_now else app.task(name="job"))(lambda item: None)
    job = Job("id", "token", 1, "job", "default", b'{"item":1}', b"", 1, 3, (), False, True, 1.0)
    Runner(app, 1, 30, reported.append).start(
        [job if is_bulk_now else bulk_calls.pack_jobs([job], handler._options)]
    )
    assert [outcome.kind for outcome in reported] == ["unstarted"]


def test_suspects_run_alone_and_take_no_more_slots_than_there_are(app):
    calls = []

    @app.bulk_task(size=3, wait=0)
    def job(items):
        wait_until(lambda: app.client.count(status="running") == 1, timeout=10)
        calls.append(items)

    job.enqueue(1), job.enqueue(2)
    claim = ClaimRequest("gone", 1, "gone", SECOND, new_tokens(2))
    jobs = app._session.store.exchange(Exchange(claim_request=claim)).jobs
    crashes = [retry.cut_short(one, dibs.TaskError("WorkerCrashed", ""), Kind.CRASHED) for one in jobs]
    app._session.store.exchange(Exchange(outcomes=crashes))
    job.using(priority=1).enqueue(0)
    dibs.Worker(app, concurrency=1).run(until_idle=True)
    assert calls == [[0], [1], [2]]
