"""A message that is published in the caller's transaction commits or rolls back with it."""

import asyncio
import contextlib
import sqlite3

import psycopg
import pytest

import dibs


@pytest.mark.stores("sqlite", "postgres")
def test_only_a_committed_message_is_read(client, url, store_kind):
    client.count()
    connect = psycopg.connect if store_kind == "postgres" else sqlite3.connect
    with contextlib.closing(connect(url.removeprefix("sqlite:///"))) as connection:
        for value, end in [("undone", connection.rollback), ("done", connection.commit)]:
            connection.execute("SELECT 1" if store_kind == "postgres" else "BEGIN")
            client.publish("box", value, connection=connection)
            end()
    assert [message.value for message in client.read("box", wait=10)] == ["done"]


@pytest.mark.stores("postgres")
def test_an_asynchronous_connection_needs_the_asynchronous_client(app, url):
    async def main():
        async with await psycopg.AsyncConnection.connect(url) as connection:
            with pytest.raises(dibs.InvalidTask, match="asynchronous"):
                app.client.publish("box", 0, connection=connection)
            await app.aclient.publish("box", 1, connection=connection)
            assert await app.aclient.read("box") == []
        return await app.aclient.read("box", wait=10)

    assert [message.value for message in asyncio.run(main())] == [1]


@pytest.mark.stores("redis")
def test_redis_refuses_a_connection(client):
    with pytest.raises(dibs.Unsupported):
        client.publish("box", 1, connection=object())
