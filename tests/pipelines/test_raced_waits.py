"""Waits under asyncio's combinators work, or are refused with the remedy."""

import asyncio

import pytest

import dibs

pytestmark = pytest.mark.stores("memory", "redis")


async def first_of(*coroutines):
    tasks = list(map(asyncio.ensure_future, coroutines))
    done, pending = await asyncio.wait(tasks, return_when=asyncio.FIRST_COMPLETED)
    for task in pending:
        task.cancel()
    return (await asyncio.gather(*done))[0]


@pytest.mark.parametrize("sent", [False, True])
@pytest.mark.parametrize("rival", ["receive", "sleep"])
def test_two_raced_waits_are_refused_with_the_remedy(queue, app, client, rival, sent):
    @app.task
    async def job():
        ctx = dibs.context()
        return await first_of(
            ctx.areceive("yes"), ctx.areceive("no") if rival == "receive" else ctx.asleep("z", 9)
        )

    ref = job.enqueue()
    if sent:
        client.signal(ref, "yes")
    with pytest.raises(dibs.TaskFailed, match=r"FIRST_COMPLETED.*aselect"):
        queue.finish(ref, within=0)


def test_a_step_that_beats_a_wait_still_has_when_the_signal_comes_later(queue, app, client):
    @app.task(max_attempts=1)
    async def job():
        ctx = dibs.context()
        winner = await first_of(ctx.areceive("stop"), ctx.astep("work", asyncio.sleep, 0.05, "worked"))
        await ctx.asleep("nap", 60)
        return winner

    ref = job.enqueue()
    queue.run_until_idle()
    client.signal(ref, "stop", "stopped")
    assert queue.finish(ref) == "worked"


def test_waits_that_all_must_end_and_one_raced_against_plain_code_are_not_refused(queue, app, client):
    async def both():
        ctx = dibs.context()
        await ctx.asleep("nap", 1)
        tasks = [asyncio.ensure_future(ctx.areceive(name)) for name in "ab"]
        await asyncio.wait(tasks)
        return await asyncio.gather(*tasks)

    @app.task(max_attempts=1)
    async def job():
        return await first_of(both(), asyncio.Event().wait())

    ref = job.enqueue()
    for name in "ba":
        queue.advance(5)
        client.signal(ref, name, name)
    assert queue.finish(ref) == ["a", "b"]


def test_as_completed_warns_that_it_waits_for_all(queue, app):
    @app.task
    async def job():
        for ended in asyncio.as_completed([dibs.context().asleep(name, 0) for name in "ab"]):
            await ended

    with pytest.warns(RuntimeWarning, match="until all of them are over"):
        queue.finish(job.enqueue())
