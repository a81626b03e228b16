import asyncio
from decimal import Decimal

import pytest

import dibs
from dibs.client import admin

pytestmark = pytest.mark.usually("sqlite")


def test_tags_are_filled_and_inherited_through_steps_and_continue(queue, app):
    @app.task(tags=["page:{page}", "customer:42"])
    def child(page: int = 1):
        return list(dibs.context().tags)

    @app.task(tags="customer:{customer}", headers={"plan": "gold"})
    def parent(customer: int):
        ctx = dibs.context()
        if not ctx.generation:
            raise dibs.Continue({"customer": 7})
        return ctx.step("spawn", lambda: child.enqueue().id)

    spawned = child.ref(queue.finish(parent.enqueue(42)))
    assert queue.finish(spawned) == ["customer:42", "page:1"]
    assert (spawned.get().tags, spawned.get().headers) == (("customer:42", "page:1"), {"plan": "gold"})


def test_an_enqueue_returns_the_tags_and_headers_that_were_stored(client):
    for options in ({"tags": ["n:{n}", "n:1"]}, {"headers": {"a": ""}}, {"key": "k", "tags": ["x"]}):
        task = client.enqueue("job", {"n": 1}, **options)
        assert task == client.get(task) and len(task.tags) + len(task.headers) == 1


def test_changing_one_tasks_headers_changes_no_others(client):
    client.get(client.enqueue("job")).headers["user"] = "ann"
    assert client.get(client.enqueue("job")).headers == {}


def test_a_tag_that_cannot_be_filled_is_refused(app, client):
    with pytest.raises(dibs.InvalidTask, match=r"tags: 'c:\{custmer\}' names 'custmer'"):
        app.task(name="job", tags=["a", "c:{custmer}"])(lambda customer: None)
    with pytest.raises(dibs.InvalidTask, match="tags: 202 characters"):
        client.enqueue("job", {"text": "x" * 200}, tags=["t:{text}"])
    assert client.count() == 0


def test_a_long_chain_keeps_its_own_tags_and_its_roots(queue, app, client):
    @app.task(tags=["page:{page}"])
    def crawl(page: int):
        if page < 45:
            crawl.enqueue(page + 1)

    crawl.using(tags=["site:a"]).enqueue(0)
    with pytest.warns(RuntimeWarning, match="40 tags in all"):
        queue.run_until_idle()
    tags = client.list(limit=1).items[0].tags
    assert (len(tags), tags[0], tags[-1], client.count("completed")) == (40, "site:a", "page:45", 46)


def test_own_headers_outrank_inherited_ones_and_hooks_see_both(queue, app):
    seen = []

    @app.on_enqueue
    def stamp(name, headers):
        seen.append((name, dict(headers)))
        headers.pop("once", None)
        headers["via"] = name

    child = app.task(name="child")(lambda: dibs.context().headers)

    @app.task
    def parent():
        dibs.context().headers["request"] = "only a copy is changed"
        return child.using(headers={"user": "bo", "once": "x"}).enqueue().id

    given = {"request": "r1", "user": "ann"}
    spawned = queue.finish(parent.using(headers=given).enqueue())
    assert queue.finish(child.ref(spawned)) == {"request": "r1", "user": "bo", "via": "child"}
    assert seen[1] == ("child", {"request": "r1", "user": "bo", "via": "parent", "once": "x"})
    assert given == {"request": "r1", "user": "ann"}


def test_a_hook_serves_every_way_to_enqueue(app, client):
    job = app.task(name="job")(lambda: None)
    app.on_enqueue(lambda name, headers: headers.setdefault("name", name))
    job.enqueue()
    asyncio.run(job.aenqueue())
    asyncio.run(app.aclient.enqueue("job"))
    client.enqueue_many([dibs.NewTask("job"), job.new_task()])
    with app.batch():
        job.enqueue()
    assert [task.headers for task in client.list()] == [{"name": "job"}] * 6


@pytest.mark.parametrize(
    ("hook", "cause"),
    [
        (lambda name, headers: headers.update(user=7), "'user' must be valid text"),
        (lambda name, headers: headers.update(big="x" * 8_192), "over the limit of 8,192"),
        (lambda name, headers: {"user": "ann"}, "must change the dict"),
    ],
)
def test_a_bad_hook_stores_nothing(app, client, hook, cause):
    app.on_enqueue(hook)
    with pytest.raises(dibs.InvalidTask, match=cause):
        client.enqueue("job")
    assert client.count() == 0


def test_a_hook_that_would_never_run_is_refused():
    async def stamp(name, headers): ...

    with pytest.raises(dibs.InvalidTask, match="plain def"):
        dibs.App().on_enqueue(stamp)


def test_the_payload_is_json_with_outputs_filled_in(queue, app):
    @app.task
    def price(total: Decimal, tax: int = 0):
        return [dibs.context().payload, dibs.context().headers]

    tax = app.task(name="tax")(lambda: 2).enqueue()
    assert queue.finish(price.enqueue(Decimal("9.90"), tax.output)) == [{"total": "9.90", "tax": 2}, {}]
    assert price.using(headers={"a": "b"})(Decimal(1)) == [{"total": "1"}, {"a": "b"}]


def test_a_bulk_call_passes_on_only_what_its_tasks_share(queue, app, client):
    seen = []

    @app.bulk_task(size=2, tags=["all", "item:{item}"])
    def embed(items: list[int]) -> None:
        ctx = dibs.context()
        seen.extend([ctx.payload, [member.headers["n"] for member in ctx.members]])
        client.enqueue("next")

    for n in (1, 2):
        embed.using(headers={"n": str(n), "same": "yes"}).enqueue(n)
    queue.run_until_idle()
    (spawned,) = client.list(name="next")
    assert (spawned.tags, spawned.headers) == (("all",), {"same": "yes"})
    assert seen == [{"items": [1, 2]}, ["1", "2"]]


def test_a_fork_and_an_import_keep_them(client):
    task = client.enqueue("job", {"n": 1}, tags=["n:{n}"], headers={"a": "b"})
    client.fork(task, payload={"n": 2})
    lines = []
    admin.export_tasks(client, lines.append)
    with dibs.Client("memory://") as other:
        admin.import_tasks(other, lines)
        assert [(one.tags, one.headers) for one in other.list()] == [(("n:1",), {"a": "b"})] * 2
