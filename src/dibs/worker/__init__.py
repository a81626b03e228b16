"""Claiming tasks and running their handlers.

Most programs need only `dibs.Worker`. These names are for test tools, and commands that start a worker.
"""

# To follow a task through `dibs worker`, read these in order:
#
# 1. `process.py` makes a `Supervisor`, which is a `Worker` with child processes. `worker.py` starts it.
# 2. `engine.py` is the loop that claims tasks and records their outcomes. `leases.py` keeps the claims alive.
# 3. The engine gives each job to an executor (`executor.py`). That is `pool.py`, which sends it to a child
#    (`child.py`), or `Local`, which keeps it in this process.
# 4. Either way, `runner.py` starts it on a thread or an event loop.
# 5. `handler_run.py` calls the handler, and turns its ending into an outcome, which goes back to the engine.

from importlib import import_module
from typing import TYPE_CHECKING

__all__ = ["ManualWorker", "WorkerProcess", "worker_metrics"]

if TYPE_CHECKING:
    from dibs.worker.manual import ManualWorker
    from dibs.worker.process import WorkerProcess, worker_metrics
else:
    # They are loaded on demand, because each child process imports this package and needs none of them.
    def __getattr__(name):
        if name not in __all__:
            raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
        return getattr(import_module(".manual" if name == "ManualWorker" else ".process", __name__), name)
