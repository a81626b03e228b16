"""`connection=`: a task appears with the caller's commit, or never."""

import asyncio
import sqlite3
import subprocess
import sys
from contextlib import AsyncExitStack, ExitStack, closing

import psycopg
import pytest
import sqlalchemy
from psycopg.rows import dict_row
from sqlalchemy.ext.asyncio import AsyncSession, create_async_engine
from sqlalchemy.orm import Session

import dibs
from tests.stores import sql

on_sql = pytest.mark.stores("sqlite", "postgres")
on_postgres = pytest.mark.stores("postgres")


def for_sqlalchemy(url):
    return url.replace("postgresql:", "postgresql+psycopg:")


@pytest.fixture
def echo(app):
    @app.task(name="echo")
    def echo(n: int) -> int:
        return n

    return echo


@pytest.fixture
def seen(url, namespace, app):
    with dibs.Client(url, namespace=namespace) as client:
        client.stats()
        yield lambda: sorted(task.payload["n"] for task in client.list())


@pytest.fixture(params=["driver", "connection", "session"])
def connection(request, url, app):
    with ExitStack() as stack:
        if request.param == "driver":
            yield stack.enter_context(closing(sql.connect(url)))
            return
        engine = sqlalchemy.create_engine(for_sqlalchemy(url))
        stack.callback(engine.dispose)
        yield stack.enter_context(Session(engine) if request.param == "session" else engine.connect())


@on_sql
def test_every_way_to_enqueue_joins_the_transaction(url, namespace, app, echo, seen, connection):
    async def asynchronously():
        async with dibs.AsyncClient(url, namespace=namespace) as client:
            await client.enqueue("echo", {"n": 4}, connection=connection)
        await echo.using(connection=connection).aenqueue(5)

    for end, expected in ((connection.rollback, []), (connection.commit, [0, 1, 2, 3, 4, 5])):
        with dibs.Client(url, namespace=namespace) as client:
            first = client.enqueue("echo", {"n": 0}, connection=connection)
        echo.using(connection=connection, after=[first.id]).enqueue(1)
        with app.batch(connection=connection):
            echo.enqueue(2)
            echo.using(unique="u").enqueue(3)
        asyncio.run(asynchronously())
        assert seen() == []
        end()
        assert seen() == expected


@on_postgres
@pytest.mark.parametrize("kind", ["driver", "connection", "session"])
def test_an_asynchronous_transaction_is_joined(url, namespace, app, echo, seen, kind):
    async def connect(stack):
        if kind == "driver":
            opened = await psycopg.AsyncConnection.connect(url, row_factory=dict_row)
            return await stack.enter_async_context(opened)
        engine = create_async_engine(for_sqlalchemy(url))
        stack.push_async_callback(engine.dispose)
        return await stack.enter_async_context(
            AsyncSession(engine) if kind == "session" else engine.connect()
        )

    async def main():
        async with AsyncExitStack() as stack, dibs.AsyncClient(url, namespace=namespace) as client:
            connection = await connect(stack)
            with pytest.raises(dibs.InvalidTask, match="connection: it is asynchronous"):
                echo.using(connection=connection).enqueue(9)
            for end, expected in ((connection.rollback, []), (connection.commit, [0, 1, 2])):
                await client.enqueue("echo", {"n": 0}, connection=connection)
                await echo.using(connection=connection).aenqueue(1)
                async with app.batch(connection=connection):
                    await echo.aenqueue(2)
                assert seen() == []
                await end()
                assert seen() == expected

    asyncio.run(main())


@on_postgres
def test_the_callers_settings_neither_matter_nor_change(url, echo, seen):
    settings = "SELECT name, setting FROM pg_settings"
    with psycopg.connect(url, options="-csearch_path=", cursor_factory=psycopg.RawCursor) as connection:
        connection.execute("DO 'BEGIN END'")
        before = connection.execute(settings).fetchall()
        echo.using(connection=connection).enqueue(1)
        assert connection.execute(settings).fetchall() == before
    assert seen() == [1]


@on_sql
def test_a_connection_to_another_database_or_of_another_kind_is_refused(url, echo, seen, tmp_path):
    elsewhere = f"{url.rpartition('/')[0]}/template1"
    with closing(sql.connect(elsewhere)) as other, closing(sqlite3.connect(tmp_path / "own.db")) as file:
        for wrong in (other, file, sqlalchemy.create_engine("sqlite://")):
            with pytest.raises(dibs.InvalidTask, match=r"connection: .* but"):
                echo.using(connection=wrong).enqueue(1)
        assert other.execute("SELECT 1").fetchall() == [(1,)]
    assert seen() == []


@pytest.mark.stores("memory", "redis")
def test_a_store_without_transactions_refuses(echo):
    with (
        closing(sqlite3.connect(":memory:")) as connection,
        pytest.raises(dibs.Unsupported, match="connection"),
    ):
        echo.using(connection=connection).enqueue(1)


DJANGO = """
import contextlib, sys, urllib.parse
import dibs
from django.conf import settings
from django.db import connection, transaction

url, namespace = sys.argv[1:]
parts = urllib.parse.urlsplit(url)
engine = "django.db.backends." + parts.scheme.replace("sqlite", "sqlite3")
database = dict(ENGINE=engine, NAME=parts.path[1:], HOST=parts.hostname, PORT=parts.port, USER=parts.username)
settings.configure(DATABASES={"default": database})
client = dibs.Client(url, namespace=namespace)
for n in (0, 1):
    with contextlib.suppress(ZeroDivisionError), transaction.atomic():
        client.enqueue("echo", {"n": n}, connection=connection)
        1 / n
"""


@on_sql
def test_djangos_transaction_is_joined(url, namespace, seen):
    subprocess.run([sys.executable, "-c", DJANGO, url, namespace], check=True, timeout=90)
    assert seen() == [1]


@on_sql
def test_a_debounced_enqueue_replaces_the_payload_only_on_commit(app, echo, connection, seen):
    debounced = echo.using(debounce=dibs.Debounce("k", 600))
    pending = debounced.enqueue(1)
    assert debounced.using(connection=connection).enqueue(2) == pending
    connection.rollback()
    assert seen() == [1]
    with app.batch(connection=connection):
        refs = [debounced.enqueue(n) for n in (3, 4)]
    connection.commit()
    assert (refs, seen()) == ([pending] * 2, [4])


@on_postgres
def test_a_debounce_key_in_an_open_transaction_holds_up_no_other_coroutine(url, app, echo, seen):
    debounced = echo.using(debounce=dibs.Debounce("k", 600))

    async def main(connection):
        first = debounced.using(connection=connection).enqueue(1)
        held, free = asyncio.create_task(debounced.aenqueue(2)), asyncio.create_task(echo.aenqueue(3))
        try:
            await asyncio.wait_for(free, 4)
            assert not held.done()
        finally:
            connection.commit()
        assert await held == first

    with psycopg.connect(url) as connection:
        asyncio.run(main(connection))
    assert seen() == [2, 3]
