"""Whether a claim took what it should: only tasks that may run, the best of them first, and all of them."""

from dibs.core.exchange import Job, Renewal
from dibs.core.records import DAY, DEFAULT_MAX_ATTEMPTS, EXPIRED, SECOND, SIGNAL, Kind, Place
from dibs.core.rotation import Cursor, after_start, fair_hash, next_turn
from tests.stores.driver import ids
from tests.stores.machine import waiters
from tests.stores.machine.values import Subscription

TOOK_ITS_TURN = "a task started before an older one of another fair key"


def follow_claim(model, claim_request, reply):
    """Check the store's jobs and start them in the model. Returns the wanted tasks that it had to leave."""
    jobs = reply.jobs
    subscription = model.subscriptions.setdefault(
        claim_request.subscription_id(), Subscription(claim_request.names, claim_request.queues)
    )
    subscription.perhaps_asked_at = model.now
    turn, tokens = model.turns.get(claim_request.requester, (0, []))
    if claim_request.turn <= turn:
        held = [model.claims[t] for t in tokens if t in model.claims and claim_request.turn == turn]
        held = [claim for claim in held if not claim.cancelled_lease]
        assert ids(jobs) == ids(claim.task for claim in held), "a resend gets what it still holds"
        assert jobs == [_job(claim, job.has_steps) for claim, job in zip(held, jobs, strict=True)]
        for claim in held:
            model.renew(Renewal(claim.task.id, claim.token), linger=False)
        _follow_expiries(model)
        return []

    _ask(model, subscription)
    late = _follow_expiries(model)
    assert len(jobs) <= len(claim_request.tokens)
    for job, token in zip(jobs, claim_request.tokens, strict=False):
        task = model.tasks[job.id]
        _check_start(model, subscription, task, late)
        assert job.fence > model.fence, "fences grow"
        model.start(task, token, claim_request)
        model.fence = model.claims[token].fence = job.fence
        assert job == _job(model.claims[token], job.has_steps)
        assert job.has_steps or all(name.startswith(SIGNAL) for name in task.steps), (
            "its steps would run again"
        )
    if jobs or claim_request.repeat:
        model.turns[claim_request.requester] = claim_request.turn, claim_request.tokens[: len(jobs)]
    if len(jobs) == len(claim_request.tokens) or reply.more:
        return []

    wanted = _wanted(model, subscription)
    left = [task for task in wanted if task not in late]
    missed = [t.id for t in left if waiters.fits(model, t) and not waiters.excused(model, t, wanted)]
    assert missed == [], "these could have been claimed"
    waiters.note_refusals(model, left)
    return left


def check_peek(model, peek, peeked):
    assert peeked.keys() <= peek.names.keys()
    for name, most in peek.names.items():
        wanted = Subscription({name: None}, peek.queues)
        ready = [task for task in model.ready() if wanted.wants(task) and not model.paused(task)]
        ready = [task for task in ready if model.seen[task.id].place is Place.READY]
        surely = [task for task in ready if not task.keys and not model.overdue(task)]
        count, earliest = peeked.get(name, (0, None))
        assert min(most, len(surely)) <= count <= min(most, len(ready)), name
        # Whichever tasks it counted, at least that many are due no earlier than the earliest of them.
        due = sorted(task.run_at for task in ready)
        assert name not in peeked or (count and earliest in due[: len(due) - count + 1]), name


def _ask(model, subscription):
    if subscription.asked_at is not None and model.now - subscription.asked_at >= DAY - SECOND:
        for cursors in subscription.cursors.values():
            cursors.add(Cursor())  # The store may have deleted the subscription.
    subscription.asked_at = model.now
    for task in model.ready():
        task.was_too_costly |= waiters.too_costly(model, task)
    waiters.forget_waiters(model)


def _follow_expiries(model):
    """A claim may expire the tasks that it meets. Returns the tasks whose chances that changed midway."""
    before = model.ready()
    for task in model.unfinished():
        if model.overdue(task) and task.id in model.seen and model.seen[task.id].status.final:
            model.cancel(task, Kind.EXPIRED, EXPIRED)
            before = [other for other in before if not {*other.keys} & {*task.keys}]
    model.fill_lines()
    return [task for task in model.ready() if task not in before]


def _check_start(model, subscription, task, late):
    wanted = _wanted(model, subscription)
    assert task in wanted, f"{task.id} may not run"
    assert waiters.fits(model, task), f"{task.id} exceeds a limit"
    waiters.check_nobody_is_overtaken(model, task, wanted, late)

    def unhindered(other):
        costly = other.was_too_costly
        return not other.keys or (
            waiters.fits(model, other) and not costly and not waiters.rivals(model, other)
        )

    def share(other):
        return fair_hash(other.fair), model.weights.get(other.fair, 1)

    def before(other, cursor):
        return (next_turn(cursor, *share(other)), other.age) < (next_turn(cursor, *share(task)), task.age)

    others = [t for t in wanted if t.priority >= task.priority and t not in late and unhindered(t)]
    assert [t.id for t in others if t.priority > task.priority] == [], (
        f"{task.id} went before a higher priority"
    )
    cursors = subscription.cursors.setdefault(task.priority, {Cursor()})
    passed = {cursor: [other.id for other in others if before(other, cursor)] for cursor in cursors}
    assert [] in passed.values(), f"{task.id} went out of turn"
    subscription.cursors[task.priority] = {after_start(c, *share(task)) for c in cursors if not passed[c]}
    if any(other.age < task.age for other in others):
        model.reached.add(TOOK_ITS_TURN)


def _wanted(model, subscription):
    return [
        task
        for task in model.ready()
        if subscription.wants(task) and not model.paused(task) and not model.overdue(task)
    ]


def _job(claim, has_steps):
    task, params = claim.task, claim.task.insert_params
    return Job(
        *(task.id, claim.token, claim.fence, params.name, params.queue, task.payload, task.spec),
        *(task.attempts, task.max_attempts or DEFAULT_MAX_ATTEMPTS, params.after),
        *(
            task.suspect,
            task.limits is None,
            params.cost,
            has_steps,
            params.fair,
            params.order,
            params.debounce,
        ),
    )
