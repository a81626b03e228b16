import asyncio
import threading

import pytest

import dibs
from dibs import NewTask
from tests.support.waiting import wait_until


@pytest.fixture
def aclient(url, namespace):
    aclient = dibs.AsyncClient(url, namespace=namespace)
    yield aclient
    aclient._client._session.store.drop()
    asyncio.run(aclient.close())


@pytest.fixture
def writes(monkeypatch):
    """The size of each write that the coalescer makes. Writes wait while `writes.gate` is closed."""
    from dibs.client.coalescer import try_send

    class Writes(list):
        gate = threading.Event()

    def watched(session, inserts):
        seen.append(len(inserts))
        assert seen.gate.wait(60)
        return try_send(session, inserts)

    seen = Writes()
    seen.gate.set()
    monkeypatch.setattr("dibs.client.coalescer.try_send", watched)
    return seen


def run(coroutine):
    return asyncio.run(asyncio.wait_for(coroutine, 60))


def test_a_task_goes_from_enqueue_to_result(aclient):
    async def main():
        async with aclient:
            task = await aclient.enqueue("job", {"n": 1}, backoff=0)
            (child,) = await aclient.enqueue_many([NewTask("child", after=task)])
            waiter = asyncio.create_task(aclient.result(task))
            stale = await aclient.claim(worker="w")
            await aclient.fail(task, stale.token, "no")
            claim = await aclient.claim(worker="w")
            with pytest.raises(dibs.LeaseLost):
                await aclient.complete(task, stale.token, "stale")
            with pytest.raises(TimeoutError, match=task.id):
                await aclient.result(task, 0.01)
            await aclient.log(task, "line", self="me")
            await aclient.complete(task, claim.token, "fresh")
            assert await waiter == "fresh"
            assert (await aclient.logs(task))[-2].data == {"self": "me"}
            await aclient.cancel(child)
            with pytest.raises(dibs.TaskFailed):
                await aclient.result(child)

    run(main())


def test_enqueues_that_overlap_share_a_write_and_each_gets_its_own_task(aclient, writes):
    async def main():
        tasks = await asyncio.gather(*(aclient.enqueue("job", {"n": n}) for n in range(1_500)))
        assert [task.payload["n"] for task in tasks] == list(range(1_500))
        assert await aclient.get_many(tasks) == tasks

    run(main())
    assert writes == [1_000, 500]


def test_one_bad_enqueue_fails_alone(aclient):
    async def main():
        first = await aclient.enqueue("job", {"n": 1}, key="k")
        answers = await asyncio.gather(
            aclient.enqueue("job"),
            aclient.enqueue("job", {"n": 2}, key="k"),
            aclient.enqueue("job", {"n": 1}, key="k"),
            aclient.enqueue_many([NewTask("lost"), NewTask("lost", after="0" * 32)]),
            aclient.enqueue("job", unique="u"),
            aclient.enqueue("job", unique="u"),
            return_exceptions=True,
        )
        assert [type(answers[at]) for at in (1, 3)] == [dibs.KeyConflict, dibs.InvalidTask]
        assert (answers[2], answers[4].id) == (first, answers[5].id)
        assert (await aclient.list()).items == [answers[4], answers[0], first]

    run(main())


def test_cancelling_one_enqueue_spares_the_others_and_the_loop_runs_meanwhile(aclient, writes):
    async def main():
        writes.gate.clear()
        sent = [asyncio.create_task(aclient.enqueue(name)) for name in ("in flight", "beside it")]
        await asyncio.to_thread(wait_until, lambda: writes)
        waiting = [asyncio.create_task(aclient.enqueue(name)) for name in ("withdrawn", "behind it")]
        await asyncio.sleep(0)
        sent[0].cancel()
        waiting[0].cancel()
        writes.gate.set()
        assert [(await task).name for task in (sent[1], waiting[1])] == ["beside it", "behind it"]
        assert [task.name for task in await aclient.list()] == ["behind it", "beside it", "in flight"]

    run(main())


@pytest.mark.parametrize("turns", [1, 2])
def test_cancelling_the_loops_other_tasks_leaves_no_enqueue_hanging(aclient, writes, turns):
    async def main():
        writes.gate.clear()
        mine = asyncio.all_tasks()
        caller = asyncio.create_task(aclient.enqueue("early"))
        for _ in range(turns):
            await asyncio.sleep(0)
        (writer,) = asyncio.all_tasks() - mine - {caller}
        writer.cancel()
        writes.gate.set()
        await asyncio.wait([caller], timeout=10)
        assert caller.cancelled()
        assert (await aclient.enqueue("late")).name == "late"

    run(main())


def test_one_client_serves_several_loops_at_once_and_in_turn(aclient):
    async def produce():
        await asyncio.gather(*(aclient.enqueue("job") for _ in range(20)))

    threads = [threading.Thread(target=lambda: [run(produce()) for _ in range(3)]) for _ in range(3)]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join()
    assert run(aclient.count()) == 180


def test_every_enqueue_hears_of_a_store_that_cannot_be_used():
    async def main():
        aclient = dibs.AsyncClient("amqp://127.0.0.1")
        return await asyncio.gather(*(aclient.enqueue("job") for _ in range(3)), return_exceptions=True)

    assert [type(answer) for answer in run(main())] == [dibs.ConfigError] * 3
