import random
from datetime import UTC, datetime, timedelta

import pytest

import dibs
from dibs import NewTask
from dibs.client import admin, bulk_changes, indexes, search, tenants
from dibs.core import building, options


def kill(client, name, error="no", **given):
    client.enqueue(name, **given)
    claim = client.claim(names=[name])
    client.fail(claim.task, claim.token, error, retry=False)
    return claim.task.id


def ids(tasks):
    return [task.id for task in tasks]


def every_page(client, limit, **filters):
    page = client.list(limit=limit, **filters)
    found = page.items
    while page.cursor:
        page = client.list(limit=limit, cursor=page.cursor, **filters)
        assert page.items
        found += page.items
    return found


@pytest.fixture
def reads(frozen, monkeypatch):
    """The records that the store's indexes have returned."""
    store, read = frozen._session.store, []
    find = store.find
    monkeypatch.setattr(store, "find", lambda query: read.extend(found := find(query)) or found)
    return read


def test_any_mix_of_filters_gives_what_a_look_at_every_task_does(frozen, clock, monkeypatch):
    # With small pages, the search goes from one index to another many times.
    monkeypatch.setattr(indexes, "BATCH_SIZE", 8)
    chance, root = random.Random(1), frozen.enqueue("root", tags=["x"])
    for step in (5, 5, -8, 5, 5):  # The clock steps back once, so times do not follow seqs.
        clock.advance(step)
        inserts = [
            building.insert_params(
                chance.choice("ab"),
                b"{}",
                options.resolve({"tags": [tag for tag in "xy" if chance.random() < 0.15]}),
                inherited=building.Inherited(None, *[root.id if chance.random() < 0.2 else None] * 2),
            )
            for _ in range(140)
        ]
        frozen._session.store.enqueue(inserts)
        for claim in frozen.claim_many(12, names=["a"], lease=999)[:8]:
            frozen.fail(claim.task, claim.token, chance.choice(["HTTP 503", "HTTP 401"]), retry=False)
    everything = frozen.list(limit=1_000).items
    times = sorted({task.created_at for task in everything})
    choices = {
        "status": (["dead_letter", "running"], lambda task, value: task.status == value),
        "name": (["a"], lambda task, value: task.name == value),
        "tag": (["x", "y"], lambda task, value: value in task.tags),
        "root_id": ([root.id], lambda task, value: task.root_id == value),
        "since": (times[:4], lambda task, value: task.created_at >= value),
        "until": (times[2:], lambda task, value: task.created_at < value),
        "error": (["503"], lambda task, value: value in str(task.error)),
    }
    matched = 0
    for _ in range(30):
        filters = {name: chance.choice(choices[name][0]) for name in chance.sample(list(choices), 3)}
        expected = [task for task in everything if all(choices[n][1](task, v) for n, v in filters.items())]
        assert every_page(frozen, 15, **filters) == expected, filters
        assert frozen.count(**filters) == len(expected), filters
        matched += bool(expected)
    assert matched > 15


@pytest.mark.usually("sqlite")
def test_a_search_costs_about_as_much_as_its_sparsest_index(frozen, clock, reads):
    dead = kill(frozen, "a", tags=["common", "rare"])
    first = frozen.get(dead).created_at
    clock.advance(60)
    frozen.enqueue_many([NewTask("a", tags=["common"])] * 2_000)
    for filters, most in [
        ({"tag": "common", "status": "dead_letter"}, 50),
        ({"tag": "rare", "name": "a"}, 50),
        ({"tag": "common", "until": first + timedelta(seconds=1)}, 300),
    ]:
        reads.clear()
        assert ids(frozen.list(limit=10, **filters)) == [dead]
        assert len(reads) < most, filters


def test_an_error_is_found_by_its_type_or_message_as_plain_text(client):
    quoted = kill(client, "a", dibs.TaskError("HTTPError", 'Größe "50%" exceeded', "in secret_module"))
    other = kill(client, "a", "500 exceeded")
    retried = client.enqueue("b", backoff=0)
    client.fail(retried, client.claim().token, "exceeded at first")
    assert client.count(error="exceeded") == 3
    client.complete(retried, client.claim().token)
    assert ids(client.list(error="exceeded")) == [other, quoted]
    for text in ("httperror", 'GRÖSSE "50%', "HTTPError: Größe"):
        assert ids(client.list(error=text)) == [quoted]
    for text in ("secret_module", "5_0", "5.0", "message"):
        assert client.count(error=text) == 0


def test_bulk_changes_take_the_same_filters(frozen, clock):
    early = kill(frozen, "a", "HTTP 503", tags=["acme"])
    clock.advance(10)
    wanted = kill(frozen, "a", "HTTP 503", tags=["acme"])
    kill(frozen, "a", "HTTP 401", tags=["acme"])
    kill(frozen, "a", "HTTP 503", tags=["bolt"])
    since = frozen.get(wanted).created_at
    assert frozen.replay_many(tag="acme", error="503", since=since) == 1
    assert frozen.cancel_many(tag="bolt") == 0
    assert frozen.cancel_many(tag="acme") == 1 and ids(frozen.list("cancelled")) == [wanted]
    assert frozen.purge(until=since) == 1 and frozen.get_many([early]) == [None]


