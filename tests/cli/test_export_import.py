import gzip
import json
import subprocess
import sys
from pathlib import Path

import pytest

import dibs
from dibs.client import export_format
from tests.conftest import STORES
from tests.support import format_one

pytestmark = pytest.mark.shared

VERSION_1 = Path(__file__).with_name("export_version_1.jsonl")


def handlers(app, ran):
    @app.task(keep=3e9)
    def part(n: int) -> int:
        ran.append(n)
        return n

    @app.task(keep=3e9)
    def report(first: int) -> list[int]:
        ctx = dibs.context()
        ctx.log("é \0 planning", n=1)
        ctx.emit("planning")
        parts = ctx.step("plan", lambda: [part.enqueue(n) for n in (2, 3)])
        return [first, *ctx.gather("parts", parts), ctx.receive("approval", int)]

    return part, report


def fill(app):
    """A task in every status, with every kind of thing that hangs on one."""
    client = app.client
    part, report = handlers(app, [])
    app.schedule(part, "0 0 1 1 *", payload={"n": 0})
    with app.batch("graph"):
        report.using(key="report").enqueue(part.enqueue(1).output)
    select = app.task(name="select", on_failure="alert")(
        lambda: dibs.context().select("next", signals=["stop"], channels=["mail"], timeout=3e9)
    )
    select.enqueue()
    for n in range(3):
        client.publish("news", {"n": n}, keep=3e9)
    dibs.Worker(app, name="w").run(until_idle=True)
    for name in ("dead", "retry", "running"):
        client.enqueue(name, backoff=3600, keep=3e9, limit=dibs.Limit("l", concurrency=5, rate=3, per=9e8))
        claim = client.claim("w", lease=3600, names=[name])
        if name != "running":
            client.fail(claim.task, claim.token, "no", retry=name == "retry")
        client.enqueue("child", after=claim.task, keep=3e9)
    client.enqueue("limited", limit=dibs.Limit("l", concurrency=5, rate=3, per=9e8), expires=3e9)
    client.enqueue("later", {"text": "\u2028\U0001f600"}, delay=3600, priority=-4, unique="u", queue="q")
    client.cancel(client.enqueue("cancelled", keep=3e9), "why not")
    client.pause(queue="q")
    client.set_share("acme", 2.5)
    client.set_limit("l", concurrency=4)
    for n in range(3):
        client.enqueue("hook", {"n": n}, fair="acme", order="o", debounce=dibs.Debounce("{n}", 0), keep=3e9)
    blocker = client.claim("w", names=["hook"])
    client.fail(blocker.task, blocker.token, "no", retry=False)
    assert all(client.stats().counts.values())
    return claim


def test_an_export_taken_round_every_store_comes_back_equal(local_cli, request, namespace, tmp_path):
    servers = [request.getfixturevalue(f"{kind}_server").url for kind in STORES[2:]]
    with dibs.App("sqlite:///first.db", namespace=namespace) as app:
        claim = fill(app)
        before = [app.client.inspect(task) for task in app.client.list()]
    export = local_cli("export", "--url", "sqlite:///first.db", "--namespace", namespace).stdout
    assert claim.token not in export
    for url in [*servers, "sqlite:///last.db"]:
        where = "--url", url, "--namespace", namespace
        assert local_cli.json("import", *where, input=export)["imported"] == len(before)
        assert local_cli("export", *where).stdout == export
        with dibs.Client(url, namespace=namespace) as client:
            after = [client.inspect(task) for task in client.list()]
            assert [message.value for message in client.read("news")] == [{"n": n} for n in range(3)]
            assert next(client.stream(client.list(name="report").items[0])).value == "planning"
            assert client.count(root_id=client.list(name="report").items[0]) == 3
            assert client.count(since=before[-1].task.created_at) == len(before)
            assert [task.name for task in client.list(blocking=True)] == ["hook"]
            client.publish("mail", 1)
            assert client.count("queued", name="select") == 1
            client._session.store.drop()
        assert [(i.task, i.logs, i.steps, i.parents) for i in after] == [
            (i.task, i.logs, i.steps, i.parents) for i in before
        ]


def test_a_version_1_file_goes_on_where_it_stopped(cli, app):
    cli("import", str(VERSION_1))
    assert cli.json("import", str(VERSION_1)) == {"imported": 0, "existing": 13, "refused": []}
    ran = []
    part, report = handlers(app, ran)
    with app.batch("graph"):
        ref = report.using(key="report").enqueue(part.enqueue(1).output)
    assert app.client.count() == 13
    app.client.signal(ref, "approval", 4)
    dibs.Worker(app).run(until_idle=True)
    assert (ref.result(0), ran) == ([1, 2, 3, 4], [])
    assert app.client.enqueue("later", unique="u").priority == -4
    (dead,) = app.client.list("dead_letter")
    app.client.replay(dead)
    assert app.client.count("upstream_failed") == 0


@pytest.mark.stores("sqlite")
@pytest.mark.parametrize(
    "save",
    [
        lambda text: text.encode("utf-8-sig"),
        lambda text: text.replace("\n", "\r\n").encode("utf-16"),
        lambda text: text.encode("utf-16-be"),
        lambda text: text.replace("\n", "\n\n").rstrip().encode(),
        lambda text: gzip.compress(text.encode()),
    ],
)
def test_a_file_that_a_shell_has_recoded_gives_the_same_tasks(cli, save):
    cli("import", input=save(VERSION_1.read_text()))
    assert cli("export").stdout.splitlines()[-5:] == VERSION_1.read_text().splitlines()[-5:]


