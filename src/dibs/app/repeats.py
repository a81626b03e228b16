"""Whether a run is still repeating code that an earlier run got past, so that its output is left out.

Output is what a handler makes outside its steps: log lines, chunks and corrections of its cost. A
*checkpoint* shows that the code before it has run. Each stored step is one. A wait may have no record of its
own, so if there has been output since the last checkpoint, the record `reached:` is stored to name that wait.

A run repeats until it passes the latest checkpoint. What a failed attempt did after that is done again.
"""

from __future__ import annotations

from collections import deque
from collections.abc import Collection

import msgspec

from dibs.app.calls import Call
from dibs.core.records import Step
from dibs.core.step_info import REACHED

_MAX_HELD_LINES = 100

_decode_calls = msgspec.json.Decoder(frozenset[str]).decode


class Repeats:
    """Follows one run's calls as they end."""

    is_repeating = False
    has_output = False  # There has been new output since the last checkpoint.
    has_branches = False  # Calls have overlapped, so one branch may get ahead of another's stored steps.
    # The calls at the latest checkpoint, until the run passes one of them. A step goes by its name, and a
    # call that `reached:` names goes by its `failure_name`, which tells its tries apart.
    _ahead: Collection[str] = ()
    # The lines that were left out as repeats since the last call returned. If the run ends before it comes to
    # what earlier runs stored, it has gone another way, and they were no repeats.
    held_lines: deque[bytes] | None = None

    def resume(self, steps: list[Step]) -> None:
        """Find the latest checkpoint among the stored steps, which are in order."""
        for step in reversed(steps):
            if step.name == REACHED or step.name.startswith("step:"):
                self._ahead = _decode_calls(step.value) if step.name == REACHED else (step.name,)
                self.is_repeating = True
                return

    def hold(self, line: bytes) -> None:
        self.held_lines = self.held_lines or deque(maxlen=_MAX_HELD_LINES)
        self.held_lines.append(line)

    def returned(self, call: Call) -> None:
        self.held_lines = None
        if self._ahead:
            self.ended(call)

    def ended(self, call: Call) -> None:
        """Note that a call has returned or raised, other than by suspending the task."""
        if not self._ahead:
            return
        # A stored failure stands for the steps that were nested in it.
        after = call.failure.after if call.failure else ""
        if call.name in self._ahead or after in self._ahead or call.failure_name in self._ahead:
            self._ahead, self.is_repeating = (), False
        elif call.outer is None and call.name.startswith("step:"):
            # The code after a step whose function was called is new. The checkpoint may be in another branch,
            # or a changed handler may never come to it.
            self.is_repeating = not call.began

    def skipped(self, step: str) -> None:
        """Do as `returned` does for a stored step."""
        self.held_lines = None
        if step in self._ahead:
            self._ahead = ()
        self.is_repeating = bool(self._ahead)

    def needs_checkpoint(self, suspended: Collection[Call]) -> bool:
        """Whether `reached:` should name these calls, at which the task is being suspended."""
        if self.is_repeating:  # Without a new one, a changed handler could stay silent for ever.
            return not any(call.failure_name in self._ahead for call in suspended)
        return self.has_output or self.has_branches

    def is_at_checkpoint(self, wait: Call) -> bool:
        return wait.failure_name in self._ahead


def encode_reached(calls: Collection[Call]) -> bytes:
    return msgspec.json.encode([call.failure_name for call in calls])
