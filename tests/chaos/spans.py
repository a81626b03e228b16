"""Stretches of time, indexed so that a question about one attempt does not read a whole run."""

from bisect import bisect_left, bisect_right
from itertools import accumulate
from typing import NamedTuple


class Span(NamedTuple):
    began: int
    ended: int


class Spans:
    """Holds anything that has `began` and `ended`."""

    def __init__(self, spans):
        self._spans = sorted(spans, key=lambda span: span.began)
        self._begins = [span.began for span in self._spans]
        self._reached = list(accumulate((span.ended for span in self._spans), max))

    def begun_by(self, instant):
        """How many began at or before this instant."""
        return bisect_right(self._begins, instant)

    def during(self, began, ended):
        """Those that share an instant with this time, in order."""
        near = self._spans[bisect_left(self._reached, began) : self.begun_by(ended)]
        return [span for span in near if began <= span.ended]

    def after(self, instant):
        """The first one to begin at or after this instant, in a list that is empty if there is none."""
        return self._spans[(first := bisect_left(self._begins, instant)) : first + 1]

    def latest(self, instant):
        """The last one to begin at or before this instant, or None."""
        return self._spans[count - 1] if (count := self.begun_by(instant)) else None


def merged(spans):
    """The same times, with no two spans overlapping."""
    found = []
    for span in sorted(spans, key=lambda span: span.began):
        if found and span.began <= found[-1].ended:
            found[-1] = Span(found[-1].began, max(found[-1].ended, span.ended))
        else:
            found.append(Span(span.began, span.ended))
    return found


def covered(spans, began, ended):
    """How much of the time from `began` to `ended` lies in some span."""
    return sum(max(min(span.ended, ended) - max(span.began, began), 0) for span in merged(spans))