@pytest.mark.stores("sqlite")
@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (lambda lines: lines[:-1], "line 18: the file is cut short"),
        (lambda lines: [], "line 1: the file is empty"),
        (lambda lines: lines[1:], "line 1: `dibs export` did not write"),
        (lambda lines: lines[:7] + lines[8:], "line 17: the export had 13 tasks, but 12"),
        (lambda lines: lines + lines, "line 19: a file holds one export"),
        (lambda lines: [*lines[:6], lines[6][:50], *lines[7:]], "line 7: not JSON"),
        (lambda lines: [lines[0].replace(b'"version":1', b'"version":3')], "version 3, not 1 or 2; upgrade"),
        (lambda lines: [line.replace(b'"cancelled"', b'"gone"') for line in lines], "line 17: Invalid enum"),
        (lambda lines: [line.replace(b"why not", b"why \xff") for line in lines], "line 17: it holds bytes"),
        (lambda lines: [line.replace(b"why not", b"\\ud800") for line in lines], "line 17: "),
        (lambda lines: [line.replace(b'"payload":"', b'"payload":"\\ud800') for line in lines], "line 5: "),
        (lambda lines: [line.replace(b'"data":"', b'"data":"\\ud800') for line in lines], "line 6: "),
        (lambda lines: [line.replace(b'"value":"', b'"value":"\\ud800') for line in lines], "line 6: "),
        (lambda lines: [line.replace(b'"priority":-4', b'"priority":1e99') for line in lines], "line 16: "),
    ],
)
def test_a_damaged_line_is_named_and_nothing_is_stored(cli, client, damage, message):
    data = b"\n".join(damage(VERSION_1.read_bytes().splitlines()))
    assert message in cli.error("import", input=data)["message"]
    assert (client.count(), client.stats().pauses) == (0, [])


@pytest.mark.stores("sqlite")
def test_each_task_is_converted_once(cli, monkeypatch):
    converted, convert = [], export_format.to_bundle
    monkeypatch.setattr(export_format, "to_bundle", lambda task: converted.append(task.id) or convert(task))
    assert cli.json("import", str(VERSION_1))["imported"] == len(converted) == 13


def test_a_task_whose_unique_string_is_taken_is_reported_and_can_follow(cli, client):
    holder = client.enqueue("other", unique="u")
    result = cli("import", str(VERSION_1), "--json", status=1)
    assert len(json.loads(result.stdout)["refused"]) == 1
    client.cancel(holder)
    assert cli.json("import", str(VERSION_1))["imported"] == 1


def test_many_pages_and_a_compressed_file(cli, client, tmp_path):
    parents = client.enqueue_many(dibs.NewTask("n", {"n": n}) for n in range(700))
    client.enqueue("join", after=parents)
    assert cli.json("export", f"{tmp_path}/all.gz") == {"exported": 701}
    cli("import", f"{tmp_path}/all.gz", "--url", f"sqlite:///{tmp_path}/copy.db")
    assert cli("export", "--url", f"sqlite:///{tmp_path}/copy.db").stdout == cli("export").stdout


def test_a_failed_export_leaves_the_last_one(local_cli, tmp_path):
    (tmp_path / "backup").write_text("precious")
    (tmp_path / "notes.txt").write_text("not a database " * 100)
    assert "no store at" in local_cli.error("export", "backup", "--url", "sqlite:///typo.db")["message"]
    local_cli.error("export", "backup", "--url", "sqlite:///notes.txt")
    assert (tmp_path / "backup").read_text() == "precious"


def test_lines_shares_and_overrides_hold_after_an_import(cli, client, tmp_path):
    where = "--url", f"sqlite:///{tmp_path}/source.db"
    with dibs.Client(where[1], namespace=client.namespace) as source:
        dead, moved, last = source.enqueue_many([dibs.NewTask("hook", order="k")] * 3)
        source.fail(dead, source.claim().token, "no", retry=False)
        source.replay(source.cancel(moved))
        pending = source.enqueue("index", debounce=dibs.Debounce("d", 600))
        source.enqueue_many(dibs.NewTask("job", fair=key) for key in "aaaabbbb")
        for key in "ab":
            source.set_share(key, 3)
            source.set_limit(key, concurrency=7)
    client.set_share("b", 1)
    client.enqueue("other", limit=dibs.Limit("b", concurrency=1))

    cli("import", input=cli("export", *where).stdout)
    assert client.enqueue("index", debounce=dibs.Debounce("d", 600)).id == pending.id
    assert client.shares() == [dibs.ShareInfo("a", 3), dibs.ShareInfo("b", 1)]
    assert sorted(claim.task.fair for claim in client.claim_many(4, names=["job"])) == list("aaab")
    assert [(limit.key, limit.concurrency) for limit in client.limits()] == [("a", 7), ("b", 7)]
    assert client.claim(names=["hook"]) is None
    client.replay(dead)
    for task in (dead, last, moved):
        (claim,) = client.claim_many(3, names=["hook"])
        client.complete(task, claim.token)


@pytest.mark.stores("sqlite")
def test_the_release_refuses_a_new_export(cli, client, tmp_path):
    client.enqueue("job", order="k")
    done = subprocess.run(
        [sys.executable, "-m", "dibs", "import", "--url", f"sqlite:///{tmp_path}/old.db"],
        input=cli("export").stdout,
        env=format_one.environment(tmp_path),
        capture_output=True,
        text=True,
    )
    assert done.returncode == 1 and "version 2, not 1; upgrade dibs" in done.stderr
