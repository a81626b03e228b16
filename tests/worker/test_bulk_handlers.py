"""What a bulk handler is given, and what becomes of each task of a call."""

import asyncio
import dataclasses
import functools
from collections.abc import Sequence

import pytest

import dibs
from dibs.app.introspection import HandlerDescription
from dibs.testing import Harness


@dataclasses.dataclass
class Mail:
    tenant: str
    text: str


@pytest.fixture
def harness():
    with Harness() as harness:
        yield harness


def statuses(refs):
    return [ref.get().status for ref in refs]


@pytest.mark.parametrize("is_async", [False, True])
def test_each_task_gives_one_typed_item_and_gets_one_typed_result(harness, is_async):
    calls = []

    def shout(mails: list[Mail]) -> list[Mail | Exception]:
        calls.append(mails)
        return [Mail(mail.tenant, mail.text.upper()) for mail in mails]

    async def ashout(mails: list[Mail]) -> list[Mail | Exception]:
        return shout(mails)

    handler = harness.app.bulk_task(size=2)(ashout if is_async else shout)
    refs = [handler.enqueue(Mail("acme", "a")), handler.enqueue(item=Mail("acme", "b"))]
    harness.run_until_idle()
    assert calls == [[Mail("acme", "a"), Mail("acme", "b")]]
    assert [ref.result(0) for ref in refs] == [Mail("acme", "A"), Mail("acme", "B")]
    assert refs[0].get().payload == {"item": {"tenant": "acme", "text": "a"}}


def test_a_handler_may_return_none_and_have_decorators_and_no_annotations(harness):
    seen = []

    def with_sink(function):
        @functools.wraps(function)
        def wrapper(*args, **kwargs):
            return function(seen, *args, **kwargs)

        return wrapper

    @harness.app.bulk_task(size=2)
    @with_sink
    def store(sink, rows, verbose=False):
        sink.append(rows)

    refs = [store.enqueue({"a": 1}), store.enqueue(None)]
    harness.run_until_idle()
    assert (seen, [ref.result(0) for ref in refs]) == ([[{"a": 1}, None]], [None, None])


def test_a_returned_exception_ends_its_task_alone_as_if_it_had_been_raised(harness):
    endings = {
        "fine": 1,
        "error": OSError("busy"),
        "retry": dibs.Retry(60),
        "snooze": dibs.Snooze(30),
        "fatal": dibs.Fatal("no"),
        "not retried": KeyError("x"),
        "misfit": "text",
    }

    @harness.app.bulk_task(size=7, backoff=5, retry_on=OSError)
    def job(names: list[str]) -> list[int | Exception]:
        return [endings[name] for name in names]

    refs = [job.enqueue(name) for name in endings]
    harness.run_until_idle()
    tasks = [ref.get() for ref in refs]
    assert [(t.status, t.attempts, (t.run_at - harness.now).total_seconds()) for t in tasks] == [
        ("completed", 1, 0),
        ("retry_scheduled", 1, 5),
        ("retry_scheduled", 1, 60),
        ("queued", 0, 30),
        *[("dead_letter", 1, 0)] * 3,
    ]
    assert [str(tasks[n].error) for n in (1, 5)] == ["OSError: busy", "KeyError: 'x'"]
    assert "result of 'job'" in tasks[-1].error.message


@pytest.mark.parametrize(
    ("error", "expected"),
    [
        (OSError("busy"), ["retry_scheduled", "dead_letter"]),
        (dibs.Retry(9), ["retry_scheduled", "dead_letter"]),
        (dibs.Snooze(9), ["queued", "queued"]),
        (dibs.Fatal("no"), ["dead_letter", "dead_letter"]),
    ],
)
def test_a_raised_exception_meets_the_policy_of_each_task(harness, error, expected):
    @harness.app.bulk_task(size=2)
    def job(items: list[int]) -> None:
        raise error

    refs = [job.enqueue(1), job.using(max_attempts=1).enqueue(2)]
    harness.run_until_idle()
    assert statuses(refs) == expected


@pytest.mark.parametrize(
    ("returned", "got"),
    [([1], "a list of 1"), ([1, 2, 3], "a list of 3"), ("ab", "'ab'"), ({0: 1, 1: 2}, "{")],
)
def test_a_return_that_cannot_be_matched_to_the_items_makes_dead_letters(harness, returned, got):
    job = harness.app.bulk_task(size=2, name="job")(lambda items: returned)
    refs = [job.enqueue(1), job.enqueue(2)]
    harness.run_until_idle()
    assert statuses(refs) == ["dead_letter"] * 2
    assert f"each of the call's 2 items, but got {got}" in refs[1].get().error.message


def test_a_bad_payload_is_left_out_of_its_call(harness):
    @harness.app.bulk_task(size=3)
    def double(numbers: list[int]) -> list[str]:
        assert dibs.context().id == dibs.context().members[0].id
        return [f"{2 * number} of {len(numbers)}" for number in numbers]

    bad = [harness.client.enqueue("double", payload) for payload in ({"item": "x"}, {"number": 1})]
    good = double.enqueue(4)
    bad.append(harness.client.enqueue("double"))
    harness.advance(1)
    assert good.result(0) == "8 of 1"
    errors = [harness.client.get(task).error.message for task in bad]
    assert [
        words in error for words, error in zip(("not fit", "unknown", "missing"), errors, strict=True)
    ] == [True] * 3


