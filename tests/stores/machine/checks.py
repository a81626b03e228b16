"""What a store shows, set beside what the model says it should."""

from collections import Counter
from operator import attrgetter

from dibs.core.records import Kind, Place, Status
from tests.stores.machine.values import FAILED, OPEN, Bucket

FROM_INSERT_PARAMS = (
    "name queue priority keep digest origin after runs_after_failure unique expires cost spec payload"
)
FROM_TASK = (
    "status run_at created_at started_at finished_at attempts max_attempts claims worker token awaits "
    "stopped_by limits suspect progress error result"
)
_of_insert_params, _of_task = attrgetter(*FROM_INSERT_PARAMS.split()), attrgetter(*FROM_TASK.split())


def records(model):
    assert list(model.seen) == list(reversed(model.tasks)), "the same tasks, newest first"
    for task in model.tasks.values():
        record = model.seen[task.id]
        assert _of_insert_params(record) == _of_insert_params(task.insert_params), (
            task.id,
            FROM_INSERT_PARAMS,
        )
        assert _of_task(record) == _of_task(task), (task.id, FROM_TASK)
        assert record.open_edges == sum(state == OPEN for state in task.parents.values()), task.id
        assert record.failed_edges == sum(task.parents.get(p) == FAILED for p in task.insert_params.after), (
            task.id
        )
        assert task.spared_at is not None or record.wake_at == wake_at(model, task), task.id
        assert record.place in _places(model, task), task.id


def wake_at(model, task):
    if task.status.final:
        return task.kept_until
    if task.status is Status.RUNNING:
        return model.claims[task.token].until
    if task.status is Status.WAITING:
        return task.timeout_at
    return task.run_at if task.sleeping else task.expires_at


def _places(model, task):
    if not task.pending:
        return [{Status.RUNNING: Place.LEASED, Status.WAITING: Place.BLOCKED}.get(task.status, Place.FINAL)]
    if task.sleeping:
        return [Place.TIMER]
    if model.has_cancelled_lease(task):
        return [Place.PARKED]
    return [Place.READY, Place.BACKLOG] if task.limits else [Place.READY]


def next_at(model, reply, refills):
    instants = [wake_at(model, task) for task in model.tasks.values() if task.spared_at is None]
    instants += [claim.until for claim in model.claims.values()]
    if instants := [at for at in (*instants, *refills) if at is not None]:
        assert reply.next_at is not None
        assert reply.next_at <= max(model.now, min(instants)), "a worker would oversleep"


def page(model, query, found):
    matching = [
        record
        for record in model.seen.values()
        if record.status is query.status
        and query.queue in (None, record.queue)
        and query.name in (None, record.name)
        and (query.before is None or record.seq < query.before)
    ]
    assert found == matching[: query.limit], query


def queue_counts(model, found):
    assert (found.now, found.fence, set(found.pauses)) == (model.now, model.fence, model.pauses)
    assert {task.lane for task in model.tasks.values()} <= {(lane.queue, lane.name) for lane in found.lanes}
    for lane in found.lanes:
        tasks = [task for task in model.tasks.values() if task.lane == (lane.queue, lane.name)]
        assert {s: n for s, n in lane.counts.items() if n} == Counter(task.status for task in tasks)
        assert lane.delayed == sum(task.pending and task.run_at > model.now for task in tasks)
        due = [task for task in tasks if task.pending and task.run_at <= model.now]
        waiting = [task.run_at for task in due if task.sleeping or not model.has_cancelled_lease(task)]
        assert lane.oldest == min(waiting, default=None)
        assert lane.tallies == dict(+model.tallies[lane.queue, lane.name])


def limit_states(model, found):
    now = model.now
    assert [
        (g.rule, g.used, g.users, Bucket(g.rule, g.at, g.tokens).level(now), max(g.held_until, now))
        for g in found
    ] == [
        (b.rule, model.used(key), model.users(key), b.level(now), max(b.held_until, now))
        for key, b in sorted(model.buckets.items())
    ]


def detail(model, task, found):
    # How often a revival is tried in vain depends on the order in which edges are settled.
    assert [entry.kind for entry in found.entries if entry.kind is not Kind.NOT_REVIVED] == task.history
    assert found.steps == sorted(task.steps.values(), key=lambda step: (step.at, step.name))
    assert {edge.id for edge in found.dependents} == {child.id for child in model.children(task)}
    assert {edge.id for edge in found.parents} == {
        *task.parents,
        *task.insert_params.after,
    } & model.tasks.keys()
    assert (found.record, found.paused) == (model.seen[task.id], model.paused(task))
