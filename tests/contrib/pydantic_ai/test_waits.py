"""Approvals and other answers, which a task waits for with no slot."""

import asyncio
from datetime import timedelta

import pytest
from pydantic_ai import (
    Agent,
    DeferredToolRequests,
    DeferredToolResults,
    ModelResponse,
    TextPart,
    Tool,
    ToolApproved,
    ToolDenied,
)
from pydantic_ai.capabilities import HandleDeferredToolCalls
from pydantic_ai.models.function import FunctionModel

import dibs
from dibs.contrib.pydantic_ai import DibsDurability, aresolve_external_event, resolve_external_event
from tests.contrib.pydantic_ai.scripted import Script, ask, start


def refund(cents: int) -> str:
    return f"refunded {cents}"


REFUND = Tool(refund, requires_approval=True)
CALL = ("refund", {"cents": 5})


@pytest.mark.parametrize(
    ("decision", "told"),
    [
        (True, "refunded 5"),
        (False, "The tool call was denied."),
        (ToolDenied("too much"), "too much"),
        (ToolApproved(override_args={"cents": 1}), "refunded 1"),
    ],
)
def test_a_call_waits_for_the_signal_that_explain_names(harness, decision, told):
    script = Script(CALL)
    ref = ask(harness, script.agent(REFUND))
    harness.run_until_idle()
    assert ref.get().status == "waiting"
    assert "'approve:a/1/refund:c0'" in harness.client.explain(ref).message
    harness.client.signal(ref, "approve:a/1/refund:c0", decision)
    assert harness.finish(ref) == told and script.requests == 2
    (line,) = [line for line in harness.client.inspect(ref).logs if not line.event]
    assert line.data == {"signal": "approve:a/1/refund:c0", "args": '{"cents":5}'}


def test_each_call_has_its_own_decision_and_silence_denies(harness):
    ref = ask(harness, Script(CALL, ("refund", {"cents": 6})).agent(REFUND, approval_timeout=60))
    harness.client.signal(ref, "approve:a/1/refund:c1", True)
    assert harness.finish(ref) == "Nobody approved the tool call in time. refunded 6"


def test_a_signal_that_is_no_decision_approves_nothing(harness):
    ref = ask(harness, Script(CALL).agent(REFUND))
    harness.client.signal(ref, "approve:a/1/refund:c0", "no")
    with pytest.raises(dibs.TaskFailed, match="does not fit"):
        harness.finish(ref)


@pytest.mark.parametrize("output_type", [[str, DeferredToolRequests], str | DeferredToolRequests])
def test_an_agent_that_returns_its_requests_still_does(harness, output_type):
    agent = Script(CALL).agent(REFUND, output_type=output_type)

    async def body():
        return [call.tool_name for call in (await agent.run("hi")).output.approvals]

    assert harness.finish(start(harness, body)) == ["refund"]


@pytest.mark.parametrize("answer", ["sync", "async", "none"])
def test_the_agent_s_own_handler_hands_out_one_token_which_resumes_it(harness, answer):
    tokens = []
    handler = HandleDeferredToolCalls(
        lambda run, requests, token: tokens.append(token), timeout=timedelta(days=1)
    )
    ref = ask(harness, Script(CALL).agent(REFUND, others=[handler]))
    harness.run_until_idle()
    assert harness.client.explain(ref).reason == "signal"
    results = DeferredToolResults(approvals={"c0": True})
    if answer == "sync":
        resolve_external_event(harness.client, tokens[0], results)
    elif answer == "async":
        asyncio.run(aresolve_external_event(harness.app.aclient, tokens[0], results))
    assert harness.finish(ref).startswith("No decision" if answer == "none" else "refunded 5")
    assert len(tokens) == 1
    with pytest.raises(dibs.InvalidTask, match="token"):
        resolve_external_event(harness.client, "made-up", results)


def test_the_wait_for_a_background_response_holds_no_slot(harness):
    states = ["complete", "suspended"]

    class Background(FunctionModel):
        def continuation_delay(self, response):
            return 600

    model = Background(lambda messages, info: ModelResponse([TextPart("done")], state=states.pop()))
    ref = ask(harness, Agent(model, capabilities=[DibsDurability()]))
    harness.advance(599)
    assert (harness.client.explain(ref).reason, states) == ("sleeping", ["complete"])
    assert harness.finish(ref).endswith("done") and states == []
