"""A step's own tries, timeout and limits."""

import asyncio
import time
from concurrent.futures import ThreadPoolExecutor

import pytest

import dibs
from dibs.core.step_info import read_info
from tests.support.waiting import wait_until

only_memory = pytest.mark.stores("memory")
ONE = dibs.Limit("one:{tenant}", concurrency=1)
TOKENS = dibs.Limit("tokens", rate=100, per=3600)


class Flaky:
    """A function that raises each of these errors, and then returns how often it was called."""

    def __init__(self, *errors):
        self.errors, self.keys = list(errors), []

    def __call__(self, *_):
        self.keys.append(dibs.context().idempotency_key)
        if self.errors:
            raise self.errors.pop(0)
        return len(self.keys)


def stored(client, ref):
    return {step.name: read_info(step.info) for step in client._session.store.steps(ref.id)[1]}


def limit(client, key):
    return next(state for state in client._session.store.limit_states("", 100) if state.rule.key == key)


@pytest.mark.parametrize("is_async", [False, True])
def test_tries_use_no_attempt_share_a_key_and_back_off_with_no_slot(queue, app, client, elapsed, is_async):
    flaky = Flaky(ConnectionError("first"), ConnectionError("second"))

    def plain():
        return dibs.context().using(max_attempts=3, backoff=60).step("ask", flaky)

    async def coroutine():
        return await dibs.context().using(max_attempts=3, backoff=60).astep("ask", flaky)

    ref = app.task(max_attempts=1)(coroutine if is_async else plain).enqueue()
    queue.run_until_idle()
    assert (ref.get().status, client.explain(ref).reason) == ("queued", "backoff")
    assert "'ask'" in client.explain(ref).message
    assert (queue.finish(ref), ref.get().attempts, elapsed(), len(set(flaky.keys))) == (3, 1, 120, 1)
    ((name, details),) = stored(client, ref).items()
    assert (name, details.tries, details.error) == ("step:ask", 3, ("ConnectionError", "second"))
    assert 120 <= details.duration / 1e6 < 150


@only_memory
@pytest.mark.parametrize(
    ("error", "calls"), [(KeyError("x"), 1), (dibs.Fatal("x"), 1), (OSError("x"), 3), (dibs.Retry(5), 3)]
)
def test_the_last_error_reaches_the_handler_and_later_runs_meet_it_again(queue, app, client, error, calls):
    flaky = Flaky(*[error] * 9)

    @app.task(max_attempts=1)
    def work():
        ctx = dibs.context()
        with pytest.raises(type(error)):
            ctx.using(retry_on=(OSError, dibs.Fatal)).step("ask", flaky)
        ctx.sleep("nap", 1)

    ref = work.enqueue()
    queue.finish(ref)
    assert (len(flaky.keys), list(stored(client, ref))) == (calls, ["failed:0:step:ask", "sleep:nap"])
    assert stored(client, ref)["failed:0:step:ask"].tries == calls


@only_memory
def test_each_attempt_and_each_replay_of_the_task_gives_the_step_all_of_its_tries(queue, app, client):
    flaky = Flaky(*[OSError()] * 7)
    work = app.task(name="w", max_attempts=2)(lambda: dibs.context().using(max_attempts=3).step("s", flaky))
    ref = work.enqueue()
    with pytest.raises(dibs.TaskFailed):
        queue.finish(ref)
    assert len(flaky.keys) == 6
    client.replay(ref)
    assert (queue.finish(ref), ref.get().attempts) == (8, 1)


@only_memory
def test_retry_sets_the_delay_of_the_next_try_and_snooze_uses_none(queue, app, elapsed):
    flaky = Flaky(dibs.Snooze(7), dibs.Retry(100), dibs.Snooze(7))
    work = app.task(name="w", max_attempts=1)(lambda: dibs.context().using(max_attempts=2).step("s", flaky))
    assert (queue.finish(work.enqueue()), elapsed()) == (4, 114)


@only_memory
def test_a_try_that_is_cut_short_counts(queue, app):
    calls = []

    async def hang():
        calls.append(dibs.context().attempt)
        await asyncio.sleep(60)

    @app.task(max_attempts=5, timeout=0.2)
    async def work():
        try:
            await dibs.context().using(max_attempts=2).astep("hang", hang)
        except dibs.StepInterrupted as error:
            return str(error)

    assert "try 2 was cut short" in queue.finish(work.enqueue())
    assert calls == [1, 2]


