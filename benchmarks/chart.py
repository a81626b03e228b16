"""The rows that have peers, as bars with their range."""

from html import escape

from benchmarks.contenders import STORES
from benchmarks.races import RACES
from benchmarks.report import Series, groups, middle, number
from benchmarks.results import Results
from benchmarks.targets import ROWS

_PANEL, _LABEL, _BAR, _LINE = 440, 140, 210, 20
# With a background of its own, since a page's theme need not be the system's.
_STYLE = """
svg { font: 12px system-ui, sans-serif }
.page { fill: #fff } text { fill: #1f2328 } line { stroke: #1f2328 }
.peer { fill: #afb8c1 } .dibs { fill: #2f81f7 } .title { font-weight: 600 }
@media (prefers-color-scheme: dark) {
  .page { fill: #0d1117 } text { fill: #e6edf3 } line { stroke: #e6edf3 } .peer { fill: #57606a }
}"""


def svg(results: Results) -> str:
    shapes, heights = [], [10, 10]
    for row, store, members in groups(results):
        if row in RACES and row != "logging":
            column = heights.index(min(heights))
            place = f"translate({12 + column * _PANEL} {heights[column]})"
            shapes += [f'<g transform="{place}">', *_panel(row, store, members), "</g>"]
            heights[column] += (len(members) + 2) * _LINE
    about = "dibs beside its peers: medians, with the lowest and highest sample"
    return document(about, 2 * _PANEL + 12, max(heights), shapes)


def document(title: str, width: int, height: int, shapes: list[str], style: str = "") -> str:
    size = f'width="{width}" height="{height}"'
    return "\n".join(
        [
            f'<svg xmlns="http://www.w3.org/2000/svg" {size} viewBox="0 0 {width} {height}">',
            f"<title>{title}</title>",
            f'<style>{_STYLE}{style}</style><rect class="page" {size}/>',
            *shapes,
            "</svg>\n",
        ]
    )


def _panel(row: str, store: str, members: list[Series]) -> list[str]:
    title, unit = ROWS[row]
    sign = 1 if unit == "ms" else -1
    mixed = ", across runs" if len({series["run"] for series in members}) > 1 else ""
    heading = f"{STORES[store]}: {title} ({unit}{', less is better' if sign > 0 else ''}{mixed})"
    shapes = [f'<text class="title" y="14">{escape(heading)}</text>']
    step = _BAR / max((sample for series in members for sample in series["samples"]), default=1)
    ranked = sorted(members, key=lambda series: sign * middle(series) if series["samples"] else float("inf"))
    for at, series in enumerate(ranked, 1):
        y, samples, end = at * _LINE + 4, series["samples"], _LABEL
        shapes.append(f'<text x="{_LABEL - 8}" y="{y + 11}" text-anchor="end">{escape(series["who"])}</text>')
        words = ["failed"] if series["failures"] else []
        if samples:
            kind = "dibs" if series["who"] == "dibs" else "peer"
            start, end = _LABEL + min(samples) * step, _LABEL + max(samples) * step
            width = middle(series) * step
            shapes += [
                f'<rect class="{kind}" x="{_LABEL}" y="{y}" width="{width:.1f}" height="14"/>',
                f'<line x1="{start:.1f}" x2="{end:.1f}" y1="{y + 7}" y2="{y + 7}"/>',
            ]
            words.insert(0, number(middle(series)))
        shapes.append(f'<text x="{end + 6:.1f}" y="{y + 11}">{", ".join(words)}</text>')
    return shapes
