import threading

import pytest

import dibs
from dibs import NewTask, Status
from dibs.client.writer import alone
from dibs.core.writes import Write


@pytest.mark.parametrize(
    "task_id", ["0" * 32, "", "no such\0id", "\ud800", "x" * 10**5, None, 7], ids=lambda id: ascii(id)[:12]
)
def test_an_id_that_was_never_enqueued_is_not_found(client, task_id):
    token = "0" * 32
    calls = {"renew": [token], "complete": [token], "fail": [token, "no"], "release": [token]}
    calls |= {"log": ["line"], "signal": ["go"]}
    for method in [*calls, "get", "result", "logs", "cancel", "replay", "explain", "inspect"]:
        with pytest.raises(dibs.TaskNotFound) as caught:
            getattr(client, method)(task_id, *calls.get(method, []))
        assert len(str(caught.value).encode()) < 300
    task = client.enqueue("job")
    assert client.get_many([task_id, task]) == [None, task]


def test_result_waits_for_another_thread(client):
    task = client.enqueue("job")
    token = client.claim().token
    for timeout in (0, 0.02):
        with pytest.raises(TimeoutError, match=task.id):
            client.result(task, timeout)
    finisher = threading.Timer(0.02, client.complete, (task, token, {"rows": [1, "\0"]}))
    finisher.start()
    assert client.result(task) == {"rows": [1, "\0"]}
    finisher.join()


def test_result_raises_for_every_other_ending(client):
    dead, cancelled = client.enqueue("dead"), client.enqueue("cancelled")
    skipped = client.enqueue("skipped", after=dead)
    client.fail(dead, client.claim().token, KeyError("card"), retry=False)
    client.cancel(cancelled, "too late")
    for task, says in (
        (dead, "dead_letter: KeyError"),
        (cancelled, "too late"),
        (skipped, "upstream_failed"),
    ):
        with pytest.raises(dibs.TaskFailed, match=says) as caught:
            client.result(task, 0)
        assert caught.value.task == client.get(task)


@pytest.mark.parametrize("size", [1, 3, 6, 7])
def test_pages_hold_each_task_once_while_others_arrive(client, size):
    tasks = client.enqueue_many([NewTask("job")] * 6)
    seen, cursor = [], None
    while True:
        page = client.list(limit=size, cursor=cursor)
        assert 0 < len(page.items) <= size
        seen += page.items
        client.enqueue("newcomer")
        if (cursor := page.cursor) is None:
            break
    assert seen == tasks[::-1]


def test_a_page_may_be_larger_than_one_store_call(client):
    tasks = client.enqueue_many([NewTask("job")] * 1_001)
    assert len(client.list().items) == 100
    page = client.list(limit=1_000)
    assert page.items + client.list(cursor=page.cursor).items == tasks[::-1]


def test_list_and_count_agree_on_every_filter(client):
    a, b, c, d = client.enqueue_many(
        [
            NewTask("x", key="k"),
            NewTask("y", key="k"),
            NewTask("x", queue="q"),
            NewTask("y", queue="q", key="j"),
        ]
    )
    client.cancel(b)
    for wanted, found in [
        ({"status": "queued"}, [d, c, a]),
        ({"status": Status.CANCELLED}, [b]),
        ({"queue": "q"}, [d, c]),
        ({"name": "x"}, [c, a]),
        ({"key": "k"}, [b, a]),
        ({"key": "k", "status": "queued"}, [a]),
        ({"key": "k", "queue": "q"}, []),
        ({"name": "y", "queue": "q", "status": "queued"}, [d]),
        ({"name": "%"}, []),
    ]:
        assert [task.id for task in client.list(**wanted)] == [task.id for task in found], wanted
        assert client.count(**wanted) == len(found)
    assert client.list(key="k", cursor=client.list(key="k", limit=1).cursor).items == [a]


