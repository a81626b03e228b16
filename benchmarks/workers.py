"""How dibs's workers scale, rest and recover."""

import os
import signal
import time

from benchmarks.contenders import dibs
from benchmarks.races import finish
from benchmarks.rig import Options, Rig

LEASE = 2


def napping(store: str, url: str, options: Options, workers: int) -> float:
    """Tasks a second, where each sleeps 10 ms."""
    who, total = dibs(store, handler="nap"), options.sized(2_000) * workers
    with Rig(who, url, options) as rig:
        # Paused, so that they all begin together.
        rig.ask("pause")
        rig.ask("fill", total)
        for _ in range(workers):
            rig.start_worker()
        rig.await_marks("ready", workers)
        time.sleep(0.2)
        rig.ask("resume")
        return total / finish(rig, who, total, 0.02)


def idle(store: str, url: str, options: Options) -> float:
    """Percent of a core, for the supervisor and all that it started."""
    with Rig(dibs(store), url, options) as rig:
        worker = rig.start_worker()
        rig.ask("trickle", 1)
        rig.await_marks("pickup")
        time.sleep(min(options.scale, 1))
        used, began = worker.cpu(), time.monotonic()
        time.sleep(3 * options.scale)
        share = (worker.cpu() - used) / (time.monotonic() - began)
        # A dead worker is idle too.
        rig.ask("trickle", 1)
        rig.await_marks("pickup", 2)
    return share * 100


def killed_worker(store: str, url: str, options: Options) -> float:
    """Milliseconds beyond the lease until another worker starts the task. The kill finds the lease new."""
    with Rig(dibs(store, handler="hang", flags=["--lease", str(LEASE)]), url, options) as rig:
        workers = [rig.start_worker(), rig.start_worker()]
        rig.await_marks("ready", 2)
        rig.ask("fill", 1)
        _, pid = rig.await_marks("start")[0]
        victim = next(worker for worker in workers if pid in worker.members())
        killed = time.time()
        victim.kill()
        return (rig.await_marks("start", 2)[1][0] - killed - LEASE) * 1_000


def killed_child(store: str, url: str, options: Options) -> float:
    """Milliseconds until the same worker starts the task again."""
    with Rig(dibs(store, handler="hang"), url, options) as rig:
        rig.start_worker()
        rig.ask("fill", 1)
        _, pid = rig.await_marks("start")[0]
        killed = time.time()
        os.kill(pid, signal.SIGKILL)
        return (rig.await_marks("start", 2)[1][0] - killed) * 1_000


SOLOS = {"idle": idle, "killed-worker": killed_worker, "killed-child": killed_child}
