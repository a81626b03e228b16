"""Handlers that nest, wrap and fan out their steps neither pay twice nor die of a failure that has passed."""

import asyncio
import contextlib
from concurrent.futures import ThreadPoolExecutor

import pytest

import dibs
from tests.pipelines.gateway import dies, expire_once_called

pytestmark = pytest.mark.stores("memory", "redis")


@pytest.mark.parametrize("resumed", [False, True])
def test_a_fallback_inside_a_step_stands_when_that_step_is_called_again(queue, app, gateway, resumed):
    gateway.failures = {"card": 1, "receipt": 1}

    def order() -> str:
        ctx = dibs.context()
        try:
            ctx.step("card", gateway.pay, "card")
        except ConnectionError:
            ctx.step("wallet", gateway.pay, "wallet")
        return ctx.step("receipt", gateway.pay, "receipt")

    @app.task(max_attempts=1)
    def checkout() -> str:
        ctx = dibs.context()
        with contextlib.suppress(ConnectionError):
            return ctx.step("order", order)
        if resumed:
            ctx.sleep("back off", 1)
        return ctx.step("order", order)

    queue.finish(checkout.enqueue())
    assert gateway.paid == ["wallet", "receipt"]


@pytest.mark.parametrize("wrapped_in", ["a function", "a step", "a task"])
def test_a_failure_that_was_wrapped_at_once_is_tried_again(queue, app, gateway, wrapped_in):
    async def charge() -> str:
        try:
            return await dibs.context().astep("card", gateway.pay, "card")
        except ConnectionError:
            raise ValueError("not paid") from None

    @app.task(max_attempts=2)
    async def checkout() -> str:
        ctx = dibs.context()
        if wrapped_in == "a task":
            await asyncio.wait([task := asyncio.create_task(charge())])
            await ctx.astep("audit", int)
            return task.result()
        try:
            return await (ctx.astep("charge", charge) if wrapped_in == "a step" else charge())
        finally:
            await ctx.astep("audit", int)

    assert queue.finish(checkout.enqueue()) == "card"


def test_a_fallback_in_another_task_stands_when_the_except_block_fails_later(queue, app, gateway):
    @app.task
    async def checkout():
        ctx = dibs.context()
        try:
            await ctx.astep("card", gateway.pay, "card")
        except ConnectionError:
            await asyncio.gather(ctx.astep("wallet", gateway.pay, "wallet"))
            try:
                gateway.failures["receipt"] = 1
                gateway.pay("receipt")
            finally:
                await ctx.astep("audit", int)

    queue.finish(checkout.enqueue())
    assert gateway.paid == ["wallet", "receipt"]


@pytest.mark.parametrize("recovers", [True, False])
def test_one_outage_under_a_pool_of_steps_uses_one_attempt(queue, app, client, recovers):
    def send(number: int, attempt: int) -> int:
        if attempt == 1 or (number == 4 and not recovers):
            raise ConnectionError
        return number

    @app.task(max_attempts=2)
    def notify() -> int:
        ctx = dibs.context()
        with ThreadPoolExecutor(2) as pool:
            sent = [pool.submit(ctx.step, f"send {n}", send, n, ctx.attempt) for n in range(8)]
        return sum(future.result() for future in sent)

    ref = notify.enqueue()
    if recovers:
        assert queue.finish(ref) == 28
    else:
        assert dies(queue, ref).error.type == "ConnectionError"
    assert client.get(ref).attempts == 2


def test_a_timeout_inside_a_step_is_not_taken_for_its_cancellation(queue, app):
    timeouts = []

    async def quote() -> str:
        async with asyncio.timeout(None) as timeout:
            timeouts.append(timeout)
            if len(timeouts) == 3:
                for one in timeouts:
                    one.reschedule(0)
            await asyncio.Event().wait()

    async def price(number):
        try:
            return await dibs.context().astep(f"quote {number}", quote)
        except TimeoutError:
            return await dibs.context().astep(f"list price {number}", int, number)

    @app.task(max_attempts=1)
    async def job():
        prices = await asyncio.gather(*map(price, range(3)))
        await dibs.context().asleep("nap", 1)
        return prices

    assert (queue.finish(job.enqueue()), len(timeouts)) == ([0, 1, 2], 3)


def test_a_wait_that_a_suspension_cancelled_waits_again(queue, app):
    async def clean_up(number, woke):
        try:
            await woke.wait()
        finally:
            dibs.context().step(f"unlock {number}", int)

    @app.task(max_attempts=1)
    async def job():
        ctx, woke = dibs.context(), asyncio.Event()
        async with asyncio.TaskGroup() as group:
            for number in range(40):
                group.create_task(clean_up(number, woke))
            naps = [group.create_task(ctx.asleep(f"nap {n}", 1)) for n in range(12)]
            await asyncio.wait(naps)
            woke.set()
        return "woke"

    assert queue.finish(job.enqueue()) == "woke"


def test_a_step_that_timed_out_runs_its_cancelled_steps_when_it_is_called_again(queue, app, gateway):
    gateway.failures = {}

    async def book(means):
        try:
            await dibs.context().astep(means, gateway.hang_once, means)
        finally:
            await dibs.context().astep(f"unlock {means}", int)

    async def trip() -> None:
        async with asyncio.TaskGroup() as group:
            for means in ("car", "card"):
                group.create_task(book(means))

    @app.task(max_attempts=1)
    async def job():
        with contextlib.suppress(TimeoutError):
            await expire_once_called(gateway, dibs.context().astep("trip", trip))
        await dibs.context().astep("trip", trip)

    queue.finish(job.enqueue())
    assert sorted(gateway.paid) == ["car", "card"]


def test_a_value_that_cannot_be_stored_cannot_be_taken_for_a_failure(queue, app, gateway):
    @app.task
    def checkout():
        try:
            dibs.context().step("card", object)
        except Exception:
            dibs.context().step("wallet", gateway.pay, "wallet")

    assert (dies(queue, checkout.enqueue()).attempts, gateway.calls) == (1, [])
