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
import traceback
from collections.abc import Iterator
from typing import NoReturn

from dibs.loading import load_app
from dibs.records import Outcome
from dibs.worker import logs, wire
from dibs.worker.outbox import Outbox
from dibs.worker.runner import Runner

SUPERVISORS_SIGNALS = (signal.SIGINT, signal.SIGTERM)


def main(descriptor: int) -> NoReturn:
    _leave_signals_to_the_supervisor()
    channel = socket.socket(fileno=descriptor)
    channel.set_inheritable(False)
    try:
        _Child(channel).serve()
    except BaseException:
        traceback.print_exc()
        _exit(1)
    _exit(0)


def _leave_signals_to_the_supervisor() -> None:
    def restore() -> None:
        for number in SUPERVISORS_SIGNALS:
            signal.signal(number, signal.SIG_DFL)

    # Handlers that do nothing, because programs that a task starts would inherit SIG_IGN.
    for number in SUPERVISORS_SIGNALS:
        signal.signal(number, lambda *_: None)
    signal.pthread_sigmask(signal.SIG_UNBLOCK, SUPERVISORS_SIGNALS)
    os.register_at_fork(after_in_child=restore)


def _exit(code: int) -> NoReturn:
    """Threads that a task has left behind must not keep the process alive."""
    logging.shutdown()
    for stream in (sys.stdout, sys.stderr):
        with contextlib.suppress(OSError, ValueError):
            stream.flush()
    os._exit(code)


def _die() -> NoReturn:
    """The supervisor is gone, so nobody renews the leases."""
    os.killpg(0, signal.SIGKILL)
    raise SystemExit(1)


class _Child:
    def __init__(self, channel: socket.socket) -> None:
        self._channel = channel
        self._sending = threading.Lock()
        self._outbox: Outbox[Outcome] = Outbox()

    def serve(self) -> None:
        messages = self._messages()
        boot = next(messages)
        assert isinstance(boot, wire.Boot)
        app = load_app(boot.target)
        app.configure(boot.url, namespace=boot.namespace)
        logs.configure(boot.log_level, boot.log_json)
        if reconfigure := getattr(sys.stdout, "reconfigure", None):
            reconfigure(line_buffering=True)  # or a kill would lose what a task has printed
        runner = Runner(app, boot.slots, boot.lease, self._outbox.put, report_stopped=self._report_stopped)
        runner.open()
        gc.freeze()  # or each full collection would walk all that the app has imported
        threading.Thread(target=self._report, args=(boot.weigh,), name="dibs-report", daemon=True).start()
        self._send(wire.frame(wire.Ready()))
        started = wire.frame(wire.Started())
        for message in messages:
            if isinstance(message, wire.Start):
                self._send(started)
                runner.start(message.jobs)
            elif isinstance(message, wire.Drain):
                runner.drain()
            elif isinstance(message, wire.Halt):
                runner.stop(message.tokens, message.why)
            else:
                runner.close()
                app.close()
                return

    def _messages(self) -> Iterator[wire.Message]:
        buffer = bytearray()
        with contextlib.suppress(OSError):
            while chunk := self._channel.recv(1 << 16):
                buffer += chunk
                yield from wire.unframe(buffer)
        _die()

    def _send(self, data: bytes) -> None:
        try:
            with self._sending:
                self._channel.sendall(data)
        except OSError:
            _die()

    def _report(self, weigh: bool) -> None:
        try:
            while True:
                if outcomes := self._outbox.take(None):
                    self._send(wire.frame(wire.Report(outcomes, _memory() if weigh else 0)))
        except BaseException:  # a child that lived on would keep its tasks for ever
            traceback.print_exc()
            _exit(1)

    def _report_stopped(self, outcome: Outcome) -> None:
        if _has_no_subprocess():
            self._outbox.put(outcome)
        else:
            self._send(wire.frame(wire.Withheld(outcome)))


def _has_no_subprocess() -> bool:
    try:
        os.waitid(os.P_ALL, 0, os.WEXITED | os.WNOHANG | os.WNOWAIT)
    except (ChildProcessError, AttributeError):
        return True
    return False


def _memory() -> int:
    try:
        with open("/proc/self/statm") as figures:
            return int(figures.read().split()[1]) * resource.getpagesize()
    except OSError:
        return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * (1 if sys.platform == "darwin" else 1024)
