"""PostgreSQL 14 and later. Each operation is one call of a function in `sql/`; start at `call.sql`."""

from dibs.stores.contract import Settings, Store
from dibs.stores.postgres.store import PostgresStore


def connect(settings: Settings) -> Store:
    return PostgresStore(settings)
