"""The list of the checker's rules, and what several of them need."""

RULES = []


def rule(function):
    """Register a function that takes the evidence, and yields a sentence for each violation."""
    RULES.append(function)
    return function


def too_many(limit, spans):
    """Each span is a time in which a claim was surely valid."""
    held = 0
    for at, change in sorted(edge for a, b in spans if a < b for edge in ((a, 1), (b, -1))):
        held += change
        if change > 0 and held > limit.concurrency:
            yield f"{held} claims held {limit.key} at {at}"
