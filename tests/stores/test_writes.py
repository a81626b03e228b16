"""One call stores what many handlers write, each part under its own token, and once."""

from dibs.core.records import SECOND, Bundle, Kind, Status, Step, Verdict
from dibs.core.writes import NewStep, Write, WriteBatch
from dibs.stores.contract import StepWrite
from tests.stores.driver import ids, message, token

GO = "signal:go"


def everything(job, data=b"v"):
    steps = [NewStep("s", data, b"info")]
    return Write(job.id, job.token, [data], data, appends=[("stream", data)], steps=steps)


def stored(q, task_id):
    detail = q.store.detail(task_id)
    lines = [entry.data for entry in detail.entries if entry.kind is Kind.LINE]
    return lines, detail.record.progress, q.messages("stream", task_id), q.steps(task_id)


def test_each_part_of_a_batch_is_guarded_by_its_own_token(q, clock):
    good, stale, cancelled, done, also_good = [q.start(task_id) for task_id in "abcde"]
    q.retry(stale, 9)
    q.cancel("c")
    q.complete(done)
    writes = [*map(everything, (good, stale, cancelled, done, also_good)), Write("nobody", token())]
    now, answers = q.store.write(WriteBatch("writer", 1, writes))
    assert now == clock.now
    assert [answer.verdict for answer in answers] == ["ok", "stale", "cancelled", "stale", "ok", "missing"]
    written, untouched = ([b"v"], b"v", [b"v"], {"s": b"v"}), ([], None, [], {})
    assert [stored(q, task_id) for task_id in "abcde"] == [written, *[untouched] * 3, written]


def test_a_resent_or_earlier_batch_changes_nothing(q):
    job, stale = q.start("a"), q.start("b")
    q.retry(stale, 9)
    first = WriteBatch("writer", 1, [everything(job), everything(stale)])
    second = WriteBatch("writer", 2, [Write("a", job.token, [b"2"], b"2", forget=["s"])])
    for _ in range(2):
        assert [answer.verdict for answer in q.store.write(first)[1]] == ["ok", "stale"]
    q.store.write(second)
    q.store.write(first)
    q.complete(job)
    assert [answer.verdict for answer in q.store.write(second)[1]] == ["ok"]
    assert (stored(q, "a"), q.tallies()["stale"]) == (([b"v", b"2"], b"2", [b"v"], {}), 1)


def test_a_step_that_exists_is_returned_unless_the_write_forgets_it_first(q, clock):
    job = q.start("a")
    assert q.write(job, steps=[NewStep("s", b"first", b"info")]).existing == []
    answer = q.write(job, steps=[NewStep("s", b"second"), NewStep("t", b"new")])
    assert answer.existing == [Step("s", b"first", clock.now, info=b"info", position=clock.now)]
    assert q.write(job, forget=["s", "never stored"], steps=[NewStep("s", b"third")]).existing == []
    assert list(q.steps("a").items()) == [("t", b"new"), ("s", b"third")]


def test_steps_keep_their_order_across_pages_though_the_clock_stands_or_steps_back(q, clock):
    job, began = q.start("a"), clock.now
    q.write(job, steps=[NewStep("z", b""), NewStep("y:1", b"")])
    q.store.signal("a", GO, b"1")
    clock.advance(-1)
    q.save_step("a", job.token, "x", b"")
    clock.advance(2)
    q.write(job, steps=[NewStep("w", b"")])
    _, steps, _ = q.store.steps("a")
    expected = [("z", 0), ("y:1", 1), (GO, 2), ("x", 3), ("w", SECOND)]
    assert [(step.name, step.position - began) for step in steps] == expected

    _, page, start = q.store.steps("a", limit=2)
    assert (page, q.store.steps("a", start, 2)[1]) == (steps[:2], steps[2:4])
    assert [q.store.steps("a", step.cursor)[1] for step in steps] == [steps[n + 1 :] for n in range(5)]


def test_a_claim_says_whether_a_task_may_have_steps(q):
    q.put_many(3)
    jobs = q.claim()
    assert [job.has_steps for job in jobs] == [False] * 3
    q.write(jobs[0], steps=[NewStep("s", b"")])
    q.save_step("t1", jobs[1].token, "s", b"")
    q.end(jobs[0], Kind.UNSTARTED, Status.QUEUED)
    q.bury(jobs[1])
    q.replay("t1")
    assert [(job.id, job.has_steps) for job in q.claim()] == [("t0", True), ("t1", True)]