@only_memory
def test_a_try_that_a_shutdown_cancels_is_not_counted(url):
    app, began = dibs.App(url), []

    async def ask():
        began.append(True)
        await asyncio.sleep(60 if len(began) == 1 else 0)

    @app.task
    async def work():
        await dibs.context().using(max_attempts=2).astep("ask", ask)

    ref = work.enqueue()
    with dibs.Worker(app, grace=0.05):
        wait_until(lambda: began)
    dibs.Worker(app).run(until_idle=True)
    assert (len(began), stored(app.client, ref)["step:ask"].tries, ref.get().attempts) == (2, 1, 1)


@only_memory
def test_another_try_repeats_only_the_nested_step_that_made_it_fail(queue, app):
    good, spare, bad = Flaky(), Flaky(KeyError()), Flaky(OSError(), OSError())

    def outer():
        ctx = dibs.context()
        ctx.step("good", good)
        with pytest.raises(KeyError):
            ctx.step("spare", spare)
        try:
            return ctx.step("bad", bad)
        finally:
            ctx.step(f"tidy{len(bad.keys)}", int)

    for backoff in (0, 5):
        good.keys, spare.keys, bad.keys = [], [], []
        spare.errors, bad.errors = [KeyError()], [OSError(), OSError()]
        work = app.task(name=f"w{backoff}", max_attempts=1)(
            lambda backoff: dibs.context().using(backoff=backoff).step("outer", outer)
        )
        assert (queue.finish(work.enqueue(backoff)), len(good.keys), len(spare.keys)) == (3, 1, 1)


@only_memory
def test_a_step_that_backs_off_is_not_held_up_by_a_wait_beside_it(queue, app, client):
    ask = Flaky(OSError())

    @app.task
    async def work():
        ctx = dibs.context()
        return await asyncio.gather(ctx.areceive("answer"), ctx.using(backoff=60).astep("ask", ask))

    ref = work.enqueue()
    queue.advance(60)
    assert (len(ask.keys), ref.get().status) == (2, "waiting")
    client.signal(ref, "answer", "yes")
    assert queue.finish(ref) == ["yes", 2]


@only_memory
def test_a_short_backoff_is_waited_in_place(url):
    app, flaky = dibs.App(url), Flaky(OSError())
    ref = app.task(name="w")(lambda: dibs.context().using(backoff=0.02).step("s", flaky)).enqueue()
    dibs.Worker(app).run(until_idle=True)
    assert (ref.result(0), len(app.client.inspect(ref).attempts)) == (2, 1)


@only_memory
def test_a_timeout_cancels_a_coroutine_and_discards_what_a_plain_function_returns_late(queue, app):
    seen = []

    async def slow_once():
        seen.append("coroutine")
        await asyncio.sleep(60 if len(seen) == 1 else 0)
        return "in time"

    def watchful():
        while not dibs.context().cancelled:
            time.sleep(0.002)
        seen.append("told")

    @app.task(max_attempts=1)
    async def work():
        ctx = dibs.context()
        for name, late in [("watchful", watchful), ("deaf", lambda: time.sleep(0.03))]:
            with pytest.raises(TimeoutError, match=f"'{name}' ran past its timeout of 0.02 s"):
                await ctx.using(timeout=0.02).astep(name, late)
        assert (seen.pop(), ctx.cancelled) == ("told", False)
        return await ctx.using(timeout=0.2, backoff=0).astep("slow", slow_once)

    assert (queue.finish(work.enqueue()), seen) == ("in time", ["coroutine"] * 2)


@only_memory
def test_a_failed_try_of_an_atomic_step_is_rolled_back(queue, app):
    flaky = Flaky(OSError())

    def insert(db):
        db.execute("INSERT INTO paid VALUES (1)")
        dibs.context().log("paying")
        flaky()
        return db.execute("SELECT count(*) FROM paid").fetchone()[0]

    @app.task(max_attempts=1)
    def work():
        ctx = dibs.context()
        ctx.atomic("table", lambda db: db.execute("CREATE TABLE paid (n)") and None)
        return ctx.using(backoff=5, limit=TOKENS).atomic("pay", insert)

    assert queue.finish(work.enqueue()) == 1


