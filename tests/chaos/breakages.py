"""Ways to break a real store. Each takes one, and returns a stand-in that passes on all other calls."""

import functools

import msgspec
from msgspec.structs import replace

from dibs.core.ids import new_id
from dibs.core.queries import Query
from dibs.core.records import Action, Change, Kind, Status
from dibs.core.task_spec import read_spec
from tests.chaos.witness import Around


def replacing(method):
    """Make a breakage of a function that is called, with the real store first, in place of this method."""

    def decorate(function):
        def breakage(store):
            broken = Around(store)
            setattr(broken, method, functools.partial(function, store))
            return broken

        breakage.__name__ = function.__name__
        return breakage

    return decorate


def ignores(method):
    return replacing(method)(_named(f"ignores_{method}", lambda *_: None))


def ignores_option(field, value=None):
    """The store reports the option as it was given, but acts on `value`."""

    def breakage(store):
        broken, given = Around(store), {}

        def enqueue(inserts, *rest):
            given.update((task.id, getattr(task, field)) for task in inserts)
            return store.enqueue([replace(task, **{field: value}) for task in inserts], *rest)

        def dump(*arguments):
            bundles = store.dump(*arguments)
            for record in (bundle.record for bundle in bundles):
                if record.id in given and hasattr(record, field):
                    setattr(record, field, given[record.id])
            return bundles

        broken.enqueue, broken.dump = enqueue, dump
        return broken

    return _named(f"ignores_{field}", breakage)


def forgets_step(part, times=100):
    """A resumed run is not told of the steps whose names have this part."""

    def breakage(store):
        broken, left = Around(store), iter(range(times))

        def steps(*arguments, **options):
            at, page, more = store.steps(*arguments, **options)
            return at, [step for step in page if part not in step.name or next(left, None) is None], more

        broken.steps = steps
        return broken

    return _named(f"forgets_{part}", breakage)


def _named(name, function):
    function.__name__ = name
    return function


def _altering(method, parts):
    """Make a breakage of a function that changes each of the `parts` of this method's first argument."""

    def decorate(alter):
        def call(store, request, *rest):
            altered = [alter(part) for part in getattr(request, parts)]
            return getattr(store, method)(replace(request, **{parts: altered}), *rest)

        return replacing(method)(_named(alter.__name__, call))

    return decorate


def _altering_jobs(alter):
    def exchange(store, *arguments):
        reply = store.exchange(*arguments)
        return replace(reply, jobs=[alter(job) for job in reply.jobs])

    return replacing("exchange")(_named(alter.__name__, exchange))


def _after_each_death(act):
    def exchange(store, request, *rest):
        reply = store.exchange(request, *rest)
        for outcome in request.outcomes:
            if outcome.status is Status.DEAD_LETTER:
                act(store, outcome.id)
        return reply

    return replacing("exchange")(_named(act.__name__, exchange))


@replacing("enqueue")
def acknowledges_a_task_unstored(store, inserts, *rest):
    stored = store.enqueue(inserts[:-1], *rest)
    return replace(stored, records=[*stored.records, None])


@replacing("enqueue")
def stores_a_resend_again(store, inserts, *rest):
    store.enqueue([replace(task, id=new_id()) for task in inserts], *rest)
    return store.enqueue(inserts, *rest)


@replacing("enqueue")
def commits_the_callers_transaction(store, inserts, connection):
    stored = store.enqueue(inserts, connection)
    connection.commit()
    return stored


@replacing("enqueue")
def keeps_the_first_debounced_payload(store, inserts, *rest):
    pending = store.find(Query(Status.QUEUED, name="reindex"))
    return store.enqueue([replace(task, payload=(pending or [task])[0].payload) for task in inserts], *rest)


@replacing("exchange")
def gives_one_fence_to_a_whole_claim(store, *arguments):
    reply = store.exchange(*arguments)
    return replace(reply, jobs=[replace(job, fence=reply.jobs[0].fence) for job in reply.jobs])


@replacing("exchange")
def halves_each_lease(store, request, *rest):
    claim = request.claim_request
    return store.exchange(
        replace(request, claim_request=claim and replace(claim, lease=claim.lease // 2)), *rest
    )


@_altering("exchange", "renewals")
def renews_for_an_instant(renewal):
    return replace(renewal, lease=1)


@_altering("exchange", "outcomes")
def counts_a_snooze_as_an_attempt(outcome):
    return replace(outcome, kind=Kind.FAILED, status=Status.RETRY_SCHEDULED) if outcome.delay else outcome


@_altering_jobs
def damages_large_payloads(job):
    return replace(job, payload=job.payload[:-100] + job.payload[-100:].replace(b"a", b"b"))


@_altering_jobs
def loses_the_timeout(job):
    return replace(job, spec=msgspec.json.encode(replace(read_spec(job.spec), timeout=3_600)))


@_after_each_death
def loses_the_hook(store, _):
    hooks = [task.id for task in store.find(Query(name="alert"))]
    for action in (Action.CANCEL, Action.DELETE):
        store.change(Change(new_id(), action, hooks))


@_after_each_death
def applies_a_death_twice(store, task_id):
    if not store.get([task_id])[0].replayed:
        store.change(Change(new_id(), Action.REPLAY, [task_id]))


@replacing("get")
def gives_an_old_result(store, *arguments, **options):
    records = store.get(*arguments, **options)
    return [replace(record, result=b"[0]") if record and record.result else record for record in records]


@replacing("save_step")
def stores_a_step_without_its_children(store, step):
    return store.save_step(replace(step, inserts=()))


@_altering("save_step", "inserts")
def does_not_index_children(task):
    return replace(task, labels=())


@replacing("atomic")
def does_the_work_twice(store, task_id, token, name, work, *rest):
    def twice(connection):
        work(connection)
        return work(connection)

    return store.atomic(task_id, token, name, twice, *rest)


@_altering("write", "writes")
def appends_each_chunk_twice(write):
    return replace(write, appends=write.appends * 2)


@_altering("write", "writes")
def grants_every_permit(write):
    widened = [replace(p, limits=tuple(replace(r, concurrency=99) for r in p.limits)) for p in write.acquire]
    return replace(write, acquire=widened)


@_altering("write", "writes")
def copies_no_steps_to_a_fork(write):
    return write if write.token else replace(write, steps=[])


@replacing("spawned")
def finds_no_descendants(*_):
    return []


@replacing("publish")
def publishes_a_resend_again(store, messages, *rest):
    store.publish([replace(message, request=new_id()) for message in messages], *rest)


@replacing("read_logs")
def swaps_two_messages(store, queries):
    at, pages = store.read_logs(queries)
    for item in (item for page in pages for item in page.items):
        item.data = {b"1": b"2", b"2": b"1"}.get(item.data, item.data)
    return at, pages


@replacing("write_key_values")
def enqueues_a_tick_apart_from_its_write(store, writes):
    if ticks := [replace(task, id=new_id()) for write in writes for task in write.inserts]:
        store.enqueue(ticks)
    return store.write_key_values(writes)


@replacing("write_key_values")
def loses_the_pause_of_a_schedule(store, writes):
    if any(b'"paused":true' in (write.value or b"") for write in writes):
        return [True] * len(writes)
    return store.write_key_values(writes)


@replacing("edit")
def edits_only_the_due_time(store, edit):
    return store.edit(replace(edit, payload=None))


@replacing("signal")
def cuts_a_signal_short(store, task_id, name, value, *rest):
    return store.signal(task_id, name, value[:2], *rest)
