"""Whatever a handler's plain call gives, its task gives too."""

import asyncio
import copy
import dataclasses
import functools
import inspect
import multiprocessing
import operator
import pickle
import sqlite3
import sys
import threading
import types
from concurrent.futures import ProcessPoolExecutor
from datetime import date

import pytest
from asgiref.sync import async_to_sync, sync_to_async

import dibs
from dibs.testing import Harness

DB = sqlite3.Connection
DAY = date(2030, 1, 2)


def connect():
    return sqlite3.connect(":memory:")


def twice(n: int, by: int = 2) -> int:
    return n * by


async def atwice(n: int, by: int = 2) -> int:
    await asyncio.sleep(0)
    return n * by


def db_first(db: DB, n: int, by: int = 2) -> int:
    return db.execute("SELECT ? * ?", (n, by)).fetchone()[0]


async def adb_first(db: DB, n: int) -> int:
    return db_first(db, n)


def db_last(n: int, db: DB) -> int:
    return db_first(db, n)


def passes_on(f):
    @functools.wraps(f)
    def wrapper(*args, **kwargs):
        return f(*args, **kwargs)

    return wrapper


def by_keyword(f):
    @functools.wraps(f)
    def wrapper(*args, **kwargs):
        return f(*args, db=connect(), **kwargs)

    return wrapper


def as_first(f):
    @functools.wraps(f)
    def wrapper(*args, **kwargs):
        return f(connect(), *args, **kwargs)

    return wrapper


def as_last(f):
    return functools.wraps(f)(lambda *args, **kwargs: f(*args, connect(), **kwargs))


def rebinds_args(f):
    @functools.wraps(f)
    def wrapper(*args, **kwargs):
        args = (connect(), *args)
        return f(*args, **kwargs)

    return wrapper


def into_kwargs(f, name="db"):
    @functools.wraps(f)
    def wrapper(*args, **kwargs):
        kwargs[name] = connect()
        return f(*args, **kwargs)

    return wrapper


def unless_given(f):
    @functools.wraps(f)
    def wrapper(*args, **kwargs):
        if "db" in kwargs:
            return f(*args, **kwargs)
        return f(*args, db=connect(), **kwargs)

    return wrapper


def from_container(f):
    @functools.wraps(f)
    def wrapper(*args, **kwargs):
        provided = {name: connect() for name, kind in f.__annotations__.items() if kind is DB}
        return f(*args, **kwargs, **provided)

    return wrapper


def spelled_out(f):
    @functools.wraps(f)
    def wrapper(number):
        return f(connect(), number)

    return wrapper


def states_signature(f):
    @functools.wraps(f)
    def wrapper(*args, **kwargs):
        return operator.call(f, connect(), *args, **kwargs)

    wrapper.__signature__ = inspect.signature(twice)
    return wrapper


def adds_keyword(f):
    @functools.wraps(f)
    def wrapper(*args, since: date | None = None, **kwargs):
        return f(*args, **kwargs) + (since.day if since else 0)

    return wrapper


def adds_first(f):
    @functools.wraps(f)
    def wrapper(tenant, *args, **kwargs):
        return {tenant: f(*args, **kwargs)}

    return wrapper


def pops_keyword(f):
    @functools.wraps(f)
    def wrapper(*args, **kwargs):
        return None if kwargs.pop("dry_run", False) else f(*args, **kwargs)

    return wrapper


def reads_first(f):
    @functools.wraps(f)
    def wrapper(*args, **kwargs):
        first = args[0]
        return f(first + 1, *args[1:], **kwargs)

    return wrapper


def reads_keyword(f):
    @functools.wraps(f)
    def wrapper(*args, **kwargs):
        return f(n=kwargs["n"] + 1)

    return wrapper


def only_args(f):
    @functools.wraps(f)
    def wrapper(*args):
        return f(*args)

    return wrapper


def retries(f):
    def attempt(function, times, *args, **kwargs):
        return [function(*args, **kwargs) for _ in range(times)][-1]

    @functools.wraps(f)
    def wrapper(*args, **kwargs):
        return attempt(f, 2, *args, **kwargs)

    return wrapper


def relays(f):
    @functools.wraps(f)
    def wrapper(*args, **kwargs):
        return operator.call(f, *args, **kwargs)

    return wrapper


def in_thread(f):
    @functools.wraps(f)
    async def wrapper(*args, **kwargs):
        return await asyncio.to_thread(f, 5, *args, **kwargs)

    return wrapper


def runs_loop(f):
    @functools.wraps(f)
    def wrapper(*args, **kwargs):
        return asyncio.run(f(*args, **kwargs))

    return wrapper


def runs_by_helper(f):
    def finish(coroutine):
        return asyncio.run(coroutine)

    @functools.wraps(f)
    def wrapper(*args, **kwargs):
        coroutine = f(*args, **kwargs)
        return finish(coroutine)

    return wrapper


