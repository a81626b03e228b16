"""No store call carries more than a few MB, and a read fetches only the fields that it needs."""

import inspect

import msgspec
import pytest

import dibs
from dibs import NewTask
from dibs.client import export
from dibs.client.writer import alone
from dibs.core.codec import Output
from dibs.core.writes import NewStep, Write
from dibs.stores.contract import Store
from dibs.testing import Harness

pytestmark = pytest.mark.shared

MB = 1 << 20
LARGE = "x" * (MB // 4)
COUNT = 32  # of large values, which makes 8 MB
LARGEST_CALL = 3 * MB


class Meter:
    """Notes the name, arguments and reply of each call to a client's store."""

    def __init__(self, client, monkeypatch):
        self.calls = []
        store = client._session.store
        for name, _ in inspect.getmembers(Store, inspect.isfunction):
            if not name.startswith("_"):
                monkeypatch.setattr(store, name, self._noting(name, getattr(store, name)))

    def _noting(self, name, method):
        def call(*args, **options):
            reply = method(*args, **options)
            self.calls.append((name, args, msgspec.msgpack.encode(reply)))
            return reply

        return call

    def sizes(self):
        """The size of each reply since the last look."""
        calls, self.calls = self.calls, []
        return [len(reply) for _, _, reply in calls]


@pytest.fixture
def meter(client, monkeypatch):
    return Meter(client, monkeypatch)


def complete(client, payload, result, count=COUNT, name="part"):
    """The ids of new tasks that have completed."""
    tasks = client.enqueue_many(NewTask(name, {"blob": payload}, key=str(n)) for n in range(count))
    while claim := client.claim(names=[name]):
        client.complete(claim.task.id, claim.token, result)
    return [task.id for task in tasks]


def with_steps_and_lines(client, steps=COUNT, lines=0, value=LARGE):
    """A running task with a large payload."""
    client.enqueue("agent", {"blob": LARGE})
    claim = client.claim(names=["agent"])
    for n in range(steps):
        step = NewStep(f"step:{n}", msgspec.json.encode(value))
        client._session.store.write(alone(Write(claim.task.id, claim.token, steps=[step])))
    for n in range(lines):
        client.log(claim.task.id, f"{n} {'m' * 3_000}", text="d" * 16_000)
    return claim


def test_a_fan_in_reads_no_payloads(client, meter):
    parents = complete(client, LARGE, 7)
    client.enqueue("total", {"parts": [Output(parent) for parent in parents]})
    meter.sizes()
    assert client.claim().task.payload == {"parts": [7] * COUNT}
    assert sum(meter.sizes()) < len(LARGE)


def test_large_results_arrive_whole_in_small_calls(client, meter):
    parents = complete(client, "", LARGE)
    meter.sizes()
    asked = [parents[0], "nobody", *parents]
    assert [task and (task.id, task.result) for task in client.get_many(asked)] == [
        None if task_id == "nobody" else (task_id, LARGE) for task_id in asked
    ]
    assert max(meter.sizes()) < LARGEST_CALL


def test_a_list_of_large_tasks_is_complete_and_comes_in_small_calls(client, meter):
    newest_first = [t.id for t in client.enqueue_many([NewTask("part", {"blob": LARGE})] * COUNT)][::-1]
    meter.sizes()
    first = client.list(limit=COUNT - 2)
    second = client.list(cursor=first.cursor)
    assert [task.id for task in (*first, *second)] == newest_first
    assert second.cursor is None
    assert {task.payload["blob"] for task in first} == {LARGE}
    assert max(meter.sizes()) < LARGEST_CALL


def test_a_count_by_key_reads_no_values(client, meter):
    complete(client, LARGE, LARGE, count=1)
    meter.sizes()
    assert client.count(key="0") == 1
    assert sum(meter.sizes()) < 5_000


def test_explain_and_logs_read_no_values(client, meter):
    claim = with_steps_and_lines(client, steps=2, lines=2)
    client.complete(claim.task.id, claim.token, LARGE)
    meter.sizes()
    assert client.explain(claim.task.id).message == "It has completed."
    assert sum(meter.sizes()) < 5_000
    assert [line.event for line in client.logs(claim.task.id)].count(None) == 2
    assert sum(meter.sizes()) < 50_000


def test_inspect_gathers_large_steps_and_a_long_history_in_small_calls(client, meter):
    claim = with_steps_and_lines(client, lines=250)
    meter.sizes()
    seen = client.inspect(claim.task.id)
    assert [(step.name, step.value) for step in seen.steps] == [(str(n), LARGE) for n in range(COUNT)]
    assert [int(line.message.split()[0]) for line in seen.logs if not line.event] == list(range(250))
    # The first call has a page of each.
    assert max(meter.sizes()) < 2 * LARGEST_CALL


def test_an_export_and_its_import_move_steps_and_history_in_small_calls(client, meter, url, monkeypatch):
    with_steps_and_lines(client, steps=12, lines=120)
    for _ in range(6):
        with_steps_and_lines(client, steps=4)
    meter.sizes()
    lines = list(export.export(client._session))
    assert max(meter.sizes()) < 2 * LARGEST_CALL

    with dibs.Client(url, namespace=f"{client.namespace}copy") as copy:
        loads = Meter(copy, monkeypatch)
        export.Import(copy._session, lambda _: None).run(lines)
        sent = [len(msgspec.msgpack.encode(args)) for name, args, _ in loads.calls if name == "load"]
        assert max(sent) < 2 * LARGEST_CALL
        copied = [copy.inspect(task.id) for task in client.list()]
        assert [len(seen.steps) for seen in copied] == [4] * 6 + [12]
        assert copied[-1].logs == client.logs(copied[-1].task.id)
        copy._session.store.drop()


@pytest.mark.stores("sqlite", "postgres")
@pytest.mark.parametrize("action", ["purge", "replay_many"])
def test_a_bulk_change_of_large_tasks_takes_a_few_at_a_time(client, meter, action):
    complete(client, LARGE, LARGE)
    meter.sizes()
    assert getattr(client, action)("completed") == COUNT
    done = [len(msgspec.msgpack.decode(reply)) for name, _, reply in meter.calls if name == "change"]
    assert (sum(done), client.count("completed")) == (COUNT, 0)
    assert max(done) <= COUNT / 2


@pytest.mark.stores("sqlite", "redis")
def test_duplicates_of_large_tasks_are_answered_whole(client, meter):
    ids = complete(client, "", LARGE)
    again = client.enqueue_many(NewTask("part", {"blob": ""}, key=str(n)) for n in range(COUNT))
    assert [(task.id, task.result) for task in again] == [(task_id, LARGE) for task_id in ids]
    later_reads = [len(reply) for name, _, reply in meter.calls if name == "get"]
    assert sum(later_reads) > 5 * MB
    assert max(later_reads) < LARGEST_CALL


def test_a_refused_signal_says_why(app, url):
    @app.task
    def wait():
        with pytest.raises(TimeoutError):
            dibs.context().receive("late", timeout=1)
        dibs.context().receive("never")

    with Harness(app, url=url) as queue:
        ref = wait.enqueue()
        app.client.signal(ref, "twice", 1)
        queue.advance(2)
        for name, cause, other in (("twice", "another value", "timed out"), ("late", "timed out", "another")):
            with pytest.raises(dibs.InvalidState, match=cause) as refusal:
                app.client.signal(ref, name, 2)
            assert other not in str(refusal.value)
