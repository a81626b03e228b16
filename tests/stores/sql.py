"""A program's own table in the queue's database, in each SQL store's dialect."""

import sqlite3


def connect(url):
    """A connection as a program would open it: its first write begins a transaction."""
    if url.startswith("sqlite:"):
        return sqlite3.connect(url.removeprefix("sqlite:///"), timeout=30, check_same_thread=False)
    import psycopg

    return psycopg.connect(url)


class Ledger:
    def __init__(self, url, namespace):
        self._url = url
        self._table = f"ledger_{namespace}"
        self.run(f"CREATE TABLE {self._table} (entry INTEGER PRIMARY KEY)")

    def add(self, connection, entry):
        connection.execute(f"INSERT INTO {self._table} VALUES ({entry:d})")

    def entries(self):
        return [entry for (entry,) in self.run(f"SELECT entry FROM {self._table} ORDER BY entry")]

    def drop(self):
        self.run(f"DROP TABLE {self._table}")

    def run(self, statement):
        connection = connect(self._url)
        try:
            cursor = connection.execute(statement)
            rows = cursor.fetchall() if cursor.description else []
            connection.commit()
            return rows
        finally:
            connection.close()
