"""The file is deleted, moved or replaced under a live store. Nothing acknowledged afterwards is lost."""

import gc
import os
import sqlite3
from contextlib import closing

import pytest
from starlette.testclient import TestClient

import dibs
import dibs.web
from dibs.errors import StoreUnavailable
from dibs.stores import open_store
from dibs.stores.contract import Settings
from dibs.stores.sqlite.files import OpenFiles
from tests.stores.driver import Driver, ids, insert_params, step_write
from tests.support.waiting import wait_until

pytestmark = pytest.mark.stores("sqlite")


@pytest.fixture
def live(url, namespace, clock):
    """Opens a store that already has its reading and writing connections."""
    opened = []

    def live(task_id, url=url):
        opened.append(Driver(open_store(Settings(url, namespace, 30, clock)), clock))
        opened[-1].put(task_id)
        opened[-1].counts()
        return opened[-1]

    yield live
    for q in opened:
        q.store.close()


@pytest.fixture
def elsewhere(spawn):
    """Runs code in a new process, and returns the ids that this process then sees."""

    def elsewhere(code=""):
        process = spawn(f"{code}\nprint(*sorted(task.id for task in q.everything()))\nstore.close()")
        seen = process.stdout.read().split()
        assert process.wait() == 0
        return seen

    return elsewhere


def remove(path, *suffixes):
    for suffix in suffixes:
        os.unlink(f"{path}{suffix}")


def is_sound(path):
    with closing(sqlite3.connect(path)) as connection:
        return connection.execute("PRAGMA integrity_check").fetchall() == [("ok",)]


@pytest.mark.parametrize("suffixes", [[""], ["", "-wal"], ["", "-wal", "-shm"]], ids=str)
def test_a_deleted_file_is_refused_until_there_is_a_new_one(live, path, elsewhere, suffixes, caplog):
    q, idle = live("old"), live("older")
    remove(path, *suffixes)
    for call in (lambda: q.put("refused"), q.claim, q.counts):
        with pytest.raises(StoreUnavailable, match="deleted or moved while in use"):
            call()
    assert not path.exists()
    assert "deleted or replaced" in caplog.text
    assert elsewhere("q.put('theirs')") == ["theirs"]
    idle.put("ours")
    assert sorted(ids(q.everything())) == elsewhere() == ["ours", "theirs"]


@pytest.mark.parametrize("suffixes", [[""], ["", "-wal", "-shm"]], ids=str)
def test_a_new_file_can_be_made_before_the_deletion_is_noticed(live, path, elsewhere, suffixes):
    q = live("old")
    remove(path, *suffixes)
    assert elsewhere("q.put('theirs')") == ["theirs"]
    q.put("ours")
    assert elsewhere() == ["ours", "theirs"]


@pytest.mark.parametrize("suffixes", [["-wal"], ["-shm"], ["-wal", "-shm"]], ids=str)
def test_commits_survive_the_deletion_of_the_log(live, path, elsewhere, suffixes):
    q, _ = live("a"), live("b")
    remove(path, *suffixes)
    q.put("c")
    assert elsewhere() == ["a", "b", "c"]
    assert is_sound(path)


@pytest.mark.parametrize("suffixes", [["-shm"], ["-wal", "-shm"]], ids=str)
@pytest.mark.parametrize("leaving", ["write", "close", "collect"])
def test_a_stale_connection_spares_the_log_of_its_successor(
    url, namespace, path, elsewhere, suffixes, leaving
):
    store = open_store(Settings(url, namespace, 30))
    store.enqueue([insert_params("old")])
    remove(path, *suffixes)
    assert "theirs" in elsewhere("q.put('theirs')")
    if leaving == "write":
        store.enqueue([insert_params("ours")])
    if leaving != "collect":
        store.close()
    del store
    gc.collect()
    assert set(elsewhere()) - {"old"} == ({"theirs", "ours"} if leaving == "write" else {"theirs"})
    assert is_sound(path)


def test_a_file_moved_into_place_is_used_without_the_old_log(live, path, elsewhere):
    live("restored", f"sqlite:///{path}.backup").store.close()
    q = live("old")
    os.replace(f"{path}.backup", path)
    assert ids(q.everything()) == ["restored"]
    q.put("new")
    assert elsewhere() == ["new", "restored"]
    assert is_sound(path)


@pytest.mark.parametrize("moved", ["folder", "folder/q.db"])
def test_what_is_moved_away_and_back_keeps_its_tasks(live, tmp_path, moved):
    (tmp_path / "folder").mkdir()
    q = live("a", f"sqlite:///{tmp_path}/folder/q.db")
    (tmp_path / moved).rename(tmp_path / "away")
    with pytest.raises(StoreUnavailable, match="put it back"):
        q.put("b")
    (tmp_path / "away").rename(tmp_path / moved)
    assert ids(q.claim()) == ["a"]


def test_a_link_that_is_pointed_elsewhere_leaves_its_old_target_whole(live, tmp_path):
    first, _ = (live(name, f"sqlite:///{tmp_path}/{name}.db") for name in ("first", "second"))
    link = tmp_path / "link.db"
    link.symlink_to("first.db")
    q = live("a", f"sqlite:///{link}")
    link.unlink()
    link.symlink_to("second.db")
    q.put("b")
    assert (ids(first.claim()), ids(q.claim())) == (["first", "a"], ["second", "b"])


def test_a_write_during_which_the_file_goes_is_not_acknowledged(live, path):
    q = live("a")
    job = q.take("a")

    def work(_):
        remove(path, "", "-wal", "-shm")
        return step_write(job.id, job.token, "step", b"1")

    with pytest.raises(StoreUnavailable, match="during a write"):
        q.store.atomic(job.id, job.token, "step", work, 60)


def test_health_is_not_green_over_a_deleted_file(url, path):
    with dibs.Client(url, timeout=0.3) as client, TestClient(dibs.web.create_app(client)) as browser:
        client.enqueue("job")
        assert browser.get("http://localhost/healthz").status_code == 200
        remove(path, "", "-wal", "-shm")
        assert browser.get("http://localhost/healthz").status_code == 503
        client.close()
        assert client.count() == 0


@pytest.mark.parametrize("suffix", ["", "-wal", "-shm"])
def test_a_quiet_folder_is_checked_in_place_of_its_files_until_one_goes(live, path, monkeypatch, suffix):
    def looks_only_at_the_folder():
        looked_at.clear()
        assert opened.in_place()
        return looked_at == [str(path.parent)]

    live("a")
    opened, looked_at, stat = OpenFiles(str(path)), [], os.stat
    monkeypatch.setattr(os, "stat", lambda name, **options: looked_at.append(name) or stat(name, **options))
    wait_until(looks_only_at_the_folder)
    remove(path, suffix)
    assert not opened.in_place()
