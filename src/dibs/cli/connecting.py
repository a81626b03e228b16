"""Making the client that a command uses, which is closed when the command ends."""

from __future__ import annotations

import os

import click

from dibs import Client
from dibs.cli import terminal
from dibs.client import admin


def connect(url: str | None, namespace: str | None) -> Client:
    """Return a client for a command that adds nothing. A missing SQLite file is read as empty."""
    client = Client(url, namespace=namespace)
    if absence := missing_file(client):
        terminal.warn(absence)
        client = Client("memory://")
    return _closed_on_exit(client)


def for_writing(client: Client) -> Client:
    """Return the client for a command that adds to the store, with a warning if nothing would be kept."""
    if client.url == "memory://":
        terminal.warn("memory:// ends with this command, so nothing is kept; use sqlite:///FILE")
    return _closed_on_exit(client)


def missing_file(client: Client) -> str | None:
    """Return a warning if connecting would create a new SQLite file."""
    path = admin.sqlite_path(client)
    # Without its folder no file can be made, and the store says so itself.
    if path and not os.path.exists(path) and os.path.isdir(os.path.dirname(path)):
        return f"there is no store at {path} yet; if you expected one, check --url and $DIBS_URL"
    return None


def _closed_on_exit(client: Client) -> Client:
    return click.get_current_context().with_resource(client)
