"""Tasks that start together read their parents together."""

import pytest

import dibs
from dibs.testing import Harness

every_kind = pytest.mark.parametrize("kind", ["sync", "async", "bulk"])


def run_dependents(kind, monkeypatch, breaks=lambda ids, parents: False):
    """Run eight dependents at once, and return their results and how many reads they made."""

    def double(item: int) -> int:
        assert list(dibs.context().results.values()) == [item]
        return 2 * item

    async def adouble(item: int) -> int:
        return double(item)

    def double_all(items: list[int]) -> list[int]:
        return [2 * item for item in items]

    with Harness(concurrency=8) as harness:
        app, reads = harness.app, []
        if kind == "bulk":
            handler = app.bulk_task(size=8)(double_all)
        else:
            handler = app.task(adouble if kind == "async" else double)
        echo = app.task(name="echo")(lambda number: number)
        parents = [echo.enqueue(number) for number in range(8)]
        harness.run_until_idle()
        refs = [handler.enqueue(parent.output) for parent in parents]
        get = app._session.store.get

        def note(ids, slim=False, results=False):
            reads.append(ids)
            if breaks(ids, parents):
                raise ValueError("damaged")
            return get(ids, slim, results)

        with monkeypatch.context() as patch:
            patch.setattr(app._session.store, "get", note)
            harness.run_until_idle()
        return [ref.get().result for ref in refs], len(reads)


@every_kind
def test_one_read_gives_each_task_its_own_parents(kind, monkeypatch):
    assert run_dependents(kind, monkeypatch) == ([0, 2, 4, 6, 8, 10, 12, 14], 1)


@every_kind
def test_a_parent_that_cannot_be_read_fails_only_its_own_dependent(kind, monkeypatch):
    results, _ = run_dependents(kind, monkeypatch, lambda ids, parents: parents[1].id in ids)
    assert results == [0, None, 4, 6, 8, 10, 12, 14]


def test_a_resumed_task_still_sees_the_failure_of_a_parent_that_has_been_replayed():
    seen, mended = [], []

    def look() -> None:
        seen.append(list(dibs.context().results.values()))
        dibs.context().sleep("nap", 600)

    with Harness() as harness:
        app = harness.app
        parent = app.task(name="parent", max_attempts=1)(lambda: mended[0]).enqueue()
        app.task(look).using(after=parent, on_upstream_failure="run").enqueue()
        harness.run_until_idle()
        mended.append(1)
        app.client.replay(parent)
        harness.run_until_idle()
        assert (parent.get().result, seen) == (1, [[]])
        harness.advance(601)
    assert seen == [[], []]
