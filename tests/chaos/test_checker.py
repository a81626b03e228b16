"""The edges of the rules, and what each fault may excuse, on small histories with exact times.

test_breakages.py shows that each rule catches a store that is really broken.
"""

import random

import msgspec
import pytest

from dibs.core.records import SECOND, Kind, Rule, Status
from tests.chaos.causes import PLANNED
from tests.chaos.checker import check
from tests.chaos.evidence import Attempt, Evidence, Kept
from tests.chaos.history import (
    EPOCH,
    LEASE,
    SERVER,
    STEP,
    Acked,
    Changed,
    Deleting,
    Fault,
    Granted,
    Indexed,
    Lingered,
    Raised,
    Sending,
    Stalled,
    Started,
    StepGave,
    StepRan,
    Weighted,
    Wrote,
    unstepped,
)
from tests.chaos.key_rules import SHARE_BOUND

PID = 7


def at(beats):
    return round(beats * LEASE / 1.5 * SECOND)


class Story:
    """Times are in beats, and a lease is 1.5 of them."""

    def __init__(self):
        self.tasks, self.events, self.fence = [], [], 0
        self.balance, self.locks = None, False

    def task(self, name="plain", label=None, **facts):
        task_id = f"task-{len(self.tasks)}"
        self.tasks.append(Kept(task_id, name, label or task_id, Status.QUEUED, [], **facts))
        self.events.append(Acked(task_id, label or task_id))
        return self.tasks[-1]

    def attempt(self, task, began, ended, kind=Kind.COMPLETED, error=None, worker="a"):
        self.fence += 1
        token = f"token-{self.fence}"
        task.attempts.append(Attempt(token, worker, at(began), at(ended), kind, error))
        self.events += [
            Granted(task.id, token, self.fence, at(began)),
            Started(task.id, token, PID, at(began)),
        ]
        if kind is Kind.COMPLETED:
            task.status, task.result, task.finished_at = Status.COMPLETED, [self.fence], at(ended)
            self.events.append(Wrote(task.id, token, "completed", True, at(ended)))
        return task.attempts[-1]

    def done(self, name="plain", began=0, ended=1, **facts):
        task = self.task(name, **facts)
        self.attempt(task, began, ended)
        return task

    def sent(self, task, began, ended, label=None):
        """An enqueue that was in flight for this time returned the task."""
        label = label or task.label
        self.events = [event for event in self.events if event != Acked(task.id, task.label)]
        self.events += [Sending(label, at(began)), Acked(task.id, label, at(ended))]
        return task

    def replaced(self, name="plain"):
        """Claim 1 is frozen past its lease, and claim 2 completes the task."""
        task = self.task(name)
        self.events.append(fault("freeze claimer", 0.5, 3))
        self.attempt(task, 0, 2, Kind.LOST)
        self.attempt(task, 2, 4, worker="b")
        return task

    @property
    def evidence(self):
        return Evidence(self.tasks, self.events, self.balance, self.locks)

    def broken(self):
        return {violation.rule for violation in check(self.evidence)}


def fault(kind, began, ended=None, victim="a", pid=0):
    return Fault(kind, victim, at(began), at(ended or began), pid)


def stall(began, ended, worker="a"):
    return Stalled(worker, at(began), at(ended))


@pytest.fixture
def story():
    return Story()


@pytest.mark.parametrize("status", [Status.QUEUED, Status.RUNNING, Status.DEAD_LETTER])
def test_an_acknowledged_task_must_complete(story, status):
    story.task().status = status
    assert story.broken() == {"no_task_is_lost"}


def test_the_result_must_be_the_newest_claims(story):
    task = story.replaced()
    assert not story.broken()
    task.result = [1]
    assert story.broken() == {"one_outcome_from_the_newest_claim"}


