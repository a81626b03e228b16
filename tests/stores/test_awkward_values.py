"""Text stays text and bytes stay bytes, whatever they hold."""

import pytest

from dibs.core.queries import Query
from dibs.core.records import SECOND, UPSTREAM, Kind, Rule, Status, Verdict
from tests.stores.driver import ids, insert_params

TEXTS = [
    "'; DROP TABLE tasks; --",
    'a"b\\c/d',
    "a:b|c,d",
    "{tag} $1 %s %% ?*[]_",
    "żółć 日本語 😀",
    " tab\tline\n\x1f ",
    "007",
    "1e3",
    "null",
]
BYTES = [b"", bytes(range(256)), b"\xff\xed\xa0\x80\x00", b"12345678901234567890", b"\x00\xfe" * 500_000]


@pytest.mark.parametrize("text", TEXTS)
def test_any_text_can_name_anything(q, text):
    named = {"name": text, "queue": text, "limits": (Rule(text, 1),)}
    q.put(text, unique=text, digest=text, **named)
    q.put("second", **named)
    q.put("child", after=(text,))
    assert q.put("twin", unique=text).id == text
    q.store.pause(text, text, True)
    assert (q.claim(), [tuple(pause) for pause in q.store.queue_counts().pauses]) == ([], [(text, text)])
    q.store.pause(text, text, False)

    job = q.take(text, names={text: 2}, queues=[text], worker=text, requester=text)
    assert (job.name, job.queue, job.max_attempts, q.get(text).worker) == (text, text, 2, text)
    assert q.save_step(text, job.token, text, b"v")[1].name == text
    q.suspend(job, f"signal:{text}")
    q.store.signal(text, f"signal:{text}", b"v")
    q.bury(q.take(text))
    assert q.get("child").error == UPSTREAM + text.encode()
    assert q.store.detail(text).entries[0].worker == text
    assert ids(q.store.find(Query(queue=text, name=text))) == ["second", text]
    assert list(q.limit_states()) == [text]
    q.take("second")
    spawner = q.start("spawner", name="spawner", priority=1, spawned_by=text, labels=(text,))
    assert (q.store.spawned([text]), ids(q.store.find(Query(label=text)))) == (
        [(text, "spawner")],
        ["spawner"],
    )
    q.write(spawner, appends=[(text, b"chunk")])
    q.wait_for(spawner, channels={text: 0})
    q.publish(text, b"message")
    assert (q.messages(text), q.messages(text, "spawner")) == ([b"message"], [b"chunk"])
    assert q.status("spawner") is Status.QUEUED
    q.set_value(text, kind=text, ttl=SECOND)
    assert q.values(text) == q.values(text, names=(text,)) == {text: b"v"}


@pytest.mark.parametrize("glue", [":", "|", "\x1f", " ", '","'])
def test_pairs_that_read_alike_when_joined_stay_apart(q, glue):
    q.store.enqueue([insert_params("one", f"b{glue}c", "a"), insert_params("two", "c", f"a{glue}b")])
    q.store.pause("a", f"b{glue}c", True)
    assert ids(q.claim()) == ["two"]
    q.set_value(f"b{glue}c", kind="a", ttl=SECOND)
    assert q.values(f"a{glue}b") == {}


def test_case_matters(q):
    q.store.enqueue([insert_params(text, text, unique=text, limits=(Rule(text, 1),)) for text in "aA"])
    assert ids(q.claim(names={"A": None}) + q.claim()) == ["A", "a"]


@pytest.mark.parametrize("data", BYTES, ids=len)
def test_any_bytes_come_back_as_they_went(q, data):
    job = q.start("a", payload=data, spec=data)
    assert (job.payload, job.spec) == (data, data)
    q.log("a", job.token, data)
    q.progress("a", job.token, data)
    q.save_step("a", job.token, "s", data)
    q.write(job, appends=[("stream", data)])
    q.publish("channel", data)
    assert q.messages("stream", "a") == q.messages("channel") == [data]
    assert [q.store.signal("a", "signal:go", data) for _ in range(2)] == [Verdict.OK] * 2
    q.end(job, Kind.FAILED, Status.RETRY_SCHEDULED, data)
    detail = q.store.detail("a")
    assert (detail.record.error, detail.record.progress) == (data, data)
    assert [entry.data for entry in detail.entries] == [step.value for step in detail.steps] == [data, data]
    q.complete(q.take("a"), data)
    assert q.get("a").result == data
    q.set_value("name", data)
    assert q.values() == {"name": data}
