"""Whatever a handler's direct call gives, its task gives too."""

import asyncio
import copy
import functools
import inspect
import multiprocessing
import pickle
import sys
import threading
import types
from concurrent.futures import ProcessPoolExecutor

import pytest

import dibs
from dibs.testing import Harness
from tests.app.handler_styles import WAYS, as_first, atwice, db_first, db_last, passes_on, twice


@pytest.fixture
def harness():
    with Harness() as harness:
        yield harness


def outcome(function, args, kwargs):
    async def on_loop():
        value = function(*args, **kwargs)
        return await value if inspect.isawaitable(value) else value

    if (
        function is WAYS["needs the running loop"][0]
        or getattr(function, "name", "") == "needs the running loop"
    ):
        return asyncio.run(on_loop())
    value = function(*args, **kwargs)
    return asyncio.run(value) if inspect.iscoroutine(value) else value


@pytest.mark.parametrize("way", WAYS)
def test_a_task_gives_what_the_direct_call_gives(harness, way):
    function, (args, kwargs) = WAYS[way]
    expected = outcome(function, args, kwargs)
    handler = harness.app.task(name=way, max_attempts=1)(function)

    assert harness.finish(handler.enqueue(*args, **kwargs)) == expected
    assert outcome(handler, args, kwargs) == expected
    with pytest.raises(dibs.InvalidTask, match=r"'typo'.* is unknown"):
        handler.enqueue(*args, **kwargs, typo=1)


@pytest.mark.parametrize(
    "way", sorted(WAYS.keys() - {"async partial", "async round def", "partial of a decorated function"})
)
def test_a_missing_argument_is_refused_wherever_that_can_be_known(harness, way):
    handler = harness.app.task(name=way, max_attempts=1)(WAYS[way][0])
    if way in ("injects from a container", "reads kwargs"):  # Either wrapper might supply it.
        with pytest.raises(dibs.TaskFailed, match="'n'"):
            harness.finish(handler.enqueue())
    else:
        with pytest.raises(dibs.InvalidTask, match="is missing"):
            handler.enqueue()


def test_arguments_keep_their_names_and_annotations_behind_a_decorator(harness):
    handler = harness.app.task(as_first(db_first))
    assert handler.enqueue(21, 3).get().payload == {"n": 21, "by": 3}
    with pytest.raises(dibs.InvalidTask, match=r"'n'.*does not fit"):
        handler.enqueue("21")
    with pytest.raises(dibs.InvalidTask, match=r"'db'.*is unknown"):
        handler.enqueue(21, db=None)


def test_a_wrapper_that_returns_the_coroutine_is_called_on_the_loop(harness):
    def notes_thread(f):
        @functools.wraps(f)
        def wrapper(*args, **kwargs):
            threads.append(threading.get_ident())
            return f(*args, **kwargs)

        return wrapper

    @harness.app.task
    @notes_thread
    async def where() -> int:
        return threading.get_ident()

    threads = []
    assert [harness.finish(where.enqueue())] == threads


def test_a_decorator_whose_source_cannot_be_read_is_named_in_the_refusal(harness):
    names = {"functools": functools}
    exec("wrap = lambda f: functools.wraps(f)(lambda *a, **k: f(*a, db=None, **k))", names)
    with pytest.raises(dibs.InvalidTask, match=r"'db'.*is missing; if its decorator supplies it"):
        harness.app.task(names["wrap"](db_last)).enqueue(21)


def test_a_parameter_for_the_context_is_answered_with_the_way_to_get_it(harness):
    def annotated(context: dibs.Context, order: int): ...
    def quoted(context: "dibs.Context", order: int = 1): ...
    def optional(context: dibs.Context | None = None, order: int = 1): ...
    def bare(ctx, order): ...
    def not_imported(ctx: "Context", order): ...  # noqa: F821

    advice = r"dibs passes no context.*call dibs\.context\(\)"
    for function in (annotated, quoted, optional, bare, not_imported):
        handler = harness.app.task(function)
        with pytest.raises(dibs.InvalidTask, match=advice):
            handler.enqueue(7)
        if function is optional:
            assert harness.finish(handler.enqueue(order=7)) is None
            continue
        with pytest.raises(dibs.InvalidTask, match=advice):
            handler.enqueue(order=7)
        with pytest.raises(dibs.TaskFailed, match=advice):
            harness.finish(handler.ref(harness.client.enqueue(handler.name, {"order": 7})))


def test_a_parameter_named_ctx_can_hold_data(harness):
    @harness.app.task
    def render(ctx: dict, page: str) -> str:
        return page.format(**ctx)

    assert harness.finish(render.enqueue({"to": "Ada"}, "Dear {to}")) == "Dear Ada"
    with pytest.raises(dibs.InvalidTask, match=r"'page' of 'render' is missing$"):
        render.enqueue({})


