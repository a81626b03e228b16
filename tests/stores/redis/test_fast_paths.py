"""Only the tasks that core/fast_paths.py allows reach a fast path."""

import pytest

from dibs.core.records import Verdict
from dibs.stores.redis import store, wire
from tests.stores.driver import claim_request, completion, ids, insert_params, slots


def paths_taken(admin, q, store_task):
    """Whether the insert, the claim and the completion were fast, by the commands that they sent."""

    def commands(action):
        with admin.monitor() as monitor:
            result = action()
            admin.echo("done")
            heard = list(iter(lambda: monitor.next_command()["command"], "ECHO done"))
        return result, [" ".join(command.split()[:2]) for command in heard]

    _, insert = commands(store_task)
    reply, claim = commands(lambda: q.exchange(claim_request=claim_request()))
    verdict, settle = commands(lambda: q.send(completion(reply.jobs[0])))
    assert verdict is Verdict.OK
    # Only the general insert lists the lane first, and only the general exchange looks for marks.
    inserted = insert.index("ZADD {dibs}:known_lanes") > insert.index("HSET {dibs}:payload")
    return inserted, "EXISTS {dibs}:marked" not in claim, "EXISTS {dibs}:marked" not in settle


@pytest.fixture
def admin(admin):
    # MONITOR repeats the scripts' packed arguments, which are not text.
    admin.connection_pool.connection_kwargs["encoding_errors"] = "replace"
    return admin


def test_a_task_with_listed_fields_takes_every_fast_path(q, admin):
    options = {"spec": b"s", "priority": 1, "max_attempts": 2, "keep": 10**9, "digest": "d", "origin": 7}
    assert paths_taken(admin, q, lambda: q.put("a", **options)) == (True, True, True)
    labels = tuple(f"tag:{n}" for n in range(33))
    assert paths_taken(admin, q, lambda: q.put("b", labels=labels, **options)) == (True, True, True)


def test_a_task_with_a_field_outside_the_lists_takes_none(q, admin):
    assert paths_taken(admin, q, lambda: q.put("a", order="o")) == (False, False, False)


def test_a_task_with_limits_is_inserted_fast_unless_it_would_displace_a_head(q, admin):
    options = {"fair": "f", "limits": slots(1), "cost": 2.0}
    assert paths_taken(admin, q, lambda: q.put("a", **options)) == (True, False, False)
    q.put_many(2, **options)
    [running] = q.claim()
    q.put("urgent", priority=1, **options)
    assert [group.waits_at for group in q.store.groups()[1]] == ["k"]
    q.complete(running)
    assert ids(q.claim()) == ["urgent"]
    q.audit()


@pytest.mark.parametrize("imported", [False, True])
def test_the_lists_alone_decide(q, admin, connect, server, monkeypatch, imported):
    def without_priority(task):
        return task.priority == 0

    monkeypatch.setattr(store, "allows_fast_insert", without_priority)
    monkeypatch.setattr(store, "allows_fast_insert_with_labels", without_priority)
    monkeypatch.setattr(wire, "is_plain", without_priority)
    task = insert_params("a", priority=1)
    if imported:
        source = connect(f"{server.url}/1").store
        source.enqueue([task])
        assert paths_taken(admin, q, lambda: q.store.load(source.dump(0, 1)))[1:] == (False, False)
    else:
        assert paths_taken(admin, q, lambda: q.store.enqueue([task])) == (False, False, False)


@pytest.mark.parametrize(
    ("options", "fast"),
    [
        ({"limits": slots(1)}, True),
        ({"order": "o"}, True),
        ({"after": ("parent",)}, True),
        ({"order": "o", "unique": "u"}, False),
    ],
    ids=["limits", "order", "parents", "unlisted"],
)
def test_a_first_attempt_with_something_to_release_is_completed_without_a_rewrite(q, admin, options, fast):
    q.put("parent")
    q.send(completion(q.take("parent")))
    q.put("a", **options)
    assert q.send(completion(q.take("a"))) is Verdict.OK
    # Only the general path keeps a short result outside the packed task.
    assert admin.hexists("{dibs}:result", "a") is not fast
    [record] = q.store.get(["a"])
    assert (record.result, record.order_position) == (b"1", None)
    assert not admin.exists("{dibs}:order:o", "{dibs}:limit_states", "{dibs}:fanout", "{dibs}:holders")
