"""A research agent: it plans, takes the first answers of many sub-agents, waits for payment, and writes."""

import asyncio
import os
from contextlib import closing
from dataclasses import dataclass
from datetime import timedelta

import dibs

app = dibs.App()
SOURCES, ENOUGH = 50, 3


@dataclass
class Payment:
    payer: str


async def ask_model(prompt: str) -> str:
    """Stream the answer to whoever follows the task. If this call is cut short, dibs withdraws its tokens."""
    reader, writer = await asyncio.open_connection("127.0.0.1", int(os.environ["MODEL_PORT"]))
    with closing(writer):
        writer.write(f"{prompt}\n".encode())
        answer = ""
        while token := (await reader.readuntil()).decode().removesuffix("\n"):
            dibs.context().emit(token)
            answer += token
    return answer


async def think(step: str, prompt: str) -> str:
    """Ask the model in a step, so that a finished call is never made again."""
    return await dibs.context().using(max_attempts=10, timeout=300).astep(step, ask_model, prompt)


@app.task(limit=dibs.Limit("scouts", concurrency=8))
async def scout(source: int) -> str:
    return await think("search", f"Search source {source}.")


async def first_findings() -> list[str]:
    ctx = dibs.context()
    left = await ctx.astep("spawn", lambda: [scout.enqueue(source) for source in range(SOURCES)])
    findings: list[str] = []
    while left and len(findings) < ENOUGH:
        won = await ctx.aselect(f"{len(left)} left", tasks=left)
        left.remove(won.source)
        if not isinstance(won.value, dibs.TaskFailed):
            findings.append(won.value.strip())
    # The last are cancelled first. Otherwise each cancel would free a slot for one that is still queued.
    await ctx.astep("cancel", lambda: [ref.cancel(descendants=True).id for ref in reversed(left)])
    return sorted(findings)


@app.task(max_attempts=10)
async def research(order: int, question: str) -> str:
    ctx = dibs.context()
    await think("plan", f"Plan {question}")
    findings = await first_findings()
    # The shop's webhook publishes on this channel. It need not know that this task exists.
    payment = await ctx.aread("paid", f"payment:{order}", Payment, timeout=timedelta(days=7))
    # The prompt is a step of its own, so that a fork can replace it.
    prompt = await ctx.astep("prompt", lambda: f"Write to {payment.payer}:")
    return await think("report", " ".join([prompt, *findings]))
