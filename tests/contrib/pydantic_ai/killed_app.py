"""An agent that notes each call in the file `calls`. Its last request hangs until the file `go` exists."""

import asyncio
from pathlib import Path

import pydantic_ai.models
from pydantic_ai import Agent
from pydantic_ai.models.function import DeltaToolCall, FunctionModel

import dibs
from dibs.contrib.pydantic_ai import DibsDurability

pydantic_ai.models.ALLOW_MODEL_REQUESTS = False
app = dibs.App()


def note(call):
    with open("calls", "a") as file:
        print(call, file=file)


async def respond(messages, info):
    if len(messages) == 1:
        note("plan")
        yield {n: DeltaToolCall("look_up", f'{{"word": "{word}"}}') for n, word in enumerate(["one", "two"])}
        return
    note("answer")
    for part in messages[-1].parts:
        yield f"{part.content} "
        while not Path("go").exists():
            await asyncio.sleep(0.05)


agent = Agent(FunctionModel(stream_function=respond), capabilities=[DibsDurability(stream=True)])


@agent.tool_plain
def look_up(word: str) -> str:
    note(word)
    return word.upper()


@app.task
def converse() -> str:
    return agent.run_sync("hi").output