def test_a_step_at_a_full_limit_holds_no_slot_and_pays_once(queue, app, client, elapsed):
    @app.task(max_attempts=1)
    def work(tenant: str):
        dibs.context().using(limit=[ONE, TOKENS], cost=100).step("ask", int)
        return elapsed()

    first, second = work.enqueue("a"), work.enqueue("a")
    queue.run_until_idle()
    assert (first.result(0), second.get().status, client.explain(second).reason) == (0, "queued", "limit")
    assert client.explain(second).message.startswith("Its step 'ask' waits for the limit 'tokens'")
    assert limit(client, "one:a").used == 0
    assert 3600 <= queue.finish(second) < 3602


@only_memory
@pytest.mark.parametrize("is_async", [False, True])
def test_parallel_steps_under_one_limit_go_on_in_place(queue, app, client, monkeypatch, is_async):
    running, most, asked = set(), [], []
    store, two = client._session.store, dibs.Limit("two", concurrency=2)
    write = store.write
    monkeypatch.setattr(store, "write", lambda b: [asked.extend(w.acquire) for w in b.writes] and write(b))

    def ask(n):
        running.add(n)
        time.sleep(0.003)
        most.append(len(running))
        running.remove(n)
        return n

    async def coroutine():
        limited = dibs.context().using(limit=two)
        return await asyncio.gather(*(limited.astep(str(n), ask, n) for n in range(20)))

    def plain():
        limited = dibs.context().using(limit=two)
        with ThreadPoolExecutor(20) as pool:
            return list(pool.map(lambda n: limited.step(str(n), ask, n), range(20)))

    ref = app.task(coroutine if is_async else plain).enqueue()
    assert (queue.finish(ref), len(client.inspect(ref).attempts)) == (list(range(20)), 1)
    assert max(most) <= 2 and len(asked) < 80


@only_memory
def test_a_corrected_cost_takes_effect_once(queue, app, client):
    own = dibs.Limit("own", rate=100, per=3600)

    def ask():
        dibs.context().set_cost(90)
        dibs.context().set_cost(30)

    @app.task(limit=own, cost=10)
    def work():
        ctx = dibs.context()
        ctx.using(limit=TOKENS, cost=50).step("ask", ask)
        ctx.set_cost(2)
        ctx.receive("go")

    ref = work.enqueue()
    queue.run_until_idle()
    assert (limit(client, "tokens").tokens, limit(client, "own").tokens) == (70, 98)
    client.signal(ref, "go")
    queue.finish(ref)
    # Each start of a task takes its cost.
    assert (limit(client, "tokens").tokens, limit(client, "own").tokens) == (70, 88)


@only_memory
def test_options_that_could_not_work_are_refused(queue, app):
    @app.task(limit=ONE, max_attempts=1)
    def work(tenant: str):
        ctx = dibs.context()
        for reason, options in {
            "not an option of a step": {"queue": "x"},
            "max_attempts": {"max_attempts": 0},
            "retry_on": {"retry_on": "OSError"},
            "this step has none": {"cost": 2},
            "can never fit": {"limit": TOKENS, "cost": 101},
            "needs the argument 'user'": {"limit": dibs.Limit("{user}", 1)},
            "already holds 'one:a'": {"limit": ONE},
        }.items():
            with pytest.raises(dibs.InvalidTask, match=reason):
                ctx.using(**options)
        limited = ctx.using(limit=TOKENS)
        with pytest.raises(dibs.InvalidTask, match="already holds 'tokens'"):
            limited.step("outer", lambda: limited.using(cost=2).step("inner", int))

    queue.finish(work.enqueue("a"))
    with pytest.raises(dibs.TaskFailed, match="this task has no limit"):
        queue.finish(app.task(name="free", max_attempts=1)(lambda: dibs.context().set_cost(1)).enqueue())


def test_a_direct_call_tries_again_at_once_and_needs_no_store():
    app, flaky = dibs.App("memory://"), Flaky(OSError())

    @app.task
    def work():
        dibs.context().set_cost(3)
        dibs.context().log("hello")
        return dibs.context().using(backoff=600, limit=ONE).step("s", flaky), dibs.current().name

    assert (work(), dibs.current(), app._session._opened) == ((2, "work"), None, None)
