"""Waiters share one poll, and dibs's blocking calls stay off the application's threads."""

import asyncio
import os
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor

import anyio.to_thread
import httpx2
import psycopg
import pytest

import dibs
from dibs import NewTask
from dibs.web import create_app
from tests.support.relay import Relay
from tests.support.waiting import free_port, wait_until


def run(coroutine):
    return asyncio.run(asyncio.wait_for(coroutine, 60))


async def until(condition):
    while not condition():
        await asyncio.sleep(0.005)


def complete_all(client):
    for claim in client.claim_many(5_000):
        client.complete(claim.task, claim.token, claim.task.payload["n"])


@pytest.fixture
def calls(app, monkeypatch):
    """The thread of each store call that the app makes."""
    threads, call = [], app._session.call

    def counted(*args, **kwargs):
        threads.append(threading.current_thread())
        return call(*args, **kwargs)

    app.client.count()
    monkeypatch.setattr(app._session, "call", counted)
    return threads


@pytest.fixture
def relayed(redis_server):
    with Relay(redis_server.port) as relay:
        yield relay, f"redis://127.0.0.1:{relay.port}"


class Forbidden(ThreadPoolExecutor):
    def submit(self, function, /, *args, **kwargs):
        raise AssertionError(f"{function} was given to the default executor")


def test_no_coroutine_uses_the_default_executor(app):
    job = app.task(name="job")(lambda: None)

    async def main():
        asyncio.get_running_loop().set_default_executor(Forbidden())
        async with app.batch(key="once"):
            member = await job.aenqueue()
        ref = await job.aenqueue()
        claim = await app.aclient.claim()
        await app.aclient.complete(claim.task, claim.token)
        assert await member.aresult() is None
        assert (await ref.acancel()).status == (await ref.aget()).status == "cancelled"
        await app.aclient.close()

    run(main())


@pytest.mark.stores("sqlite")
def test_a_mounted_site_does_not_need_its_hosts_threads(client):
    async def main():
        limiter = anyio.to_thread.current_default_thread_limiter()
        limiter.total_tokens = 1
        transport = httpx2.ASGITransport(create_app(client))
        async with limiter, httpx2.AsyncClient(transport=transport, base_url="http://localhost") as http:
            answers = await asyncio.gather(
                http.get("/tasks"),
                http.get("/api/v1/openapi.json"),
                http.post("/api/v1/tasks", json={"name": "job"}),
                http.post("/api/v1/claims", json={}),
                http.post("/pause?queue=q", headers={"origin": "http://localhost"}),
            )
        assert [answer.status_code for answer in answers] == [200, 200, 200, 200, 303]

    asyncio.run(asyncio.wait_for(main(), 20))


def test_waiters_share_reads_and_each_gets_its_own_answer(app, calls):
    tasks = app.client.enqueue_many(NewTask("job", {"n": n}) for n in range(20))
    doomed = app.client.enqueue_many([NewTask("job", delay=600)] * 600)

    async def main():
        calls.clear()
        looks = [app.aclient.result(task, 0) for task in doomed]
        assert {type(end) for end in await asyncio.gather(*looks, return_exceptions=True)} == {TimeoutError}
        assert len(calls) < 300
        waits = [asyncio.create_task(app.aclient.result(task)) for task in (*tasks, *doomed, "0" * 32)]
        twin = asyncio.create_task(app.aclient.result(tasks[0]))
        await asyncio.wait(waits[-1:])
        twin.cancel()
        complete_all(app.client)
        app.client.cancel_many(name="job")
        *ends, missing = await asyncio.gather(*waits, return_exceptions=True)
        assert ends[:20] == list(range(20))
        assert [failure.task.id for failure in ends[20:]] == [task.id for task in doomed]
        assert isinstance(missing, dibs.TaskNotFound)

    run(main())


def test_threads_that_wait_leave_the_polling_to_one_other_thread(app, calls):
    tasks = app.client.enqueue_many(NewTask("job", {"n": n}) for n in range(10))
    calls.clear()
    with ThreadPoolExecutor(10, "waiter") as pool:
        waits = [pool.submit(app.client.result, task, 30) for task in tasks]
        wait_until(lambda: sum(thread.name.startswith("waiter") for thread in calls) >= 10)
        polls = len(calls) + 2
        wait_until(lambda: len(calls) > polls)
        complete_all(app.client)
        assert [wait.result() for wait in waits] == list(range(10))
    assert sum(thread.name.startswith("waiter") for thread in calls) == 10


