"""`dibs demo`: setting it up, printing its report, and cleaning up."""

from __future__ import annotations

import secrets
import signal
import sqlite3
import sys
import tempfile
import time
from collections.abc import Iterator
from contextlib import ExitStack, closing, contextmanager
from pathlib import Path
from typing import TYPE_CHECKING, Any

import click
import msgspec

from dibs import Client, ConfigError, DibsError
from dibs.cli import terminal
from dibs.cli.connecting import missing_file
from dibs.cli.demo.audit import Report
from dibs.cli.demo.event_log import EventLog
from dibs.cli.demo.processes import DemoFailed, WorkerProcesses
from dibs.cli.demo.scenario import WORKERS, Scenario
from dibs.client import admin
from dibs.launch.unix import require_unix

if TYPE_CHECKING:
    from rich.progress import Progress

# These end the demo within 30 s, even if one store call times out and the cleanup does too.
_TIME_LIMIT = 21
_CALL_TIMEOUT = 3
_ENDING_SIGNALS = [number for number in signal.Signals if number.name in ("SIGINT", "SIGTERM", "SIGHUP")]


@click.command(short_help="Watch workers race, die and stall, and count the outcomes.")
@click.option("--tasks", type=click.IntRange(500, 10_000), default=3_000, show_default=True)
@click.option("--url", metavar="URL", help="The store.  [default: a temporary SQLite file, never $DIBS_URL]")
@click.option(
    "--namespace", metavar="NAME", default="demo", help="How the throwaway namespace's name begins."
)
@click.option("--json", "as_json", is_flag=True, help="Print only the figures, as JSON.")
def demo(tasks: int, url: str | None, namespace: str, as_json: bool) -> None:
    """Run worker processes on one store, kill one, stall another, and count what happened.

    It works in a throwaway namespace. The exit status is 1 if the promise was broken.
    """
    require_unix("the demo, which runs workers,")
    began = time.monotonic()
    if url is not None and url.startswith("memory:"):
        raise ConfigError(
            "url: the demo's workers are processes, which cannot share memory://; leave --url out"
        )
    with _cleanup_stack() as stack:
        folder = Path(stack.enter_context(tempfile.TemporaryDirectory(prefix="dibs-demo-")))
        place = "one SQLite file" if url is None else admin.redact_url(url)
        url = f"sqlite:///{folder}/demo.db" if url is None else url
        client = stack.enter_context(_temporary_namespace(url, f"{namespace}{secrets.token_hex(6)}"))
        processes = stack.enter_context(closing(WorkerProcesses(folder, url, client.namespace)))
        screen = stack.enter_context(closing(_Screen(tasks, quiet=as_json)))
        screen.say(f"{WORKERS} worker processes share {place} and {tasks:,} tasks.")
        report = Scenario(client, processes, EventLog(folder), screen, began + _TIME_LIMIT).run(tasks)
    conclude(report, time.monotonic() - began, as_json)


def conclude(report: Report, seconds: float, as_json: bool) -> None:
    if as_json:
        terminal.emit({**msgspec.structs.asdict(report), "seconds": round(seconds, 1)})
    else:
        figures = [
            ("completed", report.completed, f"of {report.tasks:,}, in {seconds:.1f} s"),
            ("run again", report.run_again, f"of {report.runs:,} runs, which the handlers logged to a file"),
            ("stale writes refused", report.stale_writes_refused, "from claims that had been replaced"),
            ("outcomes recorded twice", report.outcomes_recorded_twice, ""),
        ]
        terminal.say("", *(f"{label:<24}{count:>6,}  {note}".rstrip() for label, count, note in figures), "")
    if report.violations:
        raise DemoFailed(f"the promise was broken: {'; '.join(report.violations)}")
    if left := report.tasks - report.completed:
        raise DemoFailed(f"time ran out with {terminal.counted(left)} to go; try fewer with --tasks")
    if not as_json:
        terminal.say("The promise held: every task has one outcome, from its newest claim.")


@contextmanager
def _cleanup_stack() -> Iterator[ExitStack]:
    """Give a stack that SIGINT, SIGTERM or SIGHUP unwinds, and that a second signal cannot interrupt."""

    def ignore_signals() -> None:
        for number in _ENDING_SIGNALS:
            signal.signal(number, signal.SIG_IGN)

    def leave(number: int, _: Any) -> None:
        ignore_signals()
        sys.exit(128 + number)

    with ExitStack() as stack:
        for number in _ENDING_SIGNALS:
            stack.callback(signal.signal, number, signal.signal(number, leave))
        try:
            yield stack
        finally:
            ignore_signals()


@contextmanager
def _temporary_namespace(url: str, namespace: str) -> Iterator[Client]:
    with ExitStack() as stack:
        client = Client(url, namespace=namespace, timeout=_CALL_TIMEOUT)
        if missing_file(client):
            stack.callback(_remove_if_empty, Path(admin.sqlite_path(client) or ""))
        stack.enter_context(client).stats()
        try:
            yield client
        finally:
            try:
                admin.drop_namespace(client)
            except DibsError as error:
                terminal.warn(f"the namespace {namespace} was left behind: {error}")


def _remove_if_empty(path: Path) -> None:
    if path.exists():
        with closing(sqlite3.connect(path)) as connection:
            used = connection.execute("SELECT 1 FROM sqlite_master WHERE name NOT LIKE 'sqlite_%'").fetchall()
        if not used:
            path.unlink()


class _Screen:
    """Shows a progress bar on a terminal, and elsewhere prints a line for each quarter of the tasks."""

    def __init__(self, total: int, quiet: bool) -> None:
        self._total = total
        self._quiet = quiet
        self._quarters = 0
        self._bar = _progress_bar(total) if sys.stdout.isatty() and not quiet else None

    def say(self, message: str) -> None:
        if self._bar:
            self._bar.console.print(terminal.plain(message), markup=False, emoji=False, highlight=False)
        elif not self._quiet:
            terminal.say(message)

    def progress(self, completed: int) -> None:
        if self._bar:
            self._bar.update(self._bar.task_ids[0], completed=completed)
        elif (quarters := completed * 4 // self._total) > self._quarters:
            self._quarters = quarters
            self.say(f"[{'#' * 5 * quarters:<20}] {completed:,}/{self._total:,}")

    def close(self) -> None:
        if self._bar:
            self._bar.stop()


def _progress_bar(total: int) -> Progress:
    from rich.progress import BarColumn, MofNCompleteColumn, Progress, TimeElapsedColumn

    bar = Progress(BarColumn(), MofNCompleteColumn(), TimeElapsedColumn())
    bar.add_task("", total=total)
    bar.start()
    return bar