def test_a_repeated_bulk_change_acts_only_on_what_the_first_call_left(frozen, clock, monkeypatch):
    def cut_off(session):
        raise KeyboardInterrupt

    kill(frozen, "a")
    kill(frozen, "b")
    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(bulk_changes, "finish_cascades", cut_off)
        frozen.replay_many(name="a", request_id="r")
    clock.advance(1)
    again = frozen.claim(names=["a"])
    frozen.fail(again.task, again.token, "again", retry=False)
    assert frozen.replay_many(name="a", request_id="r") == 0
    assert [frozen.replay_many(name="b", request_id="r") for _ in range(2)] == [1, 1]
    for _ in range(2):
        assert frozen.cancel_many(request_id="r") == 1
        frozen.enqueue("late")
    assert [frozen.purge("cancelled", request_id="r") for _ in range(2)] == [1, 1]
    assert [task.status for task in frozen.list()] == ["queued", "queued", "dead_letter"]


def test_a_period_may_reach_past_the_times_that_a_store_keeps(client):
    task = client.enqueue("job")
    first, last = datetime.min.replace(tzinfo=UTC), datetime.max.replace(tzinfo=UTC)
    assert client.list(since=first, until=last).items == [task]
    assert client.count(since=last) == client.count(until=first) == 0


def test_a_short_id_finds_its_task(client):
    task, *_ = client.enqueue_many(NewTask("job", {"n": n}) for n in range(20))
    for given in (task.id[-8:], f"…{task.id[-8:].upper()}", task.id):
        assert client.list(short_id=given).items == [task]
    assert client.count("completed", short_id=task.id[-8:]) == client.count(short_id=task.id[:8]) == 0
    with pytest.raises(dibs.TaskNotFound, match="If that is a short id"):
        client.edit(task.id[-8:], priority=1)


@pytest.mark.stores("sqlite")
def test_a_bounded_search_for_a_short_id_goes_on_from_its_cursor(client, monkeypatch):
    monkeypatch.setattr(search, "_SHORT_ID_CALLS", 1)
    monkeypatch.setattr("dibs.stores.sqlite.scans._PAGE_IDS", 3)
    for task in client.enqueue_many([NewTask("job")] * 8)[::7]:
        pages = [admin.find_short_id(client, task.id[-8:])]
        while pages[-1].cursor:
            pages.append(admin.find_short_id(client, task.id[-8:], pages[-1].cursor))
        assert {found.id for page in pages for found in page} == {task.id} and len(pages) > 2


def test_only_dead_letters_that_block_a_line_are_listed_as_blocking(client):
    blocker = kill(client, "a", order="line")
    kill(client, "a", order=dibs.Order("other", on_dead="continue"))
    kill(client, "a")
    assert [(task.id, task.order) for task in client.list(blocking=True)] == [(blocker, "line")]
    assert client.replay_many(blocking=True) == 1 and client.count(blocking=True) == 0


def test_tenants_are_listed_by_how_long_they_have_waited(frozen, clock, monkeypatch):
    limit = dibs.Limit("gpu", concurrency=1)
    frozen.enqueue_many([NewTask("render", fair="bolt", limit=limit)] * 3)
    assert len(frozen.claim_many(3, lease=99)) == 1
    clock.advance(5)
    frozen.enqueue_many(NewTask(name, fair=key) for name, key in [("a", "bolt"), ("a", None)])
    frozen.enqueue("a", fair="later", delay=60)
    assert frozen.tenants() == dibs.TenantPage(
        [
            dibs.TenantInfo("bolt", 3, False, 5, ["a", "render"], ["gpu"]),
            dibs.TenantInfo(None, 1, False, 0, ["a"], []),
        ],
        None,
    )


@pytest.mark.usually("sqlite")
def test_many_tenants_come_in_pages(client, monkeypatch):
    monkeypatch.setattr(tenants, "_GROUPS_PER_PAGE", 1)
    client.enqueue_many(NewTask("a", fair=f"é {n}") for n in range(1_100))
    pages = [client.tenants()]
    while pages[-1].cursor:
        pages.append(client.tenants(pages[-1].cursor))
    assert len(pages) > 1 and len({one.key for page in pages for one in page}) == 1_100
    with pytest.raises(dibs.InvalidTask, match="cursor: "):
        client.tenants(pages[0].cursor[:-2])


@pytest.mark.stores("memory")
def test_a_bad_filter_is_refused_before_anything_changes(client):
    task = client.enqueue("job")
    naive = task.created_at.replace(tzinfo=None)
    bad = {
        "tag": ["a"],
        "tags": "a",
        "since": naive,
        "until": 5,
        "error": "",
        "short_id": "abc",
        "root_id": f"…{task.id[-8:]}",
        "blocking": "no",
    }
    for name, value in bad.items():
        for method in (client.list, client.count, client.cancel_many):
            with pytest.raises(dibs.InvalidTask, match=f"^{name}: "):
                method(**{name: value})
    with pytest.raises(dibs.InvalidTask, match="pass 'TimeoutError'"):
        client.cancel_many(error=TimeoutError)
    assert client.get(task) == task
