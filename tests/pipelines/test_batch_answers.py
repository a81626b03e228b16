"""A batch takes all of a call's tasks or none, and hands out only ids that work."""

import contextlib

import pytest

import dibs
from dibs import NewTask


def names(app):
    return sorted(task.name for task in app.client.list())


def refused_pair(app):
    """The second names the first as its parent, which a unique task cannot be within its batch."""
    with dibs.Client("memory://") as elsewhere:
        parent = elsewhere.enqueue("a", key="k").id
    with pytest.raises(dibs.InvalidTask, match="unique"):
        app.client.enqueue_many([NewTask("a", key="k", unique="u"), NewTask("b", after=parent)])


@pytest.mark.parametrize("key", [None, "once"])
def test_a_refused_call_leaves_nothing_in_its_batch(app, key):
    with app.batch(key):
        refused_pair(app)
        # The same id as the refused task, which must not be remembered as unique.
        parent = app.client.enqueue("a", key="k")
        app.client.enqueue("c", after=parent)
    assert [(task.name, task.unique) for task in app.client.list()] == [("c", None), ("a", None)]


@pytest.mark.stores("memory")
def test_a_refused_call_uses_none_of_a_keyed_batchs_ids_or_room(app):
    with app.batch("once"):
        with pytest.raises(dibs.TooLarge):
            app.client.enqueue_many([NewTask("a")] * 20_001)
        first = app.client.enqueue("b")
    with app.batch("once"):
        assert app.client.enqueue("b").id == first.id
    assert names(app) == ["b"]


def test_a_refused_call_leaves_nothing_in_its_step(app):
    @app.task
    def parent():
        dibs.context().step("spawn", lambda: refused_pair(app))

    ref = parent.enqueue()
    dibs.Worker(app).run(until_idle=True)
    assert (ref.get().status, names(app)) == ("completed", ["parent"])


@pytest.mark.parametrize("holder_name", ["index", "other"])
@pytest.mark.parametrize("nested", [False, True])
def test_a_unique_member_names_its_first_holder_at_every_submission(app, holder_name, nested):
    index = app.task(name="index", unique="u")(lambda: None)

    def submit():
        with app.batch() if nested else contextlib.nullcontext(), app.batch("once"):
            app.client.enqueue("plain")
            made = [index.enqueue(), app.client.enqueue("index", unique="u")]
            made += [app.client.enqueue("own", unique="v") for _ in range(2)]
        return [one.id for one in made]

    app.client.cancel(app.client.enqueue(holder_name, unique="u"))
    holder = app.client.enqueue(holder_name, unique="u")
    first = submit()
    own = app.client.get(first[2])
    assert first == [holder.id, holder.id, own.id, own.id] == submit()
    app.client.cancel(holder)
    app.client.enqueue("index", unique="u")
    assert submit() == first
    assert app.client.count() == 5


@pytest.mark.stores("memory")
def test_a_holder_too_far_back_to_find_is_reported(app, monkeypatch):
    def submit():
        with app.batch("once"):
            app.client.enqueue_many([NewTask("plain"), NewTask("index", unique="u")])

    monkeypatch.setattr("dibs.client.batch._MAX_PAGES", 1)
    app.client.enqueue("index", unique="u")
    app.client.enqueue_many([NewTask("index")] * 600)
    submit()
    with pytest.warns(RuntimeWarning, match="too far back"):
        submit()