def test_only_one_claim_may_complete(story):
    task = story.replaced()
    story.events.append(Wrote(task.id, "token-1", "completed", True, at(5)))
    assert story.broken() == {"one_outcome_from_the_newest_claim", "no_stale_write_is_accepted"}


@pytest.mark.parametrize("what", ["failed", "released", "renewal", "step"])
def test_a_stale_write_must_be_refused(story, what):
    task = story.replaced()
    story.events.append(Wrote(task.id, "token-1", what, False, at(3)))
    assert not story.broken()
    story.events[-1].accepted = True
    assert story.broken() == {"no_stale_write_is_accepted"}


def test_a_claim_whose_reply_was_lost_may_be_renewed_only_until_the_next(story):
    task = story.replaced()
    story.events = [e for e in story.events if not (isinstance(e, Granted) and e.token == "token-1")]
    story.events.append(Wrote(task.id, "token-1", "renewal", True, at(0)))
    assert "no_stale_write_is_accepted" not in story.broken()
    story.events[-1].sent = at(3)
    assert "no_stale_write_is_accepted" in story.broken()


def test_an_outcome_may_be_resent_after_the_next_claim(story):
    task = story.task()
    story.attempt(task, 0, 1, Kind.FAILED, "Planned")
    story.attempt(task, 2, 3)
    story.events += [Raised("token-1", "Planned", at(1)), Wrote(task.id, "token-1", "failed", True, at(4))]
    assert not story.broken()


def test_claims_of_one_task_must_not_overlap(story):
    story.replaced().attempts[0].ended = at(2.5)
    assert story.broken() == {"one_claim_at_a_time"}


def test_no_fault_excuses_a_lease_that_is_cut_short(story):
    task = story.replaced()
    story.events.append(Wrote(task.id, "token-1", "renewal", True, at(0.4), expiry=at(1.9)))
    assert not story.broken()
    story.events[-1].expiry = at(2.1)
    assert story.broken() == {"no_lease_is_cut_short"}


def test_one_claim_must_start_once(story):
    task = story.done()
    story.events.append(Started(task.id, "token-1", PID, at(0.5)))
    assert story.broken() == {"every_repeat_has_a_cause"}


def test_a_claim_that_started_must_not_be_given_back_as_unstarted(story):
    task = story.task()
    story.attempt(task, 0, 1, Kind.UNSTARTED)
    story.attempt(task, 1, 2)
    assert story.broken() == {"every_repeat_has_a_cause"}


LOST, CRASHED, STOPPED = (Kind.LOST, None), (Kind.CRASHED, "WorkerCrashed"), (Kind.RELEASED, "Interrupted")
STEPS = [fault("clock back", 9, victim=SERVER), fault("clock forward", 11.5, victim=SERVER)]


