"""The processes of one measurement. Each leads a session, by which its descendants are found."""

import contextlib
import os
import signal
import subprocess
import time
from pathlib import Path
from typing import Any


def _live() -> dict[int, list[str]]:
    """The fields of /proc/PID/stat that follow the name, for each live process."""
    found = {}
    for path in Path("/proc").glob("[0-9]*"):
        with contextlib.suppress(OSError):
            fields = (path / "stat").read_text().rpartition(")")[2].split()
            if fields[0] != "Z":
                found[int(path.name)] = fields
    return found


def _cpu(pid: int) -> float:
    """Seconds, from the process's CPU clock, since /proc counts only in steps of 10 ms."""
    try:
        return time.clock_gettime(~pid << 3 | 2)
    except OSError:  # It has just ended.
        return 0


def server_cpu(pid: int) -> float:
    """The CPU seconds of a server and of its children, including those that have ended."""
    live = _live()
    ended = (int(live[pid][13]) + int(live[pid][14])) / os.sysconf("SC_CLK_TCK")
    return _cpu(pid) + ended + sum(_cpu(child) for child, fields in live.items() if int(fields[1]) == pid)


class Tree:
    def __init__(self, command: list[str], log: Path, **more: Any) -> None:
        with log.open("a") as stream:
            streams = {"stdin": subprocess.DEVNULL, "stdout": stream, "stderr": stream}
            self.process = subprocess.Popen(command, start_new_session=True, **streams | more)

    def members(self) -> dict[int, list[str]]:
        """The processes of its session, and their descendants, which may have sessions of their own."""
        live, found = _live(), {}
        more = {pid: fields for pid, fields in live.items() if int(fields[3]) == self.process.pid}
        while more:
            found |= more
            more = {
                pid: fields for pid, fields in live.items() if int(fields[1]) in found and pid not in found
            }
        return found

    def memory(self) -> int:
        """Resident bytes."""
        return sum(int(fields[21]) for fields in self.members().values()) * os.sysconf("SC_PAGE_SIZE")

    def cpu(self) -> float:
        return sum(map(_cpu, self.members()))

    def kill(self) -> None:
        while self.process.returncode is None and (members := self.members()):
            for pid in members:
                with contextlib.suppress(ProcessLookupError):
                    os.kill(pid, signal.SIGKILL)
        with self.process:  # closes its pipes and reaps it
            pass

    def ended(self) -> bool:
        # Not reaped, so that its id cannot pass to a stranger before `kill`.
        return self.process.returncode is None and bool(
            os.waitid(os.P_PID, self.process.pid, os.WEXITED | os.WNOHANG | os.WNOWAIT)
        )
