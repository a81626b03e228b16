"""The write-ahead log, a full disk, and what the doctor says of them."""

from pathlib import Path

import pytest

from dibs.stores import open_store
from dibs.stores.contract import Settings
from dibs.stores.sqlite import checkpoints, doctor
from dibs.stores.sqlite.checkpoints import WAL_LIMIT
from tests.stores.driver import ids, token
from tests.support.waiting import wait_until

pytestmark = pytest.mark.stores("sqlite")

MEGABYTE = b"x" * 2**20


def wal_size(path):
    return Path(f"{path}-wal").stat().st_size


def levels(store):
    return {finding.topic: finding.level for finding in store.diagnose()}


def test_the_wal_stays_bounded_with_no_worker(q, path):
    largest = 0
    for n in range(6 * WAL_LIMIT // len(MEGABYTE)):
        q.put(f"t{n}", payload=MEGABYTE)
        largest = max(largest, wal_size(path))
    assert largest < 3 * WAL_LIMIT


def test_small_commits_overwrite_the_wal_instead_of_growing_it(q, path, monkeypatch):
    monkeypatch.setattr(checkpoints, "_COMMITS_PER_CHECKPOINT", 10)
    sizes = [q.put(f"t{n}") or wal_size(path) for n in range(40)]
    assert sizes[0] < sizes[9] == sizes[-1]


def test_the_wal_is_reported_behind_a_long_reader_and_shrinks_after_it(q, path, connection):
    q.put("first")
    connection.execute("BEGIN")
    connection.execute("SELECT * FROM sqlite_master").fetchall()
    q.put_many(8 * WAL_LIMIT // len(MEGABYTE) + 1, payload=MEGABYTE)
    q.put("second")
    assert levels(q.store)["WAL"] == "warning"
    connection.rollback()
    wait_until(lambda: q.put(token()) or wal_size(path) <= WAL_LIMIT)
    assert levels(q.store)["WAL"] == "ok"
    for task in q.store.get(["t0", "t64"]):
        assert task.payload == MEGABYTE


def test_a_file_that_cannot_grow_refuses_clearly_and_recovers(q, spawn):
    squeezed = spawn("""
        from resource import RLIMIT_FSIZE, getrlimit, setrlimit
        from dibs.errors import StoreFull
        q.put("before")
        usual = getrlimit(RLIMIT_FSIZE)
        setrlimit(RLIMIT_FSIZE, (2**20, usual[1]))
        try:
            q.put_many(30, payload=b"x" * 100_000)
        except StoreFull as error:
            print(error)
        assert q.counts() == {"queued": 1}
        setrlimit(RLIMIT_FSIZE, usual)
        q.put("after", payload=b"x" * 2**21)
    """)
    assert "is full" in squeezed.stdout.read()
    assert squeezed.wait(60) == 0
    assert ids(q.claim()) == ["before", "after"]


def test_the_doctor_warns_of_what_a_power_cut_would_lose(url):
    for address, level in ((url, "ok"), (f"{url}?sync=normal", "warning"), ("memory://", "warning")):
        store = open_store(Settings(address, "dibs", timeout=30))
        assert levels(store)["persistence"] == level
        store.close()


@pytest.mark.parametrize(("options", "setting"), [("", 2), ("?sync=normal", 1)])
def test_commits_are_synced_as_the_url_says(spawn, options, setting):
    reporter = spawn(
        """
        from tests.stores.driver import step_write
        job = q.start("a")
        def work(connection):
            setting = connection.execute("PRAGMA synchronous").fetchone()
            return step_write("a", job.token, "s", b"%d" % setting)
        print(int(store.atomic("a", job.token, "s", work, 60)[1].value))
        """,
        options,
    )
    assert int(reporter.stdout.read()) == setting


@pytest.mark.parametrize(
    ("file", "level"),
    [
        ("/srv/q.db", "ok"),
        ("/mnt/my share/q.db", "danger"),
        ("/mnt/my shares/q.db", "ok"),
        ("/run/q.db", "warning"),
    ],
)
def test_the_doctor_judges_the_file_system_that_holds_the_file(tmp_path, file, level):
    mounts = tmp_path / "mounts"
    mounts.write_text("/dev/a / ext4 rw 0 0\nnas:/x /mnt/my\\040share nfs4 rw 0 0\ntmpfs /run tmpfs rw 0 0\n")
    assert doctor._file_system(file, mounts).level == level


@pytest.mark.parametrize(
    ("version", "affected"),
    [((3, 40, 1), True), ((3, 44, 6), False), ((3, 50, 7), False), ((3, 51, 2), True), ((3, 51, 3), False)],
)
def test_the_doctor_knows_which_versions_lose_commits_in_a_checkpoint(version, affected):
    assert ("wal_autocheckpoint" in doctor._version(version).message) == affected