@pytest.mark.parametrize("tick", [0, 1])
def test_logs_tell_each_claim_failure_recovery_and_ending_among_the_lines(frozen, clock, tick):
    task = frozen.enqueue("job", backoff=0)
    token = frozen.claim("ann").token
    clock.advance(tick)
    frozen.log(task, "dialling", level="warning", port=7)
    frozen.fail(task, token, OSError("busy"))
    frozen.claim("bo", lease=1)
    clock.advance(2)
    token = frozen.claim("cy").token
    frozen.log(task, "through")
    clock.advance(tick)
    assert frozen.logs(task)[-2].message == "claimed by cy, attempt 3"
    frozen.complete(task, token)

    logs = frozen.logs(task)
    assert [(line.level, line.message) for line in logs if line.event != "lost"] == [
        ("info", "enqueued on default"),
        ("info", "claimed by ann, attempt 1"),
        ("warning", "dialling"),
        ("error", "attempt 1 failed: OSError: busy"),
        ("info", "claimed by bo, attempt 2"),
        ("info", "claimed by cy, attempt 3"),
        ("info", "through"),
        ("info", "attempt 3 completed"),
    ]
    assert logs[5].message.startswith("attempt 2 recovered")
    assert (logs[1].data, logs[2].data) == ({"worker": "ann", "attempt": 1}, {"port": 7})
    assert [(a.worker, a.outcome) for a in frozen.inspect(task).attempts] == [
        ("ann", "failed"),
        ("bo", "lost"),
        ("cy", "completed"),
    ]


def test_logs_survive_a_replay(frozen, clock):
    task = frozen.enqueue("job")
    frozen.complete(task, frozen.claim().token)
    clock.advance(1)
    frozen.replay(task)
    frozen.fail(task, frozen.claim().token, "no", retry=False)
    events = [line.event for line in frozen.logs(task)]
    assert events == ["enqueued", "claimed", "completed", "replayed", "claimed", "failed", "dead_letter"]


def test_a_log_line_is_never_refused_for_its_content_and_stays_small(client):
    class Mute:
        def __str__(self):
            raise RuntimeError

    task = client.enqueue("job")
    client.log(task, "\ud800" + "x" * 10**6, nan=float("nan"), odd={1}, big="x" * 10**6, fine=[1])
    client.log(task, Mute(), **{f"field{n}": n for n in range(50_000)})
    _, first, second = client.logs(task)
    assert (first.data["nan"], first.data["odd"], first.data["fine"]) == ("nan", "{1}", [1])
    assert second.data["field0"] == 0
    assert max(len(repr(first)), len(repr(second))) < 50_000


def test_progress_shows_on_the_task(client):
    task = client.enqueue("job")
    client._session.store.write(alone(Write(task.id, client.claim().token, progress=b"[3,10]")))
    assert (client.get(task).progress.done, client.get(task).progress.total) == (3, 10)


def test_stats_of_an_empty_store_are_zeros(client):
    stats = client.stats()
    assert stats.counts == dict.fromkeys(Status, 0)
    assert (stats.ready, stats.delayed, stats.queues, stats.durations.mean_run) == (0, 0, {}, None)


def test_stats_count_by_status_and_queue_with_durations(frozen, clock):
    done = frozen.enqueue("job", queue="a")
    frozen.enqueue_many([NewTask("job", queue="b"), NewTask("job", queue="b", delay=100)])
    frozen.enqueue("job", queue="b", delay=4)
    clock.advance(2)
    token = frozen.claim().token
    clock.advance(3)
    frozen.complete(done, token)

    stats = frozen.stats()
    assert (stats.counts["queued"], stats.counts["completed"], stats.counts["running"]) == (3, 1, 0)
    assert (stats.ready, stats.delayed, stats.oldest_age) == (2, 1, 5)
    assert (stats.queues["a"].ready, stats.queues["b"].ready) == (0, 2)
    assert (stats.durations.mean_wait, stats.durations.mean_run) == (2, 3)
    assert dict(stats.durations.run_buckets) == {0.01: 0, 0.1: 0, 1: 0, 10: 1, 60: 1, 600: 1}
