"""The list of the checker's rules, and what several of them need."""

from bisect import bisect_right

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


def claims_of(evidence, tasks):
    """Each attempt of these tasks that its worker heard of, with the time when it heard."""
    attempts = (attempt for task in tasks for attempt in task.attempts)
    return [(a, evidence.grants[a.token].at) for a in attempts if a.token in evidence.grants]


def in_force(evidence, key, claims):
    """Yield each value that an override or a pause had, with the claims that were surely made under it."""
    claims = sorted(claims, key=lambda claim: claim[0].began)
    begins = [attempt.began for attempt, _ in claims]
    for value, since, until in evidence.settings(key):
        near = claims[bisect_right(begins, since) : bisect_right(begins, until)]
        yield value, [(attempt, heard) for attempt, heard in near if heard < until]
