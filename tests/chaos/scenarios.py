"""The work of each trial. On a sound store, none gives a violation."""

import contextlib

import dibs
from tests.chaos import handlers, operating, option_handlers, producer
from tests.chaos.history import LEASE, Acked
from tests.chaos.member import history


def shape(*names):
    def scenario(trial):
        trial.send(*names)
        trial.work()

    scenario.__name__ = "_and_".join(names)
    return scenario


def _errand(trial, name="errand", max_attempts=100, **options):
    task = trial.client.enqueue(name, {"label": "only"}, max_attempts=max_attempts, **options)
    history.write(Acked(task.id, "only"))


def frozen_claimer(trial):
    _errand(trial)
    stale = trial.claim("a")
    trial.freeze("a")
    trial.complete(stale, trial.claim("b"))


def frozen_on_its_only_attempt(trial):
    _errand(trial, "once", max_attempts=1, on_failure="alert")
    trial.claim("a")
    trial.freeze("a")
    trial.complete(trial.claim("b"))


def renewing_claimer(trial):
    _errand(trial)
    claims = [trial.claim("a")]
    for _ in range(2):
        trial.skip(0.6 * LEASE)
        claims.append(trial.claim("b"))
        with contextlib.suppress(dibs.LeaseLost):
            trial.client.renew(claims[0].task.id, claims[0].token)
    trial.complete(*claims)


def credit(trial):
    with producer.batch(None, "credits") as (add, _):
        add(handlers.credit, 0)
    trial.work()


def override(trial):
    operating.change_limit(1)
    shape("valve")(trial)


def line(trial):
    with producer.batch(None, "line") as (add, _):
        for handler in (handlers.flaky, handlers.poisoned, handlers.mended):
            add(handler.using(order="line"))
        for _ in range(2):
            add(handlers.nap.using(order="line"), 0.02)
    trial.work(operating.attend_to_lines)


def edits(trial):
    producer.send_edits("edit", "document", None)
    trial.work()


def flood(trial):
    producer.send_flood("flood", limited=False)
    trial.work()


def channel(trial):
    for _ in range(2):  # as by a producer that has been killed
        producer.send_channel("channel")
    trial.work()


def tree(trial):
    trial.send("trunk")
    trial.work(operating.cancel_trees)


def ticks(trial):
    operating.store_schedule()
    for paused in (False, True, False):
        operating.pause_schedule(paused)
        trial.skip(1)
        trial.step()
    trial.step()


def paused_queue(trial):
    operating.pause_queue(True)
    trial.send("side")
    trial.step()
    trial.skip(1)
    operating.pause_queue(False)
    trial.work()


def overdue(trial):
    trial.slowness = 1  # A timeout keeps real time.
    with producer.batch(None, "overdue") as (add, _):
        add(option_handlers.overdue, 1.5)
    trial.work()


def unique(trial):
    for label in ("first.sole", "second.sole"):
        producer.send_unique(label, "sole")
    trial.work()


def draft(trial):
    trial.send("draft")
    trial.work(operating.edit_drafts)


def retention(trial):
    shape("fleeting")(trial)
    trial.skip(1)
    trial.step()


def orders(trial):
    with contextlib.closing(producer.Shop(trial.url)) as shop:
        shop.order("kept", commits=True)
        shop.order("undone", commits=False)
    trial.work()
