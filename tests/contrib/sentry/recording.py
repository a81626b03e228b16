"""The real Sentry SDK, with a transport that appends to a file and sends nothing."""

import json
import logging
import threading
from pathlib import Path

import sentry_sdk
from sentry_sdk.integrations.logging import LoggingIntegration
from sentry_sdk.transport import Transport

from dibs.contrib.sentry import DibsIntegration

IS_VERSION_2 = sentry_sdk.VERSION.startswith("2.")


class FileTransport(Transport):
    """With `until_flush`, it holds everything back until it is flushed, as a slow network would."""

    def __init__(self, path, until_flush):
        super().__init__()
        self.path, self.until_flush, self.held, self.lock = Path(path), until_flush, [], threading.Lock()

    def capture_envelope(self, envelope):
        with self.lock:
            self.held += [f"{json.dumps([item.type, json.loads(item.get_bytes())])}\n" for item in envelope]
        if not self.until_flush:
            self.flush()

    def flush(self, timeout=None, callback=None):
        with self.lock, self.path.open("a") as file:
            file.write("".join(self.held))
            self.held.clear()


def init(path, until_flush=False, integration=None, others=(), **options):
    # Version 2 makes an event of each logged error by default, and version 3 does when asked to.
    logs = LoggingIntegration(event_level=logging.ERROR)
    sentry_sdk.init(
        dsn="http://key@127.0.0.1:1/1",
        transport=FileTransport(path, until_flush),
        integrations=[integration or DibsIntegration(), logs, *others],
        auto_enabling_integrations=False,
        **options,
    )


def items(path, kind):
    lines = Path(path).read_text().splitlines() if Path(path).exists() else []
    return [body for its_kind, body in map(json.loads, lines) if its_kind == kind]


def spans(path):
    """Returns each span by its operation, in one form for both versions."""
    found = [
        (span["attributes"].get("sentry.op", {}).get("value"), span)
        for batch in items(path, "span")
        for span in batch["items"]
    ]
    for transaction in items(path, "transaction"):
        found += [(span["op"], span) for span in (transaction["contexts"]["trace"], *transaction["spans"])]
    return dict(found)


def error(event):
    return event["exception"]["values"][-1]


def functions(event):
    return [frame["function"] for frame in error(event).get("stacktrace", {}).get("frames", [])]
