"""URLs, settings and grants as hosted services and their users have them."""

import asyncio
from urllib.parse import quote

import psycopg
import pytest

from dibs.core.records import Rule, Verdict
from dibs.errors import ConfigError
from tests.stores.driver import ids, insert_params, step_write

pytestmark = pytest.mark.stores("postgres")

AWKWARD = "漢\\'%s\"NULL"
SETTINGS = [
    "standard_conforming_strings=off backslash_quote=off array_nulls=off transform_null_equals=on",
    "bytea_output=escape DateStyle=German IntervalStyle=sql_standard extra_float_digits=-15",
    "client_encoding=LATIN1 default_transaction_isolation=serializable quote_all_identifiers=on",
    "client_encoding=SQL_ASCII search_path=pg_catalog statement_timeout=60s client_min_messages=debug1",
]


@pytest.mark.parametrize("settings", SETTINGS)
def test_session_settings_change_nothing(q, reach, url, settings, capfd):
    url += "?options=" + quote(" ".join(f"-c{setting}" for setting in settings.split()))
    far, rule = reach(f"{url}&schema=public"), Rule(AWKWARD, 0, 1 / 3, 1_000_000, 7 / 3)
    far.put("a", name=AWKWARD, payload=b"\\\0\xff'")
    with psycopg.connect(url) as connection:
        far.store.enqueue(
            [insert_params("b", AWKWARD, after=("a",), unique=AWKWARD, limits=(rule,))], connection
        )
    job = far.take("a")
    saved = step_write(job.id, job.token, AWKWARD, b"\\", [insert_params("c", AWKWARD)])
    verdict, step = far.store.atomic(job.id, job.token, AWKWARD, lambda _: saved, 60)
    assert (job.name, job.payload, verdict, step.name) == (AWKWARD, b"\\\0\xff'", Verdict.OK, AWKWARD)
    far.complete(job)
    assert sorted(ids(far.claim())) == ["b", "c"]
    assert (far.limit_states()[AWKWARD].rule, far.counts()) == (rule, {"completed": 1, "running": 2})
    assert far.store.diagnose()[0].level == "ok"
    assert capfd.readouterr().err == ""


def test_an_asynchronous_connection_may_have_any_encoding(q, url):
    async def enqueue():
        async with await psycopg.AsyncConnection.connect(url, client_encoding="LATIN1") as connection:
            await q.store.aenqueue([insert_params("a", AWKWARD)], connection)

    asyncio.run(enqueue())
    assert q.get("a").name == AWKWARD


@pytest.mark.parametrize(
    ("scheme", "query"),
    [
        ("postgresql+psycopg", "options=-c+statement_timeout%3D60s"),
        ("postgresql+psycopg2", "sslmode=prefer&channel_binding=prefer"),
        ("postgresql+asyncpg", "ssl=prefer&prepared_statement_cache_size=0"),
        ("postgis", "ssl=false&currentSchema=public"),
        ("postgres", "pgbouncer=true&connection_limit=1&supa=base-pooler.x&schema=public"),
    ],
)
def test_the_urls_of_other_libraries_reach_the_same_queue(q, reach, url, scheme, query):
    reach(f"{url.replace('postgresql', scheme)}?{query}").put("a")
    assert ids(q.claim()) == ["a"]


@pytest.mark.parametrize("query", ["ssl=require", "ssl=True", "sslmode=no-verify"])
def test_another_spelling_of_tls_still_requires_it(reach, url, query):
    with pytest.raises(ConfigError, match="does not support SSL"):
        reach(f"{url}?{query}").put("a")


def test_the_doctor_names_the_roles_that_default_privileges_let_in(reach, url, admin, namespace):
    admin.execute(f"""
        CREATE ROLE {namespace}_anon; CREATE ROLE {namespace}_rpc; CREATE SCHEMA {namespace};
        ALTER DEFAULT PRIVILEGES IN SCHEMA {namespace} GRANT ALL ON TABLES TO {namespace}_anon;
        ALTER DEFAULT PRIVILEGES IN SCHEMA {namespace} GRANT ALL ON FUNCTIONS TO {namespace}_rpc
    """)
    store = reach(f"{url}?schema={namespace}").store

    def grants():
        return [(one.level, one.message) for one in store.diagnose() if one.topic == "grants"]

    ((level, message),) = grants()
    assert level == "warning"
    assert f"the tables to {namespace}_anon and on the functions to {namespace}_rpc." in message
    admin.execute(f"DROP OWNED BY {namespace}_anon, {namespace}_rpc")
    assert grants() == []
    admin.execute(f"GRANT SELECT ON ALL TABLES IN SCHEMA {namespace} TO PUBLIC")
    assert "the tables to PUBLIC." in grants()[0][1]
    admin.execute(f"DROP SCHEMA {namespace} CASCADE; DROP ROLE {namespace}_anon, {namespace}_rpc")
