"""A task that is alone in its process runs on the main thread, and green threads are refused."""

import pytest

from tests.support.waiting import wait_until
from tests.worker import apps

pytestmark = pytest.mark.stores("sqlite")

SIGNALS = """
    @app.on_startup
    async def connect():
        global loop
        loop = asyncio.get_running_loop()

    @app.on_shutdown
    async def disconnect():
        note("same" if loop is asyncio.get_running_loop() else "other")

    @app.task(isolate=ISOLATE, max_attempts=1)
    def plain():
        left = signal.alarm(0)
        signal.signal(signal.SIGALRM, signal.default_int_handler)
        signal.alarm(600)
        on_the_hooks_loop = asyncio.run_coroutine_threadsafe(asyncio.sleep(0, 1), loop).result(30)
        return [left, on_the_hooks_loop, asyncio.run(asyncio.sleep(0, 2))]

    @app.task(isolate=ISOLATE, max_attempts=1)
    async def coroutine():
        loop.add_signal_handler(signal.SIGUSR1, (caught := asyncio.Event()).set)
        os.kill(os.getpid(), signal.SIGUSR1)
        return await caught.wait()
"""


@pytest.mark.parametrize(("isolate", "concurrency", "rounds"), [(True, 4, 1), (False, 1, 20)])
def test_plain_and_async_tasks_can_handle_signals(client, fleet, isolate, concurrency, rounds):
    tasks = [client.enqueue(name) for name in ["plain", "coroutine"] * rounds]
    apps.drain(fleet, SIGNALS.replace("ISOLATE", str(isolate)), "--concurrency", concurrency)
    assert [client.result(task, 0) for task in tasks] == [[0, 1, 2], True] * rounds
    assert fleet.pids("same")
    assert not fleet.pids("other")


def test_a_task_that_shares_its_process_is_told_how_to_get_the_main_thread(client, fleet):
    tasks = [client.enqueue(name) for name in ("plain", "coroutine")]
    apps.drain(fleet, SIGNALS.replace("ISOLATE", "False"), "--processes=0")
    assert ["isolate=True" in task.error.message for task in client.get_many(tasks)] == [True, True]


GEVENT = "import gevent.monkey; gevent.monkey.patch_all()"


@pytest.mark.parametrize(
    ("library", "patch", "processes"),
    [
        ("gevent", GEVENT, 0),
        ("gevent", GEVENT.replace("()", "(thread=False)"), 1),
        ("gevent", f"app.on_startup(lambda: exec({GEVENT!r}))", 1),
        ("eventlet", "import eventlet; eventlet.monkey_patch()", 1),
    ],
)
def test_a_patched_app_is_refused_with_the_remedy(fleet, library, patch, processes):
    worker = apps.start(fleet, f"{patch}\napp.task(name='work')(lambda: 1)", "--processes", processes)
    assert worker.wait(60) == 1
    assert f"{library} has monkey-patched" in fleet.log


def test_a_handler_that_patches_does_not_hang_its_child(client, fleet):
    source = f"""
        @app.task
        def patch():
            {GEVENT}
            note("patched")
            wait_for("go")

        app.task(name="other")(lambda: 1)
    """
    client.enqueue("patch")
    apps.start(fleet, source)
    fleet.wait("patched")
    other = client.enqueue("other")
    wait_until(lambda: "gevent has monkey-patched" in fleet.log)
    fleet.flag("go")
    assert client.result(other, 60) == 1
