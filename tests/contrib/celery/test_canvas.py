"""Chains, groups, chords and links go on exactly once, through crashes and replays."""

import uuid

import pytest
from celery import chain, chord, group
from celery.exceptions import ChordError, WorkerLostError

from tests.contrib.celery import shop as module
from tests.contrib.celery.conftest import start_worker
from tests.support.waiting import wait_until

pytestmark = [pytest.mark.shared, pytest.mark.usually("redis")]
WAIT = 60


@pytest.fixture
def about():
    return uuid.uuid4().hex


def spawned(shop, result, name):
    return shop.app.dibs.client.count(name=name, root_id=result.id.replace("-", ""))


def test_chains_groups_chords_and_replacements_pass_results_on(shop):
    add, echo = shop.add, shop.echo
    assert (add.s(1, 2) | add.s(3) | group(add.s(1), add.s(2)) | echo.s()).delay().get(WAIT) == [7, 8]
    assert chord((add.s(n, n) for n in range(30)), echo.s())().get(WAIT) == list(range(0, 60, 2))
    nested = chord([chain(add.s(1, 1), group(add.s(1), add.s(2))), add.s(5, 5)], echo.s())
    assert nested().get(WAIT) == [[3, 4], 10]
    assert (shop.replaced.s(1) | add.s(100)).delay().get(WAIT) == 112
    assert shop.replaced.delay(1).get(WAIT) == 12
    assert add.chunks([(1, 2), (3, 4), (5, 6)], 2)().get(WAIT) == [[3, 7], [11]]


def test_a_chords_body_descends_from_its_header(shop):
    result = chord([shop.echo.s(1)], shop.where.si())()
    (member,) = result.parent.results
    assert result.get(WAIT)["ancestors"] == [member.id, member.id]


def test_a_group_can_be_saved_and_restored(shop):
    result = group(shop.add.s(n, 1) for n in range(3))()
    result.save()
    assert shop.app.GroupResult.restore(result.id).get(WAIT) == [1, 2, 3]
    result.delete()
    assert shop.app.GroupResult.restore(result.id) is None


@pytest.mark.parametrize("name", ["crashes_before_sending", "crashes_after_sending"])
@pytest.mark.usually("postgres")
def test_a_link_is_sent_once_wherever_its_task_crashes(shop, stored, about, name):
    result = getattr(shop, name).apply_async(link=shop.record.s(about))
    assert result.get(WAIT) == 1
    wait_until(lambda: stored(result).status == "completed" and shop.noted(about), WAIT)
    assert "crashed" in shop.noted(result.id) + shop.noted(stored(result).id)
    assert spawned(shop, result, "shop.record") == 1
    assert shop.noted(result.id).count("run") <= 1 and not any("failure" in e for e in shop.noted(result.id))


@pytest.mark.usually("postgres")
def test_a_crash_fails_the_rest_of_a_chain_and_a_replay_finishes_it(shop, stored, about):
    last = (shop.fragile.s("crash") | shop.record.s(about)).delay()
    assert isinstance(shop.app.AsyncResult(last.id).get(WAIT, propagate=False), WorkerLostError)
    shop.app.dibs.client.replay(stored(last.parent))
    wait_until(lambda: shop.app.AsyncResult(last.id).state == "SUCCESS", WAIT)
    assert shop.noted(about) == ["ok"]


def test_a_failed_chord_calls_its_errback_once_and_replays_finish_it(shop, stored, about):
    body = shop.record.s(about).on_error(shop.errback.s(about))
    result = chord([shop.fragile.s(), shop.echo.s(1), shop.fragile.s()], body)()
    assert isinstance(result.get(WAIT, propagate=False), ChordError)
    client, (first, good, second) = shop.app.dibs.client, result.parent.results

    def replay(member):
        wait_until(lambda: stored(member).finished_at, WAIT)
        client.replay(stored(member))
        client.result(stored(member), WAIT)
        wait_until(lambda: all(one.finished_at for one in client.list(name="dibs.celery.join")), WAIT)

    replay(first)
    assert shop.noted(about) == ["errback ChordError"]
    replay(second)
    wait_until(lambda: shop.app.AsyncResult(result.id).state == "SUCCESS", WAIT)
    bodies = client.count(name="shop.record")
    replay(good)
    assert client.count(name="shop.record") == bodies
    assert shop.noted(about) == ["errback ChordError", ["ok", 1, "ok"]]


def test_revoking_a_member_fails_its_chord(shop):
    result = chord([shop.echo.s(1), shop.echo.s(2).set(countdown=3_600)], shop.echo.s())()
    result.parent.results[1].revoke()
    assert "TaskRevokedError" in str(result.get(WAIT, propagate=False))


def test_a_chord_waits_for_a_cancelled_member_until_it_is_replayed_or_revoked(shop):
    client = shop.app.dibs.client

    def with_cancelled_member():
        result = chord([shop.echo.s(1), shop.echo.s(2).set(countdown=3_600)], shop.echo.s())()
        first, second = result.parent.results
        client.cancel(second.id)
        first.get(WAIT)
        assert result.state == "PENDING"
        return result, second

    result, member = with_cancelled_member()
    client.replay(member.id)
    assert shop.app.AsyncResult(result.id).get(WAIT) == [1, 2]

    result, member = with_cancelled_member()
    member.revoke()
    assert "TaskRevokedError" in str(shop.app.AsyncResult(result.id).get(WAIT, propagate=False))


@pytest.mark.long
def test_each_task_of_a_canvas_is_stored_once_while_workers_are_killed(url, namespace, tmp_path):
    app, step = module.app, module.sturdy
    app.dibs.configure(url, namespace=namespace)
    app.set_current()
    results = [
        chord([step.s(n) | step.s() for n in range(5)], step.s().set(link=step.s()))() for _ in range(30)
    ]
    client, kills = app.dibs.client, 0
    environment = {"DIBS_URL": url, "DIBS_NAMESPACE": namespace}
    while (done := client.count("completed", name=step.name)) < 30 * 12:
        worker = start_worker(f"{module.__name__}:app", tmp_path, environment, "--lease", "2")
        try:
            goal = min(done + 40, 30 * 12)
            wait_until(lambda goal=goal: client.count("completed", name=step.name) >= goal, WAIT)
        finally:
            worker.kill()
            worker.wait()
        kills += 1
    assert kills > 3 and client.count(name=step.name) == 30 * 12
    assert [result.get(WAIT) for result in results] == [list(range(5))] * 30
    app.dibs.close()