@pytest.mark.parametrize(
    ("ending", "events", "cause"),
    [
        (LOST, [], None),
        (LOST, [fault("kill worker", 11)], "kill worker"),
        (LOST, [fault("kill worker", 11, victim="b")], None),
        (LOST, [fault("kill worker", 13)], None),
        (LOST, [fault("kill child", 11, pid=PID)], None),
        (LOST, [fault("terminate", 11)], None),
        (LOST, [fault("freeze tree", 10.2, 13)], "freeze tree"),
        (LOST, [fault("freeze tree", 7, 9.5)], None),
        (LOST, [fault("freeze tree", 11.9, 14)], None),
        (LOST, [fault("cut", 11)], None),
        (LOST, [fault("crash server", 11, 11.1, SERVER), stall(11, 11.2)], None),
        (LOST, [fault("crash server", 10, 12, SERVER), stall(10, 12)], "crash server"),
        (LOST, [fault("silence", 10, 12), stall(10, 12)], "silence"),
        (LOST, [fault("silence", 10, 12, "b"), stall(10, 12)], None),
        (LOST, [fault("drop replies", 10, 12), stall(10, 12)], "drop replies"),
        (LOST, [fault("partition", 10, 12, "b"), stall(10, 12)], None),
        (LOST, [fault("packet loss", 10, 12), stall(10, 10.5)], None),
        (LOST, [fault("isolate server", 10, 12, SERVER), stall(10, 12)], "isolate server"),
        (LOST, [stall(10, 12)], None),
        (LOST, [fault("slow link", 10, 12), stall(10, 12)], None),
        (LOST, STEPS, None),
        (LOST, [*STEPS, stall(10, 12)], None),
        (LOST, [*STEPS, fault("slow link", 10, 12)], None),
        (LOST, [*STEPS, fault("cut", 10, 10.1)], None),
        (LOST, [*STEPS, fault("silence", 11.4, 14)], None),
        (LOST, [*STEPS, fault("silence", 8, 10, "b")], None),
        (LOST, [*STEPS, fault("silence", 8, 11.6, "b")], "clock forward"),
        (LOST, [stall(10, 12, "b")], None),
        (LOST, [stall(10, 10.3), stall(10, 10.4), stall(10, 10.5)], None),
        (CRASHED, [fault("kill child", 11, pid=PID)], "kill child"),
        (CRASHED, [fault("kill child", 11, pid=PID + 1)], None),
        (CRASHED, [fault("kill child", 5, pid=PID)], None),
        (STOPPED, [fault("terminate", 11, 13)], "terminate"),
        (STOPPED, [fault("terminate", 11.9, 13)], None),
        (STOPPED, [fault("terminate", 11.8, 13)], None),
        (STOPPED, [fault("terminate", 11.8, 13), Raised("token-1", "Suspend", at(11.99))], "terminate"),
        (STOPPED, [fault("terminate", 11.8, 13), Raised("token-1", "Suspend", at(11.9))], None),
        ((Kind.FAILED, "Planned"), [Raised("token-1", "Planned", at(12))], PLANNED),
        ((Kind.SUSPENDED, None), [], None),
        ((Kind.FAILED, "KeyError"), [fault("freeze tree", 10, 13)], None),
        ((Kind.FAILED, "TimeoutError"), [Raised("token-1", "TimeoutError", at(11))], None),
        (
            (Kind.FAILED, "TimeoutError"),
            [Raised("token-1", "TimeoutError", at(11.6)), *STEPS],
            "clock forward",
        ),
        ((Kind.FAILED, "TimeoutError"), [Raised("token-1", "TimeoutError", at(11)), STEPS[0]], None),
        (
            (Kind.FAILED, "TimeoutError"),
            [Raised("token-1", "TimeoutError", at(11)), fault("delay", 10, 12)],
            "delay",
        ),
        (
            (Kind.FAILED, "TimeoutError"),
            [Raised("token-1", "TimeoutError", at(10.1)), fault("delay", 10, 12)],
            None,
        ),
    ],
)
def test_a_repeat_needs_a_cause_that_could_have_touched_it(story, ending, events, cause):
    task = story.task()
    first = story.attempt(task, 10, 12, *ending)
    story.attempt(task, 20, 21)
    story.events += events
    assert story.evidence.causes.of(first) == cause
    assert story.broken() == (set() if cause else {"every_repeat_has_a_cause"})


def test_a_frozen_holder_of_a_lock_explains_only_those_who_waited(story):
    story.locks = True
    attempt = story.attempt(story.task(), 10, 12, Kind.LOST)
    story.events.append(fault("freeze inline", 10, 13, "b"))
    assert story.evidence.causes.of(attempt) is None
    story.events.append(stall(10, 13))
    assert story.evidence.causes.of(attempt) == "freeze inline"


def test_a_clock_step_may_cut_a_lease_short_only_through_someone_who_missed_it(story):
    task = story.task()
    story.attempt(task, 11, 11.6, Kind.LOST)
    story.attempt(task, 12, 13)
    story.events += STEPS
    assert story.broken() == {"every_repeat_has_a_cause", "no_lease_is_cut_short"}
    story.events.append(fault("freeze inline", 8.9, 11.6, "b"))
    assert not story.broken()


