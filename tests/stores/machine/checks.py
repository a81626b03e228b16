"""What a store shows, set beside what the model says it should."""

from collections import Counter, defaultdict
from itertools import pairwise
from operator import attrgetter

from msgspec.structs import astuple, replace

from dibs.core.queries import Edge
from dibs.core.records import BLOCKING, Kind, Place, Status
from tests.stores.driver import ids
from tests.stores.machine import waiters
from tests.stores.machine.values import FAILED, OPEN, Bucket

FROM_INSERT_PARAMS = (
    "name queue priority keep digest origin after runs_after_failure unique expires cost "
    "fair fair_hash order order_skips_dead debounce spawned_by labels on_failure"
)
FROM_TASK = (
    "status run_at created_at started_at finished_at attempts max_attempts claims worker token awaits "
    "stopped_by limits suspect replayed progress error result payload spec "
    "cancels_spawned wait wanted"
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
        assert record.permits == task.permits or model.has_cancelled_lease(task), task.id
        assert record.place in _places(model, task), task.id
        assert record.place is not Place.BACKLOG or record.gate in task.keys, task.id


def lines(model):
    """Each line's tasks have rising positions, and other tasks have none."""
    leased = [
        claim.task for claim in model.claims.values() if claim.cancelled_lease and claim.task.status.final
    ]
    for line_of, position_of in (
        (attrgetter("order_line"), attrgetter("order_position")),
        (attrgetter("debounce_line"), attrgetter("debounce_position")),
    ):
        positions = {t: position_of(model.seen[t.id]) for t in model.tasks.values() if t not in leased}
        placed = sorted((task for task in positions if positions[task] is not None), key=positions.get)
        for line in {line_of(task) for task in positions}:
            found = [task for task in placed if line_of(task) == line]
            assert ids(found) == ids(m for m in model.lines.members[line] if m in positions), line
            assert len({positions[task] for task in found}) == len(found), line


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
    held = [Place.PARKED] * model.has_cancelled_lease(task) + [Place.BEHIND] * bool(model.lines.blocker(task))
    return held or [Place.READY, *[Place.BACKLOG] * task.was_too_costly]


def next_at(model, reply, reviews):
    instants = [wake_at(model, task) for task in model.tasks.values() if task.spared_at is None]
    instants += [claim.until for claim in model.claims.values()]
    if instants := [at for at in (*instants, *reviews) if at is not None]:
        assert reply.next_at is not None
        assert reply.next_at <= max(model.now, min(instants)), "a worker would oversleep"


def page(model, query, found):
    matching = [
        record
        for record in model.seen.values()
        if query.status in (None, record.status)
        and query.label in (None, *record.labels, *[BLOCKING] * model.tasks[record.id].blocks)
        and query.queue in (None, record.queue)
        and query.name in (None, record.name)
        and (query.before is None or record.seq < query.before)
    ]
    assert found == matching[: query.limit], query


def seq_ranges(model, since, until, before, found):
    for record in model.seen.values():
        in_period = (since is None or since <= record.created_at) and (
            until is None or record.created_at < until
        )
        if in_period and (before is None or record.seq < before):
            assert any(lowest <= record.seq <= highest for lowest, highest in found), record.id


def groups(model, found, waits_at):
    """`waits_at` asks the store where a task's group waits, which `detail` below checks."""
    members = defaultdict(list)
    for task in model.tasks.values():
        if model.seen[task.id].place is Place.READY:
            members[*task.lane, task.fair, frozenset(task.keys)].append(task)
    expected = []
    for (queue, name, fair, _), tasks in members.items():
        head = min(tasks, key=lambda task: (-task.priority, task.age))
        expected.append(
            (queue, name, fair, len(tasks), head.run_at, waits_at(head.id) if head.keys else None)
        )
    assert Counter(map(astuple, found)) == Counter(expected)


def key_values(model, query, found):
    matching = model.key_values.matching(query, model.now)
    assert (found.now, found.entries) == (model.now, matching[: query.limit]), query
    assert found.more == (len(matching) > query.limit) or len(matching) == query.limit, query
    assert found.next_due in (model.key_values.next_dues(query.kind, model.now) if query.due else [None])


def unplaced(step):
    """The step as the model has it, which keeps the order of steps but not their positions."""
    return step and replace(step, position=0)


def logs(model, queries, found):
    tasks = [model.tasks.get(query.log.task_id) for query in queries]
    pages = [
        model.logs.page(query, model.now, task and task.status)
        for query, task in zip(queries, tasks, strict=True)
    ]
    assert found == (model.now, pages)


def links(model, parents, found):
    assert found == [
        (parent, child) for parent in parents for child in sorted(model.links) if model.links[child] == parent
    ]


def queue_counts(model, found):
    assert (found.now, found.fence, set(found.pauses)) == (model.now, model.fence, model.pauses)
    assert {task.lane for task in model.tasks.values()} <= {(lane.queue, lane.name) for lane in found.lanes}
    ready = model.ready()
    for lane in found.lanes:
        tasks = [task for task in model.tasks.values() if task.lane == (lane.queue, lane.name)]
        assert {s: n for s, n in lane.counts.items() if n} == Counter(task.status for task in tasks)
        assert lane.delayed == sum(task.pending and task.run_at > model.now for task in tasks)
        due = [task for task in tasks if task.pending and task.run_at <= model.now]
        waiting = [task.run_at for task in due if task.sleeping or task in ready]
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
    assert [(g.override, g.declared) for g in found] == [
        (b.override, b.override and b.declared) for _, b in sorted(model.buckets.items())
    ]


def detail(model, task, found):
    # How often a revival is tried in vain depends on the order in which edges are settled.
    assert [entry.kind for entry in found.entries if entry.kind is not Kind.NOT_REVIVED] == task.history
    assert list(map(unplaced, found.steps)) == list(task.steps.values())
    assert all(one.position < other.position for one, other in pairwise(found.steps))
    assert {edge.id for edge in found.dependents} == {child.id for child in model.children(task)}
    assert {edge.id for edge in found.parents} == {
        *task.parents,
        *task.insert_params.after,
    } & model.tasks.keys()
    assert (found.record, found.paused) == (model.seen[task.id], model.paused(task))

    blocker = model.lines.blocker(task) if found.record.place is Place.BEHIND else None
    assert found.blocker == (blocker and Edge(blocker.id, blocker.insert_params.name, blocker.status))
    if found.record.place is Place.READY:
        assert found.waits_at in (task.keys if task.is_waiter else [None, *task.keys])
        assert found.ahead == sum(
            model.seen[other.id].place is Place.READY
            and other.lane[0] == task.lane[0]
            and waiters.surely_before(other, task)
            for other in model.tasks.values()
        )
    else:
        assert (found.waits_at, found.ahead) == (None, 0)
