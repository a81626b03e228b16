"""`dibs import-beat`."""

from __future__ import annotations

import click

from dibs import ConfigError
from dibs.app.introspection import load_app, load_object
from dibs.cli import terminal
from dibs.cli.connecting import for_writing
from dibs.cli.shared import store_options
from dibs.cli.tables import table


@click.command(short_help="Store django-celery-beat's periodic tasks as schedules.")
@click.argument("target", metavar="MODULE:APP")
@click.option("--dry-run", is_flag=True, help="Only say what would be imported.")
@store_options
def import_beat(target: str, dry_run: bool, url: str | None, namespace: str | None, as_json: bool) -> None:
    """Store a schedule for each periodic task of django-celery-beat, and say what became of each.

    MODULE:APP is the project's Celery app. Run this again whenever the rows change. The exit status is 1
    if a row was refused.
    """
    from dibs.contrib.celery import Celery
    from dibs.contrib.celery.beat.database import import_rows

    app = load_app(target)
    if not isinstance(celery_app := load_object(target), Celery):
        raise ConfigError(f"app: {target!r} is not a Celery app; give the one of the Django project")
    app.configure(url, namespace=namespace)
    for_writing(app.client)
    rows = list(import_rows(celery_app, dry_run=dry_run))
    if as_json:
        terminal.emit(rows)
    else:
        table(("NAME", "RESULT", "DETAIL"), [(row.name, row.result, row.detail) for row in rows])
        count = sum(row.result == "imported" for row in rows)
        terminal.say("", f"{count:,} {'would be' if dry_run else 'are'} stored in {app.client.url}.")
    if any(row.result == "refused" for row in rows):
        click.get_current_context().exit(1)
