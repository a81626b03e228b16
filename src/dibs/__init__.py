"""A task queue with atomic, fenced claims, the same on SQLite, Redis and PostgreSQL."""

from dibs.client.aio import AsyncClient
from dibs.client.sync import Client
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
from dibs.model import Claim, Explanation, Inspection, LogEntry, Page, Stats, Task, TaskError
from dibs.options import Backoff, Limit, NewTask
from dibs.records import Status

__all__ = [
    "AsyncClient",
    "Backoff",
    "Claim",
    "Client",
    "ConfigError",
    "DibsError",
    "Explanation",
    "Inspection",
    "InvalidState",
    "InvalidTask",
    "KeyConflict",
    "LeaseLost",
    "Limit",
    "LogEntry",
    "NewTask",
    "Page",
    "Stats",
    "Status",
    "StoreFull",
    "StoreUnavailable",
    "Task",
    "TaskError",
    "TaskFailed",
    "TaskNotFound",
    "TooLarge",
    "Unsupported",
]
