"""The tests share one real worker for each store."""

import os
import secrets
import subprocess
import sys
from pathlib import Path

import pytest

from tests.contrib.celery import shop as module

ROOT = Path(__file__).parents[3]


def start_worker(target, folder, environment, *arguments, cwd=ROOT):
    command = [sys.executable, "-m", "dibs", "worker", target, *arguments]
    with (folder / "log").open("a") as log:
        return subprocess.Popen(command, cwd=cwd, env=os.environ | environment, stderr=log)


@pytest.fixture(scope="session")
def _workers(tmp_path_factory):
    started = {}
    yield started
    for process, _ in started.values():
        process.kill()
        process.wait()


@pytest.fixture
def shop(store_kind, request, _workers, tmp_path_factory, monkeypatch):
    """The module of the app, set to a store that a worker serves."""
    if store_kind not in _workers:
        folder = tmp_path_factory.mktemp("celery")
        (folder / "events").touch()
        on_server = store_kind != "sqlite" and request.getfixturevalue(f"{store_kind}_server").url
        environment = {
            "DIBS_URL": on_server or f"sqlite:///{folder}/queue.db",
            "DIBS_NAMESPACE": f"t{secrets.token_hex(6)}",
            "EVENTS": str(folder / "events"),
            "SHOP_WORKER": "1",
        }
        _workers[store_kind] = start_worker(f"{module.__name__}:app", folder, environment), environment
    _, environment = _workers[store_kind]
    monkeypatch.setenv("EVENTS", environment["EVENTS"])
    module.app.dibs.configure(environment["DIBS_URL"], namespace=environment["DIBS_NAMESPACE"])
    module.app.set_current()
    log = Path(environment["EVENTS"]).with_name("log")
    logged = log.stat().st_size
    yield module
    print(log.read_bytes()[logged:].decode())
    module.app.dibs.close()


@pytest.fixture
def stored(shop):
    """A function that returns the dibs task behind an `AsyncResult`."""
    return lambda result: shop.app.dibs.client.get(result.id)
