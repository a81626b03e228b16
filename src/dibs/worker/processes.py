"""The supervisor's handles on the processes that it starts."""

from __future__ import annotations

import contextlib
import logging
import math
import os
import signal
import socket
import subprocess
import sys
import time
from collections import deque
from collections.abc import Iterable
from typing import Any

import msgspec

from dibs.app.observers import FailedAttempt
from dibs.worker import watchdog, wire
from dibs.worker.assignments import Assignments
from dibs.worker.child import SUPERVISORS_SIGNALS

log = logging.getLogger("dibs.worker")

_CHUNK = 1 << 16
_MAX_READ = 8 << 20  # Bytes read at a time, since the watchdog's deadline cannot move meanwhile.
_CHILD_PROGRAM = (
    "import sys; sys.path[:] = sys.argv[2:]; from dibs.worker.child import main; main(int(sys.argv[1]))"
)


def _spawn(arguments: list[str], **more: Any) -> subprocess.Popen[bytes]:
    # The mask is inherited, so a signal to all of the worker's processes cannot kill one that is starting.
    before = signal.pthread_sigmask(signal.SIG_BLOCK, SUPERVISORS_SIGNALS)
    try:
        # A new session has no terminal, so a prompt fails at once, and does not stop the process group.
        return subprocess.Popen([sys.executable, *arguments], start_new_session=True, **more)
    finally:
        signal.pthread_sigmask(signal.SIG_SETMASK, before)


class Child:
    """A process that runs handlers. No method blocks, since a child that holds the GIL reads nothing."""

    def __init__(self, boot: wire.Boot, isolated: bool, directory: str | None) -> None:
        self.channel, theirs = socket.socketpair()
        with theirs:
            try:
                arguments = ["-c", _CHILD_PROGRAM, str(theirs.fileno()), *sys.path]
                self.process = _spawn(
                    arguments, pass_fds=[theirs.fileno()], stdin=subprocess.DEVNULL, cwd=directory
                )
            except OSError:
                self.channel.close()
                raise
        self.channel.setblocking(False)
        self.isolated = isolated
        self.retiring = isolated  # It takes no more jobs, and quits after its last.
        self.killed = False  # The pool killed it on purpose.
        self.lease_lost = False  # The watchdog's deadline passed while it ran.
        self.ready = self.hung_up = self.draining = False
        self.spawned_at = time.monotonic()
        self.ready_at = math.inf
        self.suspended_at = math.inf  # when it was first seen stopped by a signal, if it still is
        self.served = 0
        self.quit_by = math.inf
        self.assigned = Assignments()
        # These are the failures that it has not answered with `Observed`.
        self.unreported: deque[list[FailedAttempt]] = deque()
        self.unsent = bytearray()
        self._unread = bytearray()
        self.send(boot)

    def send(self, message: wire.Message) -> None:
        self.unsent += wire.frame(message)
        self.flush()

    def flush(self) -> None:
        try:
            while self.unsent:
                del self.unsent[: self.channel.send(self.unsent)]
        except BlockingIOError:
            pass
        except OSError:
            self.unsent.clear()

    def read(self) -> list[wire.Message]:
        enough = len(self._unread) + _MAX_READ
        try:
            while not self.hung_up and len(self._unread) < enough:
                chunk = self.channel.recv(_CHUNK)
                self._unread += chunk
                self.hung_up = not chunk
                if len(chunk) < _CHUNK:
                    break
        except BlockingIOError:
            pass
        except OSError:
            self.hung_up = True
        messages: list[wire.Message] = []
        try:
            messages.extend(wire.unframe(self._unread))
        except msgspec.DecodeError:
            log.error("child %d is killed, since a task wrote to its channel", self.process.pid)
            self._unread.clear()
            self.hung_up = True
        return messages

    def has_ended(self) -> bool:
        """Like `Popen.poll`, but also notes whether a signal has suspended it."""
        if self.process.returncode is None:
            try:
                pid, status = os.waitpid(self.process.pid, os.WNOHANG | os.WUNTRACED | os.WCONTINUED)
            except ChildProcessError:  # The app ignores SIGCHLD, so the system has reaped it.
                return self.process.poll() is not None
            if pid and (os.WIFEXITED(status) or os.WIFSIGNALED(status)):
                self.process.returncode = os.waitstatus_to_exitcode(status)
            elif pid:
                self.suspended_at = time.monotonic() if os.WIFSTOPPED(status) else math.inf
        return self.process.returncode is not None

    def resume(self) -> None:
        self.suspended_at = math.inf
        with contextlib.suppress(OSError):
            os.killpg(self.process.pid, signal.SIGCONT)

    def kill(self) -> None:
        """Kill it, and all that it has started."""
        watchdog.kill([self.process.pid])

    def describe_exit(self) -> str:
        code = self.process.returncode
        if code >= 0:
            return f"exited with code {code}"
        cause = ", perhaps for want of memory" if code == -signal.SIGKILL else ""
        return f"was killed by {signal.Signals(-code).name if -code < 32 else -code}{cause}"


class Watchdog:
    """The process of `watchdog.py`, which is started again if it dies."""

    def __init__(self) -> None:
        self._process: subprocess.Popen[bytes] | None = None
        self.groups: list[int] = []
        self.deadline = math.inf
        self.missing = False  # It could not be started. The next `update` tries again.

    def update(self, deadline: float, groups: Iterable[int]) -> None:
        wanted = list(groups)
        if self._process is None or self._process.poll() is not None:
            self.close()
            try:
                self._process = _spawn(
                    ["-I", "-S", watchdog.__file__], stdin=subprocess.PIPE, bufsize=0, cwd="/"
                )
            except OSError as error:
                if not self.missing:
                    log.error("no task starts until the watchdog process can be started: %s", error)
                self.missing, self.deadline, self.groups = True, math.inf, []
                return
            self.missing = False
        elif (deadline, wanted) == (self.deadline, self.groups):
            return
        self.deadline, self.groups = deadline, wanted
        assert self._process.stdin
        os.set_blocking(self._process.stdin.fileno(), False)
        with contextlib.suppress(OSError):
            self._process.stdin.write(" ".join(map(repr, [deadline, *wanted])).encode() + b"\n")

    def close(self) -> None:
        if self._process and self._process.stdin:
            self._process.kill()
            self._process.wait()
            self._process.stdin.close()
        self._process = None


class RestartBackoff:
    """Spaces out the starts of children that keep failing, until half a minute passes with no failure."""

    def __init__(self) -> None:
        self._until = 0.0
        self._failures = 0

    @property
    def waiting(self) -> bool:
        return time.monotonic() < self._until

    def failed(self, longest: float = 10) -> None:
        now = time.monotonic()
        self._failures = self._failures + 1 if now < self._until + 30 else 1
        self._until = now + min(0.1 * 2 ** min(self._failures, 10), longest)
