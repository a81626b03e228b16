"""Schedules that `put_schedule` stores, and pausing and triggering either kind."""

import asyncio
from dataclasses import dataclass
from datetime import UTC, date, datetime, timedelta

import msgspec
import pytest

import dibs
from dibs.client import key_values
from dibs.client.schedules import SCHEDULE
from dibs.core.records import BATCH_SIZE
from dibs.worker.scheduler import Scheduler

one_store = pytest.mark.stores("memory")


@dataclass
class Customer:
    id: int


@pytest.fixture
def tick(app):
    return app.task(name="tick")(lambda label="": label)


def fired(client):
    """The minute and label of each task, oldest first."""
    tasks = reversed(list(client.list(name="tick", limit=1_000)))
    return [(task.run_at.hour * 60 + task.run_at.minute, task.payload.get("label")) for task in tasks]


def minutes(client):
    return [minute for minute, _ in fired(client)]


@pytest.fixture(params=["stored", "declared"])
def make(request, queue, app, client, tick):
    """Makes the schedule "s", of each kind in turn."""

    def make(**settings):
        if request.param == "stored":
            client.put_schedule("s", "tick", **settings)
        else:
            app.schedule(tick, name="s", **settings)
        queue.run_until_idle()

    return make


def test_a_stored_schedule_ticks_with_its_options_until_it_is_deleted(queue, client, tick):
    made = client.put_schedule(
        "report:42",
        "tick",
        "0 9 * * 1",
        tz="Europe/Berlin",
        payload={"label": "42"},
        queue="mail",
        priority=3,
        delay=60,
        tags=["customer:{label}"],
        headers={"from": "settings"},
    )
    monday = datetime(2030, 1, 7, 8, tzinfo=UTC)
    assert (made.stored, made.queue, made.payload) == (True, "mail", {"label": "42"})
    assert made.upcoming == [monday + timedelta(weeks=weeks) for weeks in range(3)]
    queue.advance(timedelta(days=7))
    (task,) = client.list(tag="customer:42")
    assert (task.result, task.queue, task.priority, task.headers) == ("42", "mail", 3, {"from": "settings"})
    assert task.started_at == monday + timedelta(seconds=60)
    after = client.get_schedule("report:42")
    assert (after.last_tick, after.last_task) == (monday, task.id)
    client.delete_schedule("report:42")
    queue.advance(timedelta(days=7))
    assert (client.schedules(), client.stats().totals.completed) == ([], 1)


@one_store
def test_a_handler_gives_its_options_and_takes_a_typed_payload(queue, app, client):
    @app.task(queue="mail", fair="{plan}")
    def report(customer: Customer, since: date, plan: str = "free") -> str:
        return f"{customer.id} {since:%Y} {dibs.context().tick:%F}"

    typed = {"customer": Customer(7), "since": date(2020, 1, 1)}
    client.put_schedule("typed", report, "@daily", payload=typed)
    client.put_schedule("json", report, "@daily", payload=client.get_schedule("typed").payload)
    with pytest.raises(dibs.InvalidTask, match="since"):
        client.put_schedule("bad", report, "@daily", payload=typed | {"since": Customer(1)})
    queue.advance(timedelta(days=1))
    assert [(t.result, t.queue, t.fair) for t in client.list()] == [("7 2020 2030-01-02", "mail", "free")] * 2


def test_putting_the_same_times_again_loses_no_tick_and_new_times_do_not_catch_up(queue, client, tick):
    for label in "ab":
        client.put_schedule("s", "tick", every=600, payload={"label": label})
        queue.jump(600)
    client.put_schedule("s", "tick", every=600, payload={"label": "c"}, catch_up=5)
    queue.run_until_idle()
    queue.jump(300)
    client.put_schedule("s", "tick", every=60, payload={"label": "d"}, catch_up=5)
    queue.advance(60)
    assert fired(client) == [(10, "c"), (20, "c"), (26, "d")]


def test_the_ticks_of_a_pause_never_run(queue, client, make):
    make(every=60, catch_up=10)
    queue.advance(60)
    paused = client.pause_schedule("s")
    assert (paused.paused, paused.upcoming) == (True, [])
    queue.advance(150)
    assert client.resume_schedule("s").upcoming[0].minute == 4
    queue.advance(30)
    assert minutes(client) == [1, 4]