@pytest.mark.parametrize("is_async", [False, True])
def test_outputs_flow_into_and_out_of_a_call(harness, is_async):
    @harness.app.task
    def echo(number: int) -> int:
        return number

    def double(numbers: list[int]) -> list[int]:
        assert dibs.context().results == {parent.id: 3}
        return [2 * number for number in numbers]

    async def adouble(numbers: list[int]) -> list[int]:
        return double(numbers)

    handler, parent = harness.app.bulk_task(size=2)(adouble if is_async else double), echo.enqueue(3)
    handler.enqueue(1)
    assert harness.finish(echo.enqueue(handler.enqueue(parent.output).output)) == 6


def test_each_member_has_its_own_context_and_middleware_surrounds_the_call(harness):
    around = []

    @harness.app.middleware
    def note(ctx):
        around.append([member.id for member in ctx.members])
        yield

    @harness.app.bulk_task(size=2)
    def job(items: list[str]) -> list[str]:
        ctx = dibs.context()
        ctx.log("to all")
        ctx.progress(1, 2)
        ctx.members[1].log("to one")
        with pytest.raises(dibs.InvalidState, match=r"ctx\.members"):
            _ = ctx.idempotency_key
        return [
            f"{member.idempotency_key} {member.max_attempts} {ctx.max_attempts}" for member in ctx.members
        ]

    refs = [job.using(max_attempts=7).enqueue("a"), job.enqueue("b")]
    harness.run_until_idle()
    first, second = (ref.result(0).split() for ref in refs)
    assert (first[0] != second[0], first[1:], second[1:]) == (True, ["7", "7"], ["3", "7"])
    assert around == [[ref.id for ref in refs]]
    lines = [
        [line.message for line in harness.client.inspect(ref).logs if line.message[:3] == "to "]
        for ref in refs
    ]
    assert lines == [["to all"], ["to all", "to one"]]
    assert refs[1].get().progress.done == 1


def test_a_call_passes_on_a_fair_key_only_if_all_of_its_tasks_have_it(harness):
    child = harness.app.task(name="child")(lambda: dibs.context().fair)

    @harness.app.bulk_task(size=2, fair="{item.tenant}")
    def job(mails: list[Mail]) -> list[str]:
        return [child.enqueue().id] * len(mails)

    def inherited(*tenants):
        refs = [job.enqueue(Mail(tenant, "")) for tenant in tenants]
        return harness.finish(child.ref(harness.finish(refs[0])))

    assert (inherited("acme", "acme"), inherited("acme", "bolt")) == ("acme", None)


@pytest.mark.parametrize(
    "use",
    [
        lambda ctx: ctx.step("one", int),
        lambda ctx: ctx.members[0].step("one", int),
        lambda ctx: ctx.sleep("nap", 1),
        lambda ctx: asyncio.run(ctx.areceive("yes")),
    ],
)
def test_steps_and_waits_are_refused_with_the_reason(harness, use):
    job = harness.app.bulk_task(size=1, name="job")(lambda items: [use(dibs.context())])
    with pytest.raises(dibs.TaskFailed, match="no steps or waits, since"):
        harness.finish(job.enqueue(1))
    with pytest.raises(dibs.InvalidState, match="no steps or waits"):
        job([1])


@pytest.mark.filterwarnings("ignore:waiting for a result")
def test_waiting_for_a_task_behind_any_member_is_refused(harness):
    @harness.app.bulk_task(size=2, order="{item}", max_attempts=1)
    def job(keys: list[str]) -> None:
        behind.result(0.1)

    first, _, behind = job.enqueue("a"), job.enqueue("b"), job.enqueue("b")
    harness.run_until_idle()
    assert "cycle" in first.get().error.message


def test_a_direct_call_has_a_member_for_each_item():
    @dibs.App().bulk_task(size=2)
    async def ids(items: list[int]) -> list[str]:
        return [member.idempotency_key for member in dibs.context().members]

    assert len(set(asyncio.run(ids([1, 2, 3])))) == 3


@pytest.mark.parametrize(
    ("returns", "result"),
    [
        (None, type(None)),
        (list[int | ValueError | BaseException], int),
        (list[Exception | None], type(None)),
        (Sequence[int] | None, int | None),
        ("list[list[float] | Exception]", list[float]),
    ],
)
def test_the_annotations_of_one_task_come_from_those_of_the_lists(returns, result):
    def job(items: "Sequence[int]") -> returns: ...

    described = HandlerDescription(dibs.App().bulk_task(size=2)(job))
    assert (described.arguments, described.result) == ({"item": int}, result)


def one_text(text: str): ...
def one_result(texts: list[str]) -> int: ...


@pytest.mark.parametrize(
    ("function", "options", "words"),
    [
        (lambda: None, {}, "one positional argument"),
        (lambda a, b: None, {}, "one positional argument"),
        (one_text, {}, "argument 'text' of 'job'.*list"),
        (one_result, {}, "result of 'job'.*list"),
        (lambda items: None, {"size": 0}, "size"),
        (lambda items: None, {"size": 2_001}, "size"),
        (lambda items: None, {"wait": -1}, "wait"),
        (lambda items: None, {"fair": "{items}"}, "items"),
    ],
)
def test_a_bad_declaration_is_refused(function, options, words):
    app = dibs.App()
    with pytest.raises(dibs.InvalidTask, match=words):
        app.bulk_task(**{"size": 2, "name": "job", **options})(function)
    assert not app.handlers
