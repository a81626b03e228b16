import pytest

pytestmark = pytest.mark.shared


def test_resume_says_what_is_still_paused(cli, client):
    client.enqueue("send", queue="mail")
    assert cli.json("pause", "--queue", "mail") == {"pauses": [{"queue": "mail", "name": None}]}
    assert client.claim() is None
    assert "Paused: all tasks on the queue 'mail'" in cli("stats").stdout
    assert cli("resume", "--name", "send").stdout.splitlines() == [
        "No pause matches.",
        "Still paused: all tasks on the queue 'mail'.",
    ]
    assert cli("resume").stdout == "Resumed all tasks on the queue 'mail'.\n"
    assert client.claim() is not None


def test_a_signal_is_kept_once(cli, client):
    task = client.enqueue("publish")
    cli("signal", task.id, "approval", '{"by": "ann"}')
    assert [(step.name, step.value) for step in client.inspect(task).steps] == [("approval", {"by": "ann"})]
    assert cli.error("signal", task.id, "approval", "false")["type"] == "InvalidState"


def test_an_exact_resume_leaves_narrower_pauses(cli, client):
    client.pause("mail")
    client.pause("mail", "send")
    assert cli.json("resume", "--queue", "mail", "--exact") == {"pauses": [{"queue": "mail", "name": "send"}]}
