import io
import json

import pytest

pytestmark = pytest.mark.shared


def test_one_refusal_does_not_stop_the_other_ids(cli, client, ended):
    done, queued = ended("done"), client.enqueue("a")
    result = cli("cancel", done, "nosuchid", queued.id, "--reason", "typo", "--json", status=1)
    refusals = [json.loads(line)["error"]["type"] for line in result.stderr.splitlines()]
    assert refusals == ["InvalidState", "TaskNotFound"]
    assert json.loads(result.stdout)["error"]["message"] == "typo"
    assert cli.json("replay", queued.id)["status"] == "queued"


@pytest.mark.parametrize("answer", ["", "\n", "n\n", "yesterday\n"])
@pytest.mark.parametrize("command", ["cancel", "replay", "purge"])
@pytest.mark.stores("sqlite")  # The prompt does not depend on the store.
def test_nothing_changes_without_a_yes(cli, client, ended, command, answer):
    ended("a", error="boom")
    client.enqueue("a")
    before = client.list()
    result = cli(command, "--all", input=answer, status=1)
    assert " 1 task (" in result.stderr and "--yes" in result.stderr
    assert client.list() == before


def test_a_filter_changes_what_it_counted(cli, client, ended):
    for name in ("a", "a", "b"):
        ended(name, error="boom")
    ended("a")

    asked = cli("replay", "--name", "a", "--json", input="y\n")
    assert "Replay 2 tasks" in asked.stderr and json.loads(asked.stdout) == {"replayed": 2}
    asked = cli("cancel", "--queue", "default", input="YES\n")
    assert "Cancel 2 tasks" in asked.stderr and asked.stdout == "Cancelled 2 tasks.\n"
    assert cli.json("purge", "--status", "cancelled", "--yes") == {"purged": 2}
    assert [(task.name, task.status) for task in client.list()] == [("a", "completed"), ("b", "dead_letter")]


def test_purge_counts_only_what_is_old_enough(cli, client, ended, frozen, clock):
    clock.advance(-7_200)
    frozen.cancel(frozen.enqueue("old"))
    recent = ended("recent")
    assert cli("purge", "--older-than", "1d").output == "Purged 0 tasks.\n"
    assert "Delete 1 task " in cli("purge", "--older-than", "1h", input="y\n").stderr
    assert [task.id for task in client.list()] == [recent]


def test_purge_spares_what_ends_while_it_asks(cli, client, ended, frozen, clock):
    class SlowAnswer(io.BytesIO):
        def readline(self):
            clock.advance(3_600)
            frozen.cancel(frozen.enqueue("late"))
            return b"y\n"

    ended("counted")
    assert cli.json("purge", "--all", input=SlowAnswer()) == {"purged": 1}
    assert [task.name for task in client.list()] == ["late"]


def test_purge_by_id_takes_only_ended_tasks_that_nothing_needs(cli, client, ended):
    parent = ended("parent")
    child = client.enqueue("child", after=parent).id
    assert "cancel it first" in cli.error("purge", child, "--yes")["message"]
    assert "may still need it" in cli.error("purge", parent, "--yes")["message"]
    client.cancel(child)
    assert cli.error("purge", parent, child)["type"] == "NotConfirmed"
    assert client.count() == 2
    cli("purge", parent, child, input="y\n")
    assert client.count() == 0


@pytest.mark.parametrize(
    ("args", "cause"),
    [
        (["cancel", "--yes"], "say which tasks"),
        (["purge", "--yes"], "say which tasks"),
        (["replay", "abc", "--name", "a"], "not both"),
        (["purge", "--status", "running"], "running tasks cannot be purged"),
        (["cancel", "--status", "completed"], "completed tasks cannot be cancelled"),
    ],
)
def test_an_unclear_choice_is_bad_usage(local_cli, args, cause):
    assert cause in local_cli(*args, status=2).stderr
