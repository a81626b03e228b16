"""The work of a claim does not grow with the number of lanes, keys, limits or waiters."""

import pytest

from dibs.core.exchange import subscription_id
from dibs.core.records import BATCH_SIZE, SECOND, Hook, Verdict
from dibs.core.writes import NewStep, Write
from tests.stores.driver import LEASE, claim_request, completion, ids, insert_params, slots

FEW, MANY = 60, 600
# The options of task number `n`, which give it a group of its own.
SPREADS = {
    "queues": lambda n: {"queue": f"q{n}"},
    "fair keys": lambda n: {"fair": f"f{n}"},
    "order keys": lambda n: {"order": f"o{n}"},
    "limits": lambda n: {"limits": slots(1, f"k{n}")},
    "waiters": lambda n: {"queue": f"q{n}", "limits": slots(10)},
    "fair waiters": lambda n: {"fair": f"f{n}", "limits": slots(10)},
}


@pytest.fixture
def work(admin):
    """Runs an action, and returns the commands that it took and the members that it read from indexes."""
    admin.connection_pool.connection_kwargs["encoding_errors"] = "replace"

    def work(action):
        with admin.monitor() as monitor:
            action()
            admin.echo("done")
            heard = list(iter(lambda: monitor.next_command()["command"], "ECHO done"))
        pages = [command.rpartition(" ")[2] for command in heard if command.startswith("ZRANGEBYLEX")]
        return len(heard) + sum(map(int, pages))

    return work


def complete_and_claim(q, held, **options):
    reply = q.exchange(outcomes=[completion(job) for job in held], claim_request=claim_request(10, **options))
    assert len(reply.jobs) == 10
    return reply.jobs


@pytest.mark.parametrize("spread", SPREADS)
def test_an_exchange_costs_the_same_among_many_groups_as_among_few(q, admin, work, spread):
    def cost(groups):
        admin.flushall()
        q.store.enqueue([insert_params(f"t{n}", **SPREADS[spread](n)) for n in range(groups)])
        held = q.claim_all() if "waiters" in spread else q.claim(10)
        held = complete_and_claim(q, held)
        return work(lambda: complete_and_claim(q, held))

    assert cost(MANY) <= 1.2 * cost(FEW)


@pytest.mark.parametrize("state", ["unwanted", "paused", "purged"])
def test_lanes_that_a_claim_cannot_use_cost_it_nothing(q, admin, work, state):
    def cost(lanes):
        admin.flushall()
        others = [insert_params(f"o{n}", "other", f"q{n}", priority=1) for n in range(lanes)]
        q.store.enqueue(others)
        q.put_many(40)
        options = {"names": {"job": None}} if state == "unwanted" else {}
        if state == "paused":
            q.store.pause("", "other", True)
        elif state == "purged":
            q.exchange(outcomes=[completion(job) for job in q.claim(lanes)])
        held = complete_and_claim(q, complete_and_claim(q, [], **options), **options)
        return work(lambda: complete_and_claim(q, held, **options))

    assert cost(MANY) <= 1.2 * cost(FEW)


def test_a_claim_that_merges_its_lanes_sees_a_new_lane_and_a_resumed_one(q):
    q.store.enqueue([insert_params(f"o{n}", "other", f"q{n}", priority=1) for n in range(FEW)])
    q.put("resumed", queue="paused")
    q.store.pause("paused", "", True)
    assert q.claim(names={"job": None}) == []
    q.put("new", queue="new")
    assert ids(q.claim(names={"job": None})) == ["new"]
    q.store.pause("paused", "", False)
    assert ids(q.claim(names={"job": None})) == ["resumed"]


def test_names_are_sent_once_and_again_if_the_store_has_lost_them(q, admin):
    names = {f"name{n}": None for n in range(2_000)}
    options = {"names": names, "subscription": subscription_id(names, None)}

    def bytes_sent(task_id):
        q.put(task_id, name="name7")
        before = admin.info("stats")["total_net_input_bytes"]
        q.take(task_id, **options)
        return admin.info("stats")["total_net_input_bytes"] - before

    assert bytes_sent("a") > 10_000 > 1_000 > bytes_sent("b")
    admin.delete(*admin.keys("{dibs}:subscription:*"))
    assert bytes_sent("c") > 10_000 > 1_000 > bytes_sent("d")


