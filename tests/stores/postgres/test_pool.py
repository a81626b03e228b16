"""A session plans each statement on its first use, so the pool keeps a kind of call on one connection."""

import time
from contextlib import closing

import pytest

from dibs.stores.postgres.address import Address
from dibs.stores.postgres.pool import Pool

pytestmark = pytest.mark.stores("postgres")


def test_a_purpose_gets_its_last_connection_back_or_else_any_idle_one(url):
    deadline = time.monotonic() + 60
    with closing(Pool(Address(url).params, a=1, b=1, c=1)) as pool:
        with pool.connection("a", deadline) as a, pool.connection("b", deadline) as b:
            assert a is not b
        for purpose, expected in (("b", b), ("a", a), ("b", b), ("c", b)):
            with pool.connection(purpose, deadline) as connection:
                assert connection is expected
