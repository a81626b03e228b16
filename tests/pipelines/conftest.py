from datetime import UTC, datetime

import pytest

from dibs.testing import Harness
from tests.pipelines.gateway import Gateway
from tests.support.reused_namespace import reuse_for_harness


@pytest.fixture
def queue(url, store_kind, monkeypatch):
    if store_kind == "postgres":
        reuse_for_harness(url, monkeypatch)
    with Harness(url=url, start=datetime(2030, 1, 1, tzinfo=UTC)) as harness:
        yield harness


@pytest.fixture
def app(queue):
    return queue.app


@pytest.fixture
def client(queue):
    return queue.client


@pytest.fixture
def gateway():
    return Gateway()


@pytest.fixture
def elapsed(queue):
    """Seconds on the store's clock since the test began."""
    start = queue.now
    return lambda: (queue.now - start).total_seconds()