def test_the_retry_of_a_task_with_no_steps_says_so_and_saves_reading_them(q):
    q.end(q.start("a"), Kind.FAILED, Status.RETRY_SCHEDULED)
    assert [(job.attempt, job.has_steps) for job in q.claim()] == [(2, False)]


def test_an_operator_adds_steps_only_to_a_task_that_was_never_claimed(q, clock):
    q.bury(q.start("ran"))
    q.replay("ran")
    q.put("new")
    copied = [NewStep("s", b"v", at=5)]
    answers = q.write_all(Write("ran", None, [b"line"], steps=copied), Write("new", None, steps=copied))
    assert [answer.verdict for answer in answers] == [Verdict.WRONG_STATE, Verdict.OK]
    assert stored(q, "ran") == ([], None, [], {})
    assert q.store.steps("new")[1] == [Step("s", b"v", 5, position=clock.now)]
    assert q.claim()[1].has_steps


def test_a_loaded_task_has_the_steps_that_came_with_it_or_after_it(q, another):
    q.put_many(2)
    target = another()
    target.store.load([Bundle(q.get("t0"), steps=[Step("s", b"v", 5)]), Bundle(q.get("t1"))])
    target.write_all(Write("t1", None, steps=[NewStep("s", b"v")]))
    assert [job.has_steps for job in target.claim()] == [True, True]


def test_a_step_is_stored_with_the_rest_of_its_write_and_its_messages_once(q):
    job = q.start("a")
    for data in (b"first", b"second"):
        verdict, step = q.store.save_step(StepWrite(everything(job, data), [], [message("c", data)]))
        assert (verdict, step.value, step.info) == (Verdict.OK, b"first", b"info")
    assert stored(q, "a") == ([b"first"], b"first", [b"first"], {"s": b"first"})
    assert q.messages("c") == [b"first"]


def test_a_task_that_is_no_longer_watched_is_not_waited_for_or_needed(q):
    job, dropped, kept = q.start("a"), q.start("dropped"), q.start("kept")
    q.store.watch("a", job.token, ["dropped", "kept"])
    q.write(job, unwatch=["dropped", "never watched"])
    q.suspend(job, "gather")
    q.complete(kept)
    q.take("a")
    q.complete(dropped)
    assert (q.delete("dropped"), q.delete("kept")) == (Verdict.OK, Verdict.NEEDED)


def test_a_large_batch_is_stored_whole(q):
    q.put_many(300)
    jobs = q.claim(300)
    answers = q.write_all(*(everything(job, job.id.encode()) for job in jobs))
    assert [answer.verdict for answer in answers] == [Verdict.OK] * 300
    assert stored(q, "t299") == ([b"t299"], b"t299", [b"t299"], {"s": b"t299"})


def test_a_task_that_continues_starts_afresh_with_its_logs_unread_signals_and_place(q):
    q.complete(q.start("parent"))
    q.retry(q.start("a", order="o", after=("parent",)))
    job, child = q.take("a"), q.start("child")
    q.put("behind", order="o")
    q.write_all(everything(job))
    q.store.watch("a", job.token, ["child"])
    for name in (GO, "signal:read"):
        q.store.signal("a", name, b"1")
    for _ in range(2):
        outcome = {"payload": b"next", "spec": b"spec", "forget": ("signal:read",)}
        assert q.end(job, Kind.CONTINUED, Status.QUEUED, **outcome) is Verdict.OK

    task = q.get("a")
    assert (task.attempts, task.error, task.open_edges) == (0, None, 0)
    assert q.kinds("a") == [Kind.FAILED, Kind.LINE, Kind.CONTINUED]
    assert stored(q, "a") == ([b"v"], b"v", [b"v"], {GO: b"1"})
    (job,) = q.claim()
    assert (job.id, job.payload, job.spec, job.attempt) == ("a", b"next", b"spec", 1)
    q.complete(child)
    assert (q.delete("child"), q.delete("parent")) == (Verdict.OK, Verdict.NEEDED)
    q.complete(job)
    assert ids(q.claim()) == ["behind"]
