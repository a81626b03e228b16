import pytest

from dibs.core.records import SECOND, Rule, Status
from dibs.errors import StoreUnavailable
from tests.stores.driver import ids

pytestmark = pytest.mark.drops

ONE = (Rule("k", 1),)


def test_namespaces_never_see_each_other(another, namespace):
    ends = ["", "a", "A", "_", "__", "-", "*", "%", ":", ":a", "{x}", "}", '"', "é", "a" * 40, "a" * 41]
    spaces = [another(namespace + end) for end in ends]
    for n, q in enumerate(spaces):
        assert (q.everything(), q.limit_states(), q.values()) == ([], {}, {})
        q.put("a", payload=b"%d" % n, unique="u", limits=ONE)
        assert q.take("a", requester="same").payload == b"%d" % n
        q.set_value("name", ttl=SECOND, due_at=0)
        q.store.pause("", "", True)

    for q in spaces:
        assert q.counts() == {"running": 1}
        q.store.drop()


def test_a_dropped_namespace_starts_again_empty(q):
    q.start("a", unique="u", limits=ONE)
    q.set_value("name", ttl=SECOND, due_at=0)
    q.store.pause("", "", True)
    q.store.drop()
    queue_counts = q.store.queue_counts()
    assert (queue_counts.lanes, queue_counts.pauses, q.values()) == ([], [], {})
    q.start("a", unique="u", limits=ONE)


@pytest.mark.shared
def test_a_store_outlives_a_drop_by_another(q, another, namespace):
    q.put("a")
    another(namespace).store.drop()
    try:
        q.put("b")
    except StoreUnavailable:
        q.put("b")
    assert ids(q.claim()) == ["b"]


def test_a_closed_store_opens_again_with_its_tasks(q):
    job = q.start("a")
    q.store.close()
    q.store.close()
    q.complete(job)
    assert q.status("a") is Status.COMPLETED
