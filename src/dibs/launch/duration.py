"""The type of the command-line options that take a length of time."""

from __future__ import annotations

import math
import re
from typing import TYPE_CHECKING, Any

import click

from dibs.errors import shown

# Older versions of click do not let this class be subscripted.
if TYPE_CHECKING:
    ParamType = click.ParamType[Any]
else:
    ParamType = click.ParamType

_UNITS = {"ms": 0.001, "s": 1, "m": 60, "h": 3_600, "d": 86_400, "w": 604_800}
_PART = r"(\d+(?:\.\d+)?|\.\d+) ?(ms|[smhdw])"


class _Duration(ParamType):
    name = "duration"

    def convert(self, value: Any, param: click.Parameter | None, ctx: click.Context | None) -> float:
        text = str(value).strip()
        if re.fullmatch(f"(?:{_PART} ?)+", text):
            seconds = sum(float(amount) * _UNITS[unit] for amount, unit in re.findall(_PART, text))
        else:
            try:
                seconds = float(text)
            except ValueError:
                seconds = math.nan
        if not 0 <= seconds < math.inf:
            self.fail(f"{shown(value)} is not a duration; write seconds, or 500ms, 5m, 2h, 1d", param, ctx)
        return seconds


DURATION = _Duration()
