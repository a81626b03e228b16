from datetime import UTC, datetime, timedelta

import pytest

from dibs import Backoff, InvalidTask, Limit, NewTask
from dibs.core import options
from dibs.core.records import SECOND, Rule

NAN, INF = float("nan"), float("inf")
DURATIONS = [-1, NAN, INF, "5", True, 10**400, timedelta(days=-1), timedelta.max]
TEXTS = ["", " ", 7, b"x", "a\0", "\ud800", "x" * 1_001]
BAD = {
    "queue": TEXTS,
    "key": TEXTS,
    "unique": TEXTS,
    "priority": [1.5, "1", True, 2**31, -(2**31), 10**5_000],
    "delay": DURATIONS,
    "keep": DURATIONS,
    "backoff": [*DURATIONS, print],
    "timeout": [0, *DURATIONS],
    "expires": [0, *DURATIONS],
    "run_at": [datetime(2030, 1, 1), "2030-01-01", 1e9, datetime.max.replace(tzinfo=UTC)],
    "max_attempts": [0, -1, 1.0, True],
    "after": [7, [None], "", [NewTask("unsent")], ["a"] * 20_001],
    "on_upstream_failure": ["ignore", True],
    "limit": ["llm", 3, [Limit("a", 1)] * 17],
    "fair": [*TEXTS, "{}", "{a!r}", "{a"],
    "order": [*TEXTS, "{0}", ["a"]],
    "debounce": [5, "doc:{doc}"],
    "on_failure": [*TEXTS, print],
    "tags": [*TEXTS, [7], ["{a"], ["x" * 201], {"customer": "42"}, list(map(str, range(21)))],
    "headers": [
        "a=b",
        [("a", "b")],
        {"a": 1},
        {"a": None},
        {1: "a"},
        {"": "a"},
        {"a": "\ud800"},
        {"a": "é" * 4_096},
    ],
    "cost": [-1, NAN, "1"],
}


@pytest.mark.parametrize("field", BAD)
def test_a_bad_value_is_refused_by_name_in_a_short_message(field):
    for value in BAD[field]:
        with pytest.raises(InvalidTask, match=f"^{field}: ") as caught:
            NewTask("job", **{field: value})
        assert len(str(caught.value).encode()) < 300


def test_every_option_takes_none_as_its_default():
    assert set(options.Options.__annotations__) == {*BAD, "connection"}
    assert options.resolve(dict.fromkeys(options.Options.__annotations__)) == options.DEFAULT


def test_an_unknown_option_gets_a_suggestion_or_the_list():
    with pytest.raises(InvalidTask, match="max_attempt: unknown option; did you mean max_attempts"):
        NewTask("job", max_attempt=1)
    with pytest.raises(InvalidTask, match="the options are queue, priority"):
        NewTask("job", zzz=1)


def test_later_options_are_laid_over_earlier_ones():
    declared = options.resolve({"queue": "mail", "priority": 3, "run_at": datetime.now(UTC)})
    used = options.resolve({"priority": None, "delay": timedelta(minutes=1)}, declared)
    assert used == options.ResolvedOptions(queue="mail", delay=60 * SECOND)
    with pytest.raises(InvalidTask, match="not both"):
        options.resolve({"delay": 1, "run_at": datetime.now(UTC)})


def test_backoff_grows_to_its_cap():
    backoff = Backoff(timedelta(seconds=2), 3, timedelta(minutes=1), 0)
    assert [backoff.delay(attempt) for attempt in range(1, 6)] == [2, 6, 18, 54, 60]


def test_a_number_of_seconds_is_a_fixed_backoff_even_past_the_default_cap():
    backoff = options.resolve({"backoff": 7_200}).backoff
    assert {backoff.delay(attempt) for attempt in (1, 2, 99)} == {7_200}


@pytest.mark.parametrize("attempt", [64, 1_100, 1_000_000, 10**400], ids=["64", "1100", "1e6", "1e400"])
def test_backoff_is_finite_and_capped_at_any_attempt(attempt):
    assert 2_700 <= Backoff().delay(attempt) <= 3_600
    assert Backoff(1e-6, 1e15, 3e9, 0).delay(attempt) == 3e9
    assert Backoff(0, 2, 60, 0).delay(attempt) == 0
    assert 1 <= Backoff(1, 1 + 1e-12, 60, 0).delay(attempt) <= 60


def test_jitter_spreads_waits_below_the_plain_one():
    waits = [Backoff(100, jitter=0.5).delay(1) for _ in range(500)]
    assert 50 <= min(waits) < 60
    assert 90 < max(waits) <= 100


@pytest.mark.parametrize("bad", [{"base": -1}, {"factor": 0.5}, {"factor": NAN}, {"cap": INF}, {"jitter": 2}])
def test_a_bad_backoff_is_refused(bad):
    with pytest.raises(InvalidTask, match=f"backoff {next(iter(bad))}"):
        Backoff(**bad)


@pytest.mark.parametrize(
    ("key", "bounds", "says"),
    [
        ("k", {}, "a concurrency, a rate or both"),
        ("k", {"concurrency": 0}, "concurrency"),
        ("k", {"rate": 0}, "rate"),
        ("k", {"rate": 1, "per": 0}, "per"),
        ("k", {"concurrency": 1, "burst": 2}, "burst needs a rate"),
        ("", {"rate": 1}, "empty"),
        ("{", {"rate": 1}, "brace"),
        ("{}", {"rate": 1}, "may hold only"),
        ("{a[0]}", {"rate": 1}, "may hold only"),
        ("{a:>999999999}", {"rate": 1}, "may hold only"),
    ],
)
def test_a_bad_limit_is_refused(key, bounds, says):
    with pytest.raises(InvalidTask, match=says):
        Limit(key, **bounds)


def test_a_limits_key_is_filled_from_the_payload_and_its_burst_is_its_rate():
    limit = Limit("{{t}}:{user.id}:{zone}", 2, rate=90, per=timedelta(minutes=1))
    found = options.rules((limit, limit), 1, {"user": {"id": 7}, "zone": "{eu}"})
    assert found == (Rule("{t}:7:{eu}", 2, 90, 60 * SECOND, 90),)


@pytest.mark.parametrize(
    ("limits", "says"),
    [
        ([Limit("{user.__class__}", 1)], "needs the argument"),
        ([Limit("{user}", 1)], "string or number"),
        ([Limit("k", 1), Limit("k", rate=5)], "given twice"),
        ([Limit("k", rate=5, burst=1)], "cost: 2 can never fit"),
    ],
)
def test_limits_that_cannot_work_are_refused_at_enqueue(limits, says):
    with pytest.raises(InvalidTask, match=says):
        options.rules(tuple(limits), 2, {"user": {"id": 7}})
