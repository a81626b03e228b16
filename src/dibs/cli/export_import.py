"""`dibs export` and `dibs import`."""

from __future__ import annotations

import contextlib
import gzip
import io
import os
import re
import shutil
import sys
import tempfile
import zlib
from collections.abc import Iterator
from typing import IO, Any

import click

from dibs import Client, InvalidState, InvalidTask
from dibs.cli import progress, terminal
from dibs.cli.connecting import connect, for_writing, missing_file
from dibs.cli.decoding import UNDECODED, encoding_of, opened
from dibs.cli.shared import store_options
from dibs.client import admin

_CHUNK = 1 << 20  # characters read at a time
_LARGEST_VALUE = 64 << 20  # the most that max_payload and max_result can allow
_UNESCAPED_QUOTE = re.compile(r'"(?<!\\")')


@click.command(short_help="Write a whole namespace as JSON Lines.")
@click.argument("path", metavar="[FILE]", type=click.Path(dir_okay=False, allow_dash=True), default="-")
@store_options
def export(path: str, url: str | None, namespace: str | None, as_json: bool) -> None:
    """Write every task, with its edges, steps, history and result, to FILE or standard output.

    A name that ends in .gz is compressed. For an exact copy, stop the workers first.
    """
    if absence := missing_file(Client(url, namespace=namespace)):
        raise InvalidTask(absence)  # An empty export could replace a good one.
    client = connect(url, namespace)
    if client.workers():
        terminal.warn("workers are running, so this export is not of one instant")
    with _replacing(path) as out, progress.bar("Exporting", client.count()) as advance:
        tasks = admin.export_tasks(client, lambda line: out.write(line.encode()), on_progress=advance)
    if path != "-":
        terminal.answer(as_json, {"exported": tasks}, f"Exported {terminal.counted(tasks)} to {path}.")


@contextlib.contextmanager
def _replacing(path: str) -> Iterator[IO[bytes] | gzip.GzipFile]:
    """Write the file atomically, so that a failed export leaves the last one as it was."""
    if path == "-":
        yield sys.stdout.buffer
        sys.stdout.buffer.flush()
        return
    target = os.path.realpath(path)
    try:
        if os.path.exists(target) and not os.path.isfile(target):  # a pipe or a device
            with open(path, "wb") as stream:
                yield stream
            return
        with tempfile.TemporaryDirectory(".part", ".dibs-", os.path.dirname(target)) as folder:
            with open(f"{folder}/export", "wb") as file:
                os.chmod(file.name, 0o600)
                with (
                    gzip.open(file, "wb", 6) if path.endswith(".gz") else contextlib.nullcontext(file) as out
                ):
                    yield out
                file.flush()
                os.fsync(file.fileno())
            os.replace(file.name, target)
    except OSError as error:
        raise InvalidTask(f"{path} cannot be written: {error.strerror}") from None


@click.command("import", short_help="Read an export into a store.")
@click.argument("file", type=click.File("rb"), default="-")
@store_options
def import_(file: IO[bytes], url: str | None, namespace: str | None, as_json: bool) -> None:
    """Store the tasks of an export, from FILE or standard input.

    The whole file is checked first. Tasks that exist are left alone, so it is safe to run again.
    """
    client = for_writing(Client(url, namespace=namespace))
    with tempfile.TemporaryFile() as spool:
        if not file.seekable():
            shutil.copyfileobj(file, spool)
            file = spool
        with progress.bar("Importing", admin.check_export(_lines(file))) as advance:
            done = admin.import_tasks(client, _lines(file), on_progress=advance)
    added, kept = done.imported, done.existing
    sentence = f"Imported {terminal.counted(added)}" + (f"; {kept:,} were there already." if kept else ".")
    terminal.answer(as_json, done, sentence)
    if done.refused:
        raise InvalidState(
            f"{terminal.counted(len(done.refused))} not imported, such as {done.refused[0]}: other "
            "unfinished tasks hold their unique strings. Import again once those have ended"
        )


def _lines(file: IO[bytes]) -> Iterator[str]:
    """Yield the lines, even if a shell has made the file UTF-16 or given it a byte-order mark."""
    file.seek(0)
    compressed = file.read(2) == b"\x1f\x8b"
    file.seek(0)
    source: Any = gzip.GzipFile(fileobj=file, mode="rb") if compressed else file
    number = 1
    try:
        # An export is ASCII, so its start shows the encoding, and any odd byte further on is damage.
        encoding = encoding_of(io.BytesIO(source.read(32)))
        if encoding is None:
            raise ValueError("`dibs export` did not write this file")
        with opened(source, encoding) as text:
            while line := text.readline(_CHUNK):
                if len(line) == _CHUNK and not line.endswith("\n"):
                    line = _long_line(line, text)
                if not line.isascii() and ("\ufffd" in line or UNDECODED.search(line)):
                    raise ValueError("it holds bytes that are not text")
                yield line.removeprefix("\ufeff") if number == 1 else line
                number += 1
    except (OSError, EOFError, UnicodeError, zlib.error) as error:
        raise InvalidTask(f"line {number}: the file cannot be read on from here: {error}") from None
    except ValueError as error:
        raise InvalidTask(f"line {number}: {error}") from None


def _long_line(piece: str, text: IO[str]) -> str:
    """Read the rest of the line that begins with `piece`.

    A task with many steps makes a line of any length, so there is no limit. But the line waits on disk until
    it has the outline of a task, so that a damaged one is refused in little memory.
    """
    if not re.match(r'\s*\{\s*"task"\s*:', piece):
        raise ValueError("it is very long, and is not a task that `dibs export` wrote")
    with tempfile.TemporaryFile("w+", encoding="utf-8", errors="surrogateescape") as spool:
        value_size, ending = 0, ""
        while piece:
            spool.write(piece)
            # This underestimates the current string's size: an escape of six characters counts as one byte.
            value_size += len(piece) - 5 * piece.count("\\")
            if _UNESCAPED_QUOTE.search(piece):
                value_size = 0
            if value_size > _LARGEST_VALUE:
                raise ValueError(f"it has a value of over {_LARGEST_VALUE >> 20} MB, which no task can hold")
            ending = (ending + "".join(piece[-64:].split()))[-2:]
            piece = "" if piece.endswith("\n") else text.readline(_CHUNK)
        if ending != "}}":
            raise ValueError("the task is cut short; export again")
        spool.seek(0)
        return spool.read()
