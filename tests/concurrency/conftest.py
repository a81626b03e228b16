import multiprocessing
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest

pytest.register_assert_rewrite("tests.concurrency.tally")

from tests.concurrency import racers  # noqa: E402
from tests.concurrency.tally import Tally  # noqa: E402


@pytest.fixture
def tally(tmp_path):
    return Tally(tmp_path / "runs")


@pytest.fixture
def app(url, namespace):
    with racers.make_app(url, namespace) as app:
        yield app
        app._session.store.drop()


@pytest.fixture
def threads(app):
    """Calls `racer(app, barrier, *args)` in several threads that share the app, and waits for them."""

    def threads(size, racer, *args):
        barrier = threading.Barrier(size, timeout=90)
        with ThreadPoolExecutor(size) as pool:
            for future in [pool.submit(racer, app, barrier, *args) for _ in range(size)]:
                future.result()

    return threads


@pytest.fixture
def processes(app, url, namespace):
    """The same in new processes, each with an app of its own."""
    spawn, started = multiprocessing.get_context("spawn"), []

    def processes(size, racer, *args):
        barrier = spawn.Barrier(size, timeout=90)
        for _ in range(size):
            process = spawn.Process(
                target=racers.in_own_process, args=(url, namespace, racer, barrier, *args)
            )
            process.start()
            started.append(process)
        for process in started:
            process.join()
            assert process.exitcode == 0

    yield processes
    for process in started:
        process.kill()
        process.join()
