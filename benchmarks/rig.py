"""A contender on a store: its producer, its workers, and the marks that its handlers leave."""

import argparse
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


def positive(kind: type) -> Callable[[str], float]:
    """A type for `argparse`."""

    def number(text: str) -> float:
        if not 0 < kind(text) < float("inf"):
            raise argparse.ArgumentTypeError(f"must be above 0, got {text}")
        return kind(text)

    return number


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
        queue = environments.queue_of(driver)
        return sys.executable if self.here and queue == "dibs" else environments.interpreter(queue)


class Rig:
    """Raises `Failed` when one of its processes ends, or `timeout` seconds after it was made."""

    def __init__(self, who: Contender, url: str, options: Options, total: int = 0) -> None:
        runner = options.interpreter(who.driver)
        if environments.on_node(who.driver):
            self._command = [runner, str(environments.DRIVERS / "main.js"), who.driver]
        else:
            self._command = [runner, "-m", "benchmarks.drivers", who.driver]
        self._variables = environments.variables(options.source, who.driver)
        self._settings = {"url": url, "keep": who.keep, "total": total, **who.settings}
        self._timeout = options.timeout
        self._deadline = time.monotonic() + options.timeout
        self._trees: list[Tree] = []

    def __enter__(self) -> Self:
        with contextlib.ExitStack() as self._undo:
            self.folder = Path(self._undo.enter_context(tempfile.TemporaryDirectory(prefix="dibs-rig-")))
            self._marks, self._log = self.folder / "marks", self.folder / "log"
            self._marks.touch()
            self._producer = self.start_producer()
            self._worker = self.ask("setup")
            self._undo = self._undo.pop_all()
        return self

    def __exit__(self, *_: object) -> None:
        self._undo.close()

    def ask(self, *request: Any) -> Any:
        """Call a function of the driver, in the first producer."""
        self.send(self._producer, *request)
        return self.receive(self._producer, request[0])

    def send(self, producer: Tree, *request: Any) -> None:
        with contextlib.suppress(BrokenPipeError):
            producer.process.stdin.write(json.dumps(request).encode() + b"\n")

    def receive(self, producer: Tree, doing: str) -> Any:
        while not select.select([producer.process.stdout], [], [], 0.1)[0]:
            self._check(doing)
        if not (line := producer.process.stdout.readline()):
            raise self._failure(f"the producer ended during {doing}")
        return json.loads(line)

    def start_producer(self) -> Tree:
        return self._start(self._command, stdin=PIPE, stdout=PIPE, bufsize=0)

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
        env = self._variables | {"BENCHMARK": json.dumps(self._settings | {"marks": str(self._marks)})}
        tree = Tree(command, self._log, env=env, cwd=self.folder, **streams)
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
