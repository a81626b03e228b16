"""The pacing rules by themselves, on a made-up clock."""

import pytest

from dibs.core.exchange import ClaimRequest, Job, Reply
from dibs.core.records import BATCH_SIZE, EXCHANGE_BYTES
from dibs.worker.pacing import POLL, Pacing, Part, Pending

TOGETHER = [Part.OUTCOMES, Part.CLAIM, Part.MAINTENANCE]


def answer(pacing, now, asked=16, got=0, took=0.001):
    jobs = [Job("id", "token", 1, "job", "default", b"{}", b"", 1, 3, (), False, True, 1.0)] * got
    claim_request = ClaimRequest("session", 1, "worker", 30, ["token"] * asked, max_bytes=pacing.max_bytes)
    pacing.notified = False
    pacing.answered(TOGETHER, claim_request, Reply(0, [], [], jobs, [], None, False, 0), now - took, now)


def made(slots=4_000):
    return Pacing(slots, renewal_interval=7.5, timeout=5)


def test_an_idle_worker_polls_until_it_is_notified():
    pacing = made()
    answer(pacing, 10)
    assert pacing.next_parts(Pending(room=1), True, 10) == ([], 10 + POLL)
    pacing.notified = True
    assert set(pacing.next_parts(Pending(room=1), True, 10)[0]) == {Part.CLAIM, Part.MAINTENANCE}


def test_claims_grow_while_they_fill():
    pacing, sizes = made(), []
    for _ in range(5):
        answer(pacing, 10, asked=pacing.claim_size, got=pacing.claim_size)
        sizes.append(pacing.claim_size)
    assert sizes == [64, 256, 1_024, 2_000, 2_000]


def test_claims_are_no_larger_than_a_batch_of_maintenance_while_that_is_behind():
    pacing = made()
    jobs = [Job("id", "token", 1, "job", "default", b"{}", b"", 1, 3)] * 2_000
    request = ClaimRequest("session", 1, "worker", 30, ["token"] * 2_000)
    pacing.answered(TOGETHER, request, Reply(5, [], [], jobs, [], 4, False, 0), 10, 10)
    assert pacing.claim_size == BATCH_SIZE


def test_the_byte_budget_follows_the_link():
    pacing = made()
    first = pacing.max_bytes
    answer(pacing, 10, took=4)
    assert pacing.max_bytes == first // 2
    for _ in range(9):
        answer(pacing, 10)
    assert pacing.max_bytes == EXCHANGE_BYTES


def test_a_timeout_keeps_growing_only_while_the_store_is_known_to_be_up():
    for store_is_up, longest in ((False, 20), (True, 160)):
        pacing = made()
        for _ in range(5):
            pacing.failed([Part.OUTCOMES], 0, pacing.timeout([Part.OUTCOMES]), store_is_up)
        assert (pacing.timeout([Part.OUTCOMES]), pacing.timeout([Part.CLAIM])) == (longest, 5)


def test_parts_that_failed_twice_take_turns_alone():
    pacing, turns = made(), []
    for _ in range(2):
        pacing.failed(TOGETHER, 0, 0, False)
    for now in (10, 20, 30):
        parts, _ = pacing.next_parts(Pending(outcomes=True, resend=True), True, now)
        pacing.failed(parts, now, now, False)
        turns += parts
    assert sorted(turns) == sorted(TOGETHER)


def test_nothing_is_claimed_while_outcomes_cannot_be_recorded():
    pacing = made()
    pacing.failed([Part.OUTCOMES], 0, 0, False)
    assert Part.CLAIM not in pacing.next_parts(Pending(outcomes=True, room=5), True, 10)[0]


def test_a_claim_for_no_task_is_followed_by_a_real_one_and_does_not_show_that_claims_work():
    pacing = made()
    for _ in range(2):
        pacing.failed([Part.CLAIM], 0, 0, False)
    answer(pacing, 10, asked=0)
    assert (pacing.claim_again, pacing.is_isolated(Part.CLAIM)) == (True, True)


def test_a_slot_that_frees_up_is_claimed_for_since_only_a_claim_learns_when_a_limit_opens():
    pacing = made()
    answer(pacing, 10)
    pacing.answered([Part.MAINTENANCE], None, Reply(0, [], [], [], [], None, False, 0), 10, 10)
    assert Part.CLAIM in pacing.next_parts(Pending(room=1), True, 10)[0]


