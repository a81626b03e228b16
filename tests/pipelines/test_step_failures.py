"""A resumed run takes the branches that it took before, and a retry still tries a failed step again."""

import contextlib
import contextvars
import threading

import pytest

import dibs
from tests.pipelines.gateway import dies

pytestmark = pytest.mark.usually("sqlite")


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
