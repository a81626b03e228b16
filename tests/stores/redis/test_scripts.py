"""What the scripts cost, which keys they keep, and the numbers that Lua could spoil."""

import re
from importlib.resources import files

import pytest
from msgspec.structs import replace

from dibs.core.exchange import ClaimRequest, Outcome
from dibs.core.key_values import KeyValueWrite
from dibs.core.queries import Query
from dibs.core.records import (
    BATCH_SIZE,
    DAY,
    RESEND_WINDOW,
    SECOND,
    Kind,
    Permit,
    Rule,
    Status,
    Verdict,
    Wait,
)
from dibs.stores import open_store
from dibs.stores.contract import SEQ_BLOCK, Settings
from dibs.stores.redis.scripts import COMMANDS
from tests.stores.driver import Driver, claim_request, completion, ids, insert_params


def commands(admin, action):
    admin.config_resetstat()
    action()
    return sum(stats["calls"] for stats in admin.info("commandstats").values())


def test_a_batch_of_plain_tasks_takes_no_more_commands_than_two(q, admin):
    def cycle(count):
        q.put_many(count, stem=f"t{count}-")
        q.exchange(outcomes=[completion(job) for job in q.claim(count)], claim_request=claim_request(count))

    cycle(3)
    # The zone map takes one for each block of seqs that is filled.
    assert commands(admin, lambda: cycle(900)) <= commands(admin, lambda: cycle(2)) + 900 // SEQ_BLOCK


def test_a_batch_may_be_longer_than_lua_can_unpack(q):
    made = q.put_many(9_000)
    jobs = q.claim(9_000, lease=600)
    assert [job.id for job in jobs] == made
    assert q.exchange(outcomes=[completion(job) for job in jobs]).settled == [Verdict.OK] * 9_000
    assert q.counts() == {"completed": 9_000}


def test_a_total_too_large_for_redis_does_not_stop_a_claim(q):
    q.put_many(200, run_at=-700_000 * DAY)
    assert len(q.claim(200)) == 200
    assert q.tallies()["wait_time"] > 2**62


def test_the_time_is_the_servers_to_the_microsecond(q, admin):
    before = admin.time()
    now = q.store.enqueue([insert_params("a")]).now
    assert before <= divmod(now, SECOND) <= admin.time()
    assert q.get("a").created_at == now


def test_a_task_whose_payload_is_lost_holds_up_no_other(q, admin):
    q.put_many(2)
    admin.hdel("{dibs}:payload", "t0")
    assert [job.payload for job in q.claim()] == [b"", b"{}"]


@pytest.mark.parametrize("damage", [("HDEL",), ("HSET", "junk")])
@pytest.mark.parametrize(
    "options", [{}, {"delay": 1}, {"limits": (Rule("k", 5),)}, {"after": ("parent",)}], ids=str
)
def test_a_damaged_task_holds_up_no_other_and_is_reported(q, admin, damage, options):
    parent = q.start("parent")
    q.put_many(3, **options)
    admin.execute_command(damage[0], "{dibs}:tasks", "t1", *damage[1:])
    assert q.complete(parent) is Verdict.OK
    assert ids(q.claim()) == ["t0", "t2"]
    assert ids(q.everything()) == ["t2", "t0", "parent"]
    finding = q.store.diagnose()[0]
    assert finding.level == "danger" and "'t1'" in finding.message


def test_a_damaged_running_task_does_not_fail_the_outcomes_beside_it(q, admin):
    q.put_many(3)
    jobs = q.claim()
    admin.hset("{dibs}:tasks", "t1", "junk")
    settled = q.exchange(outcomes=[completion(job) for job in jobs]).settled
    assert settled == [Verdict.OK, Verdict.MISSING, Verdict.OK]


def test_a_steady_exchange_of_plain_tasks_looks_for_no_maintenance(q, admin):
    q.put_many(4)
    outcomes = [completion(job) for job in q.claim(2)]
    admin.config_resetstat()
    assert ids(q.exchange(outcomes=outcomes, claim_request=claim_request(2), maintenance=True).jobs) == [
        "t2",
        "t3",
    ]
    # One for the lane, and one for the earliest lease.
    assert admin.info("commandstats")["cmdstat_zrange"]["calls"] == 2


def test_an_exchange_without_maintenance_reads_no_wake_time(q, admin):
    q.put_many(4)
    outcomes = [completion(job) for job in q.claim(2)]
    q.put("later", delay=DAY)
    admin.config_resetstat()
    assert ids(q.exchange(outcomes=outcomes, claim_request=claim_request(2)).jobs) == ["t2", "t3"]
    stats = admin.info("commandstats")
    assert stats["cmdstat_zrange"]["calls"] == 1
    assert "cmdstat_exists" not in stats


