import pytest

pytest.register_assert_rewrite("tests.stores.driver")

from dibs.stores import open_store  # noqa: E402
from dibs.stores.contract import Settings  # noqa: E402
from tests.stores.driver import Driver, token  # noqa: E402


@pytest.fixture
def q(store, clock):
    """The store under test. Whatever a test does to it, its counts must add up afterwards."""
    driver = Driver(store, clock)
    yield driver
    driver.audit()


@pytest.fixture
def another(url, clock):
    """Opens further stores on the same URL: in a new namespace, or in the one given."""
    opened = []

    def another(namespace=None):
        opened.append(open_store(Settings(url, namespace or f"t{token()[:12]}", timeout=30, clock=clock)))
        return Driver(opened[-1], clock)

    yield another
    for store in opened:
        store.drop()
        store.close()
