"""What the scripts cost, which keys they keep, and the numbers that Lua could spoil."""

import re
from importlib.resources import files

import pytest

from dibs.records import DAY, RESEND_WINDOW, SECOND, Rule, Verdict
from dibs.stores import open_store
from dibs.stores.contract import Settings
from dibs.stores.redis.scripts import COMMANDS
from tests.stores.driver import Driver, completion, demand, draft


def commands(admin, action):
    admin.config_resetstat()
    action()
    return sum(stats["calls"] for stats in admin.info("commandstats").values())


def test_a_batch_of_plain_tasks_takes_no_more_commands_than_two(q, admin):
    def cycle(count):
        q.put_many(count, stem=f"t{count}-")
        q.exchange(outcomes=[completion(job) for job in q.claim(count)], demand=demand(count))

    cycle(1)
    assert commands(admin, lambda: cycle(900)) <= commands(admin, lambda: cycle(2))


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
    now = q.store.enqueue([draft("a")]).now
    assert before <= divmod(now, SECOND) <= admin.time()
    assert q.get("a").created_at == now


def test_a_task_whose_payload_is_lost_holds_up_no_other(q, admin):
    q.put_many(2)
    admin.hdel("{dibs}:payload", "t0")
    assert [job.payload for job in q.claim()] == [b"", b"{}"]


@pytest.fixture
def busy(server, stack, clock):
    """A store that has used every kind of key."""
    q = Driver(open_store(Settings(server.url, "dibs", 30, clock)), clock)
    stack.callback(q.store.close)
    job = q.start("a", unique="u", spec=b"s", limits=(Rule("k", 1, 1.0, SECOND, 1.0),))
    q.put("b", limits=(Rule("k", 1),), expires=DAY)
    q.put("c", after=("a",))
    q.store.save_step("a", job.token, "s", b"v", [draft("d", delay=DAY)])
    q.store.watch("a", job.token, ["d"])
    q.store.progress("a", job.token, b"half")
    q.store.put_cell("kind", "name", b"v", SECOND)
    q.complete(q.start("e"))
    q.cancel("a")
    return q


def test_keys_share_one_hash_tag_never_expire_and_go_with_a_drop(busy, admin):
    assert {(key[:7], admin.ttl(key)) for key in admin.scan_iter()} == {(b"{dibs}:", -1)}
    admin.set("other", "kept")
    busy.store.drop()
    assert admin.keys() == [b"other"]


def test_nothing_of_a_task_is_left_once_it_is_forgotten(busy, admin):
    busy.cancel("b")
    busy.cancel("d")
    for seconds in (31 * DAY / SECOND, 3_600, 3_600, RESEND_WINDOW / SECOND):
        busy.tick(seconds)
    busy.claim()
    assert sorted(admin.keys()) == [b"{dibs}:lanes", b"{dibs}:meta", b"{dibs}:tallies:7:defaultjob"]


def test_the_permission_check_covers_every_command_that_the_scripts_use():
    folder = files("dibs.stores.redis") / "lua"
    # A drop need not be atomic, and a hint may be lost.
    sources = [*folder.glob("include/*.lua"), *(path for path in folder.glob("*.lua") if path.stem != "drop")]
    used = {
        name
        for path in sources
        for name in re.findall(r"(?:call|run|write)\((?:paused and )?'([A-Z]+)'", path.read_text())
    }
    assert used - {"PUBLISH"} == {command.split()[0] for command in COMMANDS}
