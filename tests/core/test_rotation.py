"""The arithmetic of fair turns and of debouncing, which every store repeats."""

import math
from collections import Counter

from hypothesis import given, settings
from hypothesis import strategies as st

from dibs.core.lines import first_due, postponed
from dibs.core.records import InsertParams
from dibs.core.rotation import MAX_WEIGHT, MIN_WEIGHT, Cursor, after_start, fair_hash, next_turn, starts

quick = settings(max_examples=60, deadline=None, derandomize=True, database=None)
hashes = st.integers(1, 2**46 - 1)
rounds = st.integers(0, 10**6)
weights = st.floats(MIN_WEIGHT, 5) | st.sampled_from([MIN_WEIGHT, 0.1, 0.5, 1.0, 1.5, 3.0])
keys = st.dictionaries(hashes, weights, min_size=2, max_size=5)
cursors = st.builds(Cursor, rounds, hashes | st.just(0), st.integers(1, 5))
times = st.integers(0, 100)


def serve(cursor, weights, count):
    """The cursors after each of `count` starts, while every key has work."""
    served = []
    for _ in range(count):
        key = min(weights, key=lambda key: next_turn(cursor, key, weights[key]))
        cursor = after_start(cursor, key, weights[key])
        served.append(cursor)
    return served


@quick
@given(st.text())
def test_a_hash_is_never_that_of_no_key_and_has_at_most_14_digits(key):
    assert fair_hash(None) == 0 < fair_hash(key) < 10**14


def test_hashes_stay_as_they_were_stored():
    assert fair_hash("acme") == 56_820_400_083_277


@quick
@given(weights | st.floats(MIN_WEIGHT, MAX_WEIGHT), hashes, rounds, st.integers(1, 200))
def test_over_any_rounds_a_key_is_within_one_start_of_its_weight(weight, key, first, count):
    total = sum(starts(weight, round, key) for round in range(first, first + count))
    assert abs(total - weight * count) < 1.001


@quick
@given(cursors, hashes, weights)
def test_the_cursor_only_moves_forward_and_not_far(cursor, key, weight):
    moved = next_turn(cursor, key, weight)
    assert cursor < moved
    assert moved.round - cursor.round <= math.ceil(1 / weight) + 1


@quick
@given(cursors, keys)
def test_in_any_stretch_two_busy_keys_stay_within_the_stated_bound(cursor, weights):
    """For keys a and b, starts / weight differ by at most 1 + 1 / weight(a) + 1 / weight(b)."""
    (a, weight_a), (b, weight_b), *_ = weights.items()
    counts, leads = Counter(), [0.0]
    for moved in serve(cursor, weights, 150):
        counts[moved.fair_hash] += 1
        leads.append(counts[a] / weight_a - counts[b] / weight_b)
    assert max(leads) - min(leads) <= 1 + 1 / weight_a + 1 / weight_b + 1e-6


@quick
@given(cursors, keys, hashes | st.just(0))
def test_a_newcomer_of_weight_one_waits_for_one_round_at_most(cursor, weights, newcomer):
    cursor = serve(cursor, weights, 3)[-1]
    one_round = sum(math.ceil(weight) for weight in weights.values())
    assert newcomer in [moved.fair_hash for moved in serve(cursor, weights | {newcomer: 1.0}, one_round + 1)]


def test_keys_with_a_small_weight_rest_in_different_rounds():
    busy = Counter(round for n in range(500) for round in range(10) if starts(0.1, round, fair_hash(str(n))))
    assert 30 <= min(busy.values()) <= max(busy.values()) <= 70


def test_the_cursor_stands_still_while_only_tasks_with_no_key_start():
    assert serve(Cursor(), {0: 1.0}, 3) == [Cursor()] * 3
    assert [moved.fair_hash for moved in serve(Cursor(), {0: 1.0, 7: 1.0}, 4)] == [7, 0, 7, 0]


def debounced(quiet, max_wait, **options):
    return InsertParams("id", "job", "default", b"", debounce="d", quiet=quiet, max_wait=max_wait, **options)


@quick
@given(times, times, times)
def test_a_new_task_is_due_after_both_its_delay_and_its_quiet_time(now, delay, quiet):
    assert first_due(InsertParams("id", "job", "default", b"", delay=delay), now) == now + delay
    assert first_due(debounced(quiet, quiet, delay=delay), now) == now + max(delay, quiet)
    assert first_due(debounced(quiet, quiet, run_at=delay), now) == max(delay, now + quiet)


@quick
@given(st.integers(1, 20), times, st.lists(st.integers(0, 20), max_size=20))
def test_each_enqueue_moves_the_start_but_never_past_max_wait(quiet, more, gaps):
    params, now = debounced(quiet, quiet + more), 0
    due = first_due(params, now)
    for gap in gaps:
        now += gap
        was, due = due, postponed(params, 0, due, now)
        # A task that has been due since before its max_wait keeps its place once that has passed.
        assert due == (was if now >= params.max_wait else min(now + quiet, params.max_wait))


@quick
@given(times, times)
def test_a_first_delay_beyond_max_wait_is_not_cut_short(now, beyond):
    params = debounced(5, 100, delay=101 + beyond)
    assert postponed(params, 0, params.delay, now) == params.delay
