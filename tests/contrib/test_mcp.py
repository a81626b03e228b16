import asyncio
import json
import os
import signal
import subprocess
import sys
from dataclasses import dataclass
from datetime import date
from pathlib import Path

import jsonschema
import mcp
import pydantic
import pytest

import dibs
from dibs.contrib.mcp import make_server
from tests.support.waiting import free_port

SHOP = '''
import dibs

print("noise on import", flush=True)
app = dibs.App()

@app.task(queue="billing")
def charge(order: int, cents: int = 100) -> str:
    """Charge an order."""
'''


class Agent:
    def __init__(self, session):
        self.session = session

    async def __call__(self, tool, /, **arguments):
        answer = await self.session.call_tool(tool, arguments)
        assert not answer.is_error, answer.content
        assert json.loads(answer.content[0].text) == answer.structured_content
        return answer.structured_content

    async def refused(self, tool, /, **arguments):
        answer = await self.session.call_tool(tool, arguments)
        assert answer.is_error
        return "{type}: {message}".format(**answer.structured_content["error"])

    async def tools(self):
        return {tool.name: tool for tool in (await self.session.list_tools()).tools}


def converse(server, script, **settings):
    async def run():
        async with mcp.Client(server, **settings) as session:
            await script(Agent(session))

    asyncio.run(run())


def command(folder, *flags):
    arguments = ["-m", "dibs", "mcp", *flags]
    return mcp.StdioServerParameters(command=sys.executable, args=arguments, cwd=folder, env=dict(os.environ))


@pytest.mark.shared
@pytest.mark.usually("sqlite")
def test_an_agent_works_a_task_from_enqueue_to_result_over_stdio(client, url, namespace, tmp_path):
    (tmp_path / "shop.py").write_text(SHOP)

    async def script(agent):
        tool = (await agent.tools())["enqueue_charge"]
        assert "Charge an order." in tool.description
        assert tool.input_schema["properties"]["payload"]["properties"] == {
            "order": {"type": "integer"},
            "cents": {"type": "integer", "default": 100},
        }
        task = await agent("enqueue_charge", payload={"order": 7}, key="k")
        assert (await agent("enqueue", name="charge", payload={"order": 7}, key="k"))["id"] == task["id"]
        assert client.get(task["id"]).queue == "billing"

        first = (await agent("claim", worker="ann"))["claim"]
        stale = {"id": task["id"], "token": first["token"]}
        assert (await agent("claim"))["claim"] is None
        assert (await agent("renew", **stale, lease=900))["expires_at"] > first["expires_at"]
        for seen in (await agent("inspect", id=task["id"]), await agent("list"), await agent("stats")):
            assert first["token"] not in json.dumps(seen)
        assert (await agent("fail", **stale, error="busy"))["status"] == "retry_scheduled"

        fresh = {"id": task["id"], "token": (await agent("claim", worker="bo", wait=30))["claim"]["token"]}
        assert "LeaseLost" in await agent.refused("complete", **stale, result="late")
        assert "Expected `str`" in await agent.refused("complete", **fresh, result=5)
        await agent("complete", **fresh, result="paid ✓")
        assert (await agent("wait", id=task["id"]))["result"] == client.result(task["id"]) == "paid ✓"
        attempts = (await agent("inspect", id=task["id"]))["attempts"]
        assert [(one["worker"], one["outcome"]) for one in attempts] == [
            ("ann", "failed"),
            ("bo", "completed"),
        ]

    converse(command(tmp_path, "--app", "shop:app", "--url", url, "--namespace", namespace), script)


def test_an_older_client_gets_a_read_only_server(tmp_path):
    async def script(agent):
        tools = await agent.tools()
        assert set(tools) == {
            "inspect",
            "steps",
            "wait",
            "list",
            "count",
            "read",
            "stats",
            "tenants",
            "shares",
            "limits",
            "stats_history",
            "schedules",
            "get_schedule",
        }
        assert all(tool.annotations.read_only_hint for tool in tools.values())
        with pytest.raises(mcp.MCPError, match="there is no tool 'enqueue'"):
            await agent("enqueue", name="job")
        assert (await agent("list"))["items"] == []

    converse(command(tmp_path, "--read-only"), script, mode="legacy")


@pytest.mark.stores("memory")
def test_an_unknown_tool_or_cursor_is_a_protocol_error(app):
    async def script(agent):
        for request in (lambda: agent("nope"), lambda: agent.session.list_tools(cursor="next")):
            with pytest.raises(mcp.MCPError) as refusal:
                await request()
            assert refusal.value.code == -32602
        assert (await agent.tools())["fail"].annotations.destructive_hint

    converse(make_server(app), script)


