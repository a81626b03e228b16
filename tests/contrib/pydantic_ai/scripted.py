"""A fake model that follows a script."""

import json

from pydantic_ai import Agent, ModelResponse, RequestUsage, TextPart, ToolCallPart
from pydantic_ai.models.function import DeltaToolCall, FunctionModel

import dibs
from dibs.contrib.pydantic_ai import DibsDurability


class Script:
    """It makes the tool calls that it is given in one response, and then repeats what it was last told.

    Each request raises the next of `errors`, if there is one. A streamed one does so after its first word.
    """

    def __init__(self, *calls, errors=()):
        self.calls, self.errors, self.requests = calls, list(errors), 0
        self.model = FunctionModel(self.respond, stream_function=self.stream)

    def agent(self, *tools, others=(), output_type=str, **options):
        capabilities = [DibsDurability(**options), *others]
        return Agent(self.model, name="a", tools=tools, output_type=output_type, capabilities=capabilities)

    def parts(self, messages):
        self.requests += 1
        if self.calls and len(messages) == 1:
            return [ToolCallPart(name, args, f"c{n}") for n, (name, args) in enumerate(self.calls)]
        return [TextPart(" ".join(str(part.content) for part in messages[-1].parts))]

    async def respond(self, messages, info):
        parts = self.parts(messages)
        if self.errors:
            raise self.errors.pop(0)
        return ModelResponse(parts, usage=RequestUsage(input_tokens=7))

    async def stream(self, messages, info):
        for number, part in enumerate(self.parts(messages)):
            if isinstance(part, ToolCallPart):
                yield {
                    number: DeltaToolCall(
                        part.tool_name, json.dumps(part.args), tool_call_id=part.tool_call_id
                    )
                }
                continue
            for word in part.content.split():
                yield f"{word} "
                if self.errors:
                    raise self.errors.pop(0)


def start(harness, body, **options):
    """Enqueue a task whose handler awaits `body()`."""

    @harness.app.task(**{"max_attempts": 1, **options})
    async def converse():
        return await body()

    return converse.enqueue()


def ask(harness, agent, prompt="hi", **options):
    """Enqueue a task that runs the agent, and then sleeps, so that its handler runs twice."""

    async def body():
        result = await agent.run(prompt)
        await dibs.context().asleep("again", 1)
        return result.output

    return start(harness, body, **options)


def step_names(harness, ref):
    return [step.name for step in harness.client.steps(ref) if step.kind == "step"]
