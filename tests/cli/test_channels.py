import json

import pytest

import dibs

pytestmark = pytest.mark.stores("sqlite")


def test_publish_and_read(cli):
    assert cli("read", "box").stdout == "No messages.\n"
    for value in ('"a\\u001b"', "2", "2"):
        cli("publish", "box", value, "--keep", "1h", "--request-id", value)
    first, second = cli.json("read", "box")["messages"]
    assert (first["value"], second["value"]) == ("a\x1b", 2)
    assert cli("read", "box", "--limit", "1").stdout.endswith('  "a\\u001b"\n')
    assert cli.json("read", "box", "--after", second["cursor"], "--wait", "10ms") == {"messages": []}


def test_stream_prints_text_safely_and_says_how_the_task_ended(cli, app):
    @app.task(max_attempts=1)
    def job():
        for value in ("one ", "two\n\x1b[2J", {"n": 3}, "four"):
            dibs.context().emit(value)
        raise ValueError("no luck")

    ref = job.enqueue()
    dibs.Worker(app).run(until_idle=True)
    shown = cli("stream", ref.id, status=1)
    assert shown.stdout == 'one two\n\\x1b[2J\n{"n": 3}\nfour\n'
    assert "no luck" in shown.stderr
    after = list(ref.stream())[2].cursor
    assert json.loads(cli("stream", ref.id, "--after", after, "--json", status=1).stdout)["value"] == "four"
