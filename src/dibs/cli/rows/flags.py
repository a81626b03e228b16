"""The options of `dibs enqueue` that are about a file."""

from __future__ import annotations

import io
from typing import Any

import click

from dibs.cli.rows.common import TYPES, FileOptions
from dibs.cli.shared import F, with_options
from dibs.errors import shown


def _pairs(_: click.Context, option: click.Parameter, values: tuple[str, ...]) -> tuple[tuple[str, str], ...]:
    pairs = tuple((column, value) for column, _, value in (text.rpartition("=") for text in values))
    if not all(column and value for column, value in pairs):
        raise click.BadParameter(f"write {option.metavar}")
    if option.name == "types" and (unknown := [kind for _, kind in pairs if kind not in TYPES]):
        raise click.BadParameter(f"{shown(unknown[0])} is not one of {', '.join(TYPES)}")
    return pairs


def _separator(_: click.Context, __: click.Parameter, value: str | None) -> str | None:
    value = "\t" if value in ("tab", r"\t") else value
    if value is not None and (len(value) != 1 or value in '"\r\n '):
        raise click.BadParameter("give one character, such as ';', or tab")
    return value


def _encoding(_: click.Context, __: click.Parameter, value: str | None) -> str | None:
    try:
        io.TextIOWrapper(io.BytesIO(), value or "utf-8")
    except LookupError:
        raise click.BadParameter(f"{shown(value)} is not an encoding, such as utf-8 or cp1251") from None
    return value


def add_file_options(command: F) -> F:
    """Add the parameters `path` and `dry_run`, and one for each field of `FileOptions`."""
    option = click.option
    return with_options(
        command,
        option(
            "--from", "path", metavar="FILE", help="A task for each row of CSV or JSON; - is standard input."
        ),
        option("--dry-run", is_flag=True, help="Check the file and print its payloads; store nothing."),
        option(
            "--key-field", "key_fields", metavar="COLUMN", multiple=True, help="Each row's key. Repeatable."
        ),
        option(
            "--column",
            "columns",
            metavar="COLUMN=ARGUMENT",
            multiple=True,
            callback=_pairs,
            help="Rename one.",
        ),
        option("--skip", "skips", metavar="COLUMN", multiple=True, help="Leave this column out."),
        option(
            "--type", "types", metavar="COLUMN=TYPE", multiple=True, callback=_pairs, help=", ".join(TYPES)
        ),
        option("--format", type=click.Choice(["csv", "json"]), help="[default: by the content]"),
        option("--encoding", metavar="NAME", callback=_encoding, help="[default: by the content]"),
        option("--separator", metavar="CHAR", callback=_separator, help="[default: by the content]"),
        option("--header-line", type=click.IntRange(1, 100_000), metavar="N", help="Where the names are."),
        option(
            "--decimal", type=click.Choice(["point", "comma"]), help="The decimal mark of 1.234 or 1,234."
        ),
        option("--dates", type=click.Choice(["dmy", "mdy"]), help="The order of 01/02/2030."),
        option(
            "--verbatim", is_flag=True, help="Keep the spaces, accents and column names of CSV as they are."
        ),
    )


def pop_file_options(given: dict[str, Any]) -> FileOptions:
    """Take the options about the file out of a command's arguments."""
    return FileOptions(**{field: given.pop(field) for field in FileOptions.__struct_fields__})
