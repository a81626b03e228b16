import pytest

import dibs
from dibs.client import admin
from dibs.client.admin import Selection


def kill(client, error="no"):
    claim = client.claim()
    client.fail(claim.task, claim.token, error, retry=False)
    return claim.task.id


def test_a_change_spares_what_was_enqueued_or_ended_after_its_as_of(frozen, clock):
    frozen.enqueue_many(dibs.NewTask("job") for _ in range(3))
    first = kill(frozen)
    counted = Selection(as_of=admin.as_of_now(frozen))
    clock.advance(1)
    second, late = kill(frozen), frozen.enqueue("job")
    assert list(admin.cancel_selected(frozen, counted))[-1] == admin.BulkProgress(1)
    assert list(admin.replay_selected(frozen, counted))[-1] == admin.BulkProgress(1)
    assert [frozen.get(task).status for task in (first, second, late)] == ["queued", "dead_letter", "queued"]


def test_a_replay_says_why_it_left_tasks_alone(client):
    client.enqueue("job", unique="u")
    kill(client)
    for _ in range(2):
        client.enqueue("job", debounce=dibs.Debounce("d", 0))
        kill(client)
    client.enqueue("job", unique="u")
    *_, last = admin.replay_selected(client, Selection())
    assert last.changed == 1 and list(last.refused.values()) == [1, 1]
    assert "debounce key" in str(last.refused) and "unique string" in str(last.refused)


def test_a_scan_stops_at_its_bound_and_goes_on_from_there(client):
    later = client.enqueue("job", {"n": 1}, delay=999)
    client.enqueue_many(dibs.NewTask(name) for name in ["job"] * 3 + ["other"] * 9)
    first = admin.scan(client, Selection(due=False), examine=3)
    last = admin.scan(client, Selection(due=False), examine=3, cursor=first.cursor)
    assert (first.tasks, first.examined, last.tasks, last.cursor) == ([], 3, [later], None)


def test_a_bad_selection_is_refused_before_anything_changes(client):
    for wanted in (Selection(status="completed"), Selection(as_of="yesterday"), Selection(status="x")):
        with pytest.raises(dibs.InvalidTask):
            admin.cancel_selected(client, wanted)


def test_a_value_is_remembered_until_it_expires(frozen, clock):
    admin.put_value(frozen, "k", b"first", 60)
    admin.put_value(frozen, "k", b"second", 60, replace=False)
    assert (admin.get_value(frozen, "k"), admin.get_value(frozen, "other")) == (b"first", None)
    clock.advance(61)
    assert admin.get_value(frozen, "k") is None


def test_a_scan_reads_no_more_as_tasks_pile_up(client, monkeypatch):
    client.enqueue("job", delay=999)
    store, read = client._session.store, []
    find = store.find
    monkeypatch.setattr(store, "find", lambda query: read.extend(found := find(query)) or found)
    sizes = []
    for _ in range(2):
        client.enqueue_many(dibs.NewTask("job") for _ in range(520))
        read.clear()
        assert admin.scan(client, Selection(due=False), limit=5, examine=10).cursor
        sizes.append(len(read))
    assert sizes[0] == sizes[1] < 520


def test_a_cancel_spares_what_was_replayed_or_revived_after_its_count(frozen, clock):
    earlier = frozen.enqueue("job")
    kill(frozen)
    parent = frozen.enqueue("job")
    frozen.enqueue("job", after=[parent])
    kill(frozen)
    frozen.replay(earlier)
    frozen.edit(earlier, delay=999)
    counted = admin.count_selected(frozen, Selection(), "cancel")
    clock.advance(1)
    frozen.replay(parent)
    *_, done = admin.cancel_selected(frozen, Selection(as_of=counted.as_of))
    assert done.changed == counted.count == 1
    assert frozen.get(earlier).status == "cancelled"


def test_a_cancel_catches_a_task_that_moves_to_a_status_that_it_has_been_through(client):
    client.enqueue("job")
    claim = client.claim()
    client.enqueue("job")
    progress = admin.cancel_selected(client, Selection())
    assert next(progress).changed == 1
    client.release(claim.task, claim.token)
    assert list(progress)[-1] == admin.BulkProgress(2)