def test_an_agent_cancels_replays_and_signals_tasks(app):
    async def script(agent):
        parent = (await agent("enqueue", name="a", run_at="2001-01-01T00:00:00Z"))["id"]
        child = (await agent("enqueue", name="b", after=[parent]))["id"]
        assert (await agent("wait", id=child, timeout=0))["status"] == "waiting"
        token = (await agent("claim", names=["a"]))["claim"]["token"]
        assert (await agent("release", id=parent, token=token))["attempts"] == 0
        await agent("signal", id=parent, name="approval", value=[1])
        assert app.client.inspect(parent).steps[0].value == [1]
        await agent("cancel", id=parent, reason="no")
        assert (await agent("wait", id=child))["status"] == "upstream_failed"
        assert (await agent("replay", id=parent))["status"] == "queued"
        page = await agent("list", limit=1)
        assert [task["id"] for task in (await agent("list", cursor=page["cursor"]))["items"]] == [parent]
        assert (await agent("stats"))["counts"]["waiting"] == 1

    converse(make_server(app), script)


def test_agents_that_claim_together_each_get_their_own_task(app):
    async def script(agent):
        await agent.tools()
        waiting = asyncio.gather(*(agent("claim", wait=30) for _ in range(8)))
        made = [(await agent("enqueue", name="job"))["id"] for _ in range(8)]
        assert sorted(answer["claim"]["task"]["id"] for answer in await waiting) == sorted(made)

    converse(make_server(app), script)


@pytest.mark.stores("sqlite")
def test_a_claim_that_the_agent_gave_up_on_is_given_back(app, monkeypatch):
    task, claim = app.client.enqueue("job"), app.aclient.claim

    async def script(agent):
        taken, abandoned = asyncio.Event(), asyncio.Event()

        async def slow(*arguments):
            found = await claim(*arguments)
            taken.set()
            await abandoned.wait()
            return found

        monkeypatch.setattr(app.aclient, "claim", slow)
        asking = asyncio.ensure_future(agent("claim"))
        await taken.wait()
        asking.cancel()
        await asyncio.wait([asking])
        await agent("stats")
        abandoned.set()
        async with asyncio.timeout(20):
            while app.client.get(task).status != "queued":
                await asyncio.sleep(0.01)

    converse(make_server(app), script)
    assert app.client.get(task).attempts == 0


class Line(pydantic.BaseModel):
    sku: str


class Cart(pydantic.BaseModel):
    lines: list[Line]


@dataclass
class Address:
    city: str


@pytest.mark.stores("memory")
def test_schemas_accept_and_refuse_what_the_handler_does(app):
    @app.declare(name="shop.ship/v2")
    def ship(cart: Cart, to: Address, on: date, label: Path | None = None, **counts: int) -> Address:
        """Ship a cart."""

    good = {"cart": {"lines": [{"sku": "a"}]}, "to": {"city": "Oslo"}, "on": "2030-01-01", "boxes": 2}
    faults = {"cart": {"lines": [{}]}}, {"to": {"city": 1}}, {"boxes": "two"}, {"label": 1}

    async def script(agent):
        tools = await agent.tools()
        for tool in tools.values():
            jsonschema.Draft202012Validator.check_schema(tool.input_schema)
        (name,) = (name for name in tools if name.startswith("enqueue_shop_ship_v2_"))
        (described,) = (await agent("handlers"))["handlers"]
        assert (described["name"], described["description"]) == ("shop.ship/v2", "Ship a cart.")
        jsonschema.validate({"city": "Oslo"}, described["result"])
        jsonschema.validate(good, described["payload"])
        fits = jsonschema.Draft202012Validator(tools[name].input_schema).is_valid
        assert fits({"payload": good}) and (await agent(name, payload=good))["payload"] == good
        for fault in faults:
            assert not fits({"payload": good | fault})
            assert repr(next(iter(fault))) in await agent.refused(name, payload=good | fault)
        assert "there are shop.ship/v2" in await agent.refused("enqueue", name="other")
        assert "inside `payload`" in await agent.refused(name, name="other")

    converse(make_server(app), script)
    assert app.client.count() == 1


@pytest.mark.stores("memory")
def test_bad_arguments_get_the_field_and_store_nothing(app):
    async def script(agent):
        assert "unknown field `prio`" in await agent.refused("enqueue", name="a", prio=1)
        assert "`$.payload`" in await agent.refused("enqueue", name="a", payload="{}")
        assert "`$.run_at`" in await agent.refused("enqueue", name="a", run_at="2030-01-01T00:00:00")
        assert "name: must not be empty" in await agent.refused("enqueue", name="")
        assert "TooLarge" in await agent.refused("enqueue", name="a", payload={"a": "x" * 2_000_000})
        assert "`$.wait`" in await agent.refused("claim", wait=3600)
        assert "TaskNotFound" in await agent.refused("inspect", id="nope")

    converse(make_server(app), script)
    assert app.client.count() == 0


def test_a_store_that_is_down_is_an_error_without_the_password():
    async def script(agent):
        said = await agent.refused("stats")
        assert said.startswith("StoreUnavailable") and "hunter2" not in said

    with dibs.App(f"redis://ann:hunter2@127.0.0.1:{free_port()}", timeout=0.1) as app:
        converse(make_server(app), script)


