"""Sharing SQLite's one write lock fairly between processes.

SQLite's own busy handler sleeps longer after each try, so it loses to any steady writer. Here every process
polls, and stands back while another has waited longer. A steady writer also leaves a gap now and then, for
the application's connections, which know nothing of that queue.
"""

from __future__ import annotations

import os
import random
import sqlite3
import time
from collections.abc import Callable
from contextlib import suppress
from typing import TypeVar

from dibs.stores.sqlite import errors

T = TypeVar("T")

# All are in seconds.
_POLL = 0.001
_POLL_AT_FRONT, _POLL_BEHIND = 0.0005, 0.002
# A process stands back only for a wait between these two. Taking strict turns at quick writes would cost
# throughput, and one that froze while it waited must hold up the others only briefly.
_SHORTEST_WAIT, _LONGEST_WAIT = 0.005, 0.25
_TICK = 0.0001
_GAP = 0.0015
_LONGEST_STREAK = 0.05
# A writer whose short pauses add up to two gaps may go on longer, since a poll has probably hit one of them.
_LONGEST_STREAK_WITH_PAUSES = 0.25


def retry_while_busy(action: Callable[[], T], deadline: float) -> T:
    while True:
        try:
            return action()
        except sqlite3.OperationalError as error:
            if not errors.is_busy(error) or time.monotonic() >= deadline:
                raise
        time.sleep(_POLL * random.uniform(0.2, 1))


def take_in_turn(action: Callable[[], T], wal: str | None, deadline: float) -> T:
    """Call `action`, which takes the write lock. If that is busy, try again after those who came earlier.

    Polling alone is a lottery, in which one wait in a hundred is five times the average. The queue only says
    when to try. The lock is still SQLite's, so nothing but fairness depends on it.
    """
    place = None
    try:
        while True:
            now, pause = time.monotonic(), _POLL_BEHIND
            if place is None or now >= deadline or not place.is_behind(now):
                try:
                    return action()
                except sqlite3.OperationalError as error:
                    if not errors.is_busy(error) or now >= deadline:
                        raise
                place = place or _Place(wal, now)
                pause = _POLL_AT_FRONT if _SHORTEST_WAIT < now - place.since < _LONGEST_WAIT else _POLL
            time.sleep(pause * random.uniform(0.2, 1))
    finally:
        if place:
            place.close()


class _Place:
    """A place in the queue: a lock on one byte of the WAL, whose offset is the time when the wait began.

    SQLite locks nothing in that file, and the system drops the lock if the process dies. Where the file
    cannot be locked, as on Windows, every process is at the front.
    """

    def __init__(self, wal: str | None, since: float) -> None:
        self.since = since
        self._file: int | None = None
        if wal and hasattr(os, "lockf"):
            with suppress(OSError):
                self._file = os.open(wal, os.O_WRONLY)
                _is_refused(self._file, os.F_TLOCK, int(since / _TICK), 1)

    def is_behind(self, now: float) -> bool:
        first = int(max(now - _LONGEST_WAIT, 0) / _TICK)
        length = int(min(self.since, now - _SHORTEST_WAIT) / _TICK) - first
        return self._file is not None and length > 0 and _is_refused(self._file, os.F_TEST, first, length)

    def close(self) -> None:
        if self._file is not None:
            os.close(self._file)


def _is_refused(file: int, command: int, start: int, length: int) -> bool:
    """Test or take a lock, and return whether another process has any of those bytes."""
    try:
        os.lseek(file, start, os.SEEK_SET)
        os.lockf(file, command, length)
    except OSError as error:
        return isinstance(error, BlockingIOError | PermissionError)
    return False


class WriteStreak:
    """A run of writes with no gap in which another process could be sure to get the lock."""

    def __init__(self) -> None:
        self.last_write = self._began = self._paused = 0.0

    def pause_if_long(self) -> None:
        now = time.monotonic()
        pause = now - self.last_write
        self._paused += pause
        if pause > _GAP:
            self._began, self._paused = now, 0.0
        elif now - self._began > (
            _LONGEST_STREAK_WITH_PAUSES if self._paused > 2 * _GAP else _LONGEST_STREAK
        ):
            time.sleep(_GAP)
            self._began, self._paused = time.monotonic(), 0.0
