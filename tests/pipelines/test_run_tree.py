"""Which task spawned which, and cancelling a whole run."""

import asyncio

import pytest

import dibs
from dibs.client import tree
from dibs.core.records import LINKED_DEPTH

one_store = pytest.mark.stores("memory")


@pytest.fixture
def spawn(app):
    """A handler that enqueues `width` tasks on each of `depth` levels. The leaves wait for ever."""

    @app.task
    def spawn(depth: int, width: int = 1, keep: float | None = None) -> None:
        if not depth:
            dibs.context().receive("never")
        app.client.enqueue_many(
            spawn.new_task({"depth": depth - 1, "width": width, "keep": keep}, keep=keep)
            for _ in range(width)
        )

    return spawn


@one_store
def test_every_way_to_enqueue_links_the_task_to_its_spawner(queue, app, client):
    leaf = app.declare(name="leaf")(lambda: None)

    @app.task
    def helper():
        leaf.enqueue()

    @app.task
    async def middle():
        await dibs.context().astep("step", leaf.aenqueue)
        await app.aclient.enqueue("leaf")
        await asyncio.to_thread(helper)
        async with app.batch():
            stored_later = await app.aclient.enqueue("leaf")
        with dibs.Client("memory://") as elsewhere:
            return [stored_later.spawned_by, stored_later.root_id, elsewhere.enqueue("leaf").spawned_by]

    root = app.task(name="root")(lambda: middle.enqueue()).enqueue()
    spawner = queue.finish(root)
    assert queue.finish(spawner) == [spawner.id, root.id, None]
    assert [(task.spawned_by, task.root_id) for task in client.list()] == [
        *[(spawner.id, root.id)] * 4,
        (root.id, root.id),
        (None, root.id),
    ]


def test_a_run_is_listed_whole_and_by_filter(queue, client, spawn):
    root, other = spawn.enqueue(2, 2), spawn.enqueue(1)
    queue.advance(0)
    whole = client.list(root_id=root).items
    assert whole == [task for task in client.list() if task.root_id == root.id]
    assert (len(whole), whole[-1].id) == (7, root.id)
    first = client.list(root_id=root, limit=6)
    assert first.items + client.list(root_id=root, cursor=first.cursor).items == whole
    assert client.list("completed", root_id=root).items == whole[4:]
    assert [client.count("waiting", root_id=run) for run in (root, other, whole[0], "gone")] == [4, 1, 0, 0]


@pytest.mark.parametrize("keep", [None, 0])
def test_a_cancel_reaches_through_ended_and_deleted_tasks(queue, client, spawn, keep):
    root, other = spawn.enqueue(3, 2, keep), spawn.enqueue(1)
    queue.advance(1)
    assert client.count("completed", root_id=root) == (1 if keep == 0 else 7)
    assert root.cancel("stop", descendants=True).status == "completed"
    assert [task.root_id for task in client.list("waiting")] == [other.id]
    assert keep == 0 or {task.error.message for task in client.list("cancelled")} == {"stop"}


@one_store
def test_the_descendants_of_a_deleted_task_are_still_cancelled(queue, client, spawn):
    root = spawn.using(keep=0).enqueue(2)
    queue.advance(1)
    with pytest.raises(dibs.TaskNotFound) as missing:
        root.cancel(descendants=True)
    assert "1 were cancelled" in missing.value.__notes__[0]
    assert client.count("waiting") == 0


@one_store
def test_a_cancel_leaves_ancestors_and_by_default_descendants(queue, client, spawn):
    root = spawn.enqueue(2, 2)
    queue.advance(0)
    client.cancel(client.list("completed").items[0], descendants=True)
    assert client.count("waiting") == 2
    with pytest.raises(dibs.InvalidState, match="completed already"):
        root.cancel()
    assert client.count("waiting") == 2


@one_store
def test_a_cancel_pages_through_a_wide_tree(queue, app, client):
    @app.task
    def fan_out():
        client.enqueue_many(dibs.NewTask("leaf") for _ in range(700))

    root = app.task(name="root")(lambda: [fan_out.enqueue() for _ in range(2)]).enqueue()
    queue.advance(0)
    root.cancel(descendants=True)
    assert client.count("cancelled") == 1_400


def test_a_task_that_is_spawned_after_the_cancel_never_runs(queue, app, client):
    ran = []
    late = app.task(name="late")(lambda: ran.append(1))

    @app.task
    def stubborn():
        if not client.count("cancelled"):
            client.cancel(dibs.context().id, descendants=True)
        late.enqueue()

    root = stubborn.enqueue()
    queue.advance(0)
    (child,) = client.list(name="late")
    assert (child.status, ran) == ("cancelled", [])
    assert f"its spawner {root.id} was cancelled" in child.error.message
    client.replay(root)
    queue.advance(0)
    assert ran == [1]


@one_store
def test_a_task_that_is_spawned_while_the_cancel_spreads_is_caught(queue, app, client, monkeypatch):
    leaf = app.declare(name="leaf")(lambda: None)

    @app.task
    def middle():
        dibs.context().receive("go")
        leaf.enqueue()

    root = app.task(name="root")(lambda: middle.enqueue()).enqueue()
    waiting, read_children = queue.finish(root), tree._children

    def spawn_first(session, parents):
        if parents == [root.id]:
            client.signal(waiting, "go")
            queue.advance(0)
        return read_children(session, parents)

    monkeypatch.setattr(tree, "_children", spawn_first)
    root.cancel(descendants=True)
    assert [task.status for task in client.list(name="leaf")] == ["cancelled"]


@one_store
def test_an_enqueue_that_an_existing_task_answers_adopts_nothing(queue, app, client):
    shared = client.enqueue("leaf", unique="u")
    root = app.task(name="root")(lambda: client.enqueue("leaf", unique="u").id).enqueue()
    assert queue.finish(root) == shared.id
    root.cancel(descendants=True)
    assert (client.get(shared).status, client.count(root_id=root)) == ("queued", 1)


@one_store
def test_a_cancel_finds_a_task_whose_link_moves_up_during_the_search(queue, client, spawn, monkeypatch):
    root = spawn.enqueue(LINKED_DEPTH + 3)
    queue.advance(0)
    leaf, children = client.list("waiting").items[0], tree._children

    def delete_and_read(session, parents):
        if parents == [leaf.spawned_by]:
            client.delete(leaf.spawned_by)
        return children(session, parents)

    monkeypatch.setattr(tree, "_children", delete_and_read)
    root.cancel(descendants=True)
    assert client.get(leaf.id).status == "cancelled"
