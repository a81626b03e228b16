import sqlite3
from contextlib import closing

import pytest

from dibs.errors import ConfigError
from dibs.stores import open_store
from dibs.stores.contract import Settings
from dibs.stores.urls import prefix
from tests.stores.driver import ids, insert_params

pytestmark = pytest.mark.stores("sqlite")


def use(url, namespace="dibs"):
    with closing(open_store(Settings(url, namespace, timeout=30))) as store:
        store.enqueue([insert_params("a")])


@pytest.mark.parametrize(
    ("bad", "cause"),
    [
        ("sqlite://", "names no file"),
        ("sqlite:///", "names no file"),
        ("sqlite://queue.db", "sqlite:///relative.db"),
        ("sqlite://ann:hunter2@host/db", "names no file"),
        ("sqlite:///a\0b", "names no file"),
        ("sqlite:///:memory:", "write memory://"),
        ("sqlite:///q.db?sync=off", "sync must be full or normal"),
        ("sqlite:///q.db?mode=ro", "unknown option 'mode'"),
        ("sqlite:///missing/q.db", "folder does not exist"),
        ("sqlite:///.", "it is a folder"),
        ("memory://shared", "takes no name"),
    ],
)
def test_a_bad_url_is_refused_with_its_cause(bad, cause, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    with pytest.raises(ConfigError, match=f"^url: .*{cause}") as refusal:
        use(bad)
    assert "hunter2" not in str(refusal.value)
    assert list(tmp_path.iterdir()) == []


def test_a_library_that_is_too_old_is_refused_before_a_file_is_made(tmp_path, monkeypatch):
    monkeypatch.setattr("dibs.stores.sqlite.connection._OLDEST", (99, 0))
    with pytest.raises(ConfigError, match=f"needs SQLite 99.0 or later, .* {sqlite3.sqlite_version}"):
        use(f"sqlite:///{tmp_path}/new.db")
    assert not (tmp_path / "new.db").exists()


def test_a_relative_path_is_fixed_at_once_but_opened_on_the_first_call(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    with closing(open_store(Settings("sqlite:///q.db", "dibs", timeout=30))) as store:
        assert list(tmp_path.iterdir()) == []
        monkeypatch.chdir(tmp_path.parent)
        store.queue_counts()
    assert (tmp_path / "q.db").exists()


@pytest.mark.parametrize("content", [b"my notes\n", b"name,price\n" * 1_000], ids=len)
def test_a_file_that_is_no_database_is_left_untouched(url, path, content):
    path.write_bytes(content)
    with pytest.raises(ConfigError, match="not a dibs database"):
        use(url)
    assert (path.read_bytes(), list(path.parent.iterdir())) == (content, [path])


def test_tables_that_only_look_like_ours_are_left_untouched(url, path, ledger):
    ledger.run("CREATE TABLE dibs__tasks (note)")
    before = path.read_bytes()
    with pytest.raises(ConfigError, match="not made by dibs"):
        use(url)
    assert path.read_bytes() == before


def test_a_newer_schema_is_refused_by_new_and_open_connections(q, url, namespace, ledger):
    q.put("old")
    ledger.run(f"UPDATE {prefix(namespace)}__meta SET version = version + 1")
    for call in (lambda: use(url, namespace), lambda: q.put("new"), q.claim, q.counts):
        with pytest.raises(ConfigError, match=r"newer than .* upgrade dibs"):
            call()
    ledger.run(f"UPDATE {prefix(namespace)}__meta SET version = version - 1")
    assert ids(q.claim()) == ["old"]


def test_dropping_spares_the_programs_own_tables(q, ledger, connection):
    ledger.add(connection, 1)
    connection.commit()
    q.put("a")
    q.store.drop()
    assert ledger.entries() == [1]
    assert len(ledger.run("SELECT name FROM sqlite_master")) == 1


def test_a_payload_edited_into_text_is_still_claimed(q, namespace, ledger):
    q.put("a")
    q.exchange()
    ledger.run(f"UPDATE {prefix(namespace)}__tasks SET payload = 'text', spec = 7")
    assert (q.take("a").payload, q.get("a").spec) == (b"text", b"7")


def test_a_connection_to_another_file_is_refused(q, tmp_path):
    for other in (tmp_path / "other.db", ":memory:"):
        with closing(sqlite3.connect(other)) as connection:
            with pytest.raises(ValueError, match=r"connection: it is to .* but the queue is in"):
                q.store.enqueue([insert_params("a")], connection)
            assert connection.execute("SELECT * FROM sqlite_master").fetchall() == []
