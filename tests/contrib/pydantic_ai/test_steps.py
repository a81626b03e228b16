"""Which steps an agent makes, and that a resumed handler finds each again."""

import asyncio
from datetime import timedelta

import pytest
from pydantic_ai import Agent, ModelRetry, Tool, UserError
from pydantic_ai.capabilities import Hooks
from pydantic_ai.toolsets import FunctionToolset

import dibs
from dibs.contrib.pydantic_ai import DibsDurability
from tests.contrib.pydantic_ai.scripted import Script, ask, start, step_names


def test_each_request_and_tool_call_is_made_once_under_a_name_that_never_changes(harness):
    keys = []

    def double(n: int) -> int:
        keys.append(dibs.context().idempotency_key)
        if n < 0:
            raise ModelRetry("negative")
        return 2 * n

    script = Script(("double", {"n": 2}), ("double", {"n": -1}))
    ref = ask(harness, script.agent(double))
    assert harness.finish(ref) == "4 negative"
    assert sorted(step_names(harness, ref)) == ["a/1/double:c0", "a/1/double:c1", "a/1/model", "a/2/model"]
    assert script.requests == len(keys) == len(set(keys)) == 2


def test_parallel_calls_keep_their_results_when_they_start_in_another_order(harness):
    calls, results, second_ended = [], [], {}

    async def shout(word: str) -> str:
        calls.append(word)
        if word == "one":
            await second_ended[dibs.context().fence].wait()
        return word.upper()

    async def hold_back_when_resumed(run, *, call, tool_def, args):
        ended = second_ended.setdefault(dibs.context().fence, asyncio.Event())
        if len(second_ended) > 1 and call.tool_call_id == "c0":
            await ended.wait()
        return args

    async def note(run, *, call, tool_def, args, result):
        results.append((call.tool_call_id, result))
        second_ended[dibs.context().fence].set()
        return result

    hooks = Hooks(before_tool_execute=hold_back_when_resumed, after_tool_execute=note)
    script = Script(("shout", {"word": "one"}), ("shout", {"word": "two"}))
    ref = ask(harness, script.agent(shout, others=[hooks]))
    assert harness.finish(ref) == "ONE TWO"
    assert step_names(harness, ref)[1:3] == ["a/1/shout:c1", "a/1/shout:c0"]
    assert calls == ["one", "two"] and results[:2] == results[2:] == [("c1", "TWO"), ("c0", "ONE")]


def test_several_runs_in_a_task_have_their_own_steps(harness):
    script = Script()
    agent = script.agent()

    async def body():
        ctx = dibs.context()

        async def inside() -> str:
            return (await agent.run("inside")).output

        outputs = [await ctx.astep("outer", inside)]
        runs = [await agent.run("first"), *await asyncio.gather(agent.run("left"), agent.run("right"))]
        runs.append(await agent.run("named", run_id="mine"))
        await ctx.asleep("again", 1)
        return outputs + [run.output for run in runs]

    ref = start(harness, body)
    assert harness.finish(ref) == ["inside", "first", "left", "right", "named"]
    assert script.requests == 5
    expected = {"outer", "outer/a/1/model", "a/1/model", "a#2/1/model", "a#3/1/model", "a:mine/1/model"}
    assert set(step_names(harness, ref)) == expected


def test_an_agent_in_a_tool_keeps_its_steps_when_the_tool_is_tried_again(harness):
    inner_script, failures = Script(), [OSError("once")]
    inner = inner_script.agent(name="inner")

    async def delegate(word: str) -> str:
        answer = (await inner.run(word)).output
        if failures:
            raise failures.pop()
        return answer

    script = Script(("delegate", {"word": "one"}), ("delegate", {"word": "two"}))
    ref = ask(harness, script.agent(delegate, tools={"max_attempts": 2}))
    assert harness.finish(ref) == "one two"
    assert (script.requests, inner_script.requests, failures) == (2, 2, [])
    assert "a/1/delegate:c1/inner/1/model" in step_names(harness, ref)


