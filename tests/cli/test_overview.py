import pytest

import dibs
from dibs.stores.sqlite import doctor
from tests.support.waiting import wait_until

pytestmark = pytest.mark.shared


def test_stats_counts_by_status_and_lane(cli, client, ended):
    ended("mail")
    client.enqueue("mail", delay=60)
    counts = cli.json("stats")["counts"]
    assert counts == {**dict.fromkeys(dibs.Status, 0), "queued": 1, "completed": 1}
    header, row = (line.split() for line in cli("stats").stdout.split("\n\n")[1].splitlines())
    lane = dict(zip(header, row, strict=True))
    assert [lane[column] for column in ("NAME", "READY", "DELAYED", "COMPLETED")] == ["mail", "0", "1", "1"]


def test_a_live_worker_and_its_schedule_are_listed(cli, client, url, namespace):
    assert "No live workers" in cli("workers").stdout
    assert cli.json("schedules") == []
    app = dibs.App(url, namespace=namespace)

    @app.task
    def backup() -> None: ...

    app.schedule(backup, cron="30 2 * * *", tz="Europe/Berlin")
    with app.client, dibs.Worker(app, concurrency=3):
        wait_until(client.schedules)
        assert cli.json("workers")[0]["names"] == ["backup"]
        assert "0/3" in cli("workers").stdout
        assert len(cli.json("schedules", "--next", "2")[0]["upcoming"]) == 2
        assert "30 2 * * * (Europe/Berlin)" in cli("schedules").stdout


@pytest.mark.stores("sqlite")
def test_doctor_fails_only_on_danger(cli, client, tmp_path, monkeypatch):
    client.enqueue("orphan")
    assert "no live worker handles 'orphan'" in cli("doctor").stdout

    mounts = tmp_path / "mounts"
    mounts.write_text("server:/share / nfs4 rw 0 0\n")
    read_mounts = doctor._file_system
    monkeypatch.setattr(doctor, "_file_system", lambda path, _: read_mounts(path, mounts))
    assert [item["topic"] for item in cli.json("doctor", status=1) if item["level"] == "danger"] == [
        "file system"
    ]
