from types import SimpleNamespace

import pytest

from dibs import Backoff, Status, TaskError
from dibs.core import codec, retry
from dibs.core.records import REFUNDED, SECOND, Kind

ERROR = TaskError("OSError", "busy")
BACKOFF = Backoff(10, 2, 3_600, 0)


def claimed(attempt, max_attempts):
    return SimpleNamespace(id="id", token="token", attempt=attempt, max_attempts=max_attempts)


@pytest.mark.parametrize(("attempt", "wait"), [(1, 10), (3, 40), (1_000_000, 3_600)])
def test_a_failure_with_attempts_left_is_retried_after_its_backoff(attempt, wait):
    outcome = retry.failed(claimed(attempt, 2**31 - 1), ERROR, BACKOFF)
    assert (outcome.status, outcome.delay) == (Status.RETRY_SCHEDULED, wait * SECOND)
    assert (outcome.id, outcome.token, codec.decode_error(outcome.data)) == ("id", "token", ERROR)
    assert outcome.kind not in REFUNDED


def test_a_delay_that_was_asked_for_replaces_the_backoff_even_if_zero():
    assert retry.failed(claimed(1, 3), ERROR, BACKOFF, delay=0).delay == 0


@pytest.mark.parametrize("last", [claimed(1, 1), claimed(3, 3), claimed(4, 3)])
def test_the_last_attempt_ends_in_the_dead_letters(last):
    assert retry.failed(last, ERROR, BACKOFF, delay=5).status is Status.DEAD_LETTER
    crash = retry.cut_short(last, ERROR, Kind.CRASHED)
    assert (crash.status, crash.kind) == (Status.DEAD_LETTER, Kind.CRASHED)


def test_a_crash_uses_the_attempt_but_keeps_the_turn():
    outcome = retry.cut_short(claimed(1, 3), ERROR, Kind.CRASHED)
    assert (outcome.status, outcome.delay) == (Status.RETRY_SCHEDULED, None)
    assert outcome.kind not in REFUNDED


def test_a_deploy_uses_no_attempt_but_never_restarts_a_single_attempt_task():
    outcome = retry.interrupted(claimed(2, 2))
    assert (outcome.status, outcome.kind in REFUNDED) == (Status.QUEUED, True)
    assert retry.interrupted(claimed(1, 1)).status is Status.DEAD_LETTER


def test_a_claim_that_never_started_goes_back_as_it_was():
    first, later = retry.unstarted(claimed(1, 1)), retry.unstarted(claimed(2, 3))
    assert (first.status, later.status) == (Status.QUEUED, Status.RETRY_SCHEDULED)
    assert {first.kind, later.kind} <= REFUNDED
