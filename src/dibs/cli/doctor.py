"""`dibs doctor`."""

from __future__ import annotations

import sys

import click

from dibs import Client, ConfigError, DibsError, Finding
from dibs.app.introspection import load_app, load_object
from dibs.cli import terminal
from dibs.cli.connecting import missing_file
from dibs.cli.shared import store_options
from dibs.cli.tables import table


@click.command(short_help="Check what could lose or repeat a task.")
@click.option(
    "--app",
    "target",
    metavar="MODULE:APP",
    help="Check this app's store. For a Celery app, also list what dibs does not honour.",
)
@store_options
def doctor(target: str | None, url: str | None, namespace: str | None, as_json: bool) -> None:
    """Check the store and its workers for what could lose, repeat or strand a task.

    The exit status is 1 if any finding is a danger.
    """
    findings, client = _examine(target, url, namespace) if target else ([], Client(url, namespace=namespace))
    if client:
        with client:
            findings += _store_findings(client, beside_others=bool(findings))
    if as_json:
        terminal.emit(findings)
    else:
        if client:
            terminal.say(f"{client.url}, namespace {client.namespace}", "")
        table(("LEVEL", "TOPIC", "FINDING"), [(item.level, item.topic, item.message) for item in findings])
    if any(item.level == "danger" for item in findings):
        click.get_current_context().exit(1)


def _examine(target: str, url: str | None, namespace: str | None) -> tuple[list[Finding], Client | None]:
    """Return the findings on the app, and a client for its store if it has one."""
    found = load_object(target)
    celery = sys.modules.get("celery")
    if not (celery and isinstance(found, celery.Celery)):
        app = load_app(target)
        app.configure(url, namespace=namespace)
        return [], app.client
    from dibs.contrib.celery import Celery
    from dibs.contrib.celery.doctor import examine

    findings = examine(found)
    if not isinstance(found, Celery):
        return findings, Client(url, namespace=namespace) if url else None
    try:
        found.dibs.configure(url, namespace=namespace)
    except ConfigError as error:
        return [*findings, Finding("danger", "store", str(error))], None
    return findings, found.dibs.client


def _store_findings(client: Client, beside_others: bool) -> list[Finding]:
    try:
        absence = missing_file(client)
        return [Finding("warning", "file", absence)] if absence else client.doctor()
    except DibsError as error:
        if not beside_others:
            raise
        # A store that cannot be used must not hide what was found in the app.
        return [Finding("danger", "store", str(error))]
