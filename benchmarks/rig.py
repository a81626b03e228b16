"""A contender on a store: its producer, its workers, and the marks that its handlers leave."""

import contextlib
import json
import select
import sys
import tempfile
import threading
import time
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from subprocess import PIPE
from typing import Any, Self

from benchmarks import environments
from benchmarks.contenders import Contender
from benchmarks.environments import ROOT, Failed
from benchmarks.processes import Tree

# Ends the rigs in other threads, which a signal does not reach.
interrupted = threading.Event()


@dataclass(frozen=True)
class Options:
    repeat: int
    scale: float
    timeout: float
    here: bool
    source: Path = ROOT / "src"  # the folder that holds the dibs to measure

    def sized(self, count: int, least: int = 20) -> int:
        return max(least, round(count * self.scale))

    def interpreter(self, driver: str) -> str:
        return sys.executable if self.here and driver.startswith("dibs") else environments.interpreter(driver)


class Rig:
    """Raises `Failed` when one of its processes ends, or `timeout` seconds after it was made."""

    def __init__(self, who: Contender, url: str, options: Options, total: int = 0) -> None:
        runner = options.interpreter(who.driver)
        if who.driver == "bullmq":
            self._command = [runner, str(ROOT / "benchmarks" / "drivers" / "bullmq.js")]
        else:
            self._command = [runner, "-m", "benchmarks.drivers", who.driver]
        self._settings = {"url": url, "keep": who.keep, "total": total, **who.settings}
        self._source = options.source
        self._timeout = options.timeout
        self._deadline = time.monotonic() + options.timeout
        self._trees: list[Tree] = []

    def __enter__(self) -> Self:
        with contextlib.ExitStack() as self._undo:
            self._folder = Path(self._undo.enter_context(tempfile.TemporaryDirectory(prefix="dibs-rig-")))
            self._marks, self._log = self._folder / "marks", self._folder / "log"
            self._marks.touch()
            self._producer = self._start(self._command, stdin=PIPE, stdout=PIPE, bufsize=0).process
            self._worker = self.ask("setup")
            self._undo = self._undo.pop_all()
        return self

    def __exit__(self, *_: object) -> None:
        self._undo.close()

    def ask(self, *request: Any) -> Any:
        """Call a function of the driver, in the producer."""
        with contextlib.suppress(BrokenPipeError):
            self._producer.stdin.write(json.dumps(request).encode() + b"\n")
        while not select.select([self._producer.stdout], [], [], 0.1)[0]:
            self._check(request[0])
        if not (line := self._producer.stdout.readline()):
            raise self._failure(f"the producer ended during {request[0]}")
        return json.loads(line)

    def start_worker(self, *flags: str) -> Tree:
        return self._start([*self._worker, *flags])

    def marks(self, kind: str) -> list[tuple[float, int]]:
        """Each mark's value, and the process that left it."""
        lines = [line.split() for line in self._marks.read_text().split("\n")[:-1]]
        return [(float(value), int(pid)) for found, value, pid in lines if found == kind]

    def await_marks(self, kind: str, count: int = 1, pause: float = 0.005) -> list[tuple[float, int]]:
        self.until(lambda: len(self.marks(kind)) >= count, f"the wait for {count} of {kind!r}", pause)
        return self.marks(kind)

    def until(self, condition: Callable[[], Any], doing: str, pause: float) -> float:
        """When the first look that found it true began, so that a slow look costs nobody."""
        while True:
            began = time.time()
            if condition():
                return began
            self._check(doing)
            time.sleep(pause)

    def _start(self, command: list[str], **streams: Any) -> Tree:
        env = environments.variables(self._source) | {
            "BENCHMARK": json.dumps(self._settings | {"marks": str(self._marks)})
        }
        tree = Tree(command, self._log, env=env, cwd=self._folder, **streams)
        self._undo.callback(tree.kill)
        self._trees.append(tree)
        return tree

    def _check(self, doing: str) -> None:
        if interrupted.is_set():
            raise KeyboardInterrupt
        if any(tree.ended() for tree in self._trees):
            raise self._failure(f"a process ended during {doing}")
        if time.monotonic() > self._deadline:
            raise self._failure(f"timed out after {self._timeout:g} s, during {doing}")

    def _failure(self, reason: str) -> Failed:
        return Failed(f"{reason}\n{self._log.read_text(errors='replace')[-2000:]}".strip())
