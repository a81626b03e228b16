"""A namespace's figures in Prometheus's text format. They come from the store, so they cover every worker."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Mapping

from dibs.client.sync import Client
from dibs.core.statistics import LaneFigures

CONTENT_TYPE = "text/plain; version=0.0.4; charset=utf-8"

Labels = Mapping[str, str]
Sample = tuple[str, Labels, float]  # The suffix of the metric's name, the labels, and the value.

_TOTALS = (
    ("started", "dibs_started_total", "Claims."),
    ("completed", "dibs_completed_total", "Completions."),
    ("retried", "dibs_retries_total", "Attempts that ended with a retry scheduled."),
    ("dead_letter", "dibs_dead_letters_total", "Moves to the dead letters."),
    ("recovered", "dibs_recoveries_total", "Tasks taken back after their lease ran out."),
    ("stale", "dibs_stale_writes_total", "Writes refused for their token."),
)
_GAUGES = (
    ("ready", "dibs_ready_tasks", "Tasks that are due and not running."),
    ("delayed", "dibs_delayed_tasks", "Tasks that are due later."),
    ("oldest_age", "dibs_oldest_ready_age_seconds", "How long the oldest ready task has been due."),
    ("paused", "dibs_paused", "1 while paused."),
)


def exposition(client: Client) -> str:
    here = {"namespace": client.namespace}
    lanes = [({**here, "queue": lane.queue, "name": lane.name}, lane) for lane in client.stats().lanes]
    counts = [("", {**of, "status": status}, n) for of, lane in lanes for status, n in lane.counts.items()]
    waits = [("", of, lane.durations.total_wait) for of, lane in lanes]
    runs = [sample for of, lane in lanes for sample in _histogram(of, lane)]
    return "".join(
        [
            family("dibs_tasks", "gauge", "Stored tasks, by status.", counts),
            *(
                family(name, "gauge", about, [("", of, getattr(lane, field) or 0) for of, lane in lanes])
                for field, name, about in _GAUGES
            ),
            *(
                family(name, "counter", about, [("", of, getattr(lane.totals, field)) for of, lane in lanes])
                for field, name, about in _TOTALS
            ),
            family("dibs_wait_seconds_total", "counter", "Time from due to claimed, summed.", waits),
            family("dibs_run_seconds", "histogram", "Time from claimed to completed.", runs),
            family("dibs_workers", "gauge", "Live workers.", [("", here, len(client.workers()))]),
        ]
    )


def _histogram(labels: Labels, lane: LaneFigures) -> Iterator[Sample]:
    for bound, count in lane.durations.run_buckets:
        yield "_bucket", {**labels, "le": repr(bound)}, count
    yield "_bucket", {**labels, "le": "+Inf"}, lane.totals.completed
    yield "_sum", labels, lane.durations.total_run
    yield "_count", labels, lane.totals.completed


def family(name: str, kind: str, about: str, samples: Iterable[Sample]) -> str:
    lines = [f"# HELP {name} {about}", f"# TYPE {name} {kind}"]
    for suffix, labels, value in samples:
        pairs = ",".join(f'{label}="{_quoted(text)}"' for label, text in labels.items())
        lines.append(f"{name}{suffix}{{{pairs}}} {value + 0!r}")
    return "\n".join(lines) + "\n"


def _quoted(text: str) -> str:
    return text.replace("\\", "\\\\").replace('"', '\\"').replace("\n", "\\n")