def test_a_method_is_refused_where_it_is_declared(harness):
    task = harness.app.task

    def method(self, days: int = 7): ...

    class Janitor:
        def prune(self, days: int = 7): ...
        async def aprune(self): ...
        def of_class(cls): ...

    for function in (Janitor.prune, Janitor.aprune, Janitor.of_class, passes_on(Janitor.prune)):
        with pytest.raises(dibs.InvalidTask, match=r"is a method.*@staticmethod"):
            task(function)
    with pytest.raises(dibs.InvalidTask, match="classmethod"):
        task(classmethod(method))
    assert not harness.app.handlers


def test_a_class_may_hold_handlers_that_need_no_instance(harness):
    class Tasks:
        @harness.app.task
        def undecorated(n: int) -> int:
            return n

        @staticmethod
        @harness.app.task
        def above(cls: str) -> str:
            return cls

        @harness.app.task
        @staticmethod
        async def below(n: int) -> int:
            return n

    refs = [Tasks.undecorated.enqueue(1), Tasks().above.enqueue("a"), Tasks().below.enqueue(3)]
    assert [harness.finish(ref) for ref in refs] == [1, "a", 3]


def test_a_callable_without_a_name_is_told_to_give_one(harness):
    with pytest.raises(dibs.InvalidTask, match=r"no name of its own.*name="):
        harness.app.task(functools.partial(twice, 1))


def test_a_handler_registered_again_sees_its_real_context(harness):
    first = harness.app.task(name="first")(lambda: dibs.context().id)
    ref = harness.app.task(name="second")(first).enqueue()
    assert harness.finish(ref) == ref.id


def test_a_decorator_above_the_task_is_not_skipped_in_silence(harness, monkeypatch):
    handler = harness.app.task(twice)
    monkeypatch.setattr(sys.modules[__name__], "twice", passes_on(handler))
    with pytest.warns(UserWarning, match="decorator above @app.task"):
        assert harness.finish(handler.enqueue(21)) == 42


def test_a_handler_is_copied_and_inspected_as_its_function_is(harness):
    handler = harness.app.task(atwice)
    assert (
        inspect.signature(handler)
        == inspect.signature(handler.using(priority=1))
        == inspect.signature(atwice)
    )
    for other in (copy.copy(handler), copy.deepcopy({"a": handler})["a"]):
        assert harness.finish(other.enqueue(21)) == asyncio.run(other(21)) == 42


SHOP = """
import functools
import dibs

app = dibs.App("memory://")

@app.task
def square(n: int) -> int:
    return n * n

cube = app.task(name="cube")(functools.partial(lambda n, power: n**power, power=3))
"""


def test_a_handler_goes_to_a_process_pool_by_reference(tmp_path, monkeypatch):
    (tmp_path / "pool_shop.py").write_text(SHOP)
    monkeypatch.syspath_prepend(tmp_path)
    import pool_shop as shop

    assert pickle.loads(pickle.dumps(shop.square)) is shop.square
    assert pickle.loads(pickle.dumps(shop.square.using(priority=7))).enqueue(1).get().priority == 7
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        assert [*pool.map(shop.square, [3]), *pool.map(shop.cube, [3])] == [9, 27]
    shop.app.close()


def test_a_handler_that_cannot_be_imported_says_so_when_pickled(harness):
    with pytest.raises(TypeError, match="top level of a module"):
        pickle.dumps(harness.app.task(twice))


async def async_predicate(error): ...


@pytest.mark.parametrize(
    "rule",
    [
        int,
        (OSError, int),
        (OSError, callable),
        OSError(),
        async_predicate,
        lambda: True,
        types.SimpleNamespace(),
    ],
)
def test_a_retry_on_that_could_never_work_is_refused(harness, rule):
    with pytest.raises(dibs.InvalidTask, match="retry_on"):
        harness.app.task(retry_on=rule)


@pytest.mark.parametrize("rule", [OSError | KeyError, [OSError, KeyError], (OSError, (KeyError,))])
def test_retry_on_takes_any_collection_of_classes(harness, rule):
    @harness.app.task(retry_on=rule, backoff=0, max_attempts=5)
    def flaky():
        raise [OSError, KeyError, ValueError][dibs.context().attempt - 1]

    ref = flaky.enqueue()
    harness.run_until_idle()
    assert (ref.get().status, ref.get().attempts) == ("dead_letter", 3)


def test_a_rate_below_one_spaces_tasks_out(harness):
    starts, began = [], harness.now

    @harness.app.task(limit=dibs.Limit("k", rate=0.5))
    def tick():
        starts.append(round((harness.now - began).total_seconds()))

    for _ in range(3):
        tick.enqueue()
    harness.advance(10)
    assert starts == [0, 2, 4]
