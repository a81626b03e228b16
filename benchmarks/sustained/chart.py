"""The p99 and the storage of each run of the mix, over time."""

import math
from html import escape

from benchmarks.chart import document
from benchmarks.sustained.report import Run, title

_PANEL, _LEFT, _WIDTH, _HEIGHT, _ROW = 224, 48, 160, 96, 144
_STYLE = """
polyline { fill: none; stroke: #2f81f7; stroke-width: 1.5; stroke-linejoin: round }
.grid { stroke-opacity: 0.15 } .held { fill: #d29922; fill-opacity: 0.2 } .small { font-size: 11px }"""


def svg(runs: list[Run]) -> str:
    shapes = []
    for column, run in enumerate(runs):
        x, ends = column * _PANEL + _LEFT, [window["to"] for window in run["windows"]]
        heading = title(run) + (", long transaction" if run["plan"]["held"] else "")
        shapes.append(f'<text class="title" x="{x - _LEFT + 12}" y="20">{escape(heading)}</text>')
        for row, (label, name, unit) in enumerate([("p99, ms", "p99", 1), ("storage, MB", "storage", 1e6)]):
            values = [window[name] for window in run["windows"]]
            points = [(at, value / unit) for at, value in zip(ends, values, strict=True) if value is not None]
            panel = _panel(label, points, ends[-1], run["periods"].get("during"))
            shapes += [f'<g transform="translate({x} {50 + row * _ROW})">', *panel, "</g>"]
    about = "The p99 from enqueue to start, and the storage, over a sustained run"
    return document(about, len(runs) * _PANEL + 8, 2 * _ROW + 30, shapes, _STYLE)


def _panel(label: str, points: list[tuple[float, float]], seconds: float, held: dict | None) -> list[str]:
    highest = max((value for _, value in points), default=1)
    power = 10 ** math.floor(math.log10(highest))
    top = next(step * power for step in (1, 2, 3, 4, 6, 8, 10) if step * power >= highest)
    across = _WIDTH / seconds
    shapes = [f'<text class="small" y="-8">{label}</text>']
    if held:
        x, width = held["from"] * across, (held["to"] - held["from"]) * across
        shapes.append(f'<rect class="held" x="{x:.1f}" width="{width:.1f}" height="{_HEIGHT}"/>')
    for share in (0, 0.5, 1):
        y = _HEIGHT * (1 - share)
        shapes += [
            f'<line class="grid" x2="{_WIDTH}" y1="{y}" y2="{y}"/>',
            f'<text class="small" x="-5" y="{y + 4}" text-anchor="end">{top * share:,g}</text>',
            f'<text class="small" x="{_WIDTH * share}" y="{_HEIGHT + 15}" text-anchor="middle">'
            f"{seconds * share:.0f}{' s' if share == 1 else ''}</text>",
        ]
    line = " ".join(f"{at * across:.1f},{_HEIGHT * (1 - value / top):.1f}" for at, value in points)
    return [*shapes, f'<polyline points="{line}"/>']
