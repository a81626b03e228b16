import io
import logging

import pytest

import dibs
from dibs.contrib.logging import TaskFilter


@pytest.fixture
def lines():
    handler = logging.StreamHandler(io.StringIO())
    handler.setFormatter(logging.Formatter("%(name)s %(task_name)s %(task_id)s %(rid)s %(task_headers)s"))
    handler.addFilter(TaskFilter(headers=["rid"]))
    logging.root.addHandler(handler)
    yield lambda: handler.stream.getvalue().splitlines()
    logging.root.removeHandler(handler)


def test_records_of_a_handler_and_of_the_worker_name_the_task_and_its_headers(lines):
    with dibs.App("memory://") as app:

        @app.task(max_attempts=1)
        async def job():
            logging.getLogger("shop").warning("inside")
            raise ValueError

        ref = job.using(headers={"rid": "r-1"}).enqueue()
        dibs.Worker(app).run(until_idle=True)
    assert f"shop job {ref.id} r-1 {{'rid': 'r-1'}}" in lines()
    assert f"dibs.worker job {ref.id} r-1 {{'rid': 'r-1'}}" in lines()


def test_a_record_outside_a_task_still_formats_and_keeps_its_own_values(lines):
    logging.getLogger("shop").warning("outside")
    logging.getLogger("shop").warning("in a view", extra={"rid": "r-2"})
    assert lines() == ["shop None None None {}", "shop None None r-2 {}"]


def test_a_header_may_not_replace_a_field_of_records():
    with pytest.raises(dibs.InvalidTask, match="already have 'name'"):
        TaskFilter(headers=["name"])
