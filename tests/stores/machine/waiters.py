"""What limits may and must hold back.

A store does not show which waiters are open, or whose turn it is at a limit. So a task is excused whenever
some state of those would excuse it, and is protected only when every state would protect it.
"""

from dibs.core.records import ASKED_LATELY, SECOND

# A store may round the time of a claim down by a second, and looks at a waiter again after ASKED_LATELY.
SURELY_ASKED = ASKED_LATELY - 2 * SECOND
PERHAPS_ASKED = 2 * ASKED_LATELY + SECOND
SAVED_UP = "a task was held back for a waiter ahead of it"
SHARED_ROOM = "a task started beside the waiter of another pool"


def fits(model, task):
    return has_slots(model, task) and affords_at(model, task) <= model.now


def has_slots(model, task):
    return all(model.free_slots(key) >= 1 for key in task.keys)


def affords_at(model, task):
    return max(
        (model.buckets[key].affords_at(task.cost_at(key), model.now) for key in task.keys), default=model.now
    )


def too_costly(model, task):
    return any(model.buckets[key].exceeded_by(task.cost_at(key)) for key in task.keys)


def rivals(model, task):
    """The tasks that one of its limits might serve before this one."""
    others = [other for other in model.ready() if other is not task and set(other.keys) & set(task.keys)]
    if too_costly(model, task):
        return others
    return [other for other in others if not model.paused(other) and not surely_before(task, other)]


def excused(model, task, wanted):
    """Whether a claim with tokens to spare may leave this task, for which there is room."""

    def blocks(other):
        in_backlog = all(
            model.buckets[key].exceeded_by(other.cost_at(key)) for key in {*other.keys} & {*task.keys}
        )
        stuck = other not in wanted or not fits(model, other) or too_costly(model, other)
        return stuck and not in_backlog and model.asked_for(other, PERHAPS_ASKED, surely=False)

    found = task.keys and rivals(model, task)
    return bool(found) and (too_costly(model, task) or (any(map(blocks, found)) and not _ample(model, task)))


def check_nobody_is_overtaken(model, task, wanted, late):
    for key in task.keys:
        for waiter in model.ready():
            known = (waiter in wanted and waiter not in late) or waiter.is_waiter
            if known and _only_held_by(model, waiter) == key and surely_before(waiter, task):
                firsts = [
                    first
                    for first in (waiter, *rivals(model, waiter))
                    if first not in wanted and _has_room(model, key, [first, task])
                ]
                assert firsts, f"{task.id} overtook {waiter.id} at the limit {key}"
                model.reached.add(SHARED_ROOM)


def note_refusals(model, left):
    """A claim that had tokens to spare left these tasks, so each that has one limit is a waiter there."""
    for task in left:
        task.is_waiter = _only_held_by(model, task) is not None
        if task.is_waiter and fits(model, task):
            model.reached.add(SAVED_UP)


def forget_waiters(model):
    """Stop counting on the waiters that a store may have freed."""
    ready = model.ready()
    for task in model.tasks.values():
        if task.is_waiter:
            asked = model.asked_for(task, SURELY_ASKED, surely=True)
            task.is_waiter = asked and task in ready and _only_held_by(model, task) is not None


def wake_times(model, left):
    """The instants by which a worker must ask again, if it is to start these tasks on time."""
    for task in left:
        if has_slots(model, task):
            others = rivals(model, task)
            if not others:
                yield affords_at(model, task)
            elif not too_costly(model, task) and not any(_same_group(other, task) for other in others):
                yield max(affords_at(model, task), model.now + ASKED_LATELY)


def _ample(model, task):
    """Whether the task's limit has room for it and for all that may come before it, which have no other."""
    ahead = [t for t in model.ready() if {*t.keys} & {*task.keys} and not surely_before(task, t)]
    return all(_only_held_by(model, t) for t in ahead) and _has_room(model, task.keys[0], ahead)


def _only_held_by(model, task):
    """The key of the task's one limit, if nothing else can be what holds it back."""
    if len(task.keys) != 1 or task.was_too_costly or model.paused(task) or model.overdue(task):
        return None
    return task.keys[0]


def surely_before(task, other):
    if task.priority != other.priority:
        return task.priority > other.priority
    return task.fair == other.fair and task.age < other.age


def _same_group(task, other):
    return (task.lane, task.fair, {*task.keys}) == (other.lane, other.fair, {*other.keys})


def _has_room(model, key, tasks):
    bucket = model.buckets[key]
    price = sum(bucket.price(task.cost_at(key)) for task in tasks)
    return model.free_slots(key) >= len(tasks) and price <= bucket.level(model.now)