@pytest.mark.parametrize(
    ("part", "most"),
    [({"steps": [NewStep("s", b"v")]}, 2), ({"lines": [b"a", b"b"]}, 1), ({"appends": [("s", b"a")]}, 1)],
    ids=["step", "lines", "chunk"],
)
def test_a_shared_write_takes_few_commands_for_each_task_and_leaves_the_tasks_alone(
    q, admin, work, part, most
):
    q.put_many(100)
    writes = [Write(job.id, job.token, **part) for job in q.claim()]
    before = admin.hgetall("{dibs}:tasks")
    assert work(lambda: q.write_all(*writes)) <= 100 * most + 20
    assert admin.hgetall("{dibs}:tasks") == before


def test_a_task_of_a_run_completes_with_as_few_commands_as_a_plain_one(q, work):
    def cost(stem, **options):
        q.put_many(50, stem, **options)
        q.exchange(maintenance=True)
        return work(lambda: q.exchange(outcomes=[completion(job) for job in q.claim()]))

    cost("first")
    assert (
        cost("spawned", spawned_by="first0", labels=("run",), on_failure=Hook("alert")) <= cost("plain") + 2
    )


def test_deletion_keeps_up_with_an_exchange_of_any_size(q):
    q.put_many(3 * BATCH_SIZE, keep=0)
    q.exchange(outcomes=[completion(job) for job in q.claim(3 * BATCH_SIZE)], maintenance=True)
    assert q.counts() == {}


@pytest.mark.parametrize("large", ["payloads that hooks copy", "tasks"])
def test_a_recovery_takes_few_large_tasks_and_leaves_the_rest_due(clocked, large):
    q, filler = clocked, "x" * 100_000
    options = {"digest": filler} if large == "tasks" else {"payload": filler.encode()}
    made = q.put_many(50, max_attempts=1, on_failure=Hook("alert"), **options)
    assert ids(q.claim(50, max_bytes=10**8)) == made
    q.clock.advance(LEASE)
    replies = [q.exchange(recover=True, maintenance=True) for _ in range(3)]
    assert [(len(reply.recovered), reply.overdue) for reply in replies] == [
        (21, True),
        (21, True),
        (8, False),
    ]
    assert q.counts() == {"dead_letter": 50, "queued": 50}


def test_limits_lines_and_turns_work_when_memory_is_full(q, admin):
    q.store.enqueue(
        [insert_params(f"t{n}", fair=f"f{n % 3}", order=f"o{n % 4}", limits=slots(1)) for n in range(12)]
    )
    admin.config_set("maxmemory", 1)
    q.set_share("f0", 2.0)
    q.set_limit(slots(2))
    q.run(12, 5)
    assert q.counts() == {"completed": 12}


def test_a_damaged_task_gives_back_its_slot_and_its_place_in_line(q, admin):
    q.put_many(2, "limited", limits=slots(1))
    q.put_many(3, "ordered", order="o")
    admin.hdel("{dibs}:tasks", "limited0", "ordered1")
    jobs = q.claim()
    assert ids(jobs) == ["ordered0", "limited1"]
    assert q.complete(jobs[0]) is Verdict.OK
    assert ids(q.claim()) == ["ordered2"]


def test_a_head_that_a_failed_script_left_behind_starts_no_task_twice(q, admin):
    q.put_many(3, fair="f")
    stale = admin.zrange("{dibs}:heads", 0, -1)
    q.take("t0")
    admin.delete("{dibs}:heads")
    admin.zadd("{dibs}:heads", dict.fromkeys(stale, 0))
    assert ids(q.claim()) == ["t1", "t2"]


def test_old_tasks_are_deleted_once_their_slack_is_over(clocked):
    q = clocked
    q.complete(q.start("a", keep=SECOND))
    q.clock.advance(1)
    assert q.exchange(maintenance=True, deletion_slack=SECOND).next_at == q.clock.now + SECOND
    assert q.counts() == {"completed": 1}
    q.clock.advance(1)
    q.exchange(maintenance=True, deletion_slack=SECOND)
    assert q.counts() == {}
