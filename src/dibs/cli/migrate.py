"""`dibs migrate`."""

from __future__ import annotations

import itertools

import click

from dibs import Client
from dibs.cli import progress, terminal
from dibs.cli.connecting import for_writing, missing_file
from dibs.cli.shared import store_options
from dibs.client import admin


@click.command(short_help="Bring a store up to this version of dibs.")
@store_options
def migrate(url: str | None, namespace: str | None, as_json: bool) -> None:
    """Bring the store up to this version of dibs, or create it.

    It waits for workers that are too old for the new format, and names them. It is safe to interrupt,
    to run again, and to run from several machines at once.
    """
    client = for_writing(Client(url, namespace=namespace))
    if absence := missing_file(client):
        terminal.warn(absence)
    stages = itertools.groupby(admin.migrate(client), lambda s: (s.activity, s.waiting_for, s.finished))
    for (activity, waiting_for, finished), steps in stages:
        first = next(steps)
        if finished:
            terminal.answer(
                as_json, {"revision": first.revision}, f"The store is at revision {first.revision}."
            )
        elif waiting_for:
            terminal.warn(str(first))
        else:
            with progress.bar(activity.capitalize(), first.total or 1) as advance:
                done = 0
                for step in itertools.chain([first], steps):
                    advance(step.done - done)
                    done = step.done
                advance(max((first.total or 1) - done, 0))
