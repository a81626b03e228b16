import sys
from concurrent.futures import ThreadPoolExecutor
from datetime import UTC, datetime, timedelta

import pytest

from dibs import Task
from tests.support.waiting import wait_until

pytestmark = pytest.mark.shared

APP = """
import dibs

app = dibs.App()

@app.task(queue="billing", max_attempts=7, priority=2)
def charge(order: int) -> None: ...
"""


def test_enqueue_prints_only_the_id(cli, client):
    task = client.get(cli("enqueue", "mail", '{"to": "Zoë"}').stdout.removesuffix("\n"))
    assert (task.name, task.payload) == ("mail", {"to": "Zoë"})


def test_json_has_the_fields_of_a_task(cli):
    task = cli.json("enqueue", "mail")
    assert list(task) == list(Task.__struct_fields__)
    assert cli.json("show", task["id"]) == task


def test_every_option_reaches_the_task(cli, client):
    parents = [client.enqueue("a").id, client.enqueue("b").id]
    flags = (
        "--queue q --priority -4 --delay 1h30m --max-attempts 9 --backoff 5s --timeout 2m --key k --unique u "
        f"--after {parents[0]} --after {parents[1]} --on-upstream-failure run --expires 1d --keep 0 "
        "--limit llm --concurrency 2 --rate 10 --per 1m --burst 20 --cost 15"
    )
    task = client.get(cli.json("enqueue", "mail", *flags.split())["id"])
    assert (task.queue, task.priority, task.max_attempts, task.key, task.unique) == ("q", -4, 9, "k", "u")
    assert (task.after, task.run_at - task.created_at) == (tuple(parents), timedelta(minutes=90))
    (record,) = client._session.store.get([task.id])
    assert (record.keep, record.expires, record.runs_after_failure, record.cost) == (
        0,
        86_400_000_000,
        True,
        15,
    )
    assert b'"backoff":[5.0,' in record.spec and b'"timeout":120.0' in record.spec
    (rule,) = record.limits
    assert (rule.key, rule.concurrency, rule.rate, rule.per, rule.burst) == ("llm", 2, 10, 60_000_000, 20)


def test_run_at_keeps_its_time_zone(cli, client):
    task = cli.json("enqueue", "mail", "--run-at", "2100-01-01T09:00+02:00")
    assert client.get(task["id"]).run_at == datetime(2100, 1, 1, 7, tzinfo=UTC)


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
@pytest.mark.stores("sqlite")  # Reading the input does not depend on the store.
def test_the_payload_can_come_from_standard_input(cli, encoding):
    task = cli.json("enqueue", "mail", "-", input='{"to": "Zoë"}'.encode(encoding))
    assert task["payload"] == {"to": "Zoë"}


def test_a_key_conflict_names_the_task(cli):
    first = cli.json("enqueue", "mail", "--key", "k")
    error = cli.error("enqueue", "mail", '{"n": 1}', "--key", "k")
    assert (error["type"], error["task_id"]) == ("KeyConflict", first["id"])


@pytest.mark.parametrize(
    ("args", "status", "cause"),
    [
        (["a", "{to: 1}"], 2, "line 1, column 2"),
        (["a", ""], 2, "not JSON"),
        (["a", '{"x": NaN}'], 2, "NaN is not a finite number"),
        (["a", '{"x": 1e999}'], 2, "1e999 is not a finite number"),
        (["a", '{"x": 1, "x": 2}'], 2, "'x' is given twice"),
        (["a", "[" * 100_000], 2, "nested too deeply"),
        (["a", "[1]"], 2, "must be an object"),
        (["a", '{"x": "\\ud800"}'], 1, "cannot be stored"),
        ([""], 1, "name: must not be empty"),
        (["a\udcff"], 1, "lone surrogate"),
        (["a", "--delay", "soon"], 2, "'--delay': 'soon' is not a duration"),
        (["a", "--delay", "nan"], 2, "not a duration"),
        (["a", "--delay", "-1"], 2, "not a duration"),
        (["a", "--run-at", "2100-01-01"], 2, "no time zone"),
        (["a", "--run-at", "noon"], 2, "not an ISO 8601 time"),
        (["a", "--cost", "nan"], 1, "cost: must be a finite number"),
        (["a", "--rate", "5"], 2, "--limit KEY"),
        (["a", "--after", "abc"], 1, "no task has that id"),
        (["a", "--prioirty", "1"], 2, "--priority"),
    ],
    ids=lambda value: ascii(value)[:30],
)
@pytest.mark.stores("sqlite")  # The input is refused before any store sees it.
def test_bad_input_names_the_cause_and_stores_nothing(cli, client, args, status, cause):
    assert cause in cli("enqueue", *args, status=status).stderr
    assert cause in cli.error("enqueue", *args, status=status)["message"]
    assert client.count() == 0


def test_an_app_checks_the_payload_and_applies_its_options(cli, client, tmp_path, monkeypatch, namespace):
    (tmp_path / f"{namespace}.py").write_text(APP)
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "path", list(sys.path))
    app = ("--app", f"{namespace}:app")

    assert "order" in cli.error("enqueue", "charge", '{"order": "seven"}', *app)["message"]
    assert "it has charge" in cli.error("enqueue", "chrage", *app)["message"]
    assert cli.error("enqueue", "charge", "--app", "no_such_module:app")["type"] == "ConfigError"
    assert client.count() == 0
    cli("enqueue", "charge", '{"order": 7}', "--priority", "0", *app)
    (task,) = client.list()
    assert (task.queue, task.max_attempts, task.priority) == ("billing", 7, 0)


def test_enqueue_can_wait_for_the_result(cli, client):
    def work():
        claim = wait_until(client.claim)
        client.complete(claim.task, claim.token, {"sum": 3})

    with ThreadPoolExecutor() as pool:
        pool.submit(work)
        assert cli("enqueue", "add", "--wait").stdout == '{"sum": 3}\n'


def test_wait_fails_with_the_task(cli, ended):
    assert cli.json("wait", ended("good", result=5))["result"] == 5
    bad = ended("bad", error="card declined")
    assert "card declined" in cli("wait", bad, status=1).stderr
    assert cli.json("wait", bad, status=1)["status"] == "dead_letter"


def test_a_wait_that_times_out_says_why(cli):
    error = cli.error("enqueue", "add", "--wait-timeout", "10ms")
    assert error["type"] == "TimeoutError"
    assert "within 10ms" in error["message"] and "no live worker" in error["message"]
