import pytest

import dibs

pytestmark = pytest.mark.stores("sqlite")


def test_shares_are_set_listed_and_cleared(cli, client):
    assert "No share is set" in cli("shares").stdout
    assert cli.json("set-share", "acme", "2.5") == {"key": "acme", "weight": 2.5}
    cli("set-share", "\x1b[31m", "1000000")
    assert cli("shares").stdout.split() == ["KEY", "WEIGHT", r"\x1b[31m", "1,000,000", "acme", "2.5"]
    assert "from 0.01" in cli.error("set-share", "acme", "0")["message"]
    cli("clear-share", "\x1b[31m")
    assert cli.json("shares") == [{"key": "acme", "weight": 2.5}]


def test_a_limit_is_set_listed_and_cleared(cli, client):
    task = client.enqueue("job", limit=dibs.Limit("llm", concurrency=2, rate=5))
    done = cli("set-limit", "llm", "--rate", "500", "--per", "1m")
    assert (done.stdout, done.stderr) == (
        "The limit 'llm' allows 2 at once and 500 per 60s (burst 500).\n",
        "",
    )
    assert "set-limit; the code says 2 at once and 5 per 1s" in cli("limits").stdout
    assert "set by set-limit" in cli("show", task.id).stdout
    assert cli.json("clear-limit", "llm")["rate"] == 5
    assert [limit["override"] for limit in cli.json("limits")] == [None]


def test_a_mistyped_limit_is_pointed_out(cli):
    assert "no task has named the limit 'lml'" in cli("set-limit", "lml", "--concurrency", "1").stderr
    assert "was not set" in cli("clear-limit", "llm").stderr
    assert "give a concurrency" in cli.error("set-limit", "llm")["message"]


def test_delete_asks_and_then_unblocks_an_order_key(cli, client, ended):
    dead = ended("hook", error="no", order="k")
    behind = cli.json("enqueue", "hook", "--order", "k")["id"]
    assert dead in cli("show", behind).stdout
    cli("delete", dead, input="n\n", status=1)
    assert client.claim() is None
    assert cli.json("delete", dead, "--yes") == {"id": dead, "deleted": 1}
    assert client.claim().task.id == behind


def test_enqueue_takes_the_three_options(cli, client):
    flags = [
        "--fair",
        "{t}",
        "--order",
        "o:{t}",
        "--on-dead",
        "continue",
        "--debounce",
        "d:{t}",
        "--quiet",
        "1m",
        "--max-wait",
        "1m",
    ]
    first, second = (cli.json("enqueue", "job", f'{{"t": 7, "n": {n}}}', *flags) for n in (1, 2))
    task = client.get(first["id"])
    assert (second["id"], task.payload["n"]) == (task.id, 2)
    assert (task.run_at - task.created_at).total_seconds() == 60
    shown = [line.split() for line in cli("show", task.id).stdout.splitlines()]
    assert all(pair in shown for pair in (["fair", "7"], ["order", "o:7"], ["debounce", "d:7"]))
    assert "needs --quiet" in cli.error("enqueue", "job", "--debounce", "d", status=2)["message"]
    assert "--order KEY" in cli.error("enqueue", "job", "--on-dead", "block", status=2)["message"]


def test_rows_that_a_pending_task_takes_are_not_counted_as_new(cli, client):
    client.enqueue("job", {"doc": "1"}, debounce=dibs.Debounce("{doc}", 60))
    command = "enqueue", "job", "--from", "-", "--debounce", "{doc}", "--quiet", "60"
    rows = "doc,text\n1,a\n2,b\n2,c\n3,d\n"
    assert "Would enqueue at most 4" in cli(*command, "--dry-run", input=rows).stderr
    assert "--key-field" in cli.error(*command, "--key-field", "text", input=rows)["message"]
    assert cli.json(*command, input=rows) == {"rows": 4, "enqueued": 2, "existing": 2, "dry_run": False}
    assert [task.payload["text"] for task in client.list()] == ["d", "c", "a"]
