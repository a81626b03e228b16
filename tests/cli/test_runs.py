import uuid

import pytest

import dibs

pytestmark = pytest.mark.stores("sqlite")


@pytest.fixture
def root(app):
    @app.task
    def plan(topic: str):
        ctx = dibs.context()
        ctx.step("spawn", lambda: app.client.enqueue("leaf").id)
        return ctx.step("it's done", str.upper, topic)

    ref = plan.enqueue("cats")
    dibs.Worker(app).run(until_idle=True)
    return ref.id


def test_a_run_is_listed_and_cancelled(cli, root):
    cli("enqueue", "other", "--on-failure", "alert")
    assert [task["name"] for task in cli.json("list", "--root", root)["items"]] == ["leaf", "plan"]
    assert "needs the ids" in cli("cancel", "--all", "--descendants", status=2).stderr
    cli("cancel", root, "--descendants")
    assert [task["on_failure"] for task in cli.json("list", "--status", "queued")["items"]] == ["alert"]


def test_an_id_may_be_written_as_a_uuid(cli, root):
    written = str(uuid.UUID(root))
    assert cli.json("show", written)["id"] == root
    assert cli.json("count", "--root", written)["count"] == 2
    assert cli.json("enqueue", "next", "--after", written)["after"] == [root]


def test_a_fork_is_made_once_for_a_request_id(cli, root):
    first, again, other = (cli.json("fork", root, "--request-id", request)["id"] for request in "aab")
    assert first == again != other


def test_steps_are_listed_and_forked_from(cli, root):
    page = cli.json("steps", root, "--limit", "1")
    assert "CATS" in cli("steps", root, "--after", page["cursor"]).stdout
    copy = cli.json("fork", root, "--from-step", "it's done", "--steps", '{"spawn": "x"}', "--payload", "{}")
    assert (copy["payload"], [step["value"] for step in cli.json("steps", copy["id"])["items"]]) == (
        {},
        ["x"],
    )
