import io

import pytest

pytestmark = [pytest.mark.shared, pytest.mark.usually("sqlite")]


def test_a_task_is_found_mended_and_replayed(cli, client, ended):
    dead = ended("send", error="HTTP 503", payload={"to": "x"}, tags=["customer:42"], order="line")
    other = cli.json("enqueue", "send", '{"n": 7}', "--tag", "n:{n}", "--tag", "b", "--header", "trace=a=b")
    assert (other["tags"], other["headers"]) == (["n:7", "b"], {"trace": "a=b"})
    for flags in (["--tag", "customer:42", "--since", "1h"], ["--error", "503"], ["--short-id", dead[-8:]]):
        assert cli("list", *flags, "--ids").stdout == f"{dead}\n"
    assert (
        cli("count", "--until", "1h").stdout == cli("count", "--since", "2100-01-01T00:00Z").stdout == "0\n"
    )
    assert cli("list", "--blocking").stdout.splitlines()[1].startswith("line ")
    assert "(no key)" in cli("tenants").stdout

    assert "replay it" in cli("edit", dead, "--payload", '{"to": "y"}').stdout
    shown = cli("show", dead[-8:]).stdout
    assert "customer:42" in shown and "edited: payload (to)" in shown
    assert cli.json("replay", "--tag", "customer:42", "--yes") == {"replayed": 1}
    assert client.get(dead).payload == {"to": "y"}


@pytest.mark.parametrize(("command", "done"), [("cancel", "cancelled"), ("replay", "replayed")])
def test_a_change_spares_what_came_while_it_asked(cli, client, ended, command, done):
    def add():
        return (
            ended("a", error="no", tags=["t"]) if command == "replay" else client.enqueue("a", tags=["t"]).id
        )

    class SlowAnswer(io.BytesIO):
        def readline(self):
            late.append(client.get(add()))
            return b"y\n"

    late = []
    add()
    assert cli.json(command, "--tag", "t", input=SlowAnswer()) == {done: 1}
    assert client.get_many(late) == late


def test_a_script_can_change_only_what_it_counted(cli, client):
    client.enqueue("a")
    counted = cli.json("count", "--name", "a")
    client.enqueue("a")
    assert cli.json("cancel", "--name", "a", "--as-of", counted["as_of"], "--yes") == {"cancelled": 1}


def test_a_change_says_why_it_left_a_task(cli, client, ended):
    ended("a", error="no", unique="u")
    client.enqueue("a", unique="u")
    assert "left 1 task alone: another unfinished task holds" in cli("replay", "--all", "--yes").stderr


@pytest.mark.parametrize(
    ("args", "cause"),
    [
        (["cancel", "--tag", "a", "--tag", "b"], "takes one value"),
        (["cancel", "--as-of", "1-1"], "say which tasks"),
        (["list", "--since", "2030-01-31"], "no time zone"),
        (["list", "--since", "yesterday"], "not a duration"),
        (["enqueue", "job", "--header", "trace"], "NAME=TEXT"),
    ],
)
def test_an_unclear_flag_is_bad_usage(local_cli, args, cause):
    assert cause in local_cli(*args, status=2).stderr
