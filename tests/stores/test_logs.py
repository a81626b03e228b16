"""Channels and streams are append-only logs with consecutive positions."""

from concurrent.futures import ThreadPoolExecutor

from msgspec.structs import replace

from dibs.core.records import BATCH_SIZE, DAY, SECOND, Status
from dibs.core.writes import KEEP_EMPTY_CHANNEL, KEEP_MESSAGES, LogId, LogItem, LogPage, LogQuery
from dibs.stores.contract import PAGE_BYTES
from tests.stores.driver import message


def test_a_channel_gives_its_messages_in_order_from_any_position(q, clock):
    began = clock.now
    assert q.read("c") == LogPage(LogId("", "c"), [], 0, 0)
    q.store.publish([message("c", b"1"), message("other", b"x"), message("c", b"2")])
    clock.advance(1)
    q.publish("c", b"3")
    times = [began, began, clock.now]
    items = [LogItem(began + n, at, at + KEEP_MESSAGES, b"%d" % (n + 1)) for n, at in enumerate(times)]
    assert q.read("c") == LogPage(LogId("", "c"), items, began - 1, began + 2)

    queries = [
        LogQuery(LogId("", "c"), began, 1),
        LogQuery(LogId("", "none")),
        LogQuery(LogId("", "c"), began + 2),
    ]
    now, pages = q.store.read_logs(queries)
    assert (now, [page.items for page in pages]) == (clock.now, [items[1:2], [], []])


def test_a_resent_message_is_published_once_even_after_it_has_expired(q):
    first, second = message("c", b"1", keep=SECOND), message("c", b"2")
    q.store.publish([first])
    q.tick(1)
    q.store.publish([first, second])
    q.store.publish([second])
    assert q.messages("c") == [b"2"]


def test_messages_expire_oldest_first_and_a_reader_can_tell_what_it_missed(q, clock):
    began = clock.now
    q.store.publish([message("c", b"%d" % keep, keep=keep * SECOND) for keep in (1, 3, 2, 4)])
    assert [(item.expires_at - began) / SECOND for item in q.read("c").items] == [1, 3, 3, 4]
    assert q.exchange(maintenance=True).next_at <= began + SECOND
    for dropped, kept in [(0, [b"3", b"2", b"4"]), (0, [b"3", b"2", b"4"]), (2, [b"4"]), (3, [])]:
        clock.advance(1)
        page = q.read("c")
        assert (page.dropped - began, page.last - began, q.messages("c")) == (dropped, 3, kept)
        q.tick()
        assert q.read("c") == page
    q.publish("c", b"next")
    assert q.read("c").last == began + 4


def test_many_expired_messages_are_deleted_in_bounded_steps(q):
    q.publish("c", *[b"old"] * (2 * BATCH_SIZE + 10), keep=SECOND)
    q.publish("c", b"new")
    assert 3 <= q.tick(1) <= 5
    assert q.messages("c") == [b"new"]


def test_an_empty_channel_is_deleted_in_time_unless_a_task_waits_and_repeats_no_position(q, clock):
    for name in ("idle", "awaited"):
        q.publish(name, b"1", b"2", keep=SECOND)
    last = q.read("idle").last
    q.wait_for(q.start("reader"), channels={"awaited": last})
    q.tick(KEEP_EMPTY_CHANNEL / SECOND)
    assert q.read("idle").dropped == last
    q.tick(1)
    assert (q.read("idle").last, q.read("awaited").last) == (0, last)
    assert q.store.logs(None, 9) == [LogId("", "awaited")]
    q.publish("idle", b"3")
    assert q.read("idle").last == clock.now


def test_a_tasks_logs_last_as_long_as_it_does_and_come_with_its_status(q, clock):
    job = q.start("a", keep=99 * DAY)
    assert q.read("stream", "a") == LogPage(LogId("a", "stream"), [], 0, 0, Status.RUNNING)
    q.write(job, appends=[("stream", b"1"), ("other", b"x"), ("stream", b"2")])
    q.publish("stream", b"of a channel")
    items = [LogItem(clock.now + n, clock.now, None, data) for n, data in enumerate([b"1", b"2"])]
    q.bury(job)
    q.tick(98 * DAY / SECOND)
    assert (q.read("stream", "a").items, q.read("stream", "a").status) == (items, Status.DEAD_LETTER)
    q.replay("a")
    job = q.take("a")
    q.write(job, appends=[("stream", b"3")])
    assert q.read("stream", "a").last == items[-1].position + 1
    q.complete(job)
    q.tick(99 * DAY / SECOND)
    assert q.read("stream", "a") == LogPage(LogId("a", "stream"), [], 0, 0, None)


def test_a_fresh_replay_or_a_new_task_with_the_same_id_starts_new_logs(q, clock):
    job = q.start("a")
    for start_again in (lambda: q.replay("a", fresh=True), lambda: (q.delete("a"), q.put("a", origin=1))):
        q.write(job, appends=[("stream", b"old")] * (BATCH_SIZE + 10))
        q.bury(job)
        clock.advance(1)
        start_again()
        assert (q.read("stream", "a").last, q.store.logs(None, 9)) == (0, [])
        job = q.take("a")
        q.write(job, appends=[("stream", b"new")])
        q.tick()
        assert q.read("stream", "a").items == [LogItem(clock.now, clock.now, None, b"new")]


def test_a_read_stops_at_a_page_of_bytes(q):
    q.publish("c", *[b"x" * (PAGE_BYTES // 2)] * 3)
    _, pages = q.store.read_logs([LogQuery(LogId("", "c"))] * 2)
    assert [len(page.items) for page in pages] == [2]


def test_logs_are_listed_and_loaded_page_by_page_and_only_once(q, another):
    q.write(q.start("a"), appends=[("stream", b"1"), ("stream", b"2"), ("other", b"x")])
    q.store.publish([message("c", b"gone", keep=0), message("c", b"1"), message("c", b"2")])
    q.publish("empty", b"gone", keep=0)
    logs = []
    while page := q.store.logs(logs[-1] if logs else None, 3):
        logs += page
    assert sorted((log.task_id, log.name) for log in logs) == [
        ("", "c"),
        ("", "empty"),
        ("a", "other"),
        ("a", "stream"),
    ]

    target = another()
    target.store.load_log(q.read("stream", "a"))
    target.store.load(q.store.dump(0, 9))
    assert target.store.logs(None, 9) == []
    for log in logs:
        page = q.read(log.name, log.task_id)
        for items in (page.items[:1], page.items[:1], page.items[1:], page.items):
            target.store.load_log(replace(page, items=items))
        assert target.read(log.name, log.task_id) == page
    target.tick(KEEP_MESSAGES / SECOND)
    assert (target.messages("c"), target.messages("stream", "a")) == ([], [b"1", b"2"])


def test_a_reader_that_races_with_publishers_gets_every_message_once_and_in_order(q):
    def publish(name):
        for n in range(15):
            q.publish("c", b"%b%02d" % (name, n))

    q.tick()
    items = []
    with ThreadPoolExecutor(3) as pool:
        publishers = [pool.submit(publish, name) for name in (b"a", b"b", b"c")]
        for _ in range(30):
            items += q.read("c", after=items[-1].position if items else 0).items
    assert [publisher.exception() for publisher in publishers] == [None] * 3
    items += q.read("c", after=items[-1].position if items else 0).items
    assert [item.position - items[0].position for item in items] == list(range(45))
    by_publisher = sorted((item.data for item in items), key=lambda data: data[:1])
    assert by_publisher == [b"%b%02d" % (name, n) for name in (b"a", b"b", b"c") for n in range(15)]
