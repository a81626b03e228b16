import asyncio
import socket
from concurrent.futures import ThreadPoolExecutor
from urllib.parse import urlsplit

import pytest

import dibs
from dibs.web import create_app
from dibs.web.long_poll import LongPoll
from tests.support.waiting import wait_until


@pytest.fixture
def looks(client, monkeypatch):
    """The worker of each poll of the store, once it has returned."""
    seen, claim_many = [], client.claim_many

    def counted(count, worker, *args, **kwargs):
        claims = claim_many(count, worker, *args, **kwargs)
        seen.append(worker)
        return claims

    monkeypatch.setattr(client, "claim_many", counted)
    return seen


def test_waiting_claims_each_get_one_of_the_tasks_that_come_later(api, client, looks):
    # There are more waiting claims than the server has threads.
    with ThreadPoolExecutor(45) as pool:
        waiting = [pool.submit(api.claim, worker=f"w{n}", wait=60) for n in range(45)]
        wait_until(lambda: len(set(looks)) == 45)
        tasks = client.enqueue_many(dibs.NewTask("job") for _ in waiting)
        assert {each.result()[0] for each in waiting} == {f"/tasks/{task.id}" for task in tasks}


def test_a_wait_ends_empty_and_its_request_id_is_still_good(api, client):
    assert api("/claims", wait=0.15, request_id="r") == {"claims": []}
    client.enqueue("job", delay=0.15)
    assert api.claim(wait=30, request_id="r") == api.claim(wait=30, request_id="r")


def ask(address):
    connection = socket.create_connection(("127.0.0.1", urlsplit(address).port))
    body = b'{"worker": "gone", "wait": 60}'
    head = b"POST /api/v1/claims HTTP/1.1\r\nHost: localhost\r\nContent-Length: %d\r\n\r\n" % len(body)
    connection.sendall(head + body)
    return connection


@pytest.mark.stores("memory")
def test_a_caller_that_hangs_up_stops_waiting(client, serve, looks):
    site = create_app(client)
    with ask(serve(site)):
        wait_until(lambda: len(looks) > 1)
    wait_until(lambda: not site.state.dibs.long_poll._groups)
    assert len(looks) < 100


@pytest.mark.stores("memory")
def test_a_task_claimed_as_its_caller_hangs_up_is_given_back(client, serve, monkeypatch):
    claim_many = client.claim_many

    def claim_then_hang_up(*args, **kwargs):
        claims = claim_many(*args, **kwargs)
        wait_until(lambda: callers)[0].shutdown(socket.SHUT_WR)
        callers[0].recv(1)  # returns once the server has closed its end
        return claims

    monkeypatch.setattr(client, "claim_many", claim_then_hang_up)
    task, callers = client.enqueue("job"), []
    callers.append(ask(serve(create_app(client))))
    with callers[0]:
        wait_until(lambda: "released" in [line.event for line in client.logs(task)])
    assert client.get(task).attempts == 0


def test_those_who_want_the_same_tasks_share_one_poll():
    looks = []

    async def nothing():
        looks.append(1)
        return []

    async def gone():
        return False

    async def crowd():
        long_poll = LongPoll()
        return await asyncio.gather(*(long_poll.wait("same", 0.5, nothing, gone) for _ in range(200)))

    assert asyncio.run(crowd()) == [[]] * 200
    assert len(looks) <= 200 + 6