@pytest.mark.stores("sqlite")
@pytest.mark.parametrize("ending", ["cancelled", "loop closed"])
def test_the_poll_ends_with_its_last_waiter(app, calls, ending):
    from dibs.client.watch import _watches

    task, loop = app.client.enqueue("job", {"n": 1}), asyncio.new_event_loop()
    wait = loop.create_task(app.aclient.result(task))
    loop.run_until_complete(until(lambda: len(calls) > 3))
    if ending == "cancelled":
        wait.cancel()
        loop.run_until_complete(asyncio.wait([wait]))
    else:
        loop.close()
    wait_until(lambda: not _watches[app._session]._running)
    loop.close()
    complete_all(app.client)
    assert run(app.aclient.result(task)) == 1


@pytest.mark.stores("sqlite")
@pytest.mark.filterwarnings("ignore:.*fork:DeprecationWarning")
def test_a_child_forked_during_a_wait_can_wait_too(app, calls):
    slow = app.client.enqueue("job", delay=600)
    run(app.aclient.count())
    with ThreadPoolExecutor(1) as pool:
        wait = pool.submit(app.client.result, slow, 60)
        wait_until(lambda: len(calls) > 5)
        if (pid := os.fork()) == 0:
            try:
                task = run(app.aclient.enqueue("job", {"n": 7}))
                complete_all(app.client)
                os._exit(run(app.aclient.result(task)) + run(app.aclient.count()))
            finally:
                os._exit(1)
        code = os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1])
        app.client.cancel(slow)
        assert (code, type(wait.exception())) == (9, dibs.TaskFailed)


def test_a_timeout_holds_when_the_store_falls_silent(relayed, namespace):
    relay, url = relayed
    with dibs.App(url, namespace=namespace, timeout=120) as app, ThreadPoolExecutor(1) as pool:
        task = app.client.enqueue("job")

        async def main():
            sent = relay.bytes_to_clients
            waits = [
                asyncio.create_task(app.aclient.result(task, 1)),
                asyncio.wrap_future(pool.submit(app.client.result, task, 1)),
            ]
            await until(lambda: relay.bytes_to_clients > sent + 5_000 or waits[0].done())
            relay.silence()
            _, late = await asyncio.wait(waits, timeout=20)
            relay.heal()
            assert not late
            assert [type(wait.exception()) for wait in waits] == [TimeoutError] * 2

        run(main())


def test_calls_stuck_on_one_store_do_not_starve_another(relayed, namespace):
    relay, url = relayed

    async def main():
        async with dibs.AsyncClient(url, namespace=namespace, timeout=120) as down:
            relay.silence()
            stuck = asyncio.gather(*(down.count() for _ in range(100)))
            try:
                async with asyncio.timeout(20), dibs.AsyncClient("memory://") as healthy:
                    assert await healthy.get(await healthy.enqueue("job"))
            finally:
                relay.heal()
            assert await stuck == [0] * 100

    run(main())


def test_a_long_line_of_calls_hears_of_an_outage_together():
    async def main():
        down = dibs.AsyncClient(f"redis://127.0.0.1:{free_port()}", timeout=1)
        calls = [call("0" * 32) for call in (down.get, down.result) for _ in range(1_000)]
        async with asyncio.timeout(20):
            return await asyncio.gather(*calls, return_exceptions=True)

    assert {type(error) for error in run(main())} == {dibs.StoreUnavailable}


def test_a_call_stuck_in_an_outage_does_not_delay_exit(relayed):
    relay, url = relayed
    relay.silence()
    script = f"""
import sys, dibs
assert "asyncio" not in sys.modules
import asyncio
async def main():
    await asyncio.wait([asyncio.create_task(dibs.AsyncClient({url!r}, timeout=120).count())], timeout=0.2)
asyncio.run(main())
"""
    subprocess.run([sys.executable, "-c", script], check=True, timeout=30)


@pytest.mark.stores("postgres")
def test_an_enqueue_that_waits_for_a_transaction_holds_up_no_other(url, namespace):
    async def main(connection):
        async with dibs.AsyncClient(url, namespace=namespace, timeout=120) as client:
            first = await client.enqueue("job", connection=connection, key="order-7")
            duplicates = asyncio.gather(*(client.enqueue("job", key="order-7") for _ in range(40)))
            try:
                async with asyncio.timeout(20):
                    await asyncio.gather(client.enqueue("job"), client.enqueue("job", key="beside"))
                    await client.enqueue("job", key="later")
                    assert await client.count() == 3
                assert not duplicates.done()
            finally:
                connection.commit()
            assert {task.id for task in await duplicates} == {first.id}

    with psycopg.connect(url) as connection:
        run(main(connection))
