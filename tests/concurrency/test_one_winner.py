"""Rival writes to one task, released together: exactly one takes effect."""

import contextlib
import itertools

import dibs


def test_an_expired_lease_goes_to_one_rival_or_to_its_late_holder(app, threads, clock):
    app._session.clock = clock
    for _ in range(30):
        task = app.client.enqueue("count")
        late, roles, winners = app.client.claim(lease=1), itertools.count(), []
        clock.advance(2)
        threads(4, finish_or_take_over, late, roles, winners)
        assert [app.client.result(task, 0)] == winners


def finish_or_take_over(app, barrier, late, roles, winners):
    role = next(roles)
    barrier.wait()
    if claim := late if role == 3 else app.client.claim():
        with contextlib.suppress(dibs.LeaseLost):
            app.client.complete(claim.task, claim.token, role)
            winners.append(role)


def test_a_task_is_cancelled_completed_or_buried_but_only_one_of_them(app, threads):
    def end(app, barrier, claim, endings, winners):
        status, method, args = endings.pop()
        barrier.wait()
        with contextlib.suppress(dibs.LeaseLost, dibs.InvalidState):
            method(claim.task, *args)
            winners.append(status)

    client = app.client
    for turn in range(30):
        task = client.enqueue("count", max_attempts=1)
        claim, winners = client.claim(), []
        endings = [
            ("cancelled", client.cancel, []),
            ("completed", client.complete, [claim.token]),
            ("dead_letter", client.fail, [claim.token, "no"]),
        ]
        threads(3, end, claim, endings[turn % 3 :] + endings[: turn % 3], winners)
        assert [client.get(task).status] == winners


def test_rival_enqueues_of_a_unique_string_all_get_one_holder(app, threads):
    def enqueue(app, barrier):
        for n in range(30):
            barrier.wait()
            answers.add((n, app.client.enqueue("count", unique=str(n)).id))

    answers = set()
    threads(4, enqueue)
    assert len(answers) == app.client.count() == 30
