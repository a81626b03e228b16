import asyncio
import contextvars
import threading
from collections import Counter

import pytest

import dibs


@pytest.fixture
def starts():
    return []


@pytest.fixture
def job(app, starts):
    @app.task(fair="{tenant}")
    def job(tenant: str):
        starts.append(tenant)

    return job


def flood(app, handler, count, *tenants):
    with app.batch():
        return [handler.enqueue(tenant) for tenant in tenants for _ in range(count)]


def test_a_small_tenant_starts_within_a_round_of_a_flood_on_another_queue(queue, app, job, starts):
    flood(app, job.using(queue="imports"), 40, "big")
    job.using(fair=None).enqueue("no key")
    job.enqueue("small")
    job.using(priority=-1).enqueue("humble")
    queue.run_until_idle()
    assert set(starts[:3]) == {"big", "small", "no key"}
    assert starts[3:] == ["big"] * 39 + ["humble"]


def test_a_new_weight_applies_to_queued_tasks_and_none_restores_it(app, client, job):
    flood(app, job, 40, "a", "b")

    def next_starts():
        return Counter(claim.task.fair for claim in client.claim_many(12))

    client.set_share("a", 3)
    assert next_starts() == {"a": 9, "b": 3}
    client.set_share("a", None)
    assert next_starts() == {"a": 6, "b": 6}


def test_a_limit_is_shared_fairly_too(queue, app, client, job, starts):
    flood(app, job.using(limit=dibs.Limit("llm", rate=1, per=10)), 10, "a", "b")
    queue.advance(55)
    assert Counter(starts) == {"a": 3, "b": 3}


def test_tasks_inherit_only_the_fair_key_by_every_route(queue, app, client):
    @app.task
    def child(route: str): ...

    @app.task
    def helper():
        child.enqueue("direct call")

    @app.task(fair="{tenant}", order="o", debounce=dibs.Debounce("d", 0))
    def parent(tenant: str):
        ctx = dibs.context()
        child.enqueue("handler")
        client.enqueue("child", {"route": "client"})
        client.enqueue_many([child.new_task({"route": "many"})])
        with app.batch(key="k"):
            child.enqueue("batch")
        ctx.step("spawn", child.enqueue, "step")
        thread = threading.Thread(target=contextvars.copy_context().run, args=(child.enqueue, "thread"))
        thread.start()
        thread.join()
        helper()
        child.using(fair="own").using(fair=None).enqueue("none")
        child.using(fair="own").enqueue("own")
        middle.enqueue()
        return ctx.fair

    @app.task
    async def middle():
        await asyncio.gather(
            child.aenqueue("coroutine"),
            app.aclient.enqueue("child", {"route": "async client"}),
            asyncio.to_thread(child.enqueue, "to_thread"),
        )

    # An inherited key is already filled, so its braces are not read as a template.
    assert queue.finish(parent.enqueue("{a}")) == "{a}"
    queue.run_until_idle()
    child.enqueue("outside")
    found = {
        task.payload["route"]: (task.fair, task.order, task.debounce) for task in client.list(name="child")
    }
    assert (found.pop("own"), found.pop("outside")) == (("own", None, None), (None, None, None))
    assert list(found.values()) == [("{a}", None, None)] * 11


def test_an_inherited_key_takes_that_keys_turns(queue, app, job, starts):
    @app.task(fair="{tenant}", priority=1)
    def split(tenant: str, parts: int):
        flood(app, job.using(fair=None), parts, tenant)

    split.enqueue("big", 10)
    split.enqueue("small", 2)
    queue.run_until_idle()
    assert Counter(starts[:4]) == {"big": 2, "small": 2}


def test_a_schedule_fills_its_keys(queue, app, client, job):
    app.schedule(job.using(order="report:{tenant}"), every=60, payload={"tenant": "acme"})
    queue.advance(121)
    assert [(task.fair, task.order) for task in client.list("completed")] == [("acme", "report:acme")] * 2
    with pytest.raises(dibs.InvalidTask, match="blank"):
        app.schedule(job, every=60, payload={"tenant": ""}, name="other")
