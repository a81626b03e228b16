"""Sending, running and reading single Celery tasks, with a real worker on each store."""

import math
import uuid
from datetime import UTC, datetime, timedelta
from decimal import Decimal

import pytest
from celery import signals
from celery.exceptions import TaskRevokedError, TimeoutError
from kombu.exceptions import EncodeError

import dibs
from tests.support.waiting import wait_until

pytestmark = [pytest.mark.shared, pytest.mark.usually("redis")]
WAIT = 60


def test_a_plain_task_stores_nothing_but_its_outcome(shop, stored):
    result = shop.add.delay(1, y=2)
    assert result.get(WAIT) == 3
    again = shop.app.AsyncResult(result.id)
    assert (again.state, again.name, again.args, again.kwargs) == ("SUCCESS", "shop.add", [1], {"y": 2})
    task = stored(result)
    assert (task.payload["args"], task.payload["kwargs"], task.max_attempts) == ([1], {"y": 2}, 1)
    assert not shop.app.dibs.client.steps(task.id).items
    result.forget()
    assert shop.app.AsyncResult(result.id).state == "PENDING"


def test_values_come_back_as_celerys_json_gives_them(shop):
    values = [
        [datetime(2030, 1, 2, tzinfo=UTC), Decimal("9.90"), uuid.uuid4(), b"\xff", "é😀", 2**70],
        {"$output": "abc", "$task": "x"},
        math.inf,
        "\ud800",
    ]
    assert [result.get(WAIT) for result in [shop.echo.delay(one) for one in values]] == values
    with pytest.raises(EncodeError):
        shop.echo.delay(object())
    with pytest.raises(EncodeError, match="max_payload"):
        shop.echo.delay("x" * 2_000_000)


@pytest.mark.parametrize("size", [0, 2_000_000])
def test_a_result_that_cannot_be_stored_fails_the_task_and_starts_nothing(shop, size):
    about = uuid.uuid4().hex
    result = shop.unstorable.apply_async([size], link=shop.record.si("linked", about))
    assert isinstance(result.get(WAIT, propagate=False), EncodeError)
    assert shop.app.dibs.client.count(name="shop.record", root_id=result.id.replace("-", "")) == 0


def test_routes_queues_exchanges_and_headers(shop):
    sent = [
        shop.where.apply_async(headers={"request_id": "r-1"}, task_id=f"order {uuid.uuid4()}"),
        shop.where.apply_async(queue="other"),
        shop.where.apply_async(exchange="media", routing_key="media.video.large"),
        shop.app.send_task("shop.where"),
    ]
    seen = [result.get(WAIT) for result in sent]
    assert [one["queue"] for one in seen] == ["mail", "other", "media", "mail"]
    assert (seen[0]["id"], seen[0]["headers"]["request_id"]) == (sent[0].id, "r-1")
    with pytest.raises(dibs.Unsupported, match="leads to 0 of the queues"):
        shop.where.apply_async(exchange="media", routing_key="audio")


def test_countdown_eta_and_priority_become_the_tasks_own(shop, stored):
    eta = datetime.now(UTC).replace(microsecond=0) + timedelta(days=1)
    first = shop.echo.apply_async(eta=eta, priority=3)
    second = shop.echo.apply_async(countdown=3_600)
    assert (stored(first).run_at, stored(first).priority) == (eta, 3)
    assert 3_500 < (stored(second).run_at - datetime.now(UTC)).total_seconds() <= 3_600
    with pytest.raises(TimeoutError):
        first.get(0.01)
    assert first.state == "PENDING"


def test_a_task_enqueued_by_name_takes_plain_keywords(shop):
    task = shop.app.dibs.client.enqueue("shop.add", {"x": 1, "y": 2})
    assert shop.app.AsyncResult(task.id).get(WAIT) == 3


def test_the_same_id_can_be_sent_again(shop):
    about = uuid.uuid4().hex
    for value in ("first", "second"):
        shop.record.apply_async([value, about], task_id=about)
    wait_until(lambda: sorted(shop.noted(about)) == ["first", "second"], WAIT)


def test_hooks_and_signals_come_in_celerys_order(shop):
    published = []

    def before(headers, **_):
        published.append(headers["id"])

    signals.before_task_publish.connect(before)
    good, bad = shop.fragile.delay(times=0), shop.fragile.delay()
    signals.before_task_publish.disconnect(before)
    assert good.get(WAIT) == "ok"
    with pytest.raises(shop.Declined) as raised:
        bad.get(WAIT)
    assert raised.value.args == ("card", 402) and "in fragile" in bad.traceback
    assert published == [good.id, bad.id]
    begin = ["before_start", "call", "run"]
    assert shop.noted(good.id) == [*begin, "on_success ok", "after_return SUCCESS"]
    assert shop.noted(bad.id) == [*begin, "on_failure Declined", "after_return FAILURE"]
    for result, middle in ((good, "task_success"), (bad, "task_failure")):
        assert shop.noted(f"signals {result.id}") == ["task_received", "task_prerun", middle, "task_postrun"]


