"""Of the writes that expect one version of an entry, only one is made."""

import pytest

from dibs.core.key_values import KeyValueWrite
from dibs.stores.postgres import wire
from tests.stores.driver import ids, insert_params

pytestmark = pytest.mark.stores("postgres")


def tick(name, version, expect):
    return KeyValueWrite(
        "kind", name, b"v", version, expect=expect, inserts=(insert_params(f"{name}{version}"),)
    )


def test_a_write_sees_one_that_was_in_flight_and_waits_for_no_other(q, uncommitted, overlap):
    def writing(write):
        return uncommitted(operation="write_key_values", writes=wire.key_value_writes([write]))

    write = q.store.write_key_values
    creating = writing(tick("a", 1, expect=0))
    assert write([tick("b", 1, expect=0)]) == [True]
    assert overlap(creating, write, [tick("b", 2, expect=1), tick("a", 2, expect=0)]) == [True, False]
    assert overlap(writing(tick("a", 3, expect=1)), write, [tick("a", 4, expect=1)]) == [False]
    assert overlap(writing(resent := tick("a", 5, expect=3)), write, [resent]) == [True]
    assert sorted(ids(q.everything())) == ["a1", "a3", "a5", "b1", "b2"]
