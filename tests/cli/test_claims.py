import os
import re
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from datetime import datetime, timedelta
from pathlib import Path

import pytest

import dibs

pytestmark = pytest.mark.shared


def held(cli, *args):
    claim = cli.json("claim", *args)
    return claim["task"]["id"], claim["token"]


def test_a_program_can_claim_renew_and_complete(cli, client):
    task = client.enqueue("add", {"a": 1})
    claim = cli.json("claim", "--worker", "sh", "--lease", "5m")
    assert (claim["task"]["payload"], claim["task"]["worker"]) == ({"a": 1}, "sh")
    assert datetime.fromisoformat(claim["expires_at"]) - client.get(task).started_at == timedelta(minutes=5)

    renewed = datetime.fromisoformat(
        cli.json("renew", task.id, claim["token"], "--lease", "1h")["expires_at"]
    )
    assert renewed == client.get(task).lease_expires_at > task.created_at + timedelta(minutes=59)

    assert "is now completed" in cli("complete", task.id, claim["token"], "[1, 2]").stdout
    assert cli.json("complete", task.id, claim["token"], "[1, 2]")["result"] == [1, 2]


def test_the_readable_claim_has_the_token(cli, client):
    client.enqueue("add")
    shown = dict(line.split(None, 1) for line in cli("claim").stdout.splitlines())
    assert cli.json("complete", shown["id"], shown["token"])["status"] == "completed"


def test_finding_nothing_is_a_success(cli, client):
    client.enqueue("other", queue="elsewhere")
    assert cli.json("claim", "--name", "add") is None
    assert cli.json("claim", "--queue", "default", "--max", "5") == []
    assert cli("claim", "--name", "add", "--wait", "10ms").stdout == "Nothing to claim.\n"


def test_claim_takes_several_and_waits_for_one(cli, client):
    client.enqueue_many([dibs.NewTask("add") for _ in range(3)])
    assert len(cli.json("claim", "--max", "2")) == 2
    later = client.enqueue("later", delay=0.2)
    assert held(cli, "--name", "later", "--wait", "30")[0] == later.id


def test_a_waiting_claim_outlasts_a_file_that_is_not_there_yet(local_cli):
    with ThreadPoolExecutor() as pool:
        producer = pool.submit(lambda: local_cli.start("enqueue", "add").communicate()[0].strip())
        assert held(local_cli, "--wait", "30")[0] == producer.result()


@pytest.mark.parametrize("command", [["renew"], ["complete"], ["fail", "boom"], ["release"]])
@pytest.mark.usually("sqlite")
def test_a_replaced_token_changes_nothing(cli, client, command):
    client.enqueue("add")
    task_id, stale = held(cli, "--lease", "1ms")
    held(cli, "--wait", "30")
    before = client.get(task_id)
    assert cli.error(command[0], task_id, stale, *command[1:])["type"] == "LeaseLost"
    assert client.get(task_id) == before


def test_fail_retries_unless_told_not_to(cli, client):
    client.enqueue("add", backoff=0)
    assert cli.json("fail", *held(cli), "busy")["status"] == "retry_scheduled"
    task = cli.json("fail", *held(cli), "declined", "--type", "CardError", "--no-retry")
    assert task["status"] == "dead_letter"
    assert (task["error"]["type"], task["error"]["message"]) == ("CardError", "declined")


def test_release_uses_no_attempt(cli, client):
    client.enqueue("add")
    task = cli.json("release", *held(cli), "--delay", "1h")
    assert (task["status"], task["attempts"]) == ("queued", 0)
    assert client.claim() is None


def test_a_bad_result_leaves_the_claim_standing(cli, client):
    client.enqueue("add")
    claim = held(cli)
    assert "double quotes" in cli("complete", *claim, "done", status=2).stderr
    assert cli.json("complete", *claim, '"done"')["result"] == "done"


@pytest.mark.stores("sqlite")
def test_the_manuals_shell_worker_drains_its_tasks(cli, client):
    manual = (Path(__file__).parents[2] / "docs/reference/cli.md").read_text()
    (script,) = re.findall(r"```sh\n(.*?)```", manual, re.DOTALL)
    tasks = [client.enqueue("measure", {"a": "\n$(id)"}), client.enqueue("measure")]
    path = f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}"
    subprocess.run(["sh", "-ec", script], env={**os.environ, **cli.env, "PATH": path}, check=True)
    assert [client.get(task).result for task in tasks] == [17, 3]
