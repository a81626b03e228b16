import json
import os
import signal
import sqlite3
import subprocess
import threading
from contextlib import closing
from pathlib import Path

import pytest

from dibs import Client, NewTask
from dibs.cli.demo.audit import Report, audit
from dibs.cli.demo.command import conclude
from dibs.cli.demo.event_log import RUN, Entry
from dibs.cli.demo.processes import DemoFailed, write_lock
from tests.support.waiting import wait_until

SCRIPT = Path(__file__).parents[2] / "scripts" / "demo"


def workers_in(folder):
    listed = subprocess.run(["ps", "axww", "-o", "command="], capture_output=True, text=True, check=True)
    return [line for line in listed.stdout.splitlines() if f"dibs.cli.demo.worker {folder}" in line]


@pytest.mark.shared
@pytest.mark.usually("sqlite")
def test_the_demo_counts_its_faults_and_leaves_the_store_as_it_was(cli, client, url, namespace, tmp_path):
    mine = client.enqueue("charge", {"number": 1})
    (scratch := tmp_path / "scratch").mkdir()
    args = ("demo", "--url", url, "--namespace", namespace, "--tasks", "500", "--json")
    process = cli.start(*args, env={"TMPDIR": str(scratch)})
    out, err = process.communicate()
    assert (process.returncode, err) == (0, "")
    report = json.loads(out)
    assert (report["completed"], report["outcomes_recorded_twice"], report["violations"]) == (500, 0, [])
    assert report["runs"] >= 500 + report["run_again"] >= 502 and report["stale_writes_refused"] >= 1
    assert client.list().items == [mine]
    assert not workers_in(scratch) and not list(scratch.iterdir())
    if url.startswith("sqlite"):
        with closing(sqlite3.connect(url.removeprefix("sqlite:///"))) as connection:
            assert (
                len(connection.execute("SELECT 1 FROM sqlite_master WHERE name GLOB '*__meta'").fetchall())
                == 1
            )


@pytest.mark.parametrize("ending", [signal.SIGINT, signal.SIGKILL], ids=lambda ending: ending.name)
def test_no_worker_outlives_the_demo_even_a_frozen_one(local_cli, tmp_path, ending):
    args = ("demo", "--tasks", "500", "--url", "sqlite:///new.db")
    with local_cli.start(*args, env={"TMPDIR": str(tmp_path)}, start_new_session=True) as process:
        assert any(line.startswith("Froze") for line in process.stdout)
        assert len(workers_in(tmp_path)) == 3
        os.killpg(process.pid, ending)
        _, err = process.communicate()
    wait_until(lambda: not workers_in(tmp_path))
    if ending == signal.SIGINT:
        assert (process.returncode, err, list(tmp_path.iterdir())) == (130, "", [])


def test_memory_is_refused_with_the_reason(local_cli):
    assert "cannot share memory://" in local_cli("demo", "--url", "memory://", status=1).stderr


def test_a_freeze_waits_for_the_writer_and_shuts_it_out(tmp_path):
    path = str(tmp_path / "queue.db")
    with closing(sqlite3.connect(path, timeout=0, isolation_level=None, check_same_thread=False)) as worker:
        worker.execute("PRAGMA journal_mode = WAL")
        worker.execute("BEGIN IMMEDIATE")
        committing = threading.Timer(0.2, worker.commit)
        committing.start()
        with write_lock(path, 30):
            assert not worker.in_transaction
            committing.join()
            with pytest.raises(sqlite3.OperationalError, match="locked"):
                worker.execute("BEGIN IMMEDIATE")


@pytest.mark.parametrize(
    ("fault", "violation"),
    [
        (None, None),
        ("double claim", "1 task ran again though no lease was lost"),
        ("stale result", "1 task kept a result other than the newest claim's"),
        ("no run", "1 task completed without having run"),
        ("second outcome", "1 task had an outcome recorded twice"),
        ("deleted", "1 task lost"),
    ],
)
def test_the_audit_catches_a_broken_promise(fault, violation):
    client = Client("memory://")
    (task,) = client.enqueue_many([NewTask("charge")])
    lost = client.claim(lease=0.001)
    claim = wait_until(client.claim)
    client.complete(task, claim.token, lost.fence if fault == "stale result" else claim.fence)
    fences = {"no run": [], "double claim": [0, lost.fence, claim.fence]}.get(
        fault, [lost.fence, claim.fence]
    )
    if fault == "second outcome":
        client.replay(task)
        claim = client.claim()
        client.complete(task, claim.token, claim.fence)
        fences.append(claim.fence)
    if fault == "deleted":
        client.purge()

    report = audit(client, [task.id], [Entry(RUN, 1, 0, fence) for fence in fences])
    if violation is None:
        assert (report.completed, report.run_again, report.violations) == (1, 1, [])
    else:
        with pytest.raises(DemoFailed, match=f"the promise was broken: .*{violation}"):
            conclude(report, 1, as_json=False)


def test_an_unfinished_demo_fails():
    with pytest.raises(DemoFailed, match="time ran out with 2 tasks to go"):
        conclude(Report(5, 3, 3, 0, 0, 0, []), 21, as_json=True)


def test_the_script_says_when_it_finds_no_python(tmp_path):
    (tmp_path / "scripts").mkdir()
    (tmp_path / "pyproject.toml").touch()
    (tmp_path / "scripts" / "demo").write_bytes(SCRIPT.read_bytes())
    environment = {**os.environ, "PYTHON": "false"}
    done = subprocess.run(
        ["sh", tmp_path / "scripts" / "demo"], env=environment, capture_output=True, text=True
    )
    assert done.returncode == 1 and "found no Python 3.11 or later" in done.stderr
