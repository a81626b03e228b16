"""A step that the handler cancelled stays cancelled in later runs, unless the attempt failed of that."""

import asyncio
import threading
import time

import pytest

import dibs
from tests.pipelines.gateway import dies, expire_once_called

pytestmark = pytest.mark.usually("sqlite")


async def cancel_and_go_on(gateway, step):
    task = asyncio.ensure_future(step)
    await gateway.called("card")
    if (await asyncio.wait([task], timeout=0.05))[0]:
        return task.result()
    task.cancel()
    raise TimeoutError


async def expire_around_gather(gateway, step):
    return (await expire_once_called(gateway, asyncio.gather(step)))[0]


@pytest.mark.parametrize("give_up", [expire_once_called, cancel_and_go_on, expire_around_gather])
@pytest.mark.parametrize("in_thread", [False, True])
def test_a_step_that_the_handler_cancelled_is_not_run_again(queue, app, gateway, give_up, in_thread):
    gateway.failures = {}

    def slow(means: str) -> str:
        gateway.calls.append(means)
        time.sleep(0.3)
        return means

    @app.task(max_attempts=1)
    async def checkout() -> str:
        ctx = dibs.context()
        await ctx.astep("reserve", int)
        try:
            means = await give_up(
                gateway, ctx.astep("card", slow if in_thread else gateway.hang_once, "card")
            )
        except TimeoutError:
            means = await ctx.astep("wallet", gateway.pay, "wallet")
        await ctx.asleep("nap", 1)
        return means

    assert (queue.finish(checkout.enqueue()), gateway.calls) == ("wallet", ["card", "wallet"])


@pytest.mark.parametrize("give_up", [expire_once_called, expire_around_gather])
def test_a_timeout_that_fails_the_attempt_lets_the_retry_run_the_step(queue, app, gateway, give_up):
    gateway.failures = {}

    @app.task(max_attempts=2)
    async def checkout() -> str:
        ctx = dibs.context()
        step = ctx.astep("card", gateway.hang_once, "card")
        try:
            return await (give_up(gateway, step) if ctx.attempt == 1 else step)
        finally:
            await ctx.astep("audit", int)

    assert queue.finish(checkout.enqueue()) == "card"


@pytest.mark.parametrize("fails_in", ["a step", "plain code"])
@pytest.mark.parametrize("victim", ["child", "child that cleans up", "body"])
def test_a_retry_runs_the_siblings_that_a_failure_cancelled(queue, app, gateway, fails_in, victim):
    async def card() -> str:
        await gateway.called("hotel")
        return gateway.pay("card")

    async def hotel():
        try:
            await dibs.context().astep("hotel", gateway.hang_once, "hotel")
        finally:
            if victim == "child that cleans up":
                await dibs.context().astep("unlock", int)

    @app.task(max_attempts=2)
    async def book():
        ctx = dibs.context()
        try:
            async with asyncio.TaskGroup() as group:
                group.create_task(ctx.astep("card", card) if fails_in == "a step" else card())
                await hotel() if victim == "body" else group.create_task(hotel())
        except* ConnectionError:
            await ctx.astep("alert", int)
            raise

    queue.finish(book.enqueue())
    assert sorted(gateway.paid) == ["card", "hotel"]


def test_a_task_group_ends_as_it_did_with_one_step_done_one_failed_and_one_cancelled(queue, app, gateway):
    seen, hotel_is_booked = [], threading.Event()

    async def card() -> str:
        await gateway.called("car")
        while not hotel_is_booked.is_set():
            await asyncio.sleep(0.001)
        return gateway.pay("card")

    async def hotel():
        await dibs.context().astep("hotel", gateway.pay, "hotel")
        hotel_is_booked.set()

    @app.task(max_attempts=1)
    async def book():
        ctx = dibs.context()
        try:
            async with asyncio.TaskGroup() as group:
                steps = ctx.astep("card", card), ctx.astep("car", gateway.hang_once, "car"), hotel()
                tasks = [group.create_task(step) for step in steps]
        except* ConnectionError:
            seen.append([task.cancelled() for task in tasks])
        await ctx.asleep("nap", 1)

    queue.finish(book.enqueue())
    assert (seen, sorted(gateway.calls)) == ([[False, True, False]] * 2, ["car", "card", "hotel"])


def test_a_race_between_steps_that_both_finished_has_the_same_winner(url, namespace):
    winners = []
    with dibs.App(url, namespace=namespace) as app:

        @app.task
        async def hedge():
            ctx, decided = dibs.context(), asyncio.Event()
            slow = asyncio.create_task(ctx.astep("a", decided.wait), name="slow")
            fast = asyncio.create_task(ctx.astep("b", int), name="fast")
            done, _ = await asyncio.wait([slow, fast], return_when=asyncio.FIRST_COMPLETED)
            winners.append([task.get_name() for task in done])
            decided.set()
            await slow
            await ctx.asleep("nap", 0.05)

        with dibs.Worker(app):
            hedge.enqueue().result(30)
    assert winners == [["fast"]] * 2


@pytest.mark.stores("memory")
def test_a_cancellation_that_does_not_come_again_fails_with_the_reason(queue, app, gateway):
    @app.task
    async def checkout():
        ctx, first = dibs.context(), not gateway.calls
        step = ctx.astep("card", gateway.hang_once, "card")
        try:
            await (expire_once_called(gateway, step) if first else step)
        except Exception as error:
            await ctx.astep(type(error).__name__, gateway.pay, "wallet")
        await ctx.asleep("nap", 1)

    task = dies(queue, checkout.enqueue())
    assert "'card' was cancelled in an earlier run" in task.error.message
    assert (task.attempts, gateway.calls) == (1, ["card", "wallet"])


def test_a_step_that_the_tasks_own_timeout_cancelled_runs_in_the_retry(queue, app, gateway):
    gateway.failures = {}

    @app.task(timeout=1)
    async def checkout() -> str:
        try:
            return await dibs.context().astep("card", gateway.hang_once, "card")
        finally:
            await dibs.context().astep("audit", int)

    assert queue.finish(checkout.enqueue()) == "card"