def runs_by_asgiref(f):
    @functools.wraps(f)
    def wrapper(*args, **kwargs):
        return async_to_sync(f)(*args, **kwargs)

    return wrapper


def schedules(f):
    @functools.wraps(f)
    def wrapper(*args, **kwargs):
        return asyncio.create_task(f(*args, **kwargs))

    return wrapper


def answers_early(f):
    @functools.wraps(f)
    def wrapper(*args, **kwargs):
        if f.__name__:
            return 0
        return f(*args, **kwargs)

    return wrapper


class Injector:
    def __init__(self, function):
        functools.update_wrapper(self, function)
        self.function = function

    def __call__(self, *args, **kwargs):
        return self.function(connect(), *args, **kwargs)


@dataclasses.dataclass
class Service:
    by: int = 3

    def __call__(self, n: "int", on: "date" = DAY) -> int:
        return n * self.by + on.day

    def method(self, n: int) -> int:
        return n * self.by

    @by_keyword
    def decorated(self, n: int, db: DB) -> int:
        return db_first(db, n, self.by)

    def typed(self: "Service", n: int) -> int:
        return n * self.by

    @classmethod
    def of_class(cls, n: int) -> int:
        return n * cls.by


class AsyncService:
    async def __call__(self, n: int) -> int:
        return await atwice(n)


def call(*args, **kwargs):
    return args, kwargs


WAYS = {
    "def": (twice, call(21)),
    "async def": (atwice, call(21, by=3)),
    "lambda": (lambda n: n, call(21)),
    "a parameter named self": (lambda self, cls: [self, cls], call(1, cls=2)),
    "staticmethod": (staticmethod(twice), call(21)),
    "bound method": (Service().method, call(21)),
    "bound and decorated": (Service().decorated, call(21)),
    "bound classmethod": (Service.of_class, call(21)),
    "method with a typed self": (Service.typed, call(Service(4), 21)),
    "callable object": (Service(), call(21, DAY)),
    "async callable object": (AsyncService(), call(21)),
    "partial": (functools.partial(twice, by=5), call(21)),
    "async partial": (functools.partial(atwice, 5), call(21)),
    "partial of a decorated function": (functools.partial(as_first(db_first), 5), call(21)),
    "passes on": (passes_on(twice), call(21)),
    "injects by keyword": (by_keyword(db_last), call(21)),
    "injects first": (as_first(db_first), call(21, 3)),
    "injects first, under another": (passes_on(as_first(db_first)), call(21)),
    "injects first, over another": (as_first(passes_on(db_first)), call(21)),
    "injects first into a coroutine": (as_first(adb_first), call(21)),
    "injects last": (as_last(db_last), call(21)),
    "injects into args": (rebinds_args(db_first), call(21)),
    "injects into kwargs": (into_kwargs(db_last), call(21)),
    "injects unless given": (unless_given(db_last), call(21)),
    "injects from a container": (from_container(db_last), call(21)),
    "injects from an object": (Injector(db_first), call(21)),
    "spells out its parameters": (spelled_out(db_first), call(21)),
    "states its signature": (states_signature(db_first), call(21)),
    "adds a keyword": (adds_keyword(twice), call(21, since=DAY)),
    "adds a first parameter": (adds_first(twice), call("acme", 21)),
    "pops a keyword": (pops_keyword(twice), call(21, dry_run=True)),
    "reads args[0]": (reads_first(twice), call(21, 3)),
    "reads kwargs": (reads_keyword(twice), call(n=21)),
    "takes only *args": (only_args(twice), call(21)),
    "retries through a helper": (retries(twice), call(21)),
    "passes on a coroutine": (passes_on(atwice), call(21)),
    "retries a coroutine": (relays(atwice), call(21)),
    "lru_cache": (functools.lru_cache(twice), call(21)),
    "singledispatch": (functools.singledispatch(twice), call(21)),
    "async round def": (in_thread(twice), call(21)),
    "sync_to_async": (sync_to_async(twice), call(21)),
    "asyncio.run": (runs_loop(atwice), call(21)),
    "asyncio.run in a helper": (runs_by_helper(atwice), call(21)),
    "async_to_sync": (runs_by_asgiref(atwice), call(21)),
    "needs the running loop": (schedules(atwice), call(21)),
    "answers without the coroutine": (answers_early(atwice), call(21)),
}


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
def test_a_task_gives_what_the_plain_call_gives(harness, way):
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
    if way in ("injects from a container", "reads kwargs"):  # either wrapper might supply it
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
        def bare(n: int) -> int:
            return n

        @staticmethod
        @harness.app.task
        def above(cls: str) -> str:
            return cls

        @harness.app.task
        @staticmethod
        async def below(n: int) -> int:
            return n

    refs = [Tasks.bare.enqueue(1), Tasks().above.enqueue("a"), Tasks().below.enqueue(3)]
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
