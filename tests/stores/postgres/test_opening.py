import os
import time

import psycopg
import pytest

from dibs.core.exchange import Exchange
from dibs.core.records import Status
from dibs.errors import ConfigError, InvalidTask, StoreFull, StoreUnavailable
from dibs.stores.postgres import wire
from dibs.stores.postgres.connection import Connection
from tests.stores.driver import claim_request, ids, insert_params
from tests.support.relay import Relay
from tests.support.waiting import wait_until

pytestmark = pytest.mark.stores("postgres")


@pytest.mark.parametrize("chosen", [False, True])
def test_a_role_needs_only_a_schema_of_its_own(role, admin, namespace, reach, chosen):
    schema = f"My {namespace}" if chosen else namespace
    admin.execute(f'CREATE SCHEMA "{schema}" AUTHORIZATION {namespace}')
    q = reach(role + f"?schema=My%20{namespace}" * chosen)
    q.complete(q.start("a"))
    assert f'"{schema}"' in q.store.diagnose()[0].message
    q.store.drop()
    admin.execute(f'DROP SCHEMA "{schema}" RESTRICT')


def test_what_will_not_pass_is_a_config_error_without_the_password(role, reach):
    for url, said in [
        (role, "schema that it owns"),
        (role.replace("hunter2", "hunter2x"), "password authentication failed"),
        (role + "_absent", "does not exist"),
        (role.replace("hunter2", "a@hunter2"), "percent-encoded"),
        (role.replace("hunter2", "hunter2/a"), "percent-encoded"),
        (role.replace("hunter2", "hunter2?a"), "percent-encoded"),
        (role.replace("hunter2", "hunter2%zz"), "percent-encoded"),
        (role + "?schema=a$$b", "schema"),
    ]:
        with pytest.raises(ConfigError, match=said) as refusal:
            reach(url).put("a")
        assert "hunter2" not in str(refusal.value)


def test_too_many_connections_and_a_read_only_server_may_pass(role, admin, namespace, reach, url):
    admin.execute(f"ALTER ROLE {namespace} CONNECTION LIMIT 0")
    with pytest.raises(StoreUnavailable, match="too many connections"):
        reach(role).put("a")
    reach(url).put("a")
    for attributes in ("read-write", "any"):
        options = f"?target_session_attrs={attributes}&options=-cdefault_transaction_read_only%3Don"
        with pytest.raises(StoreUnavailable, match="read-only"):
            reach(url + options).exchange()


def test_the_servers_default_isolation_level_does_not_matter(q, reach, url, admin, named):
    q.put("a")
    admin.execute(named("ALTER TABLE @tasks ADD level text DEFAULT current_setting('transaction_isolation')"))
    reach(url + "?options=-cdefault_transaction_isolation%3Dserializable").put("b")
    assert admin.execute(named("SELECT DISTINCT level FROM @tasks")).fetchall() == [("read committed",)]


@pytest.mark.parametrize("text", ["a\0b", "a\ud800"])
def test_text_that_the_server_cannot_hold_is_refused_and_not_cut_short(q, text):
    with pytest.raises(InvalidTask, match="cannot hold"):
        q.put("a", name=text)
    assert q.everything() == []


def test_a_newer_schema_is_left_alone(q, reach, url, admin, named):
    q.put("a")
    admin.execute(named("UPDATE @meta SET version = 99"))
    with pytest.raises(ConfigError, match="upgrade dibs"):
        reach(url).put("b")
    assert ids(q.everything()) == ["a"]


def test_the_servers_report_of_a_full_disk_is_store_full(q, admin, named):
    q.put("a")
    admin.execute(
        named("""
            CREATE FUNCTION @full() RETURNS bool LANGUAGE plpgsql AS 'BEGIN RAISE disk_full; END';
            ALTER TABLE @tasks ADD CONSTRAINT full_disk CHECK (@full()) NOT VALID
        """)
    )
    with pytest.raises(StoreFull, match="free some space"):
        q.put("b")
    admin.execute(named("ALTER TABLE @tasks DROP CONSTRAINT full_disk"))


def test_a_silent_socket_costs_one_deadline(q, reach, url, postgres_server):
    q.put("a")
    with Relay(postgres_server.port) as relay:
        far = reach(url.replace(str(postgres_server.port), str(relay.port)))
        far.get("a")
        relay.silence()
        for _ in ("on an open connection", "while connecting"):
            with pytest.raises(StoreUnavailable, match="in time"):
                far.store.exchange(Exchange(maintenance=True), timeout=0.2)
        relay.heal()
        assert far.status("a") is Status.QUEUED


def test_a_client_that_never_reads_its_reply_holds_no_lock(q, clock):
    q.put_many(8, payload=b"x" * 2_000_000)
    database = q.store._db
    frozen = Connection(database.address.params, time.monotonic() + 30)
    request = wire.encode(wire.exchange(Exchange(claim_request=claim_request(8, max_bytes=2**30))))
    params = b"exchange", b"%d" % clock.now, b"30000", request
    try:
        frozen.raw.send_query_params(database.sql()["serve"].encode(), list(params))
        wait_until(lambda: q.counts() == {"running": 8})
    finally:
        frozen.close()
    q.store.drop()


def test_a_forked_child_leaves_its_parents_connection_alone(q, admin):
    def sessions():
        return set(admin.execute("SELECT pid FROM pg_stat_activity ORDER BY backend_start DESC LIMIT 1"))

    q.put("before")
    ((parents,),) = sessions()
    if not (child := os.fork()):
        try:
            q.store.enqueue([insert_params("child")])
            q.store.close()
        finally:
            os._exit(0)
    os.waitpid(child, 0)
    assert ids(q.claim()) == ["before", "child"]
    assert admin.execute("SELECT FROM pg_stat_activity WHERE pid = %s", [parents]).rowcount


@pytest.mark.parametrize("statement", ["SELECT 1", "SELECT pg_current_xact_id()"])
def test_the_doctor_names_the_transaction_that_holds_vacuum_back(q, url, admin, statement):
    def finding():
        return next(finding for finding in q.store.diagnose() if finding.topic == "vacuum")

    with psycopg.connect(url, application_name="report") as old:
        old.execute(f"SET TRANSACTION ISOLATION LEVEL REPEATABLE READ; {statement}")
        assert finding().level == "ok"
        admin.execute("DO $$ BEGIN FOR i IN 1 .. 10000 LOOP PERFORM txid_current(); COMMIT; END LOOP; END $$")
        held = finding()
        assert held.level == "warning"
        assert f"process {old.info.backend_pid} (role postgres, " in held.message
        assert "application report, open for " in held.message
    assert finding().level == "ok"


def test_the_doctor_names_what_endangers_the_promise(q, reach, url):
    findings = {finding.topic: finding for finding in q.store.diagnose()}
    assert {topic: finding.level for topic, finding in findings.items()} == {
        **dict.fromkeys(("schema", "version", "dead rows", "vacuum", "notifications"), "ok"),
        "persistence": "danger",
    }
    assert "fsync=off" in findings["persistence"].message
