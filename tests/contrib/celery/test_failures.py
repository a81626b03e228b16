"""Retries, time limits and crashes follow Celery's defaults, and leave dead letters that can be replayed."""

import pytest
from celery.exceptions import Reject, TimeLimitExceeded, WorkerLostError

from tests.support.waiting import wait_until

pytestmark = pytest.mark.shared
WAIT = 60


def hooks(shop, result):
    return [event for event in shop.noted(result.id) if event not in ("before_start", "call")]


def settle(shop, result):
    """Wait until everything that this task's ending has set off has run."""
    client, task_id = shop.app.dibs.client, result.id.replace("-", "")

    def is_done():
        deaths = client.list(name="dibs.celery.died", limit=1_000)
        mine = [one for one in deaths if one.payload["failure"]["task_id"] == task_id]
        return mine and all(one.status == "completed" for one in mine)

    wait_until(is_done, WAIT)


def test_an_error_is_not_retried_and_its_dead_letter_can_be_replayed(shop, stored):
    result = shop.fragile.delay()
    assert isinstance(result.get(WAIT, propagate=False), shop.Declined)
    settle(shop, result)
    assert hooks(shop, result) == ["run", "on_failure Declined", "after_return FAILURE"]
    assert (stored(result).status, stored(result).error.type) == ("dead_letter", "Declined")
    shop.app.dibs.client.replay(stored(result))
    assert shop.app.AsyncResult(result.id).get(WAIT) == "ok"


@pytest.mark.parametrize(
    ("how", "options", "error"),
    [
        ("crash", {}, WorkerLostError),
        ("exit", {}, WorkerLostError),
        ("hang", {"time_limit": 0.2}, TimeLimitExceeded),
    ],
)
@pytest.mark.usually("redis")
def test_a_death_outside_the_task_calls_its_hooks_once_and_can_be_replayed(shop, stored, how, options, error):
    result = shop.fragile.apply_async([how], link_error=shop.errback.s(about := f"errback {how}"), **options)
    assert isinstance(result.get(WAIT, propagate=False), error)
    settle(shop, result)
    assert hooks(shop, result) == ["run", f"on_failure {error.__name__}", "after_return FAILURE"]
    assert shop.noted(f"signals {result.id}").count("task_failure") == 1
    assert shop.noted(about) == [f"errback {error.__name__}"]
    if how != "hang":
        shop.app.dibs.client.replay(stored(result))
        assert shop.app.AsyncResult(result.id).get(WAIT) == "ok"


@pytest.mark.usually("redis")
def test_with_acks_late_a_crash_is_rerun_and_on_failure_still_fires(shop):
    result = shop.late_and_retried.delay()
    assert result.get(WAIT) == "ok"
    told = ["run", "on_failure WorkerLostError", "run", "on_retry None", "run", "on_success ok"]
    assert hooks(shop, result)[:6] == told


@pytest.mark.usually("sqlite")
@pytest.mark.parametrize("how", ["raise", "crash"])
def test_on_failure_can_retry(shop, how):
    result = shop.rescued.delay(how)
    wait_until(lambda: shop.app.AsyncResult(result.id).state == "SUCCESS", WAIT)
    assert shop.noted(result.id) == ["run", "on_failure", "run"]


def test_a_broken_hook_does_not_hide_the_error(shop):
    result = shop.rescued.delay("break the hook")
    assert isinstance(result.get(WAIT, propagate=False), shop.Declined)
    settle(shop, result)
    assert shop.noted(result.id) == ["run", "on_failure"]


@pytest.mark.usually("sqlite")
def test_with_acks_late_an_error_or_a_timeout_is_still_final(shop):
    failed, hung = shop.late.delay("raise"), shop.late.apply_async(["hang"], time_limit=0.2)
    for result, error in ((failed, shop.Declined), (hung, TimeLimitExceeded)):
        assert isinstance(result.get(WAIT, propagate=False), error)
        settle(shop, result)
        assert hooks(shop, result) == ["run", f"on_failure {error.__name__}", "after_return FAILURE"]


def test_reject_requeues_only_with_acks_late(shop):
    assert shop.late.delay("reject").get(WAIT) == "ok"
    assert isinstance(shop.fragile.delay("reject").get(WAIT, propagate=False), Reject)


def test_a_soft_time_limit_interrupts_a_sleep(shop):
    assert shop.sleeper.delay().get(WAIT) == "cleaned up"


def test_a_soft_time_limit_never_interrupts_a_call_to_the_store(shop):
    for result in [shop.chatty.delay() for _ in range(4)]:
        assert not [file for file in result.get(WAIT) if "dibs/stores/" in file]


def test_a_retry_is_the_same_task_and_keeps_its_steps(shop):
    result = shop.stubborn.delay(2)
    assert result.get(WAIT) == [2, "celery"]
    assert hooks(shop, result)[:3] == ["step", "on_retry Declined(0)", "on_retry Declined(1)"]
    assert shop.noted(result.id).count("step") == 1
    assert shop.counts_down.delay(3).get(WAIT) == 3


def test_retries_run_out(shop, stored):
    result = shop.stubborn.delay(9)
    assert result.get(WAIT, propagate=False).args == (2,)
    assert stored(result).status == "dead_letter"


def test_a_retry_shows_its_state_waits_and_can_be_revoked(shop, stored):
    result = shop.stubborn.delay(1, countdown=3_600)
    wait_until(lambda: result.state == "RETRY" and stored(result).status == "queued", WAIT)
    assert isinstance(result.result, shop.Declined)
    assert (stored(result).run_at - stored(result).created_at).total_seconds() > 3_500
    result.revoke()
    assert result.state == "REVOKED"


def test_a_retry_can_move_to_another_queue(shop):
    assert shop.stubborn.delay(1, queue="slow").get(WAIT) == [1, "slow"]


def test_autoretry_tries_a_failed_step_again(shop):
    assert shop.automatic.delay().get(WAIT) == "charged"


def test_max_attempts_has_dibs_retry_and_only_the_last_error_is_a_failure(shop):
    healed, broken = shop.persistent.delay(1), shop.persistent.delay(9)
    assert healed.get(WAIT) == "ok"
    assert isinstance(broken.get(WAIT, propagate=False), shop.Declined)
    assert hooks(shop, broken) == ["run", "run", "on_failure Declined", "after_return FAILURE"]
