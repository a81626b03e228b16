"""What a person would do during a run: cancel, replay, delete and edit tasks, pause, and change a limit.

It is a thread of the first producer, so it is killed and cut off with that.
"""

import contextlib
import itertools
import time

import msgspec

import dibs
from dibs.core.queries import Query
from dibs.core.records import Status
from tests.chaos.evidence import kept
from tests.chaos.history import SCHEDULE, SIDE_QUEUE, Changed, Deleting, Felled, now
from tests.chaos.member import history, shared
from tests.chaos.option_handlers import app, tock

VALVE = dibs.Limit("valve", concurrency=4)
# Each is below what is declared, so the rule for declared limits still applies.
_OVERRIDES = [1, 2, 1, None]
_ROUNDS_PER_CHANGE = 4


def operate():
    overrides, pauses = itertools.cycle(_OVERRIDES), itertools.cycle([False, True])
    has_schedule = False
    for number in itertools.count():
        with contextlib.suppress(dibs.StoreUnavailable):
            has_schedule = has_schedule or store_schedule()
            if number % _ROUNDS_PER_CHANGE == 0:
                change_limit(next(overrides))
                pause_queue(paused := next(pauses))
                pause_schedule(paused)
                edit_drafts()
                cancel_trees()
            attend_to_lines()
        time.sleep(0.2)


def attend_to_lines():
    app.client.cancel_many("running", name="withdrawn")
    app.client.cancel_many("queued", name="unwanted")
    app.client.replay_many("dead_letter", name="mended")
    _delete_dead_letters()


def store_schedule():
    return app.client.put_schedule(SCHEDULE, tock, every=0.5, catch_up=2)


def edit_drafts():
    for task in app.client.list("queued", name="draft"):
        if task.payload["version"] == 1:
            # An edit by an operator who has since been killed may arrive first, and let the task start.
            with contextlib.suppress(dibs.InvalidState):
                app.client.edit(task, payload={**task.payload, "version": 2}, delay=0)


def cancel_trees():
    for root in app.client.list("completed", name="trunk", limit=20):
        if not (done := shared(f"{root.id}.felled")).exists():
            app.client.cancel(root, descendants=True)
            history.write(Felled(root.id, now()))
            done.touch()


@contextlib.contextmanager
def _changing(key, value):
    began = now()
    history.write(Changed(key, value, began))
    yield
    history.write(Changed(key, value, began, now()))


def change_limit(concurrency):
    with _changing(VALVE.key, concurrency):
        if concurrency:
            app.client.set_limit(VALVE.key, concurrency=concurrency)
        else:
            app.client.clear_limit(VALVE.key)


def pause_queue(paused):
    with _changing(SIDE_QUEUE, 1 if paused else None):
        if paused:
            app.client.pause(SIDE_QUEUE)
        else:
            app.client.resume(SIDE_QUEUE, exact=True)


def pause_schedule(paused):
    with _changing(SCHEDULE, 1 if paused else None):
        (app.client.pause_schedule if paused else app.client.resume_schedule)(SCHEDULE)


def _delete_dead_letters():
    call = app.client._session.call
    for record in call(lambda store: store.find(Query(Status.DEAD_LETTER, name="poisoned"))):
        # The checker needs the task's attempts, which go with it.
        bundles = call(lambda store, seq=record.seq: store.dump(seq - 1, 1))
        if bundles and bundles[0].record.id == record.id:
            history.write(Deleting(msgspec.json.encode(kept(bundles[0])), now()))
            with contextlib.suppress(dibs.TaskNotFound):
                app.client.delete(record.id)
