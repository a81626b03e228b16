import asyncio
from datetime import timedelta
from decimal import Decimal

import pytest

import dibs


@pytest.fixture
def add(app):
    @app.task(max_attempts=1)
    def add(name: str, terms: list[Decimal | None]) -> Decimal:
        add.runs.append(name)
        if name in add.broken:
            raise OSError(name)
        return sum(filter(None, terms), Decimal(0))

    add.runs, add.broken = [], set()
    return add


def diamond(add, seed=1):
    top = add.enqueue("top", [Decimal(seed)])
    left, right = add.enqueue("left", [top.output]), add.enqueue("right", [top.output, Decimal("0.5")])
    return top, left, right, add.enqueue("bottom", [left.output, right.output])


def test_outputs_pass_typed_results_along_their_edges(queue, app, client, add):
    with app.batch():
        top, left, right, bottom = diamond(add)
        assert client.count() == 0
        with pytest.raises(dibs.InvalidState, match="only when its batch"):
            top.result(0)
    assert (bottom.get().status, bottom.get().after) == ("waiting", (left.id, right.id))
    assert queue.finish(bottom) == Decimal("2.5")
    assert add.runs == ["top", "left", "right", "bottom"]


def test_a_coroutine_builds_a_batch_and_reads_its_parents(queue, app, add):
    @app.task
    async def report() -> dict[str, Decimal]:
        return dibs.context().results

    async def build():
        async with app.batch("once"):
            parts = await asyncio.gather(*(add.aenqueue("part", [Decimal(n)]) for n in (1, 2)))
            return parts, await report.using(after=parts).aenqueue()

    (one, two), ref = asyncio.run(build())
    assert asyncio.run(build())[1] == ref
    assert queue.finish(ref) == {one.id: 1, two.id: 2}


@pytest.mark.parametrize("fault", ["raises", "unknown parent", "key conflict", "unique parent", "unique ref"])
def test_a_batch_is_stored_whole_or_not_at_all(app, client, add, fault):
    add.using(key="taken").enqueue("before", [])
    with pytest.raises((ZeroDivisionError, dibs.InvalidTask, dibs.KeyConflict)), app.batch():
        diamond(add)
        unique = add.using(unique="u").enqueue("unique", [])
        {
            "raises": lambda: 1 / 0,
            "unknown parent": lambda: add.using(after="f" * 32).enqueue("orphan", []),
            "key conflict": lambda: add.using(key="taken").enqueue("other", []),
            "unique parent": lambda: add.enqueue("child", [unique.output]),
            "unique ref": lambda: client.enqueue("watcher", {"task": unique}),
        }[fault]()
    assert client.count() == 1


def test_an_inner_batch_that_is_refused_leaves_nothing_in_the_outer(app, client, add):
    with app.batch():
        unique = add.using(unique="u").enqueue("unique", [])
        with pytest.raises(dibs.InvalidTask, match="unique"), app.batch():
            add.enqueue("fine", [])
            add.enqueue("child", [unique.output])
    assert client.count() == 1


def test_a_batch_with_a_key_makes_one_graph(queue, app, client, add):
    def submit(seed=1):
        with app.batch(key="report-7"):
            return diamond(add, seed)

    refs = submit()
    assert submit() == refs
    queue.run_until_idle()
    assert submit() == refs
    with pytest.raises(dibs.KeyConflict):
        submit(seed=2)
    queue.run_until_idle()
    assert (client.count(), len(add.runs)) == (4, 4)


@pytest.mark.parametrize("use", [str, bool, list, lambda x: x + 1, lambda x: x.real, lambda x: f"{x}"])
@pytest.mark.stores("memory")
def test_an_output_can_only_be_passed_on(add, use):
    with pytest.raises(dibs.InvalidTask, match="placeholder"):
        use(add.enqueue("top", []).output)


@pytest.mark.parametrize("ending", ["dies", "is cancelled"])
def test_one_replay_revives_all_that_was_stopped_and_reruns_nothing(queue, app, client, add, ending):
    _, left, right, bottom = diamond(add)
    last = add.enqueue("last", [bottom.output])
    add.broken.add("left") if ending == "dies" else left.cancel()
    queue.run_until_idle()
    assert [ref.get().status for ref in (right, bottom, last)] == ["completed", *["upstream_failed"] * 2]
    assert left.id in client.explain(bottom).message
    add.broken.clear()
    add.runs.clear()
    client.replay(left)
    assert (queue.finish(last), add.runs) == (Decimal("2.5"), ["left", "bottom", "last"])


def test_a_task_that_runs_after_failure_starts_once_all_its_parents_have_ended(queue, add, elapsed):
    add.broken.add("bad")
    bad, slow = add.enqueue("bad", []), add.using(delay=60).enqueue("slow", [Decimal(2)])
    ref = add.using(on_upstream_failure="run").enqueue("sum", [bad.output, slow.output])
    assert (queue.finish(ref), elapsed()) == (2, 60)


def test_a_result_stays_while_a_dependent_needs_it(queue, client, add):
    parent = add.using(keep=1).enqueue("parent", [Decimal(3)])
    child = add.using(delay=timedelta(days=2)).enqueue("child", [parent.output])
    queue.advance(timedelta(days=1))
    assert client.purge("completed") == 0
    assert queue.finish(child) == 3
    queue.advance(timedelta(days=40))
    assert client.count() == 0
