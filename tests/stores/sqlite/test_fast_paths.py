"""Only tasks that the allow-list admits are inserted directly, without a look at their other fields."""

import pytest

from dibs.core.records import Rule
from dibs.stores.sqlite import enqueue

pytestmark = pytest.mark.stores("memory")

OPTIONS = [
    *({"unique": "u"}, {"limits": ()}, {"limits": (Rule("k", 1),)}, {"after": ("parent",)}),
    *({"fair": "f"}, {"order": "o"}, {"debounce": "d"}, {"expires": 1}, {"cost": 2.0}),
]


@pytest.mark.parametrize("count", [1, 2], ids=["alone", "together"])
@pytest.mark.parametrize("options", [{}, *OPTIONS])
def test_a_field_outside_the_list_keeps_the_task_on_the_general_path(q, monkeypatch, options, count):
    q.put("parent")
    general, insert = [], enqueue.insert
    monkeypatch.setattr(enqueue, "insert", lambda tx, params: general.append(params) or insert(tx, params))
    q.put_many(count, **options)
    assert bool(general) == bool(options)
