"""`dibs mcp`."""

from __future__ import annotations

import contextlib
import signal
import sys

import click

from dibs import App, ConfigError
from dibs.app.introspection import load_app
from dibs.cli.connecting import for_writing
from dibs.cli.shared import store_options


@click.command(short_help="Serve the queue to agents, over MCP.")
@click.option("--app", "target", metavar="MODULE:APP", help="Show its handlers, and enqueue only those.")
@click.option("--read-only", is_flag=True, help="Offer only the tools that change nothing.")
@store_options
def mcp(target: str | None, read_only: bool, url: str | None, namespace: str | None, as_json: bool) -> None:
    """Serve the Model Context Protocol on standard input and output."""
    from dibs.contrib.mcp import serve

    # Standard output is the protocol's, whatever the app prints as it is imported.
    with contextlib.redirect_stdout(sys.stderr):
        app = App() if target is None else load_app(target)
    if target is not None and not app.handlers:
        raise ConfigError(f"app: {target!r} has no handlers; import the modules that define them")
    app.configure(url, namespace=namespace)
    for_writing(app.client)
    # The thread that reads standard input cannot be interrupted, so Ctrl-C would wait for another line.
    signal.signal(signal.SIGINT, signal.SIG_DFL)
    serve(app, read_only=read_only)
