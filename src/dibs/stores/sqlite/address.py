"""What a `sqlite://` or `memory://` URL says."""

from __future__ import annotations

import os

from msgspec import Struct

from dibs.errors import ConfigError
from dibs.stores.urls import redact, sqlite_file


class Address(Struct, frozen=True):
    path: str | None  # None: in memory
    sync: str = "full"


def parse(url: str) -> Address:
    if url == "memory://":
        return Address(None)
    if url.startswith("memory:"):
        raise ConfigError("url: memory:// takes no name or options; each Client or App has its own")
    if not (found := sqlite_file(url)):
        raise ConfigError(
            f"url: {redact(url)!r} names no file; write sqlite:///relative.db or sqlite:////absolute.db"
        )
    path, options = found
    if path == ":memory:":
        raise ConfigError("url: write memory:// for a store in memory")
    sync = options.pop("sync", "full").lower()
    options.pop("check_same_thread", None)  # SQLAlchemy's; any thread may use a store
    if options:
        raise ConfigError(f"url: unknown option {next(iter(options))!r}; SQLite takes only sync")
    if sync not in ("full", "normal"):
        raise ConfigError(f"url: sync must be full or normal, not {sync!r}")
    return Address(os.path.abspath(path), sync)
