"""The server forgets its scripts, restarts, is demoted, is busy or runs out of memory."""

import contextlib
from concurrent.futures import ThreadPoolExecutor

import pytest
import redis

from dibs.core.records import SECOND, Status, Verdict
from dibs.errors import StoreFull, StoreUnavailable
from tests.stores.driver import ids, insert_params
from tests.support.redis_groups import administer
from tests.support.waiting import free_port, wait_until


def test_flushed_scripts_are_loaded_again_unnoticed(q, admin):
    q.complete(q.start("a"))
    admin.script_flush()
    q.complete(q.start("b"))
    assert q.counts() == {"completed": 2}


def test_a_claim_outlives_a_crash_of_the_server(serve, connect):
    server = serve("--appendonly", "yes", "--appendfsync", "always")
    q = connect(server.url)
    job = q.start("a")
    server.restart()
    assert q.complete(job) is Verdict.OK
    assert q.start("b").fence > job.fence

    server.kill()
    with pytest.raises(StoreUnavailable, match="cannot reach"):
        q.put("c")
    server.start()
    assert q.counts() == {"completed": 1, "running": 1}


def test_a_demoted_primary_refuses_whole_and_loses_its_connection(q, admin):
    job = q.start("a")
    admin.replicaof("127.0.0.1", free_port())
    with pytest.raises(StoreUnavailable, match="READONLY"):
        q.complete(job)
    wait_until(lambda: len(admin.client_list()) == 1)
    admin.config_set("replica-serve-stale-data", "no")
    with pytest.raises(StoreUnavailable, match="MASTERDOWN"):
        q.get("a")
    admin.replicaof("no", "one")
    assert (q.status("a"), q.complete(job)) == (Status.RUNNING, Verdict.OK)


def test_a_server_busy_with_a_script_is_unavailable(q, admin):
    q.put("a")
    admin.config_set("busy-reply-threshold", 10)

    with ThreadPoolExecutor(1) as pool:
        pool.submit(admin.eval, "while true do end", 0)
        try:
            with pytest.raises(StoreUnavailable, match="BUSY"):
                wait_until(lambda: q.get("a") is None)
        finally:
            with contextlib.suppress(redis.ResponseError):
                admin.script_kill()
    q.take("a")


def test_a_server_that_is_loading_is_unavailable_until_it_has_loaded(serve, connect, stack):
    options = "--enable-debug-command yes --loading-process-events-interval-bytes 1024 --rdbcompression no"
    server = serve(*options.split())
    q, admin = connect(server.url), stack.enter_context(administer(server))
    job = q.start("a")
    admin.mset({f"ballast{n}": "x" * 2_000 for n in range(1_000)})
    admin.config_set("key-load-delay", 20_000)

    with ThreadPoolExecutor(1) as pool:
        pool.submit(admin.execute_command, "DEBUG", "RELOAD")
        try:
            with pytest.raises(StoreUnavailable, match="LOADING"):
                wait_until(lambda: q.get("a") is None)
            with pytest.raises(StoreUnavailable, match="LOADING"):
                q.complete(job)
        finally:
            admin.config_set("key-load-delay", 0)
    assert (q.status("a"), q.complete(job)) == (Status.RUNNING, Verdict.OK)


def test_a_full_server_refuses_new_tasks_and_goes_on_with_the_rest(q, admin):
    q.put_many(3)
    job = q.take("t0")
    admin.config_set("maxmemory", 1)
    for adding in (
        lambda: q.put("new"),
        lambda: q.save_step("t0", job.token, "spawn", b"v", [insert_params("new")]),
        lambda: q.set_value("tick", inserts=(insert_params("new"),)),
    ):
        with pytest.raises(StoreFull, match="maxmemory"):
            adding()

    q.store.close()
    assert q.renew(job)[0] is q.log("t0", job.token, b"line") is Verdict.OK
    assert q.save_step("t0", job.token, "s", b"v")[0] is Verdict.OK
    assert q.set_value("w", kind="worker", ttl=SECOND)
    assert q.complete(job) is q.retry(q.take("t1"), 99) is q.cancel("t2") is q.delete("t0") is Verdict.OK
    assert (ids(q.everything()), q.values()) == (["t2", "t1"], {})
    q.audit()
    admin.config_set("maxmemory", 0)
    q.start("new")