@one_store
def test_resuming_a_schedule_that_is_not_paused_loses_no_tick(queue, client, make):
    make(every=60)
    queue.jump(60)
    client.resume_schedule("s")
    queue.run_until_idle()
    assert minutes(client) == [1]


@one_store
def test_a_pause_outlasts_a_new_definition_and_a_year(queue, app, client, tick):
    app.schedule(tick, every=60, name="s")
    client.pause_schedule("s")  # No worker has run yet, but the app's own client knows the schedule.
    queue.jump(timedelta(days=500))
    queue.advance(120)
    assert client.put_schedule("s", "tick", every=30).paused
    queue.advance(120)
    assert client.count() == 0


def test_a_trigger_runs_now_even_in_a_pause_and_moves_no_tick(queue, client, make):
    make(every=600, payload={"label": "x"})
    client.pause_schedule("s")
    queue.jump(60)
    task = client.trigger_schedule("s", request_id="r")
    queue.advance(60)
    assert client.trigger_schedule("s", request_id="r").id == task.id
    assert client.result(task, 0) == "x"
    client.resume_schedule("s")
    queue.advance(480)
    assert minutes(client) == [1, 10]


@pytest.mark.shared
@pytest.mark.usually("sqlite")
def test_a_client_without_the_code_pauses_and_triggers_a_declared_schedule(queue, app, client, tick, url):
    app.schedule(tick.using(queue="mail"), every=60, payload={"label": "x"})
    queue.run_until_idle()
    with dibs.Client(url, namespace=client.namespace) as other:
        other._session.clock = app._session.clock
        other.pause_schedule("tick")
        task = other.trigger_schedule("tick")
        with pytest.raises(dibs.InvalidState, match="declared in code"):
            other.delete_schedule("tick")
    queue.advance(120)
    assert [(one.id, one.queue, one.result) for one in client.list()] == [(task.id, "mail", "x")]


@one_store
def test_a_triggered_task_counts_as_running(queue, app, client):
    app.task(name="tick")(lambda: dibs.context().sleep("work", 90))
    client.put_schedule("s", "tick", every=60, skip_if_running=True)
    client.trigger_schedule("s")
    queue.advance(120)
    assert (client.count(), client.get_schedule("s").skipped) == (2, 1)


@one_store
def test_a_stored_schedule_outranks_the_code_until_it_is_deleted(queue, app, client, tick, caplog):
    app.schedule(tick, every=60, payload={"label": "code"})
    queue.advance(60)
    with pytest.raises(dibs.InvalidState, match="already a schedule"):
        client.put_schedule("tick", "tick", every=120, replace=False)
    client.put_schedule("tick", "tick", every=120, payload={"label": "store"})
    queue.advance(180)
    client.delete_schedule("tick")
    queue.advance(60)
    assert fired(client) == [(1, "code"), (2, "store"), (4, "store"), (5, "code")]
    assert caplog.text.count("outranks the one in the code") == 1


def test_a_repeated_request_does_not_undo_what_followed_it(client):
    first = client.put_schedule("s", "tick", every=60, request_id="put")
    client.pause_schedule("s", request_id="pause")
    client.resume_schedule("s")
    client.delete_schedule("s", request_id="delete")
    latest = client.put_schedule("s", "tick", every=30)
    assert client.put_schedule("s", "tick", every=60, request_id="put") == first
    assert client.pause_schedule("s", request_id="pause").paused
    client.delete_schedule("s", request_id="delete")
    assert client.schedules() == [latest]


@one_store
def test_a_handler_can_store_a_schedule_but_is_warned_if_it_declares_one(queue, app, client, tick):
    @app.task
    def subscribe():
        client.put_schedule("stored", tick, every=60)
        with pytest.warns(RuntimeWarning, match="client.put_schedule"):
            app.schedule(tick, "@yearly")

    ref = subscribe.enqueue()
    queue.advance(150)
    ref.result(0)
    assert [task.started_at.minute for task in client.list(name="tick")] == [2, 1]


def test_pages_list_both_kinds_by_name(queue, app, client, tick):
    names = ["Z", "a/b", "a:1", "code", "é", "日"]
    app.schedule(tick, every=60, name="code")
    queue.run_until_idle()
    for name in set(names) - {"code"}:
        client.put_schedule(name, "tick", every=60)
    pages = [client.schedules(limit=4), client.schedules(limit=4, after="code")]
    assert [[one.name for one in page] for page in pages] == [names[:4], names[4:]]
    assert [one.name for one in client.schedules() if not one.stored] == ["code"]