def test_run_sync_is_durable_in_a_plain_handler_and_waits_there_too(harness):
    script = Script(("pay", {}))
    agent = script.agent(Tool(lambda: "paid", name="pay", requires_approval=True))

    @harness.app.task(max_attempts=1)
    def converse() -> str:
        return agent.run_sync("hi").output

    ref = converse.enqueue()
    harness.run_until_idle()
    harness.client.signal(ref, "approve:a/1/pay:c0", True)
    assert harness.finish(ref) == "paid" and script.requests == 2


def test_outside_a_task_an_agent_runs_as_it_did():
    script = Script(("echo", {}))
    agent = script.agent(Tool(lambda: "echoed", name="echo"), stream=True)
    assert asyncio.run(agent.run("hi")).output == "echoed"  # A streamed answer would end with a space.


def test_an_agent_needs_no_name_and_its_deadline_is_stored(harness):
    agent = Agent(Script().model, capabilities=[DibsDurability()])

    async def body():
        return (await agent.run("hi", timeout=60)).output

    ref = start(harness, body)
    assert harness.finish(ref) == "hi" and step_names(harness, ref) == ["agent/start", "agent/1/model"]


def test_long_and_unprintable_names_are_shortened_and_stay_apart(harness):
    agent = Script().agent()

    async def body():
        runs = [await agent.run(end, run_id="\0" * 9 + "x" * 300 + end) for end in "ab"]
        await dibs.context().asleep("again", 1)
        return [run.output for run in runs]

    assert harness.finish(start(harness, body)) == ["a", "b"]


def test_a_tool_that_is_not_a_step_can_wait(harness):
    async def nap() -> str:
        await dibs.context().asleep("nap", timedelta(days=1))
        return "rested"

    ref = ask(harness, Script(("nap", {})).agent(Tool(nap, metadata={"dibs": False})))
    harness.run_until_idle()
    assert harness.client.explain(ref).reason == "sleeping"
    assert harness.finish(ref) == "rested"


def test_a_value_that_cannot_be_stored_is_not_made_again(harness):
    calls = []
    tool = Tool(lambda: calls.append(1) or object(), name="odd")
    ref = ask(harness, Script(("odd", {})).agent(tool, tools={"max_attempts": 3}), max_attempts=3)
    with pytest.raises(dibs.TaskFailed, match="no JSON form"):
        harness.finish(ref)
    assert calls == [1]


def test_tools_that_would_not_be_steps_are_refused(harness):
    agent = Script().agent()
    ref = start(harness, lambda: agent.run("hi", toolsets=[FunctionToolset([Tool(lambda: 1, name="late")])]))
    with pytest.raises(dibs.TaskFailed, match="UserError"):
        harness.finish(ref)


@pytest.mark.parametrize(
    "options", [{"model": {"retries": 1}}, {"tools": 3}, {"estimate_cost": len}, {"actual_cost": len}]
)
def test_bad_options_are_refused_at_once(options):
    with pytest.raises(UserError):
        DibsDurability(**options)


def test_text_streams_once_through_a_failed_request_and_a_resume(harness):
    events = []

    async def watch(run, stream):
        events.extend([event.event_kind async for event in stream])

    script = Script(("echo", {}), errors=[OSError("cut off")])
    tool = Tool(lambda: "one two", name="echo")
    ref = ask(harness, script.agent(tool, stream=True, event_stream_handler=watch))
    assert harness.finish(ref) == "one two "
    assert [(chunk.step, chunk.value) for chunk in ref.stream()] == [
        ("a/2/model", "one "),
        ("a/2/model", "two "),
    ]
    assert script.requests == 3 and events.count("function_tool_result") == 1


def test_streaming_alone_adds_no_steps(harness):
    ref = ask(harness, Script(("echo", {})).agent(Tool(lambda: "said", name="echo"), stream=True))
    harness.finish(ref)
    assert [chunk.value for chunk in ref.stream()] == ["said "]
    assert step_names(harness, ref) == ["a/1/model", "a/1/echo:c0", "a/2/model"]


def test_run_stream_gets_the_stored_response_in_each_run(harness):
    script, seen = Script(), []
    agent = script.agent()

    async def body():
        async with agent.run_stream("one two") as result:
            seen.append(await result.get_output())
        await dibs.context().asleep("again", 1)

    harness.finish(start(harness, body))
    assert seen == ["one two "] * 2 and script.requests == 1
