"""Whether a claim took what it should: only tasks that may run, and the best of them first."""

from dibs.core.records import DEFAULT_MAX_ATTEMPTS, EXPIRED, Job, Kind, Renewal


def follow_claim(model, claim_request, jobs):
    """Check the store's jobs and start them in the model. True if it searched and left slots unfilled."""
    turn, tokens = model.turns.get(claim_request.requester, (0, []))
    if claim_request.turn <= turn:
        held = [model.claims[t] for t in tokens if t in model.claims and claim_request.turn == turn]
        held = [claim for claim in held if not claim.cancelled_lease]
        assert jobs == [_job(claim) for claim in held], "a resend gets what it still holds"
        for claim in held:
            model.renew(Renewal(claim.task.id, claim.token), linger=False)
        return False

    assert len(jobs) <= len(claim_request.tokens)
    for job, token in zip(jobs, claim_request.tokens, strict=False):
        _follow_job(model, claim_request, job, token)
    unfilled = len(jobs) < len(claim_request.tokens)
    if unfilled:
        assert [task.id for task in _owed(model, claim_request)] == [], "these could have been claimed"
    if jobs or claim_request.repeat:
        model.turns[claim_request.requester] = claim_request.turn, claim_request.tokens[: len(jobs)]
    # A claim may expire the overdue tasks that it comes across.
    for task in model.unfinished():
        if model.overdue(task) and task.id in model.seen and model.seen[task.id].status.final:
            model.cancel(task, Kind.EXPIRED, EXPIRED)
    return unfilled


def refills(model, claim_request):
    """The instants at which a bucket lets in a task that this request wanted and nothing else holds back."""
    for task in _wanted(model, claim_request):
        if len(task.keys) == 1 and not _ahead(model, task, task.keys[0]) and _has_slot(model, task.keys[0]):
            yield model.buckets[task.keys[0]].affords_at(task.insert_params.cost, model.now)


def _follow_job(model, claim_request, job, token):
    task = model.tasks[job.id]
    assert task in _wanted(model, claim_request), f"{job.id} may not run"
    assert all(_fits(model, task, key) for key in task.keys), f"{job.id} exceeds a limit"
    assert [t.id for t in _owed(model, claim_request) if t.rank < task.rank] == [], (
        f"{job.id} jumped the queue"
    )
    if len(task.keys) == 1:
        dearer = [
            t.id for t in _ahead(model, task, task.keys[0]) if t.keys == task.keys and not model.overdue(t)
        ]
        assert dearer == [], f"{job.id} overtook a task that was saving up"
    assert job.fence > model.fence, "fences grow"
    model.start(task, token, claim_request)
    model.fence = model.claims[token].fence = job.fence
    assert job == _job(model.claims[token])


def _wanted(model, claim_request):
    return [
        task
        for task in model.tasks.values()
        if task.due
        and (claim_request.names is None or task.insert_params.name in claim_request.names)
        and (claim_request.queues is None or task.insert_params.queue in claim_request.queues)
        and not (model.paused(task) or model.has_cancelled_lease(task) or model.overdue(task))
    ]


def _owed(model, claim_request):
    """The tasks that a claim has no excuse for passing over."""

    def open_to(task, key):
        bucket = model.buckets[key]
        # Only maintenance notices that time has refilled a bucket or ended a hold.
        if (bucket.rule.rate or bucket.held_until) and model.maintenance_at < model.now:
            return False
        return all(_fits(model, other, key) for other in (task, *_ahead(model, task, key)))

    return [task for task in _wanted(model, claim_request) if all(open_to(task, key) for key in task.keys)]


def _ahead(model, task, key):
    return [
        other
        for other in model.tasks.values()
        if other.due
        and other.lane == task.lane
        and key in other.keys
        and other.rank < task.rank
        and not model.has_cancelled_lease(other)
    ]


def _has_slot(model, key):
    concurrency = model.buckets[key].rule.concurrency
    return not concurrency or model.used(key) < concurrency


def _fits(model, task, key):
    return (
        _has_slot(model, key)
        and model.buckets[key].affords_at(task.insert_params.cost, model.now) <= model.now
    )


def _job(claim):
    task, insert_params = claim.task, claim.task.insert_params
    return Job(
        *(
            task.id,
            claim.token,
            claim.fence,
            insert_params.name,
            insert_params.queue,
            insert_params.payload,
            insert_params.spec,
        ),
        *(task.attempts, task.max_attempts or DEFAULT_MAX_ATTEMPTS, insert_params.after),
        *(task.suspect, task.limits is None, insert_params.cost),
    )
