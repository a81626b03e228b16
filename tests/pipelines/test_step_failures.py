"""A resumed run takes the branches that it took before, and a retry still tries a failed step again."""

import asyncio
import contextlib
import contextvars
import threading
import time

import pytest

import dibs


class Gateway:
    """Fails the first `failures[name]` calls for each name, and notes every call."""

    def __init__(self):
        self.failures, self.calls, self.paid, self.keys = {"card": 1}, [], [], set()

    def pay(self, means: str) -> str:
        self.calls.append(means)
        self.keys.add((means, dibs.context().idempotency_key))
        if self.calls.count(means) <= self.failures.get(means, 0):
            raise ConnectionError(f"{means} is down, try {self.calls.count(means)}")
        self.paid.append(means)
        return means

    async def hang_once(self, means: str) -> str:
        if means not in self.calls:
            self.calls.append(means)
            await asyncio.Event().wait()
        return self.pay(means)

    async def called(self, means):
        """True at once in a later run, as a real cause of a cancellation would be."""
        while means not in self.calls:
            await asyncio.sleep(0.001)


@pytest.fixture
def gateway():
    return Gateway()


def dies(queue, ref):
    with pytest.raises(dibs.TaskFailed) as failure:
        queue.finish(ref)
    return failure.value.task


@pytest.mark.parametrize("resumed_by", ["sleep", "signal", "retry", "snooze", "replay", "error in except"])
def test_a_fallback_stands_however_the_handler_runs_again(queue, app, client, gateway, resumed_by):
    runs = []

    @app.task
    def checkout() -> str:
        ctx = dibs.context()
        runs.append(1)
        try:
            means = ctx.step("card", gateway.pay, "card")
        except ConnectionError:
            means = ctx.step("wallet", gateway.pay, "wallet")
            if resumed_by == "error in except" and len(runs) == 1:
                raise OSError  # noqa: B904 (the card's error is only its context)
        if resumed_by == "sleep":
            ctx.sleep("nap", 60)
        elif resumed_by == "signal":
            ctx.receive("go")
        elif len(runs) == 1:
            raise {"retry": OSError(), "snooze": dibs.Snooze(5), "replay": dibs.Fatal()}[resumed_by]
        return means

    ref = checkout.enqueue()
    queue.run_until_idle()
    if resumed_by == "signal":
        client.signal(ref, "go")
    if resumed_by == "replay":
        client.replay(ref)
    assert (queue.finish(ref), gateway.calls, len(runs)) == ("wallet", ["card", "wallet"], 2)


def test_a_failure_is_stored_before_the_next_step_begins_and_is_shown(queue, app, client, gateway):
    def shown() -> list[list[str]]:
        return [[s.name, s.kind, s.value["message"]] for s in client.inspect(dibs.context().id).steps]

    @app.task
    def job():
        with contextlib.suppress(ConnectionError):
            dibs.context().step("card", gateway.pay, "card")
        return dibs.context().step("look", shown)

    assert queue.finish(job.enqueue()) == [["card", "failed", "card is down, try 1"]]


def raise_again(error):
    raise


def raise_from(error):
    raise ValueError from error


def raise_group(error):
    raise ExceptionGroup("all", [error])


def raise_retry(error):
    raise dibs.Retry


def raise_snooze(error):
    raise dibs.Snooze(5)


def raise_fatal(error):
    raise dibs.Fatal from None


@pytest.mark.parametrize("waits", [False, True])
@pytest.mark.parametrize(
    "end", [raise_again, raise_from, raise_group, raise_retry, raise_snooze, raise_fatal]
)
def test_an_attempt_that_ends_of_a_failure_tries_that_step_again(queue, app, client, gateway, end, waits):
    @app.task
    def checkout() -> str:
        ctx = dibs.context()
        try:
            return ctx.step("card", gateway.pay, "card")
        except ConnectionError as error:
            ctx.step("alert", gateway.pay, "alert")
            if waits:
                ctx.sleep("nap", 1)
            end(error)

    ref = checkout.enqueue()
    if end is raise_fatal:
        client.replay(dies(queue, ref))
    assert (queue.finish(ref), gateway.calls) == ("card", ["card", "alert", "card"])


def test_a_failure_that_nothing_followed_is_tried_again_whatever_was_raised(queue, app, gateway):
    @app.task
    def checkout() -> str:
        with contextlib.suppress(ConnectionError):
            return dibs.context().step("card", gateway.pay, "card")
        raise ValueError

    assert queue.finish(checkout.enqueue()) == "card"


