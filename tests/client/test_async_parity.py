"""`AsyncClient` spells out each method of `Client`, and these tests keep the two in step."""

import asyncio
import inspect

import pytest

from dibs import AsyncClient, Client

MEMBERS = ["__init__", *(name for name in dir(Client) if not name.startswith("_"))]
METHODS = [name for name in MEMBERS[1:] if inspect.isfunction(getattr(Client, name))]
# These do not call the blocking method, so that they need no thread for each caller.
NATIVE = {"enqueue", "enqueue_many", "publish", "read", "result", "stream"}


def test_both_clients_have_the_same_members_and_docstrings():
    assert {name for name in dir(AsyncClient) if not name.startswith("_")} == {*MEMBERS[1:], "aclose"}
    for name in MEMBERS:
        assert getattr(AsyncClient, name).__doc__ == getattr(Client, name).__doc__, name


def test_each_method_is_a_coroutine_with_the_same_signature():
    for name in ["__init__", *METHODS]:
        method = getattr(AsyncClient, name)
        expected = inspect.signature(getattr(Client, name))
        if name == "stream":
            expected = expected.replace(return_annotation="AsyncIterator[Chunk]")
        assert inspect.signature(method) == expected, name
        assert inspect.iscoroutinefunction(method) or name in ("__init__", "stream")


@pytest.mark.parametrize("name", [name for name in METHODS if name not in NATIVE])
def test_each_method_passes_on_every_argument_and_the_result(name, monkeypatch):
    client, calls = AsyncClient("memory://"), []
    signature = inspect.signature(getattr(client, name))
    given = {parameter: object() for parameter in signature.parameters}

    def record(*args, **kwargs):
        calls.append(signature.bind(*args, **kwargs).arguments)
        return "the result"

    monkeypatch.setattr(client._client, name, record)
    result = asyncio.run(getattr(client, name)(**given))
    assert calls == [signature.bind(**given).arguments]
    assert result == (None if signature.return_annotation == "None" else "the result")
