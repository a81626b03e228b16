import re

import pytest

import dibs
from dibs.web import create_app
from dibs.worker.sampler import Sampler
from tests.web.conftest import link, text_of, visit

pytestmark = pytest.mark.stores("memory")


@pytest.fixture
def work(frozen, clock):
    """Runs tasks after a wait, and then takes the sample that a worker would."""
    sampler = Sampler(frozen._session)
    clock.advance(3_600 - frozen.stats().at.timestamp() % 3_600 + 1)
    sampler.sample()

    def work(queue="a", completed=0, dead=0, wait=30):
        frozen.enqueue_many(dibs.NewTask("job", queue=queue) for _ in range(completed + dead))
        clock.advance(wait)
        for number, claim in enumerate(frozen.claim_many(100)):
            if number < completed:
                frozen.complete(claim.task, claim.token)
            else:
                frozen.fail(claim.task, claim.token, "no", retry=False)
        sampler.sample()

    return work


def heights(page, field):
    return [float(height) for height in re.findall(rf'<rect class="{field}"[^>]* height="(.*?)"', page.text)]


def axes(page):
    return [re.findall("<span>(.*?)<", axis) for axis in re.findall('<div class="axis">.*', page.text)]


def test_a_new_server_charts_what_the_store_has_kept(frozen, work):
    work("a", completed=21, dead=3, wait=10)
    work("b", completed=6, wait=40)
    http = visit(create_app(frozen))
    overview = http.get("/")
    assert "27 completed 0 retried 3 dead letters" in text_of(overview)
    day = http.get(link(overview, "Day and week"))
    for page in (day, http.get(link(day, "Last week"))):
        assert "16 s on average" in text_of(page) and "a 21 0 3 10 s b 6 0 0 40 s" in text_of(page)
        assert axes(page) == [["30", "15", "0"], ["4", "2", "0"], ["16 s", "8 s", "0"]]
        assert [heights(page, field) for field in ("completed", "dead_letter", "mean_wait")] == [
            [90],
            [75],
            [100],
        ]
    assert heights(http.get("/history?queue=b"), "completed") == [100]


def test_time_without_a_worker_is_shaded_and_its_work_is_told(frozen, clock, work):
    work(completed=1)
    work(completed=5, dead=1, wait=3 * 86_400)
    http = visit(create_app(frozen))
    day, week = (http.get(f"/history?period={period}") for period in ("day", "week"))
    assert (heights(day, "completed"), heights(week, "completed")) == ([], [50])
    assert re.search('class="unknown" d="(.*?)"', week.text)[1].count("M") == 168 - 2
    assert "leave out 5 completed, 0 retried and 1 dead letter" in text_of(week).replace(" ,", ",")


def test_a_period_or_queue_without_a_history_is_refused_with_the_reason(http):
    assert "expected one of hour, day, week" in http.get("/history?period=year").text
    assert "never had a task" in http.get("/history?queue=nowhere").text
