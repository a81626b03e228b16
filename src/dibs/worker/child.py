"""A supervisor's child: the process in which handlers run."""

from __future__ import annotations

import contextlib
import gc
import logging
import os
import resource
import signal
import socket
import sys
import threading
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from typing import NoReturn

from dibs.app.loading import load_app
from dibs.app.observers import FailedAttempt, StackFrame, observers
from dibs.core.exchange import Outcome
from dibs.errors import ConfigError
from dibs.stores.batching import fitting
from dibs.worker import exiting, log_setup, observing, streams, wire
from dibs.worker.main_thread import MainThreadRunner
from dibs.worker.outbox import Outbox
from dibs.worker.runner import Runner

log = logging.getLogger("dibs.worker")

SUPERVISORS_SIGNALS = (signal.SIGINT, signal.SIGTERM, signal.SIGHUP)
_REPORT_BYTES = 1 << 20  # The supervisor decodes a report whole, and does nothing else meanwhile.


def main(descriptor: int) -> NoReturn:
    """Serve, and then exit as any Python program does, so that exit hooks run."""
    _leave_signals_to_the_supervisor()
    streams.protect()
    channel = _Channel(descriptor)
    boot = next(channel.messages)
    assert isinstance(boot, wire.Boot)
    try:
        _serve(channel, boot)
    except BaseException as error:
        log_setup.configure(boot.log_level, boot.log_json)
        log.error("child %d failed: %s", os.getpid(), error, exc_info=not isinstance(error, ConfigError))
        sys.exit(1)
    finally:
        gc.unfreeze()
        exiting.limit_exit(boot.grace)
    sys.exit(0)


def _serve(channel: _Channel, boot: wire.Boot) -> None:
    app = load_app(boot.target)
    app.configure(boot.url, namespace=boot.namespace)
    log_setup.configure(boot.log_level, boot.log_json)
    runner = (MainThreadRunner if boot.slots == 1 else Runner)(
        app,
        boot.slots,
        boot.lease,
        channel.report,
        report_stopped=channel.report_stopped,
        owns_process=True,
        queues=boot.queues,
        report_overdue=channel.report_overdue,
    )
    with app, app._session.sharing_folder(), app._working():
        runner.open()
        gc.freeze()  # Otherwise each full collection would walk all that the app has imported.
        _start_essential_thread("dibs-report", channel.send_reports, boot.report_memory)
        if isinstance(runner, MainThreadRunner):
            _start_essential_thread("dibs-commands", _handle_commands, channel, runner)
            runner.serve()
        else:
            _handle_commands(channel, runner)
        runner.close()


def _handle_commands(channel: _Channel, runner: Runner) -> None:
    """Do what the supervisor says, until it says to quit."""
    channel.send(wire.frame(wire.Ready(has_observers=bool(observers))))
    # Observers may wait on the network, and commands must not wait for them.
    reporter = ThreadPoolExecutor(1, "dibs-observers")
    started = wire.frame(wire.Started())
    for message in channel.messages:
        if isinstance(message, wire.Start):
            channel.send(started)
            runner.start(message.jobs)
        elif isinstance(message, wire.Drain):
            runner.drain()
        elif isinstance(message, wire.Halt):
            runner.stop(message.tokens, message.why)
        elif isinstance(message, wire.HaltMembers):
            runner.stop_members(message.call, message.tokens, message.why)
        elif isinstance(message, wire.Failed):
            reporter.submit(_report_failure, channel, message.attempts)
        else:
            break
    reporter.shutdown()
    if isinstance(runner, MainThreadRunner):
        runner.stop_serving()


def _report_failure(channel: _Channel, attempts: list[FailedAttempt]) -> None:
    observing.report(attempts)
    observing.flush()
    channel.send(wire.frame(wire.Observed()))


def _start_essential_thread(name: str, target: Callable[..., None], *arguments: object) -> None:
    """Start a thread whose failure ends the child, which would otherwise keep its tasks for ever."""

    def run() -> None:
        try:
            target(*arguments)
        except BaseException:
            log.exception("child %d failed", os.getpid())
            os._exit(1)

    threading.Thread(target=run, name=name, daemon=True).start()


def _leave_signals_to_the_supervisor() -> None:
    # The signals get a handler that does nothing, because programs that a task starts inherit SIG_IGN.
    def ignore(*_: object) -> None:
        pass

    def restore() -> None:
        for number in SUPERVISORS_SIGNALS:
            if signal.getsignal(number) is ignore:
                signal.signal(number, signal.SIG_DFL)

    under_nohup = signal.getsignal(signal.SIGHUP) is signal.SIG_IGN
    for number in SUPERVISORS_SIGNALS:
        if not (number == signal.SIGHUP and under_nohup):
            signal.signal(number, ignore)
    signal.pthread_sigmask(signal.SIG_UNBLOCK, SUPERVISORS_SIGNALS)
    os.register_at_fork(after_in_child=restore)


def _die() -> NoReturn:
    """The supervisor is gone, so nobody renews the leases."""
    os.killpg(0, signal.SIGKILL)
    raise SystemExit(1)


class _Channel:
    """The child's end of its connection to the supervisor."""

    def __init__(self, descriptor: int) -> None:
        # The supervisor kills a child that hangs up. So the first descriptor stays open to the very end,
        # after the interpreter has closed this socket.
        os.set_inheritable(descriptor, False)
        self._socket = socket.socket(fileno=os.dup(descriptor))
        self._socket.setblocking(True)
        self._sending = threading.Lock()
        self._outbox: Outbox[Outcome] = Outbox()
        self.report = self._outbox.put
        self.messages = self._receive()

    def _receive(self) -> Iterator[wire.Message]:
        buffer = bytearray()
        with contextlib.suppress(OSError):
            while chunk := self._socket.recv(1 << 16):
                buffer += chunk
                yield from wire.unframe(buffer)
        _die()

    def send(self, data: bytes) -> None:
        try:
            with self._sending:
                self._socket.sendall(data)
        except OSError:
            _die()

    def send_reports(self, report_memory: bool) -> None:
        while True:
            outcomes = self._outbox.take(None)
            while count := fitting(
                (len(outcome.data or outcome.payload or b"") for outcome in outcomes), _REPORT_BYTES
            ):
                self.send(wire.frame(wire.Report(outcomes[:count], _memory() if report_memory else 0)))
                del outcomes[:count]

    def report_overdue(self, token: str, stack: tuple[StackFrame, ...]) -> None:
        self.send(wire.frame(wire.Overdue(token, stack)))

    def report_stopped(self, outcome: Outcome) -> None:
        if _may_have_subprocess():
            self.send(wire.frame(wire.Withheld(outcome)))
        else:
            self.report(outcome)


def _may_have_subprocess() -> bool:
    # Only `waitid` can look without reaping, and macOS lacks it before Python 3.13.
    if hasattr(os, "waitid"):
        try:
            os.waitid(os.P_ALL, 0, os.WEXITED | os.WNOHANG | os.WNOWAIT)
        except ChildProcessError:
            return False
    return True


def _memory() -> int:
    try:
        with open("/proc/self/statm") as figures:
            return int(figures.read().split()[1]) * resource.getpagesize()
    except OSError:
        return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * (1 if sys.platform == "darwin" else 1024)
