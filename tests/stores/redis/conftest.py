"""Servers that a test may harm, and stores on them that use the server's own clock."""

import contextlib

import pytest
import redis

from dibs.stores import open_store
from dibs.stores.contract import Settings
from tests.stores.driver import Driver
from tests.support.redis_server import RedisServer
from tests.support.relay import Relay


@pytest.fixture
def stack():
    with contextlib.ExitStack() as stack:
        yield stack


@pytest.fixture
def serve(stack, tmp_path):
    return lambda *options: stack.enter_context(RedisServer(tmp_path / "redis", *options))


@pytest.fixture
def server(serve):
    return serve()


@pytest.fixture
def admin(stack, server):
    return stack.enter_context(redis.Redis(port=server.port, host="127.0.0.1", socket_timeout=30))


@pytest.fixture
def connect(stack):
    def connect(url, timeout=30):
        store = open_store(Settings(url, "dibs", timeout))
        stack.callback(store.close)
        return Driver(store, None)

    return connect


@pytest.fixture
def q(connect, server):
    return connect(server.url)


@pytest.fixture
def clocked(stack, server, clock):
    """A store whose time stands still until `clock.advance`."""
    store = open_store(Settings(server.url, "dibs", 30, clock))
    stack.callback(store.close)
    return Driver(store, clock)


@pytest.fixture
def relay(stack, server):
    relay = stack.enter_context(Relay(server.port))
    relay.url = f"redis://127.0.0.1:{relay.port}"
    return relay