def test_an_empty_claim_that_has_more_to_look_at_is_made_again():
    pacing = made()
    answer(pacing, 10)
    claim_request = ClaimRequest("session", 2, "worker", 30, ["token"])
    pacing.answered(TOGETHER, claim_request, Reply(0, [], [], [], [], None, True, 0), 10, 10)
    assert Part.CLAIM in pacing.next_parts(Pending(room=1), True, 10)[0]


def look(pacing, now, got=0):
    """Answer a notification as soon as the rules allow, and return when that was."""
    pacing.notified = True
    parts, at = pacing.next_parts(Pending(room=16), True, now)
    at = now if parts else at
    parts, _ = pacing.next_parts(Pending(room=16), True, at)
    jobs = [Job("id", "token", 1, "job", "default", b"{}", b"", 1, 3)] * got
    pacing.notified = False
    request = ClaimRequest("session", 1, "worker", 30, ["token"] * 16)
    pacing.answered(parts, request, Reply(0, [], [], jobs, [], None, False, 0), at, at)
    return at


def losing(peers):
    """Return a pacing that has answered notifications in vain for a while, and the time."""
    pacing, now = made(), 10.0
    pacing.peers = peers
    for _ in range(12):
        now = look(pacing, now)
    return pacing, now


def test_a_worker_with_no_peer_answers_every_notification_at_once():
    assert losing(peers=0)[1] == 10


@pytest.mark.parametrize("peers", [1, 10, 100])
def test_the_empty_claims_of_a_fleet_do_not_grow_with_its_size(peers):
    pacing, began = losing(peers)
    now = began
    for _ in range(50):
        now = look(pacing, now)
    assert 60 <= 50 * peers / (now - began) <= 200


def test_a_worker_that_backs_off_still_polls_and_still_records_outcomes():
    pacing, now = losing(peers=10_000)
    assert Part.OUTCOMES in pacing.next_parts(Pending(outcomes=True, room=1), True, now)[0]
    pacing.due_at = now
    assert now < pacing.next_parts(Pending(room=1), True, now)[1] <= now + POLL


@pytest.mark.parametrize(("got", "silence"), [(1, 0), (0, POLL)], ids=["a task", "a quiet second"])
def test_backing_off_ends_with(got, silence):
    pacing, now = losing(peers=50)
    now = look(pacing, now + silence, got)
    assert look(pacing, now) == now


def exchanging(took, every):
    pacing = made()
    for count in range(1, 51):
        answer(pacing, count * every, took=took)
    return pacing


def test_outcomes_wait_for_others_only_in_a_busy_worker_and_no_longer_than_an_exchange_takes():
    assert exchanging(0.002, every=0.004).gathering_time() == pytest.approx(0.002, rel=0.01)
    assert exchanging(0.002, every=0.01).gathering_time() == 0
    assert 0 < exchanging(3, every=3).gathering_time() < 0.005
    pacing = exchanging(0.002, every=0.004)
    assert [pacing.wants_more(*counts) for counts in [(1, 15), (1, 0), (500, 500)]] == [True, False, False]


def test_outcomes_seldom_wait_for_tasks_that_do_not_end_and_never_hold_up_a_new_task():
    pacing, waits = exchanging(0.002, every=0.004), 0
    for _ in range(90):
        if pacing.gathering_time():
            pacing.gathered(0)
            waits += 1
    assert waits == 10
    pacing.notified = True
    assert not pacing.wants_more(1, 15)


def test_a_full_worker_leaves_maintenance_to_its_next_exchange_if_that_comes_soon():
    pacing = made()
    answer(pacing, 10, got=16)
    jobs = [Job("id", "token", 1, "job", "default", b"{}", b"", 1, 3)]
    request = ClaimRequest("session", 2, "worker", 30, ["token"])
    pacing.answered(TOGETHER[:2], request, Reply(0, [], [], jobs, [], None, False, 0), 10.04, 10.04)
    assert pacing.next_parts(Pending(), True, 10.06) == ([], pytest.approx(10.1))
    assert Part.MAINTENANCE in pacing.next_parts(Pending(outcomes=True), True, 10.06)[0]
