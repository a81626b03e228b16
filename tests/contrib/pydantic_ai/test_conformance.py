"""Pydantic AI's own suite for durable engines. A run is a task, and its recovery is a fork of that task."""

import asyncio

import pytest
from pydantic_ai.durable_exec.conformance import DurableEngineSuite, EngineRun

from dibs.contrib.pydantic_ai import DibsDurability


class Engine:
    name = "dibs"

    def __init__(self, harness):
        self.harness = harness
        self.agent = self.output = None

        @harness.app.task(max_attempts=1)
        async def converse(prompt: str) -> None:
            try:
                self.output = (await self.agent.run(prompt)).output
            except Exception as error:
                self.output = error

        self.converse = converse

    def durability(self):
        return DibsDurability(model={"max_attempts": 1})

    async def run(self, agent, prompt):
        self.agent = agent
        return await asyncio.to_thread(self.finish, self.converse.enqueue(prompt))

    async def recover(self, run, *, after=None):
        from_step = None if after is None else f"{self.agent.name}/{run.units[after]}"
        return await asyncio.to_thread(self.finish, self.harness.client.fork(run.id, from_step=from_step))

    def finish(self, task):
        self.output = None
        self.harness.finish(self.converse.ref(task))
        steps = self.harness.client.steps(task, limit=1000)

        def named(kind):
            return [step.name.removeprefix(f"{self.agent.name}/") for step in steps if step.kind == kind]

        assert named("step") or isinstance(self.output, Exception)
        return EngineRun(task.id, self.output, named("step"), failed=named("failed"))


class TestConformance(DurableEngineSuite):
    @pytest.fixture
    def anyio_backend(self):
        return "asyncio"

    @pytest.fixture
    def engine(self, harness):
        return Engine(harness)
