"""The throughput, failures and waits that the store keeps for the last hour, day and week."""

from datetime import timedelta

import pytest

import dibs
from dibs.client import admin, key_values, stats_history
from dibs.core import samples
from dibs.core.records import SECOND
from dibs.worker.sampler import Sampler

one_store = pytest.mark.stores("memory")


def busy(series):
    """The buckets in which a task started."""
    return [bucket for bucket in series.buckets if bucket.started]


def work(client, count=1, queue="default"):
    client.enqueue_many([dibs.NewTask("job", queue=queue)] * count)
    for claim in client.claim_many(count):
        client.complete(claim.task, claim.token)


def test_each_period_counts_outcomes_and_waits_by_queue(queue, app, client):
    good = app.task(name="good", queue="mail")(lambda: None)
    bad = app.task(name="bad", max_attempts=2, backoff=1)(lambda: 1 / 0)
    queue.run_until_idle()
    good.enqueue()
    queue.jump(30)
    queue.advance(timedelta(hours=2))
    bad.enqueue()
    queue.advance(60)
    for period, seconds, count in (("day", 900, 96), ("week", 3_600, 168)):
        history = admin.stats_history(client, period)
        assert [bucket.seconds for bucket in history.buckets] == [seconds] * count
        figures = [
            (one.start.hour, one.started, one.completed, one.retried, one.dead_letter, one.mean_wait)
            for one in busy(history)
        ]
        assert figures == [(0, 1, 1, 0, 0, 30), (2, 2, 0, 1, 1, 0)]
        assert [[one.start.hour for one in busy(series)] for series in history.queues.values()] == [[2], [0]]
    assert [bucket.dead_letter for bucket in busy(admin.stats_history(client, "hour"))] == [1]
    queue.advance(timedelta(days=2))
    assert [len(busy(admin.stats_history(client, period))) for period in ("day", "week")] == [0, 2]
    queue.advance(timedelta(days=6))
    assert busy(admin.stats_history(client, "week")) == []


def test_work_that_no_worker_saw_is_a_gap_and_not_a_spike(queue, client):
    Sampler(client._session).sample()
    start = queue.now
    queue.jump(3_600)
    work(client, 3)
    Sampler(client._session).sample()
    history = admin.stats_history(client)
    assert [(gap.start, gap.seconds, gap.completed) for gap in history.gaps] == [(start, 3_600, 3)]
    assert not any(bucket.observed or bucket.started for bucket in history.buckets)


def test_workers_that_sample_at_once_count_nothing_twice(queue, client, monkeypatch):
    store, first, second = client._session.store, Sampler(client._session), Sampler(client._session)
    first.sample_if_due()
    work(client, 2)
    queue.jump(60)
    write = store.write_key_values

    def overtaken(writes):
        monkeypatch.setattr(store, "write_key_values", write)
        second.sample_if_due()
        return write(writes)

    monkeypatch.setattr(store, "write_key_values", overtaken)
    first.sample_if_due()
    queue.jump(60)
    first.sample_if_due()
    buckets = admin.stats_history(client, "hour").buckets
    assert (sum(one.completed for one in buckets), sum(one.observed for one in buckets)) == (2, 120)


@one_store
def test_the_stored_history_stops_growing(queue, client):
    work(client)
    counts = client._session.store.queue_counts()
    history, sizes = samples.begin(counts), []
    for _ in range(2):
        # An hour's samples in every ten hours leave both buckets and gaps to discard.
        for minute in range(180 * 10):
            counts.now += 60 * SECOND * (1 if minute % 10 else 51)
            counts.lanes[0].tallies["started"] += 1
            history.add(counts)
        sizes.append(len(stats_history.as_write(history, 0).value))
    assert sizes[1] <= sizes[0] < 50_000


@one_store
def test_beyond_fifty_queues_the_whole_is_still_right(queue, client):
    sampler = Sampler(client._session)
    sampler.sample()
    for number in range(samples.MAX_QUEUES + 2):
        work(client, queue=f"q{number:02}")
    queue.jump(60)
    sampler.sample()
    history = admin.stats_history(client)
    assert (len(history.queues), history.has_every_queue) == (samples.MAX_QUEUES, False)
    assert [bucket.completed for bucket in busy(history)] == [samples.MAX_QUEUES + 2]
    with pytest.raises(dibs.InvalidTask, match="only 50 queues"):
        history.of_queue("q00")


@one_store
def test_a_damaged_history_starts_afresh(queue, client):
    key_values.put(client._session.store, stats_history.KIND, stats_history.NAME, b"\xff[")
    assert busy(admin.stats_history(client)) == []
    Sampler(client._session).sample_if_due()
    work(client)
    assert [bucket.completed for bucket in busy(admin.stats_history(client))] == [1]


@one_store
def test_sampling_goes_on_after_a_step_back(frozen, clock):
    sampler = Sampler(frozen._session)
    sampler.sample_if_due()
    for seconds in (-86_400, 60, 60):
        clock.advance(seconds)
        sampler.sample_if_due()
    history = admin.stats_history(frozen)
    assert (sum(bucket.observed for bucket in history.buckets), history.gaps) == (120, [])


@one_store
def test_an_unknown_period_is_refused(client):
    with pytest.raises(dibs.InvalidTask, match="hour, day, week"):
        admin.stats_history(client, "month")
