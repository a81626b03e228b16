"""What a resumed run is given in place of a step's exception."""

import asyncio
import dataclasses
import http
import json
import subprocess
import sys
import urllib.error
from datetime import UTC, datetime
from decimal import Decimal

import pydantic
import pytest

import dibs

pytestmark = pytest.mark.stores("memory")


class Declined(Exception):
    made = 0

    def __init__(self, code, *, amount, details=None):
        super().__init__(f"declined: {code}")
        self.code, self.amount, self.details = code, amount, details
        Declined.made += 1


@dataclasses.dataclass(slots=True)
class Slotted(Exception):
    reason: str
    advice: str | None = None


class Reply:
    status = 402


class Refused(ConnectionError):
    def __init__(self):
        self.reply = Reply()

    def __str__(self):
        return f"HTTP {self.reply.status}"


class Order(pydantic.BaseModel):
    cents: int


def caught(function):
    try:
        function()
    except Exception as error:
        return error


def chained():
    raise Declined("a", amount=1) from KeyError("b")


DETAILS = {"at": datetime(2030, 1, 1, tzinfo=UTC), 1: (b"\xff", {2}), "status": http.HTTPStatus.GONE}
ERRORS = {
    "custom": (Declined("x\0<", amount=Decimal("1.10"), details=DETAILS), ("code", "amount", "details")),
    "slots": (Slotted("a"), ("reason", "advice")),
    "key": (KeyError("k"), ()),
    "os": (caught(lambda: open("/no/such/file")), ("errno", "strerror", "filename")),  # noqa: SIM115
    "timeout": (TimeoutError(), ("errno",)),
    "unicode": (caught(b"\xff".decode), ("encoding", "object", "start", "reason")),
    "json": (caught(lambda: json.loads("{")), ("msg", "pos", "lineno")),
    "process": (subprocess.CalledProcessError(2, ["git"], b"out"), ("returncode", "cmd", "stdout")),
    "url": (urllib.error.URLError(ConnectionRefusedError(111, "no")), ()),
    "http": (urllib.error.HTTPError("u", 402, "Payment Required", None, None), ("code", "reason")),
    "group": (ExceptionGroup("two", [KeyError(1), ExceptionGroup("in", [OSError(2, "x")])]), ("message",)),
    "cause": (caught(chained), ("code",)),
    "exit": (SystemExit(3), ("code",)),
    "retry": (dibs.Retry(5), ("_delay",)),
    "cancelled future": (asyncio.CancelledError(), ()),
    "pydantic": (caught(lambda: Order(cents="many")), ("title",)),
    "long": (ValueError("x" * 30_000), ()),
}


def meet_twice(queue, app, error):
    """The exception as the first run and the resumed one see it."""
    seen, calls = [], []

    def fail():
        calls.append(1)
        raise error

    @app.task(max_attempts=1)
    async def job():
        try:
            await dibs.context().astep("fail", fail)
        except BaseException as found:
            seen.append(found)
        await dibs.context().asleep("nap", 1)

    queue.finish(job.enqueue())
    assert calls == [1]
    return seen


@pytest.mark.parametrize("name", ERRORS)
def test_it_has_the_same_class_message_and_plain_attributes(queue, app, name):
    error, attributes = ERRORS[name]
    made = Declined.made
    first, second = meet_twice(queue, app, error)
    assert (first is error, type(second), Declined.made) == (True, type(error), made)
    assert [getattr(second, one) for one in attributes] == [getattr(error, one) for one in attributes]
    assert repr(second.__cause__) == repr(error.__cause__)
    assert repr(getattr(second, "exceptions", ())) == repr(getattr(error, "exceptions", ()))
    if name == "pydantic":
        assert [(e["type"], e["loc"], e["input"]) for e in second.errors()] == [
            ("int_parsing", ("cents",), "many")
        ]
    else:
        assert (str(second), repr(second.args)) == (str(error), repr(error.args))


@pytest.mark.parametrize(
    "value", [object(), "\ud800", "x" * 2_000_000, float("nan"), 10**5000, sys], ids=type
)
def test_any_attribute_leaves_the_class_and_message(queue, app, value):
    error = Declined("x", amount=value)
    error.itself = error
    _, second = meet_twice(queue, app, error)
    assert (type(second), str(second), second.code) == (Declined, "declined: x", "x")


def test_a_message_that_needs_what_was_left_out_is_kept(queue, app):
    _, second = meet_twice(queue, app, Refused())
    assert (isinstance(second, Refused), type(second).__name__, str(second)) == (True, "Refused", "HTTP 402")


def test_a_class_that_is_not_loaded_is_not_imported_and_its_ancestors_stand_in(
    queue, app, tmp_path, monkeypatch
):
    (tmp_path / "gateway_sdk.py").write_text("class Down(ConnectionError): pass\n")
    monkeypatch.syspath_prepend(tmp_path)
    seen = []

    def pay():
        import gateway_sdk

        raise gateway_sdk.Down("down")

    @app.task
    def job():
        try:
            dibs.context().step("card", pay)
        except ConnectionError as error:
            seen.append(repr(error))
        dibs.context().sleep("nap", 1)

    ref = job.enqueue()
    queue.run_until_idle()
    sys.modules.pop("gateway_sdk").Down.__qualname__ = "gone, as in a new process"
    queue.finish(ref)
    assert (seen, "gateway_sdk" in sys.modules) == (["Down('down')"] * 2, False)


@pytest.mark.parametrize("reaction", ["raises", "another step", "returns"])
def test_a_handler_that_needs_what_was_left_out_fails_with_the_reason(queue, app, reaction):
    calls = []

    def card():
        calls.append("card")
        raise Refused

    @app.task
    def job():
        ctx = dibs.context()
        try:
            ctx.step("card", card)
        except Refused as error:
            if not (error.reply if reaction == "raises" else getattr(error, "reply", None)):
                return ctx.step("invoice", calls.append, "invoice") if reaction == "another step" else None
            ctx.step("wallet", calls.append, "wallet")
        return ctx.sleep("nap", 1)

    with pytest.raises(dibs.TaskFailed, match=r"went on to the step 'wallet'.*Refused.reply is not a plain"):
        queue.finish(job.enqueue())
    assert calls == ["card", "wallet"]
