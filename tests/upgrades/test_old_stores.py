"""A store of format 1 opens whole, however its migration is interrupted."""

import subprocess
import sys
import time

import pytest
from click.testing import CliRunner

import dibs
from dibs.cli import main
from tests.support.format_one import ROOT
from tests.support.waiting import wait_until
from tests.upgrades.checks import assert_drains, assert_whole, differences
from tests.upgrades.program import DAY, report

pytestmark = pytest.mark.shared


def test_it_opens_whole_and_drains(old, new, tmp_path):
    filled, before = old.fill(), old.report()
    assert all(before["by status"].values())
    assert_whole(new, filled, before)
    assert_drains(new, filled, tmp_path)


@pytest.mark.parametrize(
    "mode",
    [
        "killed after steps",
        pytest.param("together", marks=pytest.mark.long),
        pytest.param("killed within steps", marks=pytest.mark.long),
    ],
)
def test_nothing_is_lost_when_migrating_processes_are(mode, old, new, url, namespace, tmp_path):
    filled, before = old.fill(), old.report()
    command = [sys.executable, "-m", "tests.upgrades.migrators", mode, url, namespace]
    processes = int(subprocess.check_output(command, cwd=ROOT, timeout=300))
    assert processes > 2
    assert_whole(new, filled, before)
    assert_drains(new, filled, tmp_path)


def test_a_schedule_goes_on_from_its_position(old, new):
    old.fire_schedule(3)
    old.fire_schedule(2)
    (fired,) = new.client.list(name="tick")
    assert new.client.get_schedule("tick").last_task == fired.id
    with dibs.Worker(new):
        wait_until(lambda: new.client.count("completed") >= 3)
    ticks = sorted(task.result for task in new.client.list("completed"))
    assert ticks == [new.client.result(fired) + days * DAY for days in range(len(ticks))]
    assert ticks[-1] <= time.time()


def test_an_export_of_version_1_imports(old, url, namespace, tmp_path):
    filled, before = old.fill(), old.report()
    path = str(tmp_path / "export.jsonl")
    old.export(path)
    url, namespace = url.replace("queue.db", "copy.db"), f"{namespace}copy"
    result = CliRunner().invoke(main, ["import", path, "--url", url, "--namespace", namespace])
    assert result.exit_code == 0, result.output
    with dibs.Client(url, namespace=namespace) as client:
        after = report(client, filled["ids"])

    def essentials(found):
        fields = ("name", "queue", "payload", "result", "error", "after", "key", "unique", "priority")
        return {
            "tasks": [[task[field] for field in ("id", *fields)] for task in found["tasks"]],
            "steps": {label: inspection["steps"] for label, inspection in found["inspections"].items()},
            "history": found["inspections"]["replayed"]["logs"],
            "final": [found["by status"][status] for status in dibs.Status if status.final],
            "pauses": found["stats"]["pauses"],
        }

    assert not list(differences(essentials(before), essentials(after)))
