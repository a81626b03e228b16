"""Migrates a store from many processes: `python -m tests.upgrades.migrators MODE URL NAMESPACE`.

The processes are forks, because starting Python that many times would be slow. Prints how many there were.
"""

import itertools
import multiprocessing
import os
import signal
import sys

import dibs
from dibs.stores import open_store
from dibs.stores.contract import Settings

FORK = multiprocessing.get_context("fork")


def die():
    os.kill(os.getpid(), signal.SIGKILL)


def die_after(lines):
    """Be killed once this many lines of the store's migration have run."""
    counter = itertools.count()

    def trace(frame, event, _):
        if not frame.f_code.co_filename.endswith("migrations.py"):
            return None
        if event == "line" and next(counter) == lines:
            die()
        return trace

    sys.settrace(trace)


def kill_repeatedly(store, within_steps):
    """Each process takes at most one step. Within steps, each lives longer until one of them gets through."""
    stepped = FORK.RawValue("b")

    def take_step(lines):
        if within_steps:
            die_after(lines)
        if not store.migrate().finished:
            stepped.value = True
            die()

    lines = 2
    for count in range(1, 1_000):
        stepped.value = False
        process = FORK.Process(target=take_step, args=[lines])
        process.start()
        process.join()
        if process.exitcode == 0:
            return count
        assert process.exitcode == -signal.SIGKILL
        lines = 2 if stepped.value else 2 * lines + count % 3
    raise AssertionError("the migration makes no progress")


def start_together(url, namespace, count=6):
    barrier = FORK.Barrier(count)

    def first_call():
        barrier.wait()
        assert dibs.Client(url, namespace=namespace, timeout=90).count()

    processes = [FORK.Process(target=first_call) for _ in range(count)]
    for process in processes:
        process.start()
    for process in processes:
        process.join()
    assert [process.exitcode for process in processes] == [0] * count
    return count


if __name__ == "__main__":
    mode, url, namespace = sys.argv[1:]
    # Opening it here imports its driver once for all the forks. It does not connect yet.
    store = open_store(Settings(url, namespace, timeout=30))
    if mode == "together":
        print(start_together(url, namespace))
    else:
        print(kill_repeatedly(store, within_steps=mode == "killed within steps"))
