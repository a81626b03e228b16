"""Texts of the greatest stated length, in characters of any width that do not compress."""

import random

import pytest

import dibs
from dibs.core import codec
from dibs.core.records import Kind, Rule, Status, Verdict
from dibs.errors import TooLarge
from tests.stores.driver import ids, insert_params


def noise(length, first=0x20000):
    """Each character takes four bytes, or three with `first=CJK`."""
    return "".join(map(chr, random.Random(length).choices(range(first, first + 20_000), k=length)))


CJK = 0x4E00
NAME, KEY = noise(200), noise(950, CJK)


def test_names_queues_steps_workers_and_keys_hold_on_every_store(app):
    @app.task(name=NAME, queue=NAME)
    def job() -> int:
        return dibs.context().step(NAME, lambda: 1) + dibs.context().receive(NAME)

    app.client.pause(queue=NAME, name=NAME)
    ref = job.using(key=noise(1_000), unique=noise(650), limit=dibs.Limit(noise(250), 1)).enqueue()
    app.client.signal(ref.id, NAME, 2)
    app.client.resume(queue=NAME, name=NAME)
    with dibs.Worker(app, name=NAME):
        assert ref.result(timeout=60) == 3


@pytest.mark.stores("memory", "sqlite", "redis")
def test_the_longest_limit_key_and_unique_string_hold(q):
    longest = noise(1_000)
    job = q.start("a", name=NAME, queue=NAME, unique=longest, limits=(Rule(longest, 1),))
    assert (q.put("b", unique=longest).id, q.complete(job)) == ("a", Verdict.OK)


@pytest.mark.stores("postgres")
class TestOnPostgres:
    @pytest.mark.parametrize(
        "options",
        [
            {"unique": KEY},
            {"limits": (Rule("k", 1), Rule(KEY, 1))},
            {"limits": (Rule(noise(300), 1),), "name": NAME, "queue": NAME, "delay": 1},
        ],
        ids=["unique", "second limit", "with long names"],
    )
    def test_what_will_not_fit_is_refused_and_spares_the_transaction(self, q, connection, options):
        for joined in (None, connection):
            with pytest.raises(TooLarge, match=r"^(unique|limit key): .* or a hash of it"):
                q.store.enqueue([insert_params("a"), insert_params("b", **options)], joined)
        q.store.enqueue([insert_params("c")], connection)
        connection.commit()
        assert ids(q.everything()) == ["c"]

    def test_a_long_text_that_compresses_is_taken(self, q):
        q.start("a", unique="漢" * 1_000, limits=(Rule("漢" * 1_000, 1),))
        assert ids(q.everything()) == ["a"]

    @pytest.mark.parametrize("fields", [{"limits": (Rule(KEY, 1),)}, {"hold": KEY}], ids=["limits", "hold"])
    def test_an_outcome_that_names_such_a_limit_becomes_a_dead_letter(self, q, fields):
        job = q.start("a")
        assert q.end(job, Kind.UNSTARTED, Status.QUEUED, delay=1_000, **fields) is Verdict.OK
        assert q.status("a") is Status.DEAD_LETTER
        assert "limit key" in codec.decode_error(q.get("a").error).message

    @pytest.mark.parametrize(("key", "atomic"), [(KEY, True), (noise(300), False)], ids=["arriving", "due"])
    def test_such_a_task_that_is_already_stored_becomes_a_dead_letter(self, q, key, atomic):
        job, limits = q.start("parent"), (Rule(key, 1), Rule("k", 1))
        inserts = [
            insert_params("bad", NAME, NAME, limits=limits, delay=1),
            insert_params("child", after=("bad",)),
        ]
        if atomic:
            q.store.atomic(job.id, job.token, "step", lambda _: (b"1", inserts), 60)
        else:
            q.store.save_step(job.id, job.token, "step", b"1", inserts)
        q.put("good", limits=(Rule("k", 1),))
        q.clock.advance(1)
        assert ids(q.claim()) == ["good"]
        assert q.status("bad", "child") == [Status.DEAD_LETTER, Status.UPSTREAM_FAILED]
        assert (q.get("bad").limits, q.kinds("bad")) == (limits, [Kind.FAILED])

    def test_a_worker_outlives_a_handler_whose_limit_key_will_not_fit(self, app):
        @app.task(name="job", limit=dibs.Limit("{tenant}", 1))
        def job(tenant: str) -> None: ...

        bad, good = (app.client.enqueue("job", {"tenant": tenant}) for tenant in (KEY, "acme"))
        dibs.Worker(app).run(until_idle=True)
        assert [app.client.get(task).status for task in (bad, good)] == ["dead_letter", "completed"]
        assert "or a hash of it" in app.client.inspect(bad).task.error.message