def test_a_failed_step_can_be_called_again_and_later_runs_see_each_try(queue, app, gateway):
    gateway.failures, seen = {"card": 3}, []

    @app.task(max_attempts=1)
    def checkout() -> str:
        ctx = dibs.context()
        for number in range(9):
            try:
                return ctx.step("card", gateway.pay, "card")
            except ConnectionError as error:
                seen.append(str(error)[-1])
                ctx.sleep(f"back off {number}", 10)
        raise AssertionError

    assert queue.finish(checkout.enqueue()) == "card"
    assert ("".join(seen), len(gateway.calls), len(gateway.keys)) == ("112123123", 4, 1)


def test_a_step_that_fails_inside_another_is_tried_again_with_it(queue, app, gateway):
    gateway.failures = {"card": 3}

    def order() -> str:
        ctx = dibs.context()
        ctx.step("reserve", gateway.pay, "reserve")
        try:
            return ctx.step("card", gateway.pay, "card")
        finally:
            ctx.step("audit", gateway.pay, "audit")

    @app.task(max_attempts=3)
    def checkout() -> str:
        ctx = dibs.context()
        with contextlib.suppress(ConnectionError):
            return ctx.step("order", order)
        try:
            return ctx.step("order", order)
        finally:
            ctx.sleep("nap", 1)

    assert queue.finish(checkout.enqueue()) == "card"
    assert gateway.calls == ["reserve", "card", "audit", "card", "card", "card"]


@pytest.mark.stores("sqlite", "postgres")
@pytest.mark.parametrize("awaited", [False, True])
def test_a_failed_atomic_step_keeps_its_branch(queue, app, gateway, awaited):
    def write(connection) -> str:
        return gateway.pay("card")

    @app.task
    async def checkout() -> str:
        ctx = dibs.context()
        try:
            means = await ctx.aatomic("card", write) if awaited else ctx.atomic("card", write)
        except ConnectionError:
            means = "wallet"
        await ctx.asleep("nap", 1)
        return means

    assert (queue.finish(checkout.enqueue()), gateway.calls) == ("wallet", ["card"])


def test_failures_on_a_handlers_own_threads_keep_their_branches(queue, app, gateway):
    gateway.failures = {f"card {n}": n % 2 for n in range(6)}

    @app.task
    def checkout():
        ctx = dibs.context()

        def pay(n):
            try:
                ctx.step(f"card {n}", pay_in_context, f"card {n}")
            except ConnectionError:
                ctx.step(f"wallet {n}", pay_in_context, f"wallet {n}")

        def pay_in_context(means: str) -> str:
            return context.copy().run(gateway.pay, means)

        context = contextvars.copy_context()
        threads = [threading.Thread(target=pay, args=(n,)) for n in range(6)]
        for thread in threads:
            thread.start()
        for thread in threads:
            thread.join()
        ctx.sleep("nap", 1)

    queue.finish(checkout.enqueue())
    assert sorted(gateway.paid) == ["card 0", "card 2", "card 4", "wallet 1", "wallet 3", "wallet 5"]


async def expire_once_called(gateway, step):
    async with asyncio.timeout(None) as timeout:

        async def expire():
            await gateway.called("card")
            await asyncio.sleep(0.05)
            timeout.reschedule(0)

        expiry = asyncio.create_task(expire())
        try:
            return await step
        finally:
            expiry.cancel()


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


def test_a_stored_value_that_no_longer_fits_cannot_be_taken_for_a_failure(queue, app, gateway):
    kinds = [int, str]

    @app.task
    def checkout():
        ctx = dibs.context()
        try:
            ctx.step("card", lambda: "paid", type=kinds.pop())
        except Exception:
            ctx.step("wallet", gateway.pay, "wallet")
        ctx.sleep("nap", 1)

    assert ("no longer fits" in dies(queue, checkout.enqueue()).error.message, gateway.calls) == (True, [])


@pytest.mark.parametrize("through", ["gather", "listed", "output", "results"])
def test_a_fallback_stands_when_the_failed_task_is_replayed(queue, app, client, gateway, through):
    card = app.task(name="card", max_attempts=1)(lambda: gateway.pay("card"))
    seen = []

    @app.task(on_upstream_failure="run")
    def checkout(output: str | None = None) -> str:
        ctx = dibs.context()
        means = output or ctx.results.get(parent.id)
        if through in ("gather", "listed"):
            with contextlib.suppress(dibs.TaskFailed):
                (means,) = ctx.gather("card", [parent], return_exceptions=through == "listed")
        seen.append(str(means))
        if not isinstance(means, str):
            means = ctx.step("wallet", gateway.pay, "wallet")
        ctx.sleep("nap", 60)
        return means

    parent = card.enqueue()
    after = parent if through == "results" else None
    ref = checkout.using(after=after).enqueue(parent.output if through == "output" else None)
    queue.run_until_idle()
    client.replay(parent)
    assert (queue.finish(ref), parent.result(0), seen[0]) == ("wallet", "card", seen[-1])