def test_more_than_a_batch_of_schedules_and_of_ticks_all_fire(queue, client):
    client.put_schedule("often", "often", every=1, catch_up=1_000)
    client.put_schedule("first", "rarely", every=600)
    _, model = key_values.get(client._session.store, SCHEDULE, "first")
    client._session.store.write_key_values(
        [key_values.change(SCHEDULE, f"s{n}", model.value, due_at=model.due_at) for n in range(BATCH_SIZE)]
    )
    queue.jump(600)
    queue.run_until_idle()
    assert (client.count(name="rarely"), client.count(name="often")) == (BATCH_SIZE + 1, 600)
    assert len(client.schedules(1)) == BATCH_SIZE + 2


@pytest.mark.parametrize(
    ("change", "expected"),
    [
        (lambda client: client.put_schedule("s", "tick", every=60, payload={"label": "new"}), [(1, "new")]),
        (lambda client: client.pause_schedule("s"), []),
        (lambda client: client.delete_schedule("s"), []),
        (lambda client: Scheduler(client._session).fire(), [(1, "old")]),
        (lambda client: client.delete_schedule("s") or client.put_schedule("s", "tick", every=60), []),
    ],
    ids=["replace", "pause", "delete", "another worker", "delete and put"],
)
def test_a_change_between_a_workers_read_and_its_write_wins(queue, client, monkeypatch, change, expected):
    client.put_schedule("s", "tick", every=60, payload={"label": "old"})
    queue.jump(60)
    before_next_write(client, monkeypatch, lambda: change(client))
    for _ in range(2):
        Scheduler(client._session).fire()
    assert fired(client) == expected


@pytest.mark.parametrize("verb", ["replace", "pause"])
def test_a_tick_between_a_clients_read_and_its_write_is_not_repeated(queue, client, monkeypatch, verb):
    client.put_schedule("s", "tick", every=60, payload={"label": "old"})
    queue.jump(60)
    before_next_write(client, monkeypatch, Scheduler(client._session).fire)
    if verb == "pause":
        changed = client.pause_schedule("s")
    else:
        changed = client.put_schedule("s", "tick", every=60, payload={"label": "new"})
    queue.advance(60)
    assert changed.last_tick.minute == 1
    assert fired(client) == [(1, "old"), (2, "new")][: 1 if verb == "pause" else 2]


def before_next_write(client, monkeypatch, act):
    store, waiting = client._session.store, [act]
    write = store.write_key_values

    def interrupted(writes):
        if waiting and writes[0].kind == SCHEDULE:
            waiting.pop()()
        return write(writes)

    monkeypatch.setattr(store, "write_key_values", interrupted)


@pytest.mark.parametrize(
    ("damage", "error"),
    [
        (lambda value: b"\xff[", "cannot be read"),
        (lambda value: value.replace(b'"UTC"', b'"Mars/Olympus"'), "not a known time zone"),
        (lambda value: msgspec.json.encode(msgspec.json.decode(value) | {"template": 7}), "Expected"),
    ],
    ids=["bytes", "zone", "task"],
)
def test_a_damaged_schedule_says_why_and_stops_no_other(queue, client, tick, caplog, damage, error):
    for name in "abc":
        client.put_schedule(name, "tick", "* * * * *", payload={"label": name})
    store = client._session.store
    _, entry = key_values.get(store, SCHEDULE, "b")
    store.write_key_values([key_values.change(SCHEDULE, "b", damage(entry.value), due_at=entry.due_at)])
    queue.advance(120)
    assert sorted(fired(client)) == [(1, "a"), (1, "c"), (2, "a"), (2, "c")]
    first, damaged, last = client.schedules()
    assert (first.error, last.error) == (None, None)
    assert error in damaged.error
    assert "the schedule 'b' could not be fired" in caplog.text
    assert client.put_schedule("b", "tick", "* * * * *", payload={"label": "b"}).error is None
    queue.advance(60)
    assert (3, "b") in fired(client)


