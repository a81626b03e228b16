import os
import pty
import re
from contextlib import suppress

import pytest

from dibs import NewTask, TaskError

pytestmark = pytest.mark.stores("sqlite")

HOSTILE = "[/b]:x:\x1b]0;t\x07\x9b2J\r\n\u202e!"
ESCAPED = r"[/b]:x:\x1b]0;t\x07\x9b2J\r\n\u202e!"


def on_a_terminal(cli, *args, columns):
    """What a real terminal is sent, less the colours."""
    ours, theirs = pty.openpty()
    with cli.start(*args, stdout=theirs, env={"COLUMNS": str(columns), "TERM": "xterm"}) as process:
        os.close(theirs)
        sent = b""
        with suppress(OSError):
            while chunk := os.read(ours, 65_536):
                sent += chunk
        os.close(ours)
        assert process.wait() == 0, process.stderr.read()
    return re.sub(r"\x1b\[[0-9;]*m", "", sent.decode()).replace("\r\n", "\n")


@pytest.fixture
def hostile(client):
    task = client.enqueue(HOSTILE, {HOSTILE: HOSTILE}, queue=HOSTILE, key=HOSTILE)
    client.enqueue(HOSTILE, after=task)
    client.log(task, HOSTILE, **{HOSTILE: HOSTILE})
    client.signal(task, HOSTILE, HOSTILE)
    client.fail(task, client.claim(HOSTILE).token, TaskError(HOSTILE, HOSTILE, HOSTILE), retry=False)
    client.enqueue(HOSTILE, {HOSTILE: HOSTILE})
    return task.id


def test_users_text_cannot_control_the_terminal(cli, hostile):
    for args in (["show", hostile], ["list"], ["stats"], ["claim"]):
        text = cli(*args).output
        assert ESCAPED in text and text.replace("\n", "").isprintable()
    assert cli("wait", hostile, status=1).output.replace("\n", "").isprintable()
    assert cli("show", hostile, "--json").stdout.rstrip("\n").isprintable()
    assert cli.json("show", hostile)["payload"] == {HOSTILE: HOSTILE}


def test_users_text_is_not_markup_in_a_drawn_table(cli, hostile):
    text = on_a_terminal(cli, "list", columns=300)
    assert ESCAPED in text and text.replace("\n", "").isprintable()


@pytest.mark.parametrize("columns", [80, 45])
def test_a_narrow_terminal_keeps_ids_whole(cli, client, columns):
    task = client.enqueue("日本語のタスク", {"text": "x" * 100}, queue="q")
    text = on_a_terminal(cli, "list", columns=columns)
    assert task.id in text and task.name in text and "queued" in text
    assert ("STATUS" in text) == (columns == 80)
    assert columns == 45 or max(map(len, text.splitlines())) <= 80


def test_what_a_terminal_cannot_encode_is_escaped(cli, client):
    task = client.enqueue("café ☕", {"to": "日本"})
    assert "café ☕" in cli("list").stdout
    assert r"café \u2615" in cli("list", charset="latin-1").stdout
    assert r"caf\xe9 \u2615" in cli("show", task.id, charset="ascii").stdout
    assert cli.json("show", task.id, charset="ascii")["payload"] == {"to": "日本"}


def test_a_closed_pipe_ends_the_command_quietly(cli, client):
    client.enqueue_many(NewTask("a") for _ in range(3))
    with cli.start("list") as process:
        process.stdout.close()
        assert (process.stderr.read(), process.wait()) == ("", 1)


@pytest.mark.skipif(not os.path.exists("/dev/full"), reason="needs Linux's /dev/full")
def test_a_full_disk_is_a_message(cli):
    with open("/dev/full", "w") as full, cli.start("stats", stdout=full) as process:
        assert (process.stderr.read(), process.wait()) == ("Error: [Errno 28] No space left on device\n", 1)
