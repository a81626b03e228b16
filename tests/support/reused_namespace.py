"""One PostgreSQL namespace that tests use in turn. Making and dropping one costs more than most tests do."""

import psycopg

from dibs.stores.postgres import database
from dibs.stores.postgres.database import Database
from dibs.stores.urls import prefix

NAME = "reused"

_EMPTY = f"""
DO $$
DECLARE
    relation record;
BEGIN
    FOR relation IN
        SELECT oid::regclass AS name, relkind, relname FROM pg_class
        WHERE starts_with(relname, '{prefix(NAME)}__') AND relkind IN ('r', 'S')
    LOOP
        IF relation.relkind = 'S' THEN
            PERFORM setval(seqrelid, seqmin, seqmin = 0) FROM pg_sequence WHERE seqrelid = relation.name;
        ELSIF relation.relname = '{prefix(NAME)}__meta' THEN
            EXECUTE format('UPDATE %s SET cancels = 0', relation.name);
        ELSE
            EXECUTE format('DELETE FROM %s', relation.name);
        END IF;
    END LOOP;
END $$
"""


def reuse(url, monkeypatch):
    """Return the namespace, which is empty. Until the test ends, dropping it only empties it again."""
    drop = Database.drop

    def empty():
        with psycopg.connect(url, autocommit=True) as connection:
            connection.execute(_EMPTY)

    monkeypatch.setattr(Database, "drop", lambda self: empty() if self.prefix == prefix(NAME) else drop(self))
    empty()
    return NAME


def reuse_for_harness(url, monkeypatch):
    """Give a harness, which names its own namespace, the tables of the reused one."""
    reuse(url, monkeypatch)
    monkeypatch.setattr(database, "prefix", lambda name: prefix(NAME if name.startswith("test") else name))