def test_maintenance_reads_only_the_indexes_that_have_something_due(clocked, admin):
    q = clocked
    q.tick()
    q.put("a", delay=SECOND)
    q.clock.advance(1)
    admin.connection_pool.connection_kwargs["encoding_errors"] = "replace"
    with admin.monitor() as monitor:
        q.exchange(maintenance=True)
        admin.echo("done")
        heard = list(iter(lambda: monitor.next_command()["command"], "ECHO done"))
    read = {command.split()[1] for command in heard if command.startswith("ZRANGE {dibs}:wake:")}
    assert read == {"{dibs}:wake:timer", "{dibs}:wake:leased"}


def test_the_tombstones_of_a_busy_second_are_small_and_all_go(clocked, admin):
    q, count = clocked, 5 * BATCH_SIZE
    q.put_many(count, keep=0)
    q.exchange(outcomes=[completion(job) for job in q.claim(count)])
    q.tick()
    keys = admin.keys("*tombstones*")
    assert (len(keys), admin.hlen("{dibs}:tombstones")) == (3, 2 * count)
    assert sum(admin.memory_usage(key, samples=0) for key in keys) < 300 * count

    q.clock.advance(RESEND_WINDOW / SECOND + 1)
    q.exchange(maintenance=True)
    assert 0 < admin.hlen("{dibs}:tombstones") < count
    q.exchange(maintenance=True)
    assert admin.keys("*tombstones*") == []


def test_a_claim_that_is_not_all_plain_reads_its_payloads_once(q, admin):
    q.put("plain")
    q.put("unusual", expires=DAY)
    with admin.monitor() as monitor:
        assert ids(q.exchange(claim_request=claim_request(2)).jobs) == ["plain", "unusual"]
        admin.echo("done")
        heard = list(iter(lambda: monitor.next_command()["command"], "ECHO done"))
    assert sum(command.startswith("HMGET {dibs}:payload") for command in heard) == 1


def test_a_task_that_continues_is_claimed_in_the_same_exchange_with_its_new_bytes(q):
    job = q.start("a", spec=b"old")
    outcome = Outcome("a", job.token, Kind.CONTINUED, Status.QUEUED, payload=b"next", spec=b"new")
    [again] = q.exchange(outcomes=[outcome], claim_request=claim_request()).jobs
    assert (again.payload, again.spec) == (b"next", b"new")


def test_exchanges_without_maintenance_heed_a_pause(q):
    q.put("a")
    q.store.pause("default", "", True)
    assert [q.exchange(claim_request=claim_request()).jobs for _ in range(2)] == [[], []]


def test_exchanges_without_maintenance_settle_the_edges_that_another_call_left(q):
    q.put("parent")
    q.put_many(3 * BATCH_SIZE - 1, after=("parent",))
    q.cancel("parent")
    assert [q.exchange().more for _ in range(2)] == [True, False]
    assert q.counts() == {"cancelled": 1, "upstream_failed": 3 * BATCH_SIZE - 1}


def test_a_task_that_is_resent_after_it_was_deleted_is_passed_over(q):
    q.complete(q.start("a"))
    assert q.delete("a") is Verdict.OK
    assert (q.put("a"), q.get("a")) == (None, None)


def test_queued_and_running_tasks_are_listed_apart_though_they_share_an_index(q):
    def pages(status, **where):
        found = []
        while page := q.store.find(Query(status, before=found[-1].seq if found else None, limit=2, **where)):
            assert len(page) <= 2
            found += page
        return ids(found)

    queued = q.put_many(3, stem="q")
    running = q.put_many(5, stem="r", priority=1) + q.put_many(3, stem="o", name="other", priority=1)
    assert ids(q.claim(8)) == running
    assert pages(Status.QUEUED) == queued[::-1]
    assert pages(Status.RUNNING) == running[::-1]
    assert pages(Status.RUNNING, name="job") == running[4::-1]
    assert q.counts() == {"queued": 3, "running": 8}


@pytest.mark.parametrize("size", [0, 64, 65, 300])
def test_a_result_is_kept_when_its_task_is_rewritten_and_goes_with_a_replay(clocked, size):
    q = clocked
    result = b"\xff" * size
    q.complete(q.start("replayed"), result)
    q.complete(q.start("parent", keep=SECOND), result)
    assert q.get("replayed").result == result
    assert q.replay("replayed") is Verdict.OK
    assert q.get("replayed").result is None
    # The child needs it, so its deletion is put off.
    q.put("child", after=("parent",))
    q.tick(2)
    assert q.get("parent").result == result