@pytest.mark.parametrize(("heard", "cause"), [(11.4, None), (11.9, "clock forward")])
def test_a_forward_step_may_cost_a_claim_whose_reply_is_on_its_way(story, heard, cause):
    task = story.task()
    task.attempts.append(lost := Attempt("token", "a", at(10), at(12), Kind.LOST))
    story.events += [*STEPS, Granted(task.id, "token", 1, at(heard))]
    assert story.evidence.causes.of(lost) == cause


def test_a_forward_step_does_not_excuse_a_claim_that_arrived_in_time_to_be_renewed(story):
    task = story.task()
    task.attempts.append(lost := Attempt("token", "a", at(11.4), at(13.5), Kind.LOST))
    story.events += [*STEPS, Granted(task.id, "token", 1, at(11.6))]
    assert story.evidence.causes.of(lost) is None


@pytest.mark.parametrize("missing", [None, "partition", "clock forward"])
def test_a_claim_that_nobody_asked_for_needs_a_partition_and_a_forward_step(story, missing):
    story.task().attempts.append(lost := Attempt("token", "a", at(12), at(14), Kind.LOST))
    story.events += [event for event in (*STEPS, fault("partition", 7.5, 10)) if event.kind != missing]
    assert story.evidence.causes.of(lost) == (None if missing else "clock forward")


def test_only_a_forward_step_may_make_a_resent_claim_act_twice(story):
    first, second = story.task(), story.task()
    story.events += [fault("silence", 0, 2), stall(0, 2)]
    token = story.attempt(second, 2, 3).token
    first.attempts.append(Attempt(token, "a", at(0), at(2.5), Kind.LOST))
    story.attempt(first, 4, 5)
    story.tasks.reverse()
    assert story.broken() == {"no_stale_write_is_accepted"}
    story.events += [fault("clock back", -5, victim=SERVER), fault("clock forward", 1, victim=SERVER)]
    assert not story.broken()


@pytest.mark.parametrize("steps", [-1, 0, 1])
def test_a_stamp_from_a_stepped_clock_is_put_in_its_true_place(steps):
    assert unstepped(EPOCH + at(100) + steps * STEP * SECOND) == EPOCH + at(100)


@pytest.mark.parametrize(
    ("event", "fence"), [(StepRan, 2), (StepRan, 1), (StepGave, 2)], ids=["later", "twice", "value"]
)
def test_a_finished_step_must_stand(story, event, fence):
    task = story.replaced()
    task.steps = {"think": 1}
    story.events += [StepRan(task.id, "think", 1), StepGave(task.id, "think", 1)]
    assert not story.broken()
    story.events.append(event(task.id, "think", fence))
    assert story.broken() == {"a_finished_step_stands"}


def test_a_step_that_was_not_stored_may_run_again(story):
    task = story.replaced()
    task.steps = {"think": 2}
    story.events += [StepRan(task.id, "think", 1), StepRan(task.id, "think", 2)]
    assert not story.broken()


def test_a_concurrency_limit_must_hold(story):
    limits = (Rule("door", concurrency=2),)
    for began, ended in [(0, 2), (1, 3), (2, 4)]:
        story.done(began=began, ended=ended, limits=limits)
    assert not story.broken()
    story.done(began=2.5, ended=2.6, limits=limits)
    assert story.broken() == {"no_limit_is_exceeded"}


def test_a_rate_limit_must_hold(story):
    limits = (Rule("pace", rate=1, per=at(1), burst=2),)
    for began in (0, 0, 1, 10, 10):
        story.done(began=began, ended=20, limits=limits)
    assert not story.broken()
    story.done(began=10.5, ended=20, limits=limits)
    assert story.broken() == {"no_limit_is_exceeded"}


