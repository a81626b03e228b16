"""The HTTP status of each error."""

from __future__ import annotations

from collections.abc import Mapping

from dibs import (
    ConfigError,
    DibsError,
    InvalidState,
    InvalidTask,
    KeyConflict,
    LeaseLost,
    ScheduleNotFound,
    StoreUnavailable,
    TaskNotFound,
    TooLarge,
)

# The first that fits wins, so subclasses come first.
_STATUSES: list[tuple[type[Exception], int]] = [
    (TooLarge, 413),
    (ConfigError, 503),
    (InvalidTask, 422),
    (TaskNotFound, 404),
    (ScheduleNotFound, 404),
    (KeyConflict, 409),
    (LeaseLost, 409),
    (InvalidState, 409),
    (StoreUnavailable, 503),
]


class HttpError(DibsError):
    def __init__(
        self,
        status: int,
        kind: str,
        message: str,
        headers: Mapping[str, str] | None = None,
        task_id: str | None = None,
    ) -> None:
        super().__init__(message)
        self.status, self.kind, self.headers, self.task_id = status, kind, headers, task_id


def forbidden(message: str) -> HttpError:
    return HttpError(403, "Forbidden", message)


def unauthorized(message: str) -> HttpError:
    return HttpError(401, "Unauthorized", message, {"WWW-Authenticate": 'Bearer realm="dibs"'})


def from_exception(error: Exception) -> HttpError:
    if isinstance(error, HttpError):
        return error
    status = next((status for kind, status in _STATUSES if isinstance(error, kind)), 400)
    headers = {"Retry-After": "1"} if status == 503 else None
    task_id = error.task_id if isinstance(error, KeyConflict) else None
    return HttpError(status, type(error).__name__, str(error), headers, task_id)
