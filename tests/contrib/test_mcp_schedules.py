import pytest

from dibs.contrib.mcp import make_server
from dibs.worker.sampler import Sampler
from tests.contrib.test_mcp import converse


@pytest.mark.stores("memory")
def test_an_agent_manages_a_schedule_and_reads_the_history(app):
    @app.declare(queue="mail")
    def send(n: int) -> None: ...

    async def script(agent):
        made = await agent("put_schedule", name="s", task="send", every=600, payload={"n": 1}, priority=2)
        assert (made["every"], made["queue"]) == (600, "mail")
        assert "no handler" in await agent.refused("put_schedule", name="s", task="sned", every=1)
        paused = await agent("pause_schedule", name="s")
        assert (await agent("schedules"))["schedules"] == [await agent("get_schedule", name="s")] == [paused]
        assert (await agent("trigger_schedule", name="s"))["priority"] == 2
        assert (paused["paused"], (await agent("resume_schedule", name="s"))["paused"]) == (True, False)
        await agent("delete_schedule", name="s")
        assert "ScheduleNotFound" in await agent.refused("get_schedule", name="s")
        await agent("claim")
        history = await agent("stats_history", period="week", queue="mail")
        assert [bucket["started"] for bucket in history["buckets"]] == [1]

    Sampler(app._session).sample()
    converse(make_server(app), script)
