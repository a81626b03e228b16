"""A run that format 1 left suspended resumes, lists its steps in order, and can be forked."""

import pytest

import dibs
from tests.upgrades import program

pytestmark = pytest.mark.shared

BEFORE = ["book zoo", "book aquarium", "ticket", "book museum"]
RESULT = ["book zoo", "book aquarium", "sent early", ["ticket"], "book museum", "approved"]


def booked(client, task):
    return [step.name for step in client.steps(task) if step.name in ("zoo", "aquarium", "museum", "home")]


def test_it_resumes_and_repeats_no_step(old, new, tmp_path):
    client, trip = new.client, old.suspend_trip()
    assert program.effects(tmp_path) == BEFORE
    assert booked(client, trip) == ["zoo", "aquarium", "museum"]

    with dibs.Worker(new):
        client.signal(trip, "approval", "approved")
        assert client.result(trip, 30) == RESULT
    assert program.effects(tmp_path) == [*BEFORE, "book home"]
    assert booked(client, trip) == ["zoo", "aquarium", "museum", "home"]


def test_it_can_be_forked_with_an_edited_step(old, new, tmp_path):
    client, trip = new.client, old.suspend_trip()
    fork = client.fork(trip, from_step="museum", steps={"zoo": "edited"})

    with dibs.Worker(new):
        client.signal(fork, "approval", "approved")
        assert client.result(fork, 30) == ["edited", *RESULT[1:]]
    assert program.effects(tmp_path) == [*BEFORE, "book museum", "book home"]
    assert client.get(trip).status == "waiting"
    assert booked(client, trip) == ["zoo", "aquarium", "museum"]
