"""The tries, delays and limits of an agent's steps."""

from datetime import timedelta

import pytest
from pydantic_ai import ModelHTTPError, Tool, UserError
from pydantic_ai.capabilities import ModelFallback

import dibs
from tests.contrib.pydantic_ai.scripted import Script, ask, start


def refusal(status, retry_after=None):
    return ModelHTTPError(status, "fake", headers={"retry-after": str(retry_after)} if retry_after else None)


@pytest.mark.parametrize(
    ("options", "error", "requests"),
    [
        ({}, OSError(), 3),
        ({}, refusal(503), 3),
        ({}, refusal(429), 3),
        ({}, refusal(401), 1),
        ({}, UserError("wrong"), 1),
        ({"max_attempts": 5}, OSError(), 5),
        ({"retry_on": Exception}, refusal(401), 3),
        ({"retry_on": Exception}, UserError("wrong"), 1),
        ({"retry_on": OSError}, refusal(429, retry_after=5), 1),
        ({}, refusal(429, retry_after=5), 3),
    ],
)
def test_a_request_is_tried_while_that_may_help_and_then_raises_its_own_error(
    harness, options, error, requests
):
    script = Script(errors=[error] * 9)
    ref = ask(harness, script.agent(model=options))
    with pytest.raises(dibs.TaskFailed):
        harness.finish(ref)
    assert (script.requests, ref.get().error.type) == (requests, type(error).__name__)


@pytest.mark.parametrize(("backoff", "seconds"), [(1, 600), (dibs.Backoff(cap=timedelta(seconds=90)), 90)])
def test_retry_after_is_waited_for_with_no_slot(harness, backoff, seconds):
    script = Script(errors=[refusal(429, retry_after=600)])
    ref = ask(harness, script.agent(model={"backoff": backoff}))
    harness.advance(seconds - 1)
    assert (script.requests, ref.get().status) == (1, "queued")
    harness.advance(1)
    assert script.requests == 2 and harness.finish(ref) == "hi"


def test_a_handler_that_caught_a_model_s_error_takes_the_same_branch_when_resumed(harness):
    script = Script(errors=[refusal(400)])
    agent = script.agent()

    async def body():
        try:
            answer = (await agent.run("long")).output
        except ModelHTTPError as error:
            answer = (await agent.run(f"after {error.status_code}")).output
        await dibs.context().asleep("again", 1)
        return answer

    assert harness.finish(start(harness, body)) == "after 400" and script.requests == 2


def test_a_tool_has_one_try_unless_its_metadata_gives_it_more(harness):
    calls = []

    def flaky(name: str) -> str:
        calls.append((name, dibs.context().attempt))
        if sum(name == called for called, _ in calls) == 1:
            raise OSError
        return name

    tools = [
        Tool(flaky, name="patient", metadata={"dibs": {"max_attempts": 2}}, sequential=True),
        Tool(flaky),
    ]
    script = Script(("patient", {"name": "p"}), ("flaky", {"name": "f"}))
    assert harness.finish(ask(harness, script.agent(*tools), max_attempts=2)) == "p f"
    assert calls == [("p", 1), ("p", 1), ("f", 1), ("f", 2)] and script.requests == 2


@pytest.mark.parametrize(
    ("actual_cost", "requests"), [(None, 1), (lambda reply: reply.usage.input_tokens, 2)]
)
def test_a_request_takes_its_estimate_from_the_limit_and_gives_back_the_rest(harness, actual_cost, requests):
    script = Script(("echo", {}))
    agent = script.agent(
        Tool(lambda: "said", name="echo"),
        model={"limit": dibs.Limit("tokens", rate=100, per=3600, burst=100)},
        estimate_cost=lambda messages: 60 + len(messages),
        actual_cost=actual_cost,
    )
    ref = ask(harness, agent)
    harness.run_until_idle()
    assert script.requests == requests
    assert harness.client.explain(ref).reason == ("sleeping" if actual_cost else "limit")
    assert harness.finish(ref) == "said"


def test_a_fallback_model_answers_once_the_tries_are_spent(harness):
    script, spare = Script(errors=[refusal(503)] * 9), Script()
    agent = script.agent(others=[ModelFallback(spare.model)], models={"spare": spare.model})
    assert harness.finish(ask(harness, agent)) == "hi"
    assert (script.requests, spare.requests) == (3, 1)


def test_a_stream_that_broke_off_fails_in_the_same_way_when_resumed(harness):
    script, spare = Script(errors=[refusal(400)]), Script()
    agent = script.agent(others=[ModelFallback(spare.model)], models={"spare": spare.model}, stream=True)

    async def body():
        try:
            answer = (await agent.run("one two")).output
        except ModelHTTPError:
            answer = await dibs.context().astep("apologize", lambda: "sorry")
        await dibs.context().asleep("again", 1)
        return answer

    assert harness.finish(start(harness, body)) == "sorry" and (script.requests, spare.requests) == (1, 0)
