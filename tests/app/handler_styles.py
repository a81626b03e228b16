"""The ways in which people write and decorate a handler, each with the arguments of a call."""

import asyncio
import dataclasses
import functools
import inspect
import operator
import sqlite3
from datetime import date

from asgiref.sync import async_to_sync, sync_to_async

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
