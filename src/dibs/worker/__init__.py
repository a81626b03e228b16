"""Claiming tasks and running their handlers.

Most programs need only `dibs.Worker`. These names are for test tools, and commands that start a worker.
"""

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
