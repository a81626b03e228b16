"""Every test that asks for `url` runs on every store, in an empty namespace."""

import secrets

import pytest

import dibs
from dibs.stores import open_store
from dibs.stores.contract import Settings
from tests.support import reused_namespace
from tests.support.postgres_server import PostgresServer
from tests.support.redis_server import RedisServer
from tests.support.waiting import Clock
from tests.support.wall_clock import WallClock

STORES = ["memory", "sqlite", "redis", "postgres"]
# These folders test code that lies above the stores, and PostgreSQL is the slowest to set up for each test.
POSTGRES_ONLY_WITH_LONG = {"app", "cli", "client", "pipelines", "web", "worker"}


def pytest_addoption(parser):
    parser.addoption("--store", action="append", choices=STORES, help="test only this store (repeatable)")
    parser.addoption("--long", action="store_true", help="also do the runs that take minutes")
    parser.addoption("--pile", type=int, default=3_000, help="how many tasks bury the dashboard's trial")
    parser.addoption("--screenshots", metavar="FOLDER", help="where the dashboard's trial saves its pictures")


def pytest_configure(config):
    config.addinivalue_line("markers", "stores(*names): the only stores that this test is about")
    config.addinivalue_line("markers", "shared: needs a store that other processes can reach")
    config.addinivalue_line("markers", "drops: is about making or dropping a namespace, so it gets a new one")
    config.addinivalue_line("markers", "usually(*names): runs on the other stores only with --long")
    config.addinivalue_line("markers", "alone: scripts/test runs it with no other test beside it")
    config.addinivalue_line("markers", "long: runs only with --long")


def pytest_generate_tests(metafunc):
    if "store_kind" in metafunc.fixturenames:
        only = metafunc.definition.get_closest_marker("stores")
        kinds = [kind for kind in STORES if not only or kind in only.args]
        if metafunc.definition.get_closest_marker("shared"):
            kinds = [kind for kind in kinds if kind != "memory"]
        # The memory store is SQLite's code, so it is enough to try one of the two each time.
        usual = set(kinds) - {"memory"} if "sqlite" in kinds else kinds
        if not only and metafunc.definition.path.parent.name in POSTGRES_ONLY_WITH_LONG:
            usual = set(usual) - {"postgres"}
        # A file's marker does not hide a test that is only about other stores.
        marker = metafunc.definition.get_closest_marker("usually")
        if marker and set(marker.args) & set(kinds):
            usual = marker.args
        named = metafunc.config.getoption("--store") or ()
        marks = {kind: () if kind in (*usual, *named) else pytest.mark.long for kind in kinds}
        metafunc.parametrize("store_kind", [pytest.param(kind, marks=marks[kind]) for kind in kinds])


def _kind_of(item):
    return item.callspec.params.get("store_kind") if hasattr(item, "callspec") else None


def pytest_collection_modifyitems(config, items):
    chosen = config.getoption("--store") or STORES

    def wanted(item):
        return _kind_of(item) in (None, *chosen) and (
            config.getoption("--long") or not item.get_closest_marker("long")
        )

    config.hook.pytest_deselected(items=[item for item in items if not wanted(item)])
    items[:] = filter(wanted, items)


@pytest.fixture(autouse=True)
def _no_ambient_store(monkeypatch):
    for name in ("DIBS_URL", "DIBS_NAMESPACE", "DIBS_TOKEN"):
        monkeypatch.delenv(name, raising=False)


@pytest.fixture(scope="session")
def redis_server(tmp_path_factory):
    with RedisServer(tmp_path_factory.mktemp("redis")) as server:
        yield server


@pytest.fixture(scope="session")
def postgres_server(tmp_path_factory):
    with PostgresServer(tmp_path_factory.mktemp("postgres")) as server:
        yield server


@pytest.fixture
def url(store_kind, request, tmp_path):
    if store_kind == "memory":
        return "memory://"
    if store_kind == "sqlite":
        return f"sqlite:///{tmp_path}/queue.db"
    return request.getfixturevalue(f"{store_kind}_server").url


@pytest.fixture
def wall_clock():
    with WallClock() as clock:
        yield clock


@pytest.fixture
def stepped_url(store_kind, wall_clock, tmp_path):
    """A store of the test's own, whose server runs on `wall_clock`. Mark the test `shared`.

    SQLite reads the clock of whichever process calls it, so start those with `env=wall_clock.env()`.
    """
    if store_kind == "sqlite":
        yield f"sqlite:///{tmp_path}/queue.db"
        return
    server_class = {"redis": RedisServer, "postgres": PostgresServer}[store_kind]
    with server_class(tmp_path / store_kind, clock=wall_clock) as server:
        yield server.url


@pytest.fixture
def namespace(request, monkeypatch):
    # Only these folders' tests leave the tables as they are, and no process running.
    reusable = request.path.parent.name in ("stores", "machine", "client")
    if reusable and _kind_of(request.node) == "postgres" and not request.node.get_closest_marker("drops"):
        return reused_namespace.reuse(request.getfixturevalue("url"), monkeypatch)
    return f"t{secrets.token_hex(6)}"


@pytest.fixture
def clock():
    return Clock()


@pytest.fixture
def store(url, namespace, clock):
    """A store with no client, whose time stands still until `clock.advance`."""
    store = open_store(Settings(url, namespace, timeout=30, clock=clock))
    yield store
    store.drop()
    store.close()


@pytest.fixture
def client(url, namespace):
    """A client on the store's own clock."""
    with dibs.Client(url, namespace=namespace) as client:
        yield client
        client._session.store.drop()


@pytest.fixture
def frozen(url, namespace, clock):
    """A client whose store's time stands still until `clock.advance`."""
    with dibs.Client(url, namespace=namespace) as client:
        client._session.clock = clock
        yield client
        client._session.store.drop()


@pytest.fixture
def app(url, namespace):
    with dibs.App(url, namespace=namespace) as app:
        yield app
        app._session.store.drop()
