"""`dibs serve`."""

from __future__ import annotations

import logging
import os
import signal
import socket
from types import FrameType
from typing import TYPE_CHECKING

import click

from dibs import App, Client, ConfigError
from dibs.cli import terminal
from dibs.cli.shared import store_options
from dibs.errors import missing_extra

if TYPE_CHECKING:
    from starlette.applications import Starlette


@click.command(short_help="Serve the dashboard and the HTTP API.")
@click.option("--host", default="127.0.0.1", show_default=True, help="Any but loopback needs $DIBS_TOKEN.")
@click.option("--port", type=click.IntRange(0, 65_535), default=8765, show_default=True, help="0 picks one.")
@click.option("--app", metavar="MODULE:APP", help="Check payloads, and apply the handlers' options.")
@click.option("--read-only", is_flag=True, help="Refuse every change, claims too.")
@click.option("--allow-host", "hosts", multiple=True, metavar="NAME", help="A name for Host. Repeatable.")
@click.option("--verbose", "-v", is_flag=True, help="Log every request.")
@store_options
def serve(
    host: str,
    port: int,
    app: str | None,
    read_only: bool,
    hosts: tuple[str, ...],
    verbose: bool,
    url: str | None,
    namespace: str | None,
    as_json: bool,
) -> None:
    """Serve the dashboard, the HTTP API, /metrics and /healthz.

    With $DIBS_TOKEN set, every route but /healthz needs it as a bearer token.
    """
    try:
        import uvicorn  # noqa: F401
    except ImportError as error:
        raise missing_extra("dibs serve", "web", error) from None
    from dibs.app.introspection import load_app
    from dibs.web import create_app
    from dibs.web.access import is_loopback

    if not is_loopback(host) and not os.environ.get("DIBS_TOKEN"):
        raise ConfigError(
            f"host: {host!r} would let other machines in, so it needs a token; set DIBS_TOKEN, "
            "for instance to the output of: openssl rand -hex 32"
        )
    source: App | Client
    if app is None:
        source = client = Client(url, namespace=namespace)
    else:
        source = load_app(app)
        source.configure(url, namespace=namespace)
        client = source.client
    site = create_app(source, read_only=read_only, hosts=hosts)
    with client, _listen(host, port) as listener:
        client.stats()  # An unusable store is then reported here, and not on the first page.
        address = f"http://{f'[{host}]' if ':' in host else host}:{listener.getsockname()[1]}"
        terminal.answer(
            as_json,
            {"address": address, "store": client.url, "namespace": client.namespace},
            f"Serving {client.url} at {address}{' (read-only)' * read_only}. Ctrl-C stops it.",
        )
        _run(site, listener, verbose)


def _listen(host: str, port: int) -> socket.socket:
    family = socket.AF_INET6 if ":" in host else socket.AF_INET
    try:
        listener = socket.create_server((host, port), family=family, backlog=2_048)
    except (OSError, TypeError) as error:
        raise ConfigError(
            f"cannot listen on {host} port {port}; choose another --port or --host: {error}"
        ) from None
    # Connections inherit this option. Without it, each keep-alive response waits 40 ms for an ACK.
    listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    return listener


def _run(site: Starlette, listener: socket.socket, verbose: bool) -> None:
    import uvicorn

    class Server(uvicorn.Server):
        def handle_exit(self, sig: int, frame: FrameType | None) -> None:
            site.state.dibs.long_poll.close()
            super().handle_exit(sig, frame)

    logging.basicConfig(level=logging.INFO if verbose else logging.WARNING, format="%(asctime)s %(message)s")
    # Keep-alive outlasts the usual idle timeout of proxies and clients, so that they close first.
    config = uvicorn.Config(
        site,
        log_config=None,
        ws="none",
        server_header=False,
        timeout_keep_alive=75,
        timeout_graceful_shutdown=20,
    )
    server = Server(config)
    # Uvicorn passes the signal on once it has stopped, which would turn a clean stop into a failure.
    for number in (signal.SIGINT, signal.SIGTERM):
        signal.signal(number, server.handle_exit)
    server.run([listener])
