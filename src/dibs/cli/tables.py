"""Tables: fitted to a terminal, or whole and plain in a pipe."""

from __future__ import annotations

import shutil
import sys
from collections.abc import Iterable, Sequence

from dibs.cli.terminal import fields, plain, say

_GAP = 2
# The last column wraps, down to this width.
_MIN_LAST_WIDTH = 24
_COLOURS = {
    **dict.fromkeys(("completed", "ok"), "green"),
    **dict.fromkeys(("retry_scheduled", "warning", "lost"), "yellow"),
    **dict.fromkeys(("dead_letter", "upstream_failed", "failed", "crashed", "danger", "error"), "red"),
    "running": "cyan",
}
_COLOURED = ("STATUS", "LEVEL", "OUTCOME")


def table(headers: Sequence[str], rows: Iterable[Sequence[object]], optional: Sequence[str] = ()) -> None:
    """Print a table. A narrow terminal drops `optional` columns in order, and then shows rows as blocks."""
    cells = [[_cell(value) for value in row] for row in rows]
    columns = {header: [row[at] for row in cells] for at, header in enumerate(headers)}
    if not sys.stdout.isatty():
        _print_plain(columns)
        return
    from rich.cells import cell_len

    widths = {header: max(map(cell_len, [header, *column])) for header, column in columns.items()}
    room = shutil.get_terminal_size().columns
    for dropped in range(len(optional) + 1):
        *fixed, last = [header for header in headers if header not in optional[:dropped]]
        left = room - sum(widths[header] + _GAP for header in fixed)
        if left >= min(widths[last], _MIN_LAST_WIDTH):
            widths[last] = min(widths[last], left)
            _print_fitted({header: columns[header] for header in (*fixed, last)}, widths, room)
            return
    for row in cells:
        fields(zip(map(str.lower, headers), row, strict=True))
        say("")


def _cell(value: object) -> str:
    return f"{value:,}" if isinstance(value, int) else plain("" if value is None else str(value))


def _print_plain(columns: dict[str, list[str]]) -> None:
    lines = [list(columns), *zip(*columns.values(), strict=True)]
    widths = [max(map(len, [header, *column])) + _GAP for header, column in columns.items()]
    say(*("".join(map(str.ljust, line, widths)).rstrip() for line in lines))


def _print_fitted(columns: dict[str, list[str]], widths: dict[str, int], room: int) -> None:
    from rich.console import Console
    from rich.table import Table
    from rich.text import Text

    drawn = Table(box=None, padding=(0, _GAP, 0, 0), pad_edge=False, header_style="bold")
    for header, column in columns.items():
        numbers = all(cell.replace(",", "").isdigit() for cell in column)
        drawn.add_column(
            header, width=widths[header], overflow="fold", justify="right" if numbers else "left"
        )
    for row in zip(*columns.values(), strict=True):
        # As `Text`, a cell is never read as markup or emoji codes.
        drawn.add_row(
            *(
                Text(cell, style=_COLOURS.get(cell, "") if header in _COLOURED else "")
                for header, cell in zip(columns, row, strict=True)
            )
        )
    Console(width=room).print(drawn)
