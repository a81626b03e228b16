"""SQLite, in a file or in memory. Where the contract is silent, the other stores do as this one does."""

from dibs.stores.contract import Settings, Store
from dibs.stores.sqlite.store import SQLiteStore


def connect(settings: Settings) -> Store:
    return SQLiteStore(settings)
