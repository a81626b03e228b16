"""A task queue with atomic, fenced claims, the same on SQLite, Redis and PostgreSQL."""

from typing import TYPE_CHECKING

from dibs.app.app import App, TaskDecorator
from dibs.app.bulk import BulkHandler, BulkTaskDecorator
from dibs.app.context import Context, context, current
from dibs.app.control import Continue, Fatal, Retry, Snooze, StepInterrupted
from dibs.app.definition import RetryOn
from dibs.app.handler import Handler
from dibs.app.refs import TaskRef
from dibs.app.step_options import StepOptions
from dibs.app.steps import StepRunner
from dibs.client.aio import AsyncClient
from dibs.client.batch import Batch
from dibs.client.search import Filters
from dibs.client.sync import Client
from dibs.core.events import Chunk, Message, Selected
from dibs.core.model import (
    Attempt,
    Claim,
    Explanation,
    Failure,
    Inspection,
    LimitBounds,
    LimitInfo,
    LogEntry,
    Page,
    Progress,
    Relative,
    ScheduleInfo,
    ShareInfo,
    StepInfo,
    StepPage,
    Task,
    TaskError,
    TenantInfo,
    TenantPage,
    WorkerInfo,
)
from dibs.core.options import (
    Backoff,
    Debounce,
    FailureHandler,
    HasId,
    HasNewTask,
    Limit,
    NewTask,
    Options,
    Order,
    TaskLike,
)
from dibs.core.records import Finding, Status
from dibs.core.statistics import Durations, Figures, LaneFigures, Pause, Stats, Totals
from dibs.core.validation import Duration
from dibs.errors import (
    ConfigError,
    DibsError,
    InvalidState,
    InvalidTask,
    KeyConflict,
    LeaseLost,
    MessagesExpired,
    ScheduleNotFound,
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
        # Worker is imported on first use, so that a program which only enqueues does not load asyncio.
        if name != "Worker":
            raise AttributeError(f"module 'dibs' has no attribute {name!r}")
        from dibs.worker.worker import Worker

        return Worker

    def __dir__():
        return [*globals(), "Worker"]


__all__ = [
    "App",
    "AsyncClient",
    "Attempt",
    "Backoff",
    "Batch",
    "BulkHandler",
    "BulkTaskDecorator",
    "Chunk",
    "Claim",
    "Client",
    "ConfigError",
    "Context",
    "Continue",
    "Debounce",
    "DibsError",
    "Duration",
    "Durations",
    "Explanation",
    "Failure",
    "FailureHandler",
    "Fatal",
    "Figures",
    "Filters",
    "Finding",
    "Handler",
    "HasId",
    "HasNewTask",
    "Inspection",
    "InvalidState",
    "InvalidTask",
    "KeyConflict",
    "LaneFigures",
    "LeaseLost",
    "Limit",
    "LimitBounds",
    "LimitInfo",
    "LogEntry",
    "Message",
    "MessagesExpired",
    "NewTask",
    "Options",
    "Order",
    "Page",
    "Pause",
    "Progress",
    "Relative",
    "Retry",
    "RetryOn",
    "ScheduleInfo",
    "ScheduleNotFound",
    "Selected",
    "ShareInfo",
    "Snooze",
    "Stats",
    "Status",
    "StepInfo",
    "StepInterrupted",
    "StepOptions",
    "StepPage",
    "StepRunner",
    "StoreFull",
    "StoreUnavailable",
    "Task",
    "TaskDecorator",
    "TaskError",
    "TaskFailed",
    "TaskLike",
    "TaskNotFound",
    "TaskRef",
    "TenantInfo",
    "TenantPage",
    "TooLarge",
    "Totals",
    "Unsupported",
    "Worker",
    "WorkerInfo",
    "context",
    "current",
]
