import asyncio
from dataclasses import dataclass
from datetime import date, timedelta
from decimal import Decimal

import pytest

import dibs
from dibs.client import admin

pytestmark = pytest.mark.usually("sqlite")


@dataclass
class Card:
    last4: str
    expires: date


@pytest.mark.usually("sqlite", "redis", "postgres")
def test_a_dead_letter_is_mended_and_goes_on_from_its_steps(queue, app, client):
    calls = []

    @app.task(max_attempts=1, tags=["to:{to}"])
    def send(to: str, total: Decimal):
        dibs.context().step("render", lambda: calls.append(to))
        assert "@" in to
        return f"{total} to {to}"

    ref = send.using(key="k").enqueue("ann", Decimal("9.90"))
    queue.run_until_idle()
    edited = client.edit(ref, payload={**ref.get().payload, "to": "ann@x"}, priority=3, queue="fast")
    assert (edited.status, edited.tags, edited.key, edited.queue) == ("dead_letter", ("to:ann",), "k", "fast")
    (line,) = [line for line in client.logs(ref) if line.event == "edited"]
    assert line.message == "edited: payload (to); priority from 0 to 3; queue from default to fast"
    client.replay(ref)
    assert (queue.finish(ref), calls) == ("9.90 to ann@x", ["ann"])
    assert send.using(key="k").enqueue("ann", Decimal("9.90")) == ref


def test_an_app_takes_each_argument_typed_or_as_json_and_refuses_a_misfit(queue, app, client):
    @app.task
    def pay(card: Card, total: Decimal) -> str:
        return f"{card.expires:%Y} {total + 1}"

    ref = pay.enqueue(Card("4242", date(2031, 1, 1)), Decimal(1))
    before = ref.get().payload
    for payload, cause in [
        ({**before, "total": "much"}, "argument 'total'"),
        ({**before, "totl": 1}, "'totl' of 'pay' is unknown"),
        ({"total": 1}, "'card' of 'pay' is missing"),
        ([1], "expected a dict"),
    ]:
        with pytest.raises(dibs.InvalidTask, match=cause):
            client.edit(ref, payload=payload, priority=1)
    assert (ref.get().payload, ref.get().priority) == (before, 0)
    asyncio.run(app.aclient.edit(ref, payload={**before, "total": Decimal("2.5")}))
    assert queue.finish(ref) == "2031 3.5"


@pytest.mark.parametrize("name", ["known", "unknown"])
def test_a_payload_over_the_limit_is_refused(app, client, name):
    app.task(name="known")(lambda a="", b="": None)
    app.configure(max_payload=100)
    with pytest.raises(dibs.TooLarge):
        client.edit(client.enqueue(name), payload={"a": "x" * 60, "b": "x" * 60})


def test_a_payload_keeps_its_parents_output_and_can_take_no_other(queue, app, client):
    @app.task
    def add(numbers: list[int], to: Decimal) -> str:
        return str(sum(numbers) + to)

    seven = app.task(name="seven", delay=5)(lambda: 7)
    parent, stranger = seven.enqueue(), seven.enqueue()
    ref, plain = add.enqueue([parent.output], Decimal(0)), add.using(after=parent).enqueue([], Decimal(0))
    for task, output in ((ref, stranger.output), (plain, parent.output)):
        with pytest.raises(dibs.InvalidTask, match=r"cannot take the \.output"):
            client.edit(task, payload={"numbers": [output], "to": "1"})
    assert client.edit(ref, payload={**ref.get().payload, "to": "100"}).status == "waiting"
    assert queue.finish(ref) == "107"
    assert queue.finish(add.ref(client.fork(ref, payload={**ref.get().payload, "to": "200"}))) == "207"


def test_a_delay_of_zero_runs_a_delayed_or_backing_off_task_now(queue, app, client, elapsed):
    job = app.task(name="job", delay=999, backoff=999)(lambda: 1 / (dibs.context().attempt - 1))
    ref = job.enqueue()
    for reason in ("delayed", "backoff"):
        assert client.explain(ref).reason == reason
        client.edit(ref, delay=0)
        queue.run_until_idle()
    assert (ref.result(0), elapsed()) == (1, 0)


@pytest.mark.usually("sqlite", "redis", "postgres")
def test_a_new_due_time_ends_one_backoff_of_a_step(queue, app, client, elapsed):
    tried = []

    def call():
        tried.append(elapsed())
        assert len(tried) == 3

    ref = app.task(name="job")(
        lambda: dibs.context().using(max_attempts=3, backoff=900).step("s", call)
    ).enqueue()
    queue.run_until_idle()
    client.edit(ref, delay=10)
    queue.advance(20)
    client.replay(client.cancel(ref))  # This resumes the run early, in a backoff that no edit has ended.
    queue.finish(ref)
    assert [round(seconds) for seconds in tried] == [0, 10, 910]
    assert [step.name for step in client.steps(ref)] == ["s"]


def test_an_edit_does_not_shorten_a_sleep_and_says_so(queue, app, client, elapsed):
    ref = app.task(name="job")(lambda: dibs.context().sleep("nap", 900)).enqueue()
    queue.run_until_idle()
    client.edit(ref, delay=0)
    assert "its handler sleeps" in client.logs(ref)[-1].message
    queue.finish(ref)
    assert elapsed() == 900


def test_an_edit_is_refused_with_its_cause(queue, client):
    task = client.enqueue("job")
    for given, cause in [
        ({}, "at least one"),
        ({"delay": 0, "run_at": queue.now}, "not both"),
        ({"queue": ""}, "queue: "),
    ]:
        with pytest.raises(dibs.InvalidTask, match=cause):
            client.edit(task, **given)
    token = client.claim().token
    with pytest.raises(dibs.InvalidState, match="it is running"):
        client.edit(task, priority=1)
    client.complete(task, token)
    with pytest.raises(dibs.InvalidState, match="has completed; fork it"):
        client.edit(task, priority=1)
    with pytest.raises(dibs.InvalidState, match="no due time; replay it"):
        client.edit(client.cancel(client.enqueue("job")), delay=0)
    with pytest.raises(dibs.TaskNotFound):
        client.edit("0" * 32, priority=1)


def test_a_repeated_request_edits_once_and_an_export_keeps_the_edit(queue, client):
    task, due = client.enqueue("job"), queue.now + timedelta(hours=1)
    client.edit(task, priority=1, request_id="r")
    client.edit(task, priority=2, run_at=due)
    assert client.edit(task, priority=1, request_id="r").priority == 2
    assert "in 60 min" in client.explain(task).message
    lines = []
    admin.export_tasks(client, lines.append)
    with dibs.Client("memory://") as other:
        admin.import_tasks(other, lines)
        assert other.get(task).run_at == due
        assert [line.data for line in other.logs(task)[1:]] == [
            {"priority": 1},
            {"priority": 2, "run_at": due.isoformat()},
        ]
