import contextlib
import threading

import pytest

import dibs
from tests.support.waiting import wait_until

sql = pytest.mark.stores("memory", "sqlite", "postgres")


@pytest.fixture
def balance(queue, app):
    """Makes the table `account`, and gives a function that reads it."""
    table = f"account_{app.client.namespace}"

    @app.task
    def run(statement: str):
        def work(connection):
            cursor = connection.execute(statement)
            return cursor.fetchone()[0] if cursor.description else None

        return dibs.context().atomic("run", work)

    def balance():
        return queue.finish(run.enqueue(f"SELECT count(*) FROM {table}"))

    queue.finish(run.enqueue(f"CREATE TABLE {table} (cents integer)"))
    balance.credit = lambda connection: connection.execute(f"INSERT INTO {table} VALUES (1)") and None
    return balance


@sql
@pytest.mark.parametrize("coroutine", [False, True])
def test_writes_commit_with_the_step_or_not_at_all(queue, app, client, balance, coroutine):
    @app.task
    def receipt(): ...

    def work(connection, cents: int) -> tuple[int, int]:
        balance.credit(connection)
        receipt.enqueue()
        receipt.using(connection=connection).enqueue()
        if dibs.context().attempt == 1:
            raise OSError
        return cents, dibs.context().attempt

    def then(value):
        if dibs.context().attempt == 2:
            raise OSError
        return value

    def job() -> tuple[int, int]:
        return then(dibs.context().atomic("credit", work, 5))

    async def ajob() -> tuple[int, int]:
        return then(await dibs.context().aatomic("credit", work, cents=5))

    assert queue.finish(app.task(ajob if coroutine else job).enqueue()) == (5, 2)
    assert (balance(), client.count(name="receipt")) == (1, 2)


@sql
def test_a_value_that_cannot_be_kept_undoes_the_writes(queue, app, balance):
    @app.task
    def job():
        dibs.context().atomic("credit", lambda connection: balance.credit(connection) or object())

    with pytest.raises(dibs.TaskFailed, match="Unstorable"):
        queue.finish(job.enqueue())
    assert balance() == 0


@sql
def test_a_replaced_worker_commits_nothing(queue, app, client, balance):
    refusals = []

    @app.task
    def job():
        queue.jump(3600)
        # A renewal may land between the two, and then the lease has to run out again.
        rival = wait_until(lambda: client.claim(worker="rival") or queue.jump(3600))
        try:
            dibs.context().atomic("credit", balance.credit)
        except dibs.LeaseLost as error:
            refusals.append(error)
        client.complete(rival.task.id, rival.token, "rival")

    assert queue.finish(job.enqueue()) == "rival"
    assert (len(refusals), balance()) == (1, 0)


@sql
def test_the_context_can_be_used_inside(queue, app, client, balance):
    def work(connection):
        ctx = dibs.context()
        balance.credit(connection)
        ctx.log("credited")
        ctx.progress(1, 2)
        assert client.get(ctx.id).status == "running"
        with pytest.raises(dibs.InvalidState, match="cannot wait"):
            ctx.sleep("nap", 1)
        return [ctx.step("inner", lambda: 7), *ctx.results.values()]

    parent = app.task(name="parent")(lambda: 8).enqueue()
    job = app.task(name="job", after=parent)(lambda: dibs.context().atomic("credit", work))
    ref = job.enqueue()
    assert (queue.finish(ref), ref.get().progress, balance()) == ([7, 8], (1, 2), 1)
    assert "credited" in [line.message for line in client.logs(ref)]


@pytest.mark.stores("memory", "sqlite")
def test_sqlite_takes_its_write_lock_back_after_a_third_of_the_lease(app, balance):
    let_go = threading.Event()

    def work(connection):
        balance.credit(connection)
        held.set()
        let_go.wait(30)

    held = threading.Event()
    job = app.task(name="job", max_attempts=1)(lambda: dibs.context().atomic("credit", work))
    ref = job.enqueue()
    with dibs.Worker(app, lease=3), contextlib.ExitStack() as stack:
        stack.callback(let_go.set)
        assert held.wait(30)
        app.client.enqueue("another write")
    assert "a third of the lease" in ref.get().error.message
    assert balance() == 0


@pytest.mark.stores("redis")
def test_redis_refuses_with_the_reason_and_runs_nothing(queue, app):
    calls = []
    job = app.task(name="job")(lambda: dibs.context().atomic("credit", calls.append))
    with pytest.raises(dibs.TaskFailed, match=r"Unsupported.*Redis"):
        queue.finish(job.enqueue())
    assert calls == []
