"""A connection that can be lent to a handler without losing hold of its transaction."""

from __future__ import annotations

import sqlite3
from types import TracebackType
from typing import Literal

from dibs.errors import InvalidState


class Lendable(sqlite3.Connection):
    lent = False

    def _keep(self, call: str) -> None:
        if self.lent:
            raise InvalidState(f"ctx.atomic commits for you, together with the step; do not call {call}()")

    def commit(self) -> None:
        self._keep("commit")
        super().commit()

    def rollback(self) -> None:
        self._keep("rollback")
        super().rollback()

    def close(self) -> None:
        self._keep("close")
        super().close()

    def executescript(self, script: str, /) -> sqlite3.Cursor:
        self._keep("executescript")  # it commits first
        return super().executescript(script)

    def __exit__(
        self, kind: type[BaseException] | None, error: BaseException | None, trace: TracebackType | None, /
    ) -> Literal[False]:
        return False if self.lent else super().__exit__(kind, error, trace)