def test_stored_schedules_follow_a_step_back_that_no_worker_saw(frozen, clock):
    start = clock.now = clock.now // (60 * 10**6) * 60 * 10**6
    frozen.put_schedule("s", "tick", every=60)
    for minute in (1, 2, -60, -59, 1, 2, 3):
        clock.now = start + minute * 60 * 10**6
        Scheduler(frozen._session).fire()
    ticks = [round(task.run_at.timestamp() - start / 10**6) // 60 for task in frozen.list()]
    assert [minute for minute in reversed(ticks) if minute] == [1, 2, -59, 3]


@one_store
def test_an_idle_worker_reads_no_schedule_that_is_not_due(queue, client, monkeypatch):
    for number in range(20):
        client.put_schedule(f"s{number}", "tick", "@daily")
    store, pages = client._session.store, []
    read = store.read_key_values
    monkeypatch.setattr(store, "read_key_values", lambda query: pages.append(read(query)) or pages[-1])
    assert Scheduler(client._session).fire() == 86_400
    assert [page.entries for page in pages] == [[]] * len(pages)


@one_store
def test_each_call_has_a_coroutine(app, tick):
    async def main(client=app.aclient):
        await client.put_schedule("s", tick, every=60, payload={"label": "x"}, priority=2)
        assert (await client.pause_schedule("s")).paused
        assert (await client.trigger_schedule("s")).priority == 2
        assert [await client.resume_schedule("s")] == await client.schedules(limit=1)
        await client.delete_schedule("s")
        with pytest.raises(dibs.ScheduleNotFound):
            await client.get_schedule("s")

    asyncio.run(main())


@one_store
@pytest.mark.parametrize("verb", ["get", "delete", "pause", "resume", "trigger"])
def test_a_missing_schedule_is_an_error(client, verb):
    with pytest.raises(dibs.ScheduleNotFound, match="'nope'"):
        getattr(client, f"{verb}_schedule")("nope")


@one_store
@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"every": None}, "either cron or every"),
        ({"every": None, "cron": "0 0 30 2 *"}, "cron: '0 0 30"),
        ({"tz": "Mars/Olympus"}, "tz:"),
        ({"name": ""}, "name:"),
        ({"task": print}, "task:"),
        ({"payload": [1]}, "payload"),
        ({"catch_up": 1_001}, "catch_up:"),
        ({"skip_if_running": "no"}, "skip_if_running:"),
        ({"key": "k"}, "key: a stored schedule"),
        ({"run_at": datetime(2031, 1, 1, tzinfo=UTC)}, "run_at: a stored schedule"),
        ({"fair": "{tenant}"}, "tenant"),
        ({"prority": 1}, "did you mean priority"),
    ],
)
def test_a_bad_schedule_is_refused_and_leaves_the_old_one(client, settings, message):
    old = client.put_schedule("s", "tick", every=30)
    with pytest.raises(dibs.InvalidTask, match=message):
        client.put_schedule(**{"name": "s", "task": "tick", "every": 60} | settings)
    assert client.schedules() == [old]


@one_store
def test_a_schedule_cannot_take_an_output(client, tick):
    for task in (tick, "tick"):
        with pytest.raises(dibs.InvalidTask, match="output"):
            client.put_schedule("s", task, every=60, payload={"label": tick.enqueue().output})


@pytest.mark.parametrize("option", [{"unique": "u"}, {"debounce": dibs.Debounce("d", quiet=999)}])
def test_the_last_task_is_never_a_tick_that_an_existing_task_answered(queue, client, option):
    other = client.enqueue("unserved", **option)
    client.put_schedule("s", "unserved", every=60, catch_up=5, **option)
    queue.advance(60)
    assert client.get_schedule("s").last_task is None
    client.cancel(other)
    queue.jump(180)
    queue.run_until_idle()
    (own,) = client.list("queued")
    assert client.get_schedule("s").last_task == own.id
    queue.advance(60)
    found = client.get_schedule("s")
    assert (found.last_task, found.last_tick.minute) == (own.id, 5)


@one_store
def test_the_task_that_answers_a_trigger_counts_as_running(queue, client):
    other = client.enqueue("unserved", unique="u")
    client.put_schedule("s", "unserved", every=60, skip_if_running=True, unique="u")
    assert client.trigger_schedule("s").id == other.id
    queue.advance(60)
    assert client.get_schedule("s").skipped == 1


@one_store
def test_a_trigger_is_stored_with_its_step_or_batch(queue, app, client):
    client.put_schedule("s", "unserved", "@yearly")

    def trigger():
        client.trigger_schedule("s")
        assert dibs.context().attempt == 2

    app.task(name="job", backoff=0)(lambda: dibs.context().step("trigger", trigger)).enqueue()
    queue.run_until_idle()
    with pytest.raises(KeyError), app.batch():
        client.trigger_schedule("s")
        raise KeyError
    assert client.count(name="unserved") == 1
