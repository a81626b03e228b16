"""The figures of this run, merged over those of earlier ones."""

import contextlib
import json
import os
import platform
import re
import statistics
import subprocess
import threading
import time
from collections.abc import Iterator
from datetime import UTC, datetime
from pathlib import Path
from typing import Any

from benchmarks.environments import ROOT, Failed, output, say


class Results:
    """A series is the samples of one (row, store, who). A run replaces each series that it touches."""

    def __init__(self, path: Path) -> None:
        self._path = path
        saved = json.loads(path.read_text()) if path.exists() else {"runs": {}, "series": []}
        self.runs: dict[str, dict[str, Any]] = saved["runs"]
        self.series = {(found["row"], found["store"], found["who"]): found for found in saved["series"]}
        self.failed = False
        self._began = time.monotonic()
        self._lock = threading.RLock()

    def begin(self, command: str, scale: float) -> dict[str, str]:
        """Start a run. Returns its versions, for the caller to fill in."""
        self._run = str(max(map(int, self.runs), default=0) + 1)
        self.runs[self._run] = run = circumstances(command) | {"scale": scale, "versions": {}}
        return run["versions"]

    def add(self, row: str, store: str, who: str, value: float) -> None:
        say(f"{time.monotonic() - self._began:4.0f} s  {row} {store} {who}: {value:,.2f}")
        self._append(row, store, who, "samples", round(value, 3))

    @contextlib.contextmanager
    def attempt(self, store: str, *cells: tuple[str, str]) -> Iterator[None]:
        """Record a failure inside the block against each (row, who), and go on."""
        try:
            yield
        except (Failed, OSError, RuntimeError, subprocess.SubprocessError) as error:
            self.failed = True
            say(f"{' '.join(cells[0])} on {store} FAILED: {error}")
            lines = str(error).splitlines() or [type(error).__name__]
            # The file may be published, and this machine's paths mean nothing elsewhere.
            reason = re.sub(r"(?<![\w:/])/(?:[\w.-]+/)+", "", ": ".join(dict.fromkeys([lines[0], lines[-1]])))
            for row, who in cells:
                self._append(row, store, who, "failures", reason[:300])

    def median(self, row: str, store: str, who: str) -> float | None:
        samples = self.series.get((row, store, who), {}).get("samples")
        return statistics.median(samples) if samples else None

    def used_runs(self) -> dict[str, dict[str, Any]]:
        used = {found["run"] for found in self.series.values()}
        return {name: run for name, run in self.runs.items() if name in used}

    def _append(self, row: str, store: str, who: str, field: str, value: float | str) -> None:
        with self._lock:
            key = row, store, who
            if self.series.get(key, {}).get("run") != self._run:
                self.series[key] = {"row": row, "store": store, "who": who, "run": self._run}
                self.series[key] |= {"samples": [], "failures": []}
            self.series[key][field].append(value)
            # After each sample, so that a run which is cut short keeps what it has.
            draft = self._path.with_suffix(".part")
            whole = {"runs": self.used_runs(), "series": list(self.series.values())}
            draft.write_text(json.dumps(whole, indent=1) + "\n")
            draft.replace(self._path)


def circumstances(command: str) -> dict[str, Any]:
    """What is recorded about a run as it begins."""
    return {
        "command": command,
        "began": datetime.now(UTC).isoformat(timespec="seconds"),
        "commit": _commit(),
        "hardware": _hardware(),
        "load": round(os.getloadavg()[0], 1),
    }


def _commit() -> str:
    try:
        changed = output("git", "--no-optional-locks", "-C", ROOT, "status", "--porcelain", "src")
        return output("git", "-C", ROOT, "rev-parse", "--short", "HEAD") + (
            " with changes" if changed else ""
        )
    except (Failed, OSError):
        return "unknown"


def _hardware() -> str:
    model = re.search(r"model name\s*: (.*)", Path("/proc/cpuinfo").read_text())
    memory = os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE") / 2**30
    cores = len(os.sched_getaffinity(0))
    kernel = platform.release().split("-")[0]
    return f"{cores} cores of {model[1] if model else platform.machine()}, {memory:.0f} GiB, Linux {kernel}"
