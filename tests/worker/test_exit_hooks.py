"""A worker's processes exit as any Python program does, but nothing can keep them alive."""

import pytest

from tests.worker import apps

pytestmark = pytest.mark.stores("sqlite")


def test_shared_retired_and_isolated_children_run_their_exit_hooks(client, fleet):
    tasks = [client.enqueue(name) for name in ("work", "work", "alone")]
    source = """
        import logging.handlers, multiprocessing.util, weakref

        def work():
            global buffered
            atexit.register(note, "atexit")
            weakref.finalize(app, note, "finalize")
            multiprocessing.util.Finalize(None, note, ["multiprocessing"], exitpriority=0)
            buffered = logging.handlers.MemoryHandler(99, target=logging.FileHandler(os.environ["EVENTS"]))
            buffered.handle(logging.makeLogRecord({"msg": f"logging {os.getpid()}", "levelno": 10}))
            return os.getpid()

        app.task(work)
        app.task(name="alone", isolate=True)(work)
    """
    apps.drain(fleet, source, "--max-tasks", 1)
    pids = sorted(client.result(task, 0) for task in tasks)
    for event in ("atexit", "finalize", "multiprocessing", "logging"):
        assert sorted(fleet.pids(event)) == pids, event


@pytest.mark.parametrize("processes", [0, 1])
def test_threads_and_a_hook_that_hang_keep_neither_the_process_nor_other_hooks(client, fleet, processes):
    client.enqueue("work")
    source = """
        from concurrent.futures import ThreadPoolExecutor

        @app.task
        def work():
            atexit.register(note, "flushed")
            threading.Thread(target=time.sleep, args=[600], daemon=False).start()
            ThreadPoolExecutor().submit(time.sleep, 600)
            atexit.register(time.sleep, 600)
    """
    apps.drain(fleet, source, "--grace", 9 * processes, "--processes", processes)
    assert not fleet.alive(fleet.wait("flushed"))
    assert "without waiting any longer for a thread" in fleet.log
    assert "without waiting any longer for an exit hook" in fleet.log


def test_a_child_whose_exit_hook_cannot_be_interrupted_is_killed(client, fleet):
    client.enqueue("work")
    source = """
        @app.task
        def work():
            atexit.register(time.sleep, 600)
            atexit.register(signal.signal, signal.SIGALRM, signal.SIG_IGN)
            atexit.register(note, "exiting")
    """
    apps.drain(fleet, source, "--grace", 0)
    assert not fleet.alive(fleet.wait("exiting"))
    assert "its hooks have not ended" in fleet.log


def test_opentelemetry_sends_the_spans_that_it_has_buffered(client, fleet):
    client.enqueue("work")
    source = """
        @app.task
        def work():
            from opentelemetry.sdk.trace import TracerProvider, export

            provider, exporter = TracerProvider(), export.ConsoleSpanExporter(out=sys.stderr)
            provider.add_span_processor(export.BatchSpanProcessor(exporter, schedule_delay_millis=600_000))
            provider.get_tracer("shop").start_span("buffered span").end()
    """
    apps.drain(fleet, source)
    assert "buffered span" in fleet.log


def test_an_interpreter_that_is_slow_to_end_after_its_hooks_is_not_killed(fleet):
    source = """
        class Heap:
            def __del__(self, sleep=time.sleep, write=os.write):
                sleep(3)
                write(2, b"freed")

        sys.modules["heap"] = Heap()
        app.task(name="work")(lambda: 1)
    """
    apps.drain(fleet, source, "--grace=0", "--processes=0")
    assert "freed" in fleet.log