def test_ctrl_c_ends_the_server_though_its_input_is_open(tmp_path):
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    with subprocess.Popen([sys.executable, "-m", "dibs", "mcp"], cwd=tmp_path, bufsize=0, **pipes) as server:
        server.stdin.write(b'not JSON\n{"jsonrpc": "2.0", "id": 1, "method": "ping"}\n')
        while json.loads(server.stdout.readline()).get("id") != 1:
            pass
        server.send_signal(signal.SIGINT)
        assert server.wait(20) == -signal.SIGINT


def test_a_missing_extra_says_what_to_install():
    code = "import sys; sys.modules['mcp'] = None; from dibs.cli import main; main(['mcp'])"
    done = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True)
    assert done.returncode == 1 and "dibs[mcp]" in done.stderr and "Traceback" not in done.stderr


@pytest.mark.stores("memory")
def test_an_agent_orders_tasks_and_sets_shares_and_limits(app):
    async def script(agent):
        keys = {"fair": "a", "order": {"key": "o", "on_dead": "block"}, "debounce": {"key": "d", "quiet": 0}}
        first, second = [await agent("enqueue", name="job", **keys) for _ in range(2)]
        assert (second["id"], second["fair"], second["order"]) == (first["id"], "a", "o")
        behind = await agent("enqueue", name="job", order="o")
        token = (await agent("claim"))["claim"]["token"]
        await agent("fail", id=first["id"], token=token, error="no", retry=False)
        await agent("delete", id=first["id"])
        assert (await agent("claim"))["claim"]["task"]["id"] == behind["id"]

        await agent("set_share", key="a", weight=3)
        assert await agent("shares") == {"shares": [{"key": "a", "weight": 3}]}
        assert "weight" in await agent.refused("set_share", key="a", weight=0)
        assert (await agent("set_limit", key="llm", rate=5, per=60))["limit"]["override"]["rate"] == 5
        assert [limit["key"] for limit in (await agent("limits"))["limits"]] == ["llm"]
        await agent("clear_limit", key="llm")
        assert not any(limit.override for limit in app.client.limits())

    converse(make_server(app), script)


@pytest.mark.stores("memory")
def test_an_agent_learns_of_a_signal_and_gets_answers_that_it_can_take(app):
    @app.task
    def draft():
        ctx = dibs.context()
        ctx.step("spawn", lambda: app.client.enqueue("leaf").id)
        for number in range(60):
            ctx.step(f"page {number}", lambda: "x" * 20_000)
        ctx.receive("approval")

    task_id = draft.enqueue().id
    dibs.Worker(app).run(until_idle=True)

    async def script(agent):
        assert "'approval'" in (await agent("wait", id=task_id, timeout=50))["explanation"]["message"]
        seen = await agent("inspect", id=task_id)
        assert len(json.dumps(seen)) < 20_000
        assert (seen["omitted"], seen["steps"][-1]["name"]) == ({"steps": 41}, "page 59")
        assert (await agent("steps", id=task_id, after="page 58"))["items"][0]["value"] == "x" * 20_000
        assert (await agent("fork", id=task_id, from_step="page 0"))["status"] == "queued"
        await agent("cancel", id=task_id, descendants=True)
        assert [task["status"] for task in (await agent("list", root_id=task_id))["items"]] == [
            "cancelled"
        ] * 2

    converse(make_server(app), script)


@pytest.mark.stores("memory")
def test_an_agent_answers_a_task_that_waits_on_a_channel(app):
    ref = app.task(name="job")(lambda: dibs.context().read("answer", "box")).enqueue()

    async def script(agent):
        assert "'box'" in (await agent("wait", id=ref.id))["explanation"]["message"]
        await agent("publish", channel="box", value={"ok": True})
        assert [one["value"] for one in (await agent("read", channel="box"))["messages"]] == [{"ok": True}]

    with dibs.Worker(app):
        converse(make_server(app), script)
        assert ref.result(30) == {"ok": True}


@pytest.mark.usually("sqlite")
def test_an_agent_finds_edits_and_changes_only_what_it_counted(app):
    @app.task
    def charge(order: int) -> None: ...

    async def script(agent):
        task = await agent("enqueue", name="charge", payload={"order": 7}, tags=["order:{order}"], delay=60)
        assert (await agent("list", tag="order:7", since=task["created_at"]))["items"] == [task]
        assert "'order'" in await agent.refused("edit", id=task["id"], payload={"order": "x"})
        assert (await agent("edit", id=task["id"], payload={"order": 8}, delay=0))["payload"] == {"order": 8}
        counted = await agent("count", action="cancel")
        charge.enqueue(9)
        assert (await agent("cancel_many", as_of=counted["as_of"]))["changed"] == counted["count"] == 1
        as_of = (await agent("count"))["as_of"]
        assert (await agent("replay_many", status="cancelled", as_of=as_of))["changed"] == 1
        assert [one["ready"] for one in (await agent("tenants"))["items"]] == [2]

    converse(make_server(app), script)
