"""A relative path names one file, wherever the process goes afterwards."""

import os
from urllib.parse import parse_qsl, urlsplit

import pytest

import dibs


@pytest.fixture
def home(tmp_path, monkeypatch):
    (tmp_path / "elsewhere").mkdir()
    monkeypatch.chdir(tmp_path)
    return tmp_path


def files(folder):
    return [str(path.relative_to(folder)) for path in folder.rglob("*.db")]


@pytest.mark.parametrize("given", [None, "sqlite:///dibs.db", "sqlite+aiosqlite:///./dibs.db?sync=normal"])
def test_the_file_is_where_the_client_was_made(home, given):
    with dibs.Client(given) as client:
        os.chdir("elsewhere")
        client.enqueue("job")
        client.close()
        client.enqueue("job")
        assert (client.count(), files(home)) == (2, ["dibs.db"])


def test_a_new_namespace_keeps_the_file_and_a_new_url_starts_from_here(home):
    with dibs.App("sqlite:///a.db") as app:
        os.chdir("elsewhere")
        app.configure(namespace="other")
        app.client.enqueue("job")
        app.configure("sqlite:///b.db")
        app.client.enqueue("job")
    assert sorted(files(home)) == ["a.db", "elsewhere/b.db"]


@pytest.mark.parametrize("name", ["why?", "a#b", "100%3F", "a b+c", "token=1", "a?sync=off&%41", "\udcff?"])
def test_the_url_leads_another_client_to_the_same_file(home, name):
    (home / name).mkdir()
    os.chdir(name)
    with dibs.Client("sqlite:///50%25 #1.db?sync=normal") as client:
        task = client.enqueue("job")
        os.chdir(home / "elsewhere")
        with dibs.Client(client.url) as other:
            assert (other.get(task), other.url) == (task, client.url)
    assert "sync=normal" in client.url
    assert files(home) == [f"{name}/50%25 #1.db"]


def test_a_deleted_working_directory_matters_only_to_a_relative_path(home):
    os.chdir("elsewhere")
    (home / "elsewhere").rmdir()
    with dibs.Client(f"sqlite:///{home}/q.db") as client:
        assert client.count() == 0
    with pytest.raises(dibs.ConfigError, match="working directory has been deleted"):
        dibs.Client().count()


@pytest.mark.stores("postgres")
def test_certificates_are_found_from_where_the_client_was_made(home, url):
    client = dibs.Client(f"{url}?sslcert=my%20cert.pem&sslkey=/etc/key.pem&sslrootcert=system")
    os.chdir("elsewhere")
    assert dict(parse_qsl(urlsplit(client.url).query)) == {
        "sslcert": f"{home}/my cert.pem",
        "sslkey": "/etc/key.pem",
        "sslrootcert": "system",
    }