def test_the_rule_for_rates_agrees_with_a_count_of_every_window():
    rng, limits, verdicts = random.Random(1), (Rule("pace", rate=1, per=at(1), burst=2),), set()
    for _ in range(200):
        story, step = Story(), rng.randrange(12) + 0.5
        claims = [(began := rng.randrange(12), began + rng.choice([0, 0, 1, 3])) for _ in range(14)]
        story.events.append(fault("clock forward", step, victim=SERVER))
        for began, heard in claims:
            story.done(began=heard, ended=20, limits=limits).attempts[0].began = at(began)
        exceeded = any(
            sum(opened <= a and b <= closed for a, b in claims)
            > 2 + closed - opened + 2 * (opened < step < closed)
            for opened, _ in claims
            for _, closed in claims
            if opened <= closed
        )
        assert bool(story.broken()) == exceeded
        verdicts.add(exceeded)
    assert verdicts == {True, False}


def test_a_forward_step_may_fill_a_rate_limits_burst_once(story):
    limits = (Rule("pace", rate=1, per=at(1), burst=2),)
    for began in (0, 0, 0.2, 0.2):
        story.done(began=began, limits=limits)
    story.events.append(fault("clock back", 0.1, victim=SERVER))
    assert story.broken() == {"no_limit_is_exceeded"}
    story.events[-1].kind = "clock forward"
    assert not story.broken()
    story.done(began=0.3, limits=limits)
    assert story.broken() == {"no_limit_is_exceeded"}


@pytest.fixture
def family(story):
    parent = story.done(ended=2)
    dependent = story.done("join", began=2, ended=3, after=(parent.id,))
    dependent.result += parent.result
    assert not story.broken()
    return parent, dependent


def test_a_dependent_must_wait_for_its_parent(story, family):
    family[0].finished_at += 1
    assert story.broken() == {"dependents_wait_for_their_parents"}


@pytest.mark.parametrize("count", ["open_edges", "failed_edges", "skips"])
def test_an_edge_must_settle_once(story, family, count):
    setattr(family[1], count, -1 if count == "open_edges" else 1)
    assert story.broken() == {"each_edge_settles_once"}


def test_enqueues_that_overlap_may_take_either_order(story):
    first, second = story.sent(story.task(order="key"), 0, 3), story.sent(story.task(order="key"), 2, 4)
    story.attempt(second, 6, 7)
    story.attempt(first, 8, 9)
    assert not story.broken()


@pytest.mark.parametrize("starts", [(1, 3), (3, 1)])
def test_a_batch_must_keep_its_own_order(story, starts):
    for index, began in enumerate(starts):
        story.done(began=began, ended=began + 1, label=f"batch.{index}", order="key")
        story.events.append(Sending(f"batch.{index}", 0, index))
    assert story.broken() == (set() if starts == (1, 3) else {"order_is_never_broken"})


@pytest.mark.parametrize(
    ("skips_dead", "deleted", "lawful"),
    [(False, None, False), (False, 7, False), (False, 5, True), (True, None, True)],
)
def test_a_dead_letter_must_block_its_key_until_it_is_deleted(story, skips_dead, deleted, lawful):
    dead = story.sent(story.task("poisoned", order="key", order_skips_dead=skips_dead), 0, 1)
    dead.status, dead.finished_at = Status.DEAD_LETTER, at(4)
    story.attempt(story.sent(story.task(order="key"), 2, 3), 6, 8)
    if deleted:
        story.tasks.remove(dead)
        story.events.append(Deleting(msgspec.json.encode(dead), at(deleted)))
    assert story.broken() == (set() if lawful else {"order_is_never_broken"})


