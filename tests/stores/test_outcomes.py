import pytest

from dibs.core.exchange import Outcome
from dibs.core.records import KEEP_COMPLETED, MAX_ENTRIES, SECOND, Entry, Kind, Rule, Status, Verdict
from dibs.core.writes import Write
from tests.stores.driver import completion


@pytest.mark.parametrize("options", [{}, {"limits": (Rule("k", 1),)}], ids=["plain", "limited"])
def test_completion_keeps_the_result_and_clears_the_last_error(q, clock, options):
    q.retry(q.start("a", **options))
    job = q.take("a")
    clock.advance(2)
    assert q.complete(job, b"42") is Verdict.OK

    task = q.get("a")
    assert (task.status, task.result, task.error, task.attempts) == (Status.COMPLETED, b"42", None, 2)
    assert (task.finished_at, task.wake_at, task.token) == (clock.now, clock.now + KEEP_COMPLETED, job.token)
    assert q.kinds("a") == [Kind.FAILED]


def test_a_failure_is_recorded_with_its_attempt(q, clock):
    q.put("a")
    job, started = q.take("a", worker="w1"), clock.now
    clock.advance(2)
    q.retry(job, 10)

    task = q.get("a")
    assert (task.status, task.error, task.token) == (Status.RETRY_SCHEDULED, b"oops", None)
    assert (task.attempts, task.run_at, task.finished_at) == (1, clock.now + 10 * SECOND, None)
    assert q.store.detail("a").entries == [
        Entry(clock.now, Kind.FAILED, b"oops", 1, "w1", started, job.token)
    ]
    q.tick(9)
    assert q.claim() == []
    q.tick(1)
    assert q.take("a").attempt == 2


def test_a_dead_letter_keeps_its_payload_and_never_runs(q, clock):
    q.bury(q.start("a", payload=b"precious"))
    task = q.get("a")
    assert (task.status, task.error, task.payload) == (Status.DEAD_LETTER, b"fatal", b"precious")
    assert task.finished_at == clock.now
    q.tick(3600)
    assert q.claim() == []


@pytest.mark.parametrize(("kind", "claims"), [(Kind.RELEASED, 1), (Kind.SUSPENDED, 1), (Kind.UNSTARTED, 0)])
def test_giving_a_task_back_uses_no_attempt(q, kind, claims):
    q.end(q.start("a"), kind, Status.QUEUED, b"why")
    task = q.get("a")
    assert (task.status, task.attempts, task.claims, task.error) == (Status.QUEUED, 0, claims, None)
    assert (task.started_at is not None, task.worker is not None) == (bool(claims), bool(claims))
    assert q.take("a").attempt == 1


def test_a_crash_marks_the_task_until_an_attempt_ends_by_itself(q):
    q.end(q.start("a"), Kind.CRASHED, Status.RETRY_SCHEDULED, b"died")
    job = q.take("a")
    assert (job.suspect, job.attempt) == (True, 2)
    q.release(job)
    job = q.take("a")
    assert job.suspect
    q.retry(job)
    assert not q.take("a").suspect


def test_of_two_outcomes_for_one_attempt_the_first_stands(q):
    a, b = q.start("a"), q.start("b")

    def failure(job):
        return Outcome(job.id, job.token, Kind.FAILED, Status.DEAD_LETTER, b"no")

    reply = q.exchange(outcomes=[failure(a), completion(a), completion(b), failure(b), completion(b, b"2")])
    assert reply.settled == [Verdict.OK, Verdict.STALE, Verdict.OK, Verdict.STALE, Verdict.OK]
    assert q.status("a", "b") == [Status.DEAD_LETTER, Status.COMPLETED]
    assert q.get("b").result == b"1"


def test_lines_stand_among_the_endings_in_order(q):
    job = q.start("a")
    q.log("a", job.token, b"one")
    q.retry(job)
    assert q.log("a", None, b"two") is Verdict.OK
    assert [entry.data for entry in q.store.detail("a").entries] == [b"one", b"oops", b"two"]
    assert q.log("nobody", None, b"three") is Verdict.MISSING


def test_history_keeps_only_the_newest_entries(q):
    q.put("a")
    lines = [b"%d" % n for n in range(MAX_ENTRIES + 3)]
    for part in (lines[:2], lines[2:-1], lines[-1:]):
        q.write_all(Write("a", None, lines=part))
    assert [entry.data for entry in q.store.detail("a").entries] == lines[3:]


def test_the_latest_progress_is_kept(q):
    job = q.start("a")
    q.progress("a", job.token, b"1/3")
    q.progress("a", job.token, b"2/3")
    q.complete(job)
    assert q.get("a").progress == b"2/3"
