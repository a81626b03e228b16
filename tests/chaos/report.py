"""The verdict on a folder of evidence."""

import gc
import time
from collections import Counter
from typing import NamedTuple

from dibs.core.records import Kind
from tests.chaos import snapshot
from tests.chaos.checker import Violation, check
from tests.chaos.history import Wrote
from tests.chaos.key_rules import leads

_SHOWN = 5  # violations of each rule


class Report(NamedTuple):
    tasks: int
    faults: Counter  # by kind, not counting the opening
    partitions: str
    repeats: Counter  # starts after a task's first, by what ended the start before
    refused: int
    balance: int | None
    lead: float | None  # the most rounds by which one fair key led another
    violations: list[Violation]
    seconds: float

    def __str__(self):
        def parts(counts):
            return [f"  {name:<22}{count:>9,}" for name, count in counts.most_common()]

        def line(name, figure):
            return [] if figure is None else [f"{name:<24}{figure:>9,}"]

        return "\n".join(
            [
                *line("tasks", self.tasks),
                *line("faults", self.faults.total()),
                *parts(self.faults),
                f"partitions: {self.partitions}",
                *line("repeated starts", self.repeats.total()),
                *parts(self.repeats),
                *line("stale writes refused", self.refused),
                *line("balance", self.balance),
                *line("longest lead in rounds", self.lead and round(self.lead, 1)),
                *line("violations", len(self.violations)),
                *self._samples(),
                *line("seconds", round(self.seconds)),
            ]
        )

    def _samples(self):
        for rule, count in Counter(violation.rule for violation in self.violations).items():
            yield f"  {rule}: {count:,}"
            yield from [f"    {found.message}" for found in self.violations if found.rule == rule][:_SHOWN]


def judge(folder):
    """Check the evidence in this folder, and list every violation in violations.txt there."""
    began = time.monotonic()
    gc.disable()  # It would go through millions of objects again and again, and free none.
    try:
        facts, evidence = snapshot.load(folder)
        violations = [Violation("the_fleet_keeps_working", facts.failure)] if facts.failure else []
        violations += check(evidence)
        (folder / "violations.txt").write_text("".join(f"{rule}: {text}\n" for rule, text in violations))
        return Report(
            tasks=len(evidence.tasks) + len(evidence.retired),
            faults=Counter(facts.faults),
            partitions=facts.partitions,
            repeats=_repeats(evidence),
            refused=sum(not write.accepted for write in evidence.events[Wrote]),
            balance=facts.balance,
            lead=max(leads(evidence).values(), default=None),
            violations=violations,
            seconds=facts.seconds + time.monotonic() - began,
        )
    finally:
        gc.enable()


def _repeats(evidence):
    counts = Counter()
    for task in evidence.tasks.values():
        if len(task.attempts) > 1:
            started = [attempt for attempt in task.attempts if attempt.token in evidence.starts]
            repeated = (attempt for attempt in started[:-1] if attempt.kind is not Kind.COMPLETED)
            counts.update(evidence.causes.of(attempt) or "unexplained" for attempt in repeated)
    return counts
