"""Sharing SQLite's one write lock fairly between processes.

SQLite's own busy handler sleeps longer after each try, so it loses to any steady writer. Here every process
polls at the same pace, and a steady writer now and then leaves a gap that is longer than a poll.
"""

from __future__ import annotations

import random
import sqlite3
import time
from collections.abc import Callable
from typing import TypeVar

from dibs.stores.sqlite import errors

T = TypeVar("T")

# All are in seconds.
_POLL = 0.001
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
