from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, closing

import psycopg
import pytest

from dibs.stores import open_store
from dibs.stores.contract import Settings
from dibs.stores.urls import prefix
from tests.stores.driver import Driver
from tests.support.waiting import wait_until


@pytest.fixture
def admin(postgres_server):
    with psycopg.connect(postgres_server.url, autocommit=True) as connection:
        yield connection


@pytest.fixture
def reach(namespace, clock):
    """Opens the test's namespace through any URL."""
    with ExitStack() as stack:

        def reach(url, timeout=30):
            store = open_store(Settings(url, namespace, timeout, clock))
            return Driver(stack.enter_context(closing(store)), clock)

        yield reach


@pytest.fixture
def named(namespace):
    """Fills in "@" as the store does."""
    return lambda sql: sql.replace("@", f"{prefix(namespace)}__")


@pytest.fixture
def background():
    with ThreadPoolExecutor(8) as pool:
        yield pool.submit


@pytest.fixture
def until_blocked(admin):
    """Waits until a session waits for a lock, or the call has ended without doing so."""
    return lambda call: wait_until(
        lambda: call.done() or admin.execute("SELECT FROM pg_locks WHERE NOT granted").rowcount
    )
