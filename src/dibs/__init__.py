"""A task queue with atomic, fenced claims, the same on SQLite, Redis and PostgreSQL."""

from typing import TYPE_CHECKING

from dibs.app.app import App
from dibs.app.context import Context, context
from dibs.app.control import Fatal, Retry, Snooze
from dibs.app.handler import Handler
from dibs.app.refs import TaskRef
from dibs.client.aio import AsyncClient
from dibs.client.sync import Client
from dibs.core.model import Claim, Explanation, Inspection, LogEntry, Page, Stats, Task, TaskError
from dibs.core.options import Backoff, Limit, NewTask
from dibs.core.records import Status
from dibs.errors import (
    ConfigError,
    DibsError,
    InvalidState,
    InvalidTask,
    KeyConflict,
    LeaseLost,
    StoreFull,
    StoreUnavailable,
    TaskFailed,
    TaskNotFound,
    TooLarge,
    Unsupported,
)

if TYPE_CHECKING:
    from dibs.worker.worker import Worker
else:

    def __getattr__(name):
        # On demand, so that a program which only enqueues does not load asyncio.
        if name != "Worker":
            raise AttributeError(f"module 'dibs' has no attribute {name!r}")
        from dibs.worker.worker import Worker

        return Worker

    def __dir__():
        return [*globals(), "Worker"]


__all__ = [
    "App",
    "AsyncClient",
    "Backoff",
    "Claim",
    "Client",
    "ConfigError",
    "Context",
    "DibsError",
    "Explanation",
    "Fatal",
    "Handler",
    "Inspection",
    "InvalidState",
    "InvalidTask",
    "KeyConflict",
    "LeaseLost",
    "Limit",
    "LogEntry",
    "NewTask",
    "Page",
    "Retry",
    "Snooze",
    "Stats",
    "Status",
    "StoreFull",
    "StoreUnavailable",
    "Task",
    "TaskError",
    "TaskFailed",
    "TaskNotFound",
    "TaskRef",
    "TooLarge",
    "Unsupported",
    "Worker",
    "context",
]
