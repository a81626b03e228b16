"""What a person would do during a run: cancel tasks and trees, deal with dead letters, and change a limit.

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
from tests.chaos.handlers import app
from tests.chaos.history import Deleting, Felled, LimitChanged, now
from tests.chaos.member import FOLDER, history

VALVE = dibs.Limit("valve", concurrency=4)
# Each is below what is declared, so the rule for declared limits still applies.
_OVERRIDES = [1, 2, 1, None]
_ROUNDS_PER_OVERRIDE = 5


def operate():
    overrides = itertools.cycle(_OVERRIDES)
    for number in itertools.count():
        with contextlib.suppress(dibs.StoreUnavailable):
            if number % _ROUNDS_PER_OVERRIDE == 0:
                _change_limit(next(overrides))
            app.client.cancel_many("running", name="withdrawn")
            app.client.cancel_many("queued", name="unwanted")
            app.client.replay_many("dead_letter", name="mended")
            _delete_dead_letters()
            _cancel_trees()
        time.sleep(0.15)


def _cancel_trees():
    for root in app.client.list("completed", name="trunk", limit=20):
        if not (done := FOLDER / f"{root.id}.felled").exists():
            app.client.cancel(root, descendants=True)
            history.write(Felled(root.id, now()))
            done.touch()


def _change_limit(concurrency):
    began = now()
    history.write(LimitChanged(VALVE.key, concurrency, began))
    if concurrency:
        app.client.set_limit(VALVE.key, concurrency=concurrency)
    else:
        app.client.clear_limit(VALVE.key)
    history.write(LimitChanged(VALVE.key, concurrency, began, now()))


def _delete_dead_letters():
    call = app.client._session.call
    for record in call(lambda store: store.find(Query(Status.DEAD_LETTER, name="poisoned"))):
        # The checker needs the task's attempts, which go with it.
        bundles = call(lambda store, seq=record.seq: store.dump(seq - 1, 1))
        if bundles and bundles[0].record.id == record.id:
            history.write(Deleting(msgspec.json.encode(kept(bundles[0])), now()))
            with contextlib.suppress(dibs.TaskNotFound):
                app.client.delete(record.id)
