import pytest

from dibs import NewTask

pytestmark = pytest.mark.shared


def test_filters_choose_the_rows(cli, client, ended):
    dead = ended("charge", error="card declined")
    keyed = client.enqueue("mail", queue="slow", key="k").id
    _, row = cli("list", "--status", "dead_letter").stdout.splitlines()
    assert row.split()[:5] == [dead, "charge", "default", "dead_letter", "1/3"]
    assert row.endswith("Error: card declined")
    for wanted in (["--queue", "slow"], ["--name", "mail"], ["--key", "k"]):
        assert [task["id"] for task in cli.json("list", *wanted)["items"]] == [keyed]
    assert cli("list", "--name", "other").stdout == "No tasks match.\n"


def test_paging_reaches_every_task(cli, client):
    ids = [task.id for task in client.enqueue_many(NewTask("a") for _ in range(503))][::-1]
    cursor = cli("list", "--limit", "501").stderr.split()[-1]
    rest = cli.json("list", "--cursor", cursor)
    assert ([task["id"] for task in rest["items"]], rest["cursor"]) == (ids[501:], None)
    assert cli("list", "--ids").stdout.split() == ids