def test_a_cancelled_lease_must_hold_its_order_key_while_its_handler_runs(story):
    first = story.sent(story.task("withdrawn", order="key"), 0, 1)
    story.attempt(first, 4, 4.2, Kind.CANCELLED)
    first.status, first.finished_at = Status.CANCELLED, at(4.2)
    story.attempt(story.sent(story.task(order="key"), 2, 3), 4.5, 6)
    story.events.append(Lingered("token-1", at(4.4)))
    assert not story.broken()
    story.events[-1].at = at(4.6)
    assert story.broken() == {"one_lease_for_each_order_key"}


def test_only_a_task_that_the_operator_cancels_may_end_cancelled(story):
    story.task().status = Status.CANCELLED
    assert story.broken() == {"no_task_is_lost"}


@pytest.fixture
def edits(story):
    """Two edits go to one task, and a third that is made while it runs goes to its successor."""
    first, successor = story.task(debounce="key"), story.task(debounce="key")
    for task, label, began in [(first, "one", 0), (first, "two", 2), (successor, "three", 5)]:
        story.sent(task, began, began + 1, label)
    story.attempt(first, 4, 7)
    story.attempt(successor, 8, 9)
    story.events += [Indexed(first.id, "two", 1), Indexed(successor.id, "three", 2)]
    assert not story.broken()
    return first, successor


def test_an_edit_made_during_a_run_must_not_be_dropped(story, edits):
    story.sent(edits[1], 8.2, 8.4, "four")
    assert story.broken() == {"the_last_debounced_payload_runs"}


@pytest.mark.parametrize("sent", [-2, 1.2], ids=["resent", "prompt"])
def test_an_older_payload_may_run_last_only_if_it_was_resent_near_a_forward_step(story, edits, sent):
    late = story.task(debounce="key")
    story.attempt(story.sent(late, sent, 1.4, "late"), 10, 11)
    story.events.append(Indexed(late.id, "late", 3))
    assert story.broken() == {"the_last_debounced_payload_runs"}
    story.events.append(fault("clock forward", 2, victim=SERVER))
    assert bool(story.broken()) == (sent > 0)


@pytest.mark.parametrize(
    ("turns", "lawful"),
    [
        ("abb" * 30, True),
        ("a" * SHARE_BOUND + "bba" * (30 - SHARE_BOUND) + "bb" * SHARE_BOUND, True),
        ("a" * (SHARE_BOUND + 1) + "bba" * (29 - SHARE_BOUND) + "bb" * (SHARE_BOUND + 1), False),
        ("ab" * 30 + "b" * 30, False),
        ("ab" * 2 + "b" * 60, True),
    ],
    ids=["in turn", "at the bound", "past the bound", "weights ignored", "one key runs out"],
)
def test_starts_must_be_shared_by_weight(story, turns, lawful):
    story.events += [Weighted("flood/a", 1), Weighted("flood/b", 2)]
    for began, key in enumerate(turns):
        story.done(began=began, ended=began + 1, fair=f"flood/{key}")
    assert story.broken() == (set() if lawful else {"shares_follow_the_weights"})


@pytest.mark.parametrize(
    ("changes", "lawful"),
    [
        ([(1, 1, 2)], False),
        ([(2, 1, 2)], True),
        ([(1, 1, 5.5)], True),
        ([(1, 1, 2), (None, 5.5, 7)], True),
        ([(1, 1, 2), (None, 9, 10)], False),
        ([(None, 0, None), (1, 1, 2)], True),
    ],
    ids=[
        "exceeded",
        "kept",
        "set too late",
        "cleared in time",
        "cleared too late",
        "a clear may be on its way",
    ],
)
def test_an_override_must_hold_while_it_is_surely_in_force(story, changes, lawful):
    for began in (5, 6):
        story.done(began=began, ended=8, limits=(Rule("valve", concurrency=4),))
    for concurrency, began, ended in changes:
        story.events.append(Changed("valve", concurrency, at(began)))
        if ended:
            story.events.append(Changed("valve", concurrency, at(began), at(ended)))
    assert story.broken() == (set() if lawful else {"an_override_outranks_the_declared_limit"})
