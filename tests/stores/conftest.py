import pytest

pytest.register_assert_rewrite("tests.stores.driver")

from dibs.stores import open_store  # noqa: E402
from dibs.stores.contract import Settings  # noqa: E402
from tests.stores import sql  # noqa: E402
from tests.stores.driver import Driver, token  # noqa: E402


@pytest.fixture
def q(store, clock):
    """The store under test. Whatever a test does to it, its counts must add up afterwards."""
    driver = Driver(store, clock)
    yield driver
    driver.audit()


@pytest.fixture
def another(url, namespace, clock):
    """Opens further stores on the same URL: in a new namespace, or in the one given."""
    opened = []

    def another(name=None):
        opened.append((name, open_store(Settings(url, name or f"t{token()[:12]}", timeout=30, clock=clock))))
        return Driver(opened[-1][1], clock)

    yield another
    for name, store in opened:
        if name != namespace:
            store.drop()
        store.close()


@pytest.fixture
def ledger(url, namespace):
    ledger = sql.Ledger(url, namespace)
    yield ledger
    ledger.drop()


@pytest.fixture
def connection(url, q, ledger):
    """The program's own connection. It closes first, so that its locks hold up no clean-up."""
    connection = sql.connect(url)
    yield connection
    connection.close()
