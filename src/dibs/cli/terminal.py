"""All that commands print goes through here, so that users' text stays text."""

from __future__ import annotations

import json
import sys
import unicodedata
from collections.abc import Iterable
from datetime import datetime
from typing import Any, TextIO

import click
import msgspec

from dibs.client.admin import redact_url

_ARGUMENTS = "dibs.arguments"
# Python calls these unprintable, but they are part of ordinary spelling in Persian, Indic scripts and emoji.
_JOINERS = "\u200c\u200d"


def plain(text: str, stream: TextIO | None = None) -> str:
    """Return the text as one line, escaping control characters and all that the stream cannot encode."""
    if not text.isprintable():
        text = "".join(char if _harmless(char) else ascii(char)[1:-1] for char in text)
    encoding = getattr(stream or sys.stdout, "encoding", None) or "ascii"
    return text.encode(encoding, "backslashreplace").decode(encoding)


def _harmless(char: str) -> bool:
    return char.isprintable() or char in _JOINERS or unicodedata.category(char) == "Zs"


def say(*lines: str) -> None:
    print("".join(f"{plain(line)}\n" for line in lines), end="", flush=True)


def write(text: str) -> None:
    """Print running text, keeping its line breaks and adding none."""
    print("\n".join(map(plain, text.split("\n"))), end="", flush=True)


def say_on_stderr(*lines: str) -> None:
    print("".join(f"{plain(line, sys.stderr)}\n" for line in lines), end="", file=sys.stderr, flush=True)


def heading(title: str) -> None:
    click.secho(f"\n{plain(title)}", bold=True)


def fields(pairs: Iterable[tuple[str, object]]) -> None:
    """Print labels beside their values, leaving out those that have none."""
    given = [(label, value) for label, value in pairs if value not in (None, "")]
    width = max(len(label) for label, _ in given)
    say(*(f"{label:{width}}  {value}" for label, value in given))


def emit(value: Any) -> None:
    """Print one line of JSON, in ASCII, so that it is the same in every locale."""
    say(json.dumps(msgspec.to_builtins(value)))


def answer(as_json: bool, value: Any, sentence: str) -> None:
    if as_json:
        emit(value)
    else:
        say(sentence)


def literal(value: Any) -> str:
    """Return a value as readable JSON, which is escaped to ASCII only if the terminal needs that."""
    text = json.dumps(value, ensure_ascii=False)
    return text if plain(text) == text else json.dumps(value)


def clipped(text: str, longest: int) -> str:
    return text if len(text) <= longest else f"{text[: longest - 3]}..."


def counted(count: int, noun: str = "task") -> str:
    return f"{count:,} {noun}{'s' * (count != 1)}"


def when(instant: datetime | None) -> str:
    return f"{instant.astimezone():%Y-%m-%d %H:%M:%S %Z}" if instant else ""


def span(seconds: float | None) -> str:
    """Return a length of time, rounded, as a duration option would take it."""
    if seconds is None:
        return ""
    for size, unit in ((86_400, "d"), (3_600, "h"), (60, "m")):
        if seconds >= 2 * size:
            return f"{seconds / size:.0f}{unit}"
    return f"{seconds:.3g}s" if seconds >= 1 else f"{max(seconds, 0) * 1_000:.0f}ms"


def remember_arguments(ctx: click.Context, arguments: list[str]) -> None:
    # The raw arguments are kept, since an error may come before the command's own options are parsed.
    ctx.meta[_ARGUMENTS] = list(arguments)


def _arguments() -> list[str]:
    ctx = click.get_current_context(silent=True)
    return ctx.meta.get(_ARGUMENTS, []) if ctx else []


def warn(message: str) -> None:
    say_on_stderr(json.dumps({"warning": message}) if "--json" in _arguments() else f"Warning: {message}")


def report(error: Exception) -> None:
    """Print an error on standard error. With --json it is an object."""
    message = error.format_message() if isinstance(error, click.ClickException) else str(error)
    for argument in _arguments():
        # An error may quote a misplaced URL, whole or cut to the length of an id, so hide its password.
        if "://" in argument and (redacted := redact_url(argument)) != argument:
            message = message.replace(argument, redacted).replace(argument[:64], redacted)
    if "--json" in _arguments():
        kind = "UsageError" if isinstance(error, click.UsageError) else type(error).__name__
        about = {"task_id": error.task_id} if hasattr(error, "task_id") and error.task_id.isalnum() else {}
        say_on_stderr(json.dumps({"error": {"type": kind, "message": message, **about}}))
        return
    if isinstance(error, click.UsageError) and error.ctx:
        say_on_stderr(
            *error.ctx.get_usage().splitlines(), f"Try '{error.ctx.command_path} --help' for help.", ""
        )
    first, *rest = message.splitlines() or [""]
    say_on_stderr(f"Error: {first}", *(f"  {line}" for line in rest))