def test_states_can_be_followed(shop):
    result = shop.gated.delay()
    wait_until(lambda: result.state == "STARTED", WAIT)
    assert [one["id"] for active in shop.app.control.inspect().active().values() for one in active].count(
        result.id
    ) == 1
    shop.note(result.id, "go on")
    seen = []

    def on_message(meta):
        seen.append((meta["status"], meta["result"]))
        if meta["status"] == "PROGRESS":
            shop.note(result.id, "finish")

    assert result.get(WAIT, interval=0.02, on_message=on_message) == "finished"
    assert seen[-2:] == [("PROGRESS", {"done": 1}), ("SUCCESS", "finished")]
    assert shop.own_ending.delay().get(WAIT) == "set by hand"


def test_an_ignored_result_is_not_stored(shop, stored):
    result = shop.echo.apply_async(["secret"], ignore_result=True)
    wait_until(lambda: stored(result).status == "completed", WAIT)
    assert (stored(result).result, result.state) == (None, "PENDING")


def test_waiting_inside_a_task_is_refused_as_celery_refuses_it(shop):
    with pytest.raises(RuntimeError, match="Never call result"):
        shop.waits_for_another.delay().get(WAIT)


def test_a_rate_limit_holds_tasks_back_until_it_is_raised(shop, stored):
    assert shop.rare.delay().get(WAIT) == "ran"
    held = shop.rare.delay()
    assert shop.app.dibs.client.explain(stored(held)).reason == "limit"
    shop.app.control.rate_limit("shop.rare", "100/s")
    assert held.get(WAIT) == "ran"


def test_a_revoked_or_expired_task_never_runs(shop, stored):
    queued = shop.fragile.apply_async(countdown=3_600)
    queued.revoke()
    unsent = shop.fragile.s()
    unsent.freeze().revoke()
    stamped = shop.fragile.s()
    stamped.stamp(batch=(batch := uuid.uuid4().hex))
    shop.app.control.revoke_by_stamped_headers({"batch": batch})
    expired = shop.fragile.apply_async(expires=datetime.now(UTC) - timedelta(seconds=1))
    for result in (queued, unsent.delay(), stamped.delay(), expired):
        with pytest.raises(TaskRevokedError):
            result.get(WAIT)
        wait_until(lambda id=result.id: "task_revoked" in shop.noted(f"signals {id}"), WAIT)
        assert (stored(result).status, shop.noted(result.id)) == ("cancelled", [])


def test_revoke_lets_a_running_task_finish_unless_told_to_terminate(shop):
    spared = shop.gated.delay()
    wait_until(lambda: spared.state == "STARTED", WAIT)
    spared.revoke()
    shop.note(spared.id, "go on")
    shop.note(spared.id, "finish")
    assert spared.get(WAIT) == "finished"

    doomed = shop.sleeper.apply_async(soft_time_limit=500)
    wait_until(lambda: shop.noted(doomed.id), WAIT)
    doomed.revoke(terminate=True)
    assert str(doomed.get(WAIT, propagate=False)) == "terminated"
    wait_until(lambda: "unwound" in shop.noted(doomed.id), WAIT)


def test_dibs_options_and_context_work_in_a_celery_task(shop, stored):
    assert shop.native.delay("acme", {"id": 7}, nap=True).get(WAIT) == ["acme", ["order:7"]]
    assert shop.native.apply_async(["acme", {"id": 7}], fair="vip").get(WAIT)[0] == "vip"
    with pytest.raises(dibs.InvalidTask, match="link_error"):
        shop.echo.apply_async(dibs={"on_failure": "alert"})


def test_a_task_that_another_answers_for_gets_that_result(shop):
    key = uuid.uuid4().hex
    first, second = (shop.record.apply_async(["once", key], key=key) for _ in range(2))
    assert [first.get(WAIT), second.get(WAIT), shop.noted(key)] == ["once", "once", ["once"]]
    with pytest.raises(dibs.KeyConflict):
        shop.record.apply_async(["other", key], key=key)

    burst = [shop.echo.apply_async([n], debounce=dibs.Debounce(key, quiet=3_600)) for n in range(3)]
    shop.app.dibs.client.edit(burst[0].id.replace("-", ""), delay=0)
    assert [result.get(WAIT) for result in burst] == [2, 2, 2]
    with pytest.raises(dibs.InvalidTask, match="would never run"):
        shop.echo.apply_async(unique=key, link=shop.echo.s())


def test_workers_can_be_inspected_and_other_commands_are_refused(shop):
    shop.echo.delay().get(WAIT)
    (answer,) = wait_until(shop.app.control.ping, WAIT)
    assert list(answer.values()) == [{"ok": "pong"}]
    inspect = shop.app.control.inspect()
    assert "shop.add" in next(iter(inspect.registered().values()))
    assert next(iter(inspect.stats().values()))["pool"] == {"max-concurrency": 2}
    later = shop.echo.apply_async(countdown=3_600)
    assert later.id in [one["request"]["id"] for one in next(iter(inspect.scheduled().values()))]
    assert shop.app.control.purge() >= 1 and later.state == "REVOKED"
    with pytest.raises(dibs.Unsupported, match="pool_grow"):
        shop.app.control.pool_grow()