def test_the_plain_paths_do_what_the_general_ones_do(server, stack, clock):
    def story(namespace, general):
        q = Driver(open_store(Settings(server.url, namespace, 30, clock)), clock)
        stack.callback(q.store.close)
        options = [{}, {"priority": 5, "keep": DAY}, {"priority": -1, "max_attempts": 9}, {"digest": "d"}]
        options[1]["labels"] = ("x", "y")
        limited = {"fair": "f", "cost": 2.0, "limits": (Rule("z", 9), Rule("k", 0, 9.0, SECOND, 9.0))}
        for name in ("a", "b"):
            inserts = [
                insert_params(f"{name}{n}", name, spec=b"s" * (n % 2), **o) for n, o in enumerate(options)
            ]
            # A time that is given, like a pause of any queue, takes the general path.
            inserts = [replace(d, run_at=clock.now) if general else d for d in inserts]
            for some in [inserts] if name == "a" else [[d] for d in inserts]:
                q.store.enqueue(some)
        others = [
            insert_params(f"c{n}", "c", f"q{n % 2}", run_at=clock.now if general else None, **limited)
            for n in range(3)
        ]
        q.store.enqueue(others)
        q.store.pause("another", "", general)
        jobs = []
        for turn in range(3):
            clock.advance(1)
            tokens = [f"{turn}-{n}" for n in range(3)]
            jobs += q.exchange(
                claim_request=ClaimRequest("s", turn, "w", DAY, tokens, {"a": 7, "b": None})
            ).jobs
        running = q.store.dump(0, 99), q.limit_states(), q.store.groups()
        clock.advance(1)
        # So does an outcome that is not the first for its task.
        refused = [replace(completion(job), token="stale") for job in jobs if general]
        next_at = q.exchange(outcomes=refused + [completion(job) for job in jobs], maintenance=True).next_at
        return jobs, running, next_at, q.store.dump(0, 99), q.counts(), {**q.tallies(), "stale": 0}

    began = clock.now
    plain = story("plain", False)
    clock.now = began
    assert story("general", True) == plain
    assert ids(plain[0]) == ["a1", "b1", "a0", "a3", "b0", "b3", "a2", "b2"]


@pytest.fixture
def busy(clocked, admin):
    """A store that has used every kind of key."""
    q = clocked
    job = q.start("a", unique="u", spec=b"s", limits=(Rule("k", 1, 1.0, SECOND, 1.0),))
    q.put("b", limits=(Rule("k", 1),), expires=DAY)
    q.put("c", after=("a",))
    q.save_step("a", job.token, "s", b"v", [insert_params("d", delay=DAY)])
    q.store.watch("a", job.token, ["d"])
    q.progress("a", job.token, b"half")
    q.store.write_key_values([KeyValueWrite("kind", "name", b"v", 1, SECOND, due_at=0)])
    q.write(job, lines=[b"line"], appends=[("stream", b"chunk")], acquire=[Permit("s", (Rule("p", 1),))])
    q.publish("channel", b"message")
    q.suspend(q.start("reader", priority=1), None, wait=Wait(channels={"quiet": 0}))
    q.complete(q.start("e", spawned_by="a", labels=("run",)))
    q.put("grandchild", name="other", spawned_by="e")
    q.put("costly", limits=(Rule("k", 1, 1.0, SECOND, 1.0),), cost=2.0, fair="f")
    q.put("debounced", name="other", order="o", debounce="d")
    q.put_many(SEQ_BLOCK, "ordered", name="other", order="o")
    q.store.enqueue([insert_params(f"keyed{n}", "other", fair=f"f{n}") for n in range(9)])
    assert q.claim(names={"job": None}) == []
    q.cancel("a")
    assert {b"{dibs}:waiters", b"{dibs}:backlog"} <= set(admin.keys())
    return q


def test_keys_share_one_hash_tag_never_expire_and_go_with_a_drop(busy, admin):
    assert {(key[:7], admin.ttl(key)) for key in admin.scan_iter()} == {(b"{dibs}:", -1)}
    admin.set("other", "kept")
    busy.store.drop()
    assert admin.keys() == [b"other"]


def test_nothing_of_a_task_is_left_once_it_is_forgotten(busy, admin):
    for task in busy.everything():
        busy.cancel(task.id)
    for seconds in (38 * DAY / SECOND, 3_600, 3_600, RESEND_WINDOW / SECOND):
        busy.tick(seconds)
    assert sorted(admin.keys()) == [b"{dibs}:known_lanes", b"{dibs}:meta", b"{dibs}:tallies:7:defaultjob"]


def test_every_script_has_a_header_with_its_keys_arguments_and_reply():
    scripts = [
        path for path in (files("dibs.stores.redis") / "lua").rglob("*.lua") if path.parent.name != "include"
    ]
    header = r"(-- .+\n)+--\n-- Keys: .+\n(--  .+\n)*-- Arguments: .+\n(--  .+\n)*-- Reply: .+"
    assert len(scripts) > 20
    assert [path.name for path in scripts if not re.match(header, path.read_text())] == []


def test_the_permission_check_covers_every_command_that_the_scripts_use():
    folder = files("dibs.stores.redis") / "lua"
    # A drop need not be atomic, and a notification may be lost.
    sources = [path for path in folder.rglob("*.lua") if path.stem != "drop"]
    used = {
        name
        for path in sources
        for name in re.findall(r"(?:call|run|write)\((?:paused and )?'([A-Z]+)'", path.read_text())
    }
    assert used - {"PUBLISH"} == {command.split()[0] for command in COMMANDS}
