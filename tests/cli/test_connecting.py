import pytest


@pytest.mark.parametrize(
    ("args", "status"),
    [
        *(
            ([command], 0)
            for command in ("list", "stats", "workers", "schedules", "doctor", "claim", "resume")
        ),
        *(([command, "abc"], 1) for command in ("show", "wait", "cancel", "replay", "purge")),
        (["purge", "--all", "--yes"], 0),
        (["complete", "abc", "token"], 1),
    ],
)
def test_a_mistyped_path_is_named_and_not_created(local_cli, tmp_path, args, status):
    assert (
        f"no store at {tmp_path}/tpyo.db"
        in local_cli(*args, "--url", "sqlite:///tpyo.db", status=status).output
    )
    assert list(tmp_path.iterdir()) == []


def test_enqueue_makes_the_default_file_and_namespaces_stay_apart(local_cli, tmp_path):
    task = local_cli.json("enqueue", "a", "--namespace", "one")
    assert (tmp_path / "dibs.db").exists()
    assert local_cli.json("show", task["id"], "--namespace", "one") == task
    assert local_cli.error("show", task["id"])["type"] == "TaskNotFound"


def test_enqueue_warns_that_memory_keeps_nothing(local_cli):
    assert "nothing is kept" in local_cli("enqueue", "a", "--url", "memory://").stderr


@pytest.mark.parametrize(
    ("url", "cause"),
    [
        ("queue.db", "unknown scheme"),
        ("", "unknown scheme"),
        ("sqlite://queue.db", "names no file"),
        ("sqlite:///nowhere/queue.db", "its folder does not exist"),
        ("sqlite:///notes.txt", "not a dibs database"),
    ],
)
def test_a_wrong_url_is_a_refusal(local_cli, tmp_path, url, cause):
    (tmp_path / "notes.txt").write_text("milk, eggs\n" * 50)
    error = local_cli.error("list", "--url", url)
    assert error["type"] == "ConfigError" and cause in error["message"]
