from datetime import datetime, timedelta
from zoneinfo import ZoneInfo

import pytest

from dibs import InvalidTask
from dibs.core.cron import Times
from dibs.core.records import DAY, SECOND
from dibs.core.validation import instant, moment

MINUTE = 60 * SECOND
CHANGES = [
    ("Europe/Berlin", "2024-03-31T01:00"),
    ("Europe/Berlin", "2024-10-27T01:00"),
    ("America/New_York", "2024-03-10T07:00"),
    ("America/New_York", "2024-11-03T06:00"),
    ("Australia/Lord_Howe", "2024-04-06T15:00"),  # by half an hour
    ("Australia/Lord_Howe", "2024-10-05T15:30"),
    ("America/Santiago", "2024-04-07T03:00"),  # at midnight
    ("America/Santiago", "2024-09-08T04:00"),
    ("Pacific/Apia", "2011-12-30T10:00"),  # by a whole day
]
MATCHES = {
    "0 * * * *": lambda local: local.minute == 0,
    "*/15 * * * *": lambda local: local.minute % 15 == 0,
    "30 2 * * *": lambda local: (local.hour, local.minute) == (2, 30),
    "30 1 * * *": lambda local: (local.hour, local.minute) == (1, 30),
    "@daily": lambda local: (local.hour, local.minute) == (0, 0),
}


def utc(text):
    return instant("at", datetime.fromisoformat(text + "Z"))


def upcoming(cron, after, most, tz="UTC"):
    return [f"{moment(tick):%Y-%m-%dT%H:%M}" for tick in Times(cron, None, tz).upcoming(utc(after), most)]


def watching_the_wall_clock(matches, tz, start, end):
    """Ticks whenever the clock first reaches or passes a matching time."""
    step = timedelta(minutes=15)
    reached = moment(start).astimezone(ZoneInfo(tz)).replace(tzinfo=None)
    for now in range(start, end, 15 * MINUTE):
        due = False
        while reached < moment(now).astimezone(ZoneInfo(tz)).replace(tzinfo=None):
            reached += step
            due |= matches(reached)
        if due:
            yield now


def test_a_skipped_time_ticks_at_the_next_valid_instant():
    found = upcoming("30 2 * * *", "2024-03-30T00:00", 3, "Europe/Berlin")
    assert found == ["2024-03-30T01:30", "2024-03-31T01:00", "2024-04-01T00:30"]


def test_a_repeated_time_ticks_once():
    found = upcoming("30 2 * * *", "2024-10-26T00:00", 3, "Europe/Berlin")
    assert found == ["2024-10-26T00:30", "2024-10-27T00:30", "2024-10-28T01:30"]


@pytest.mark.parametrize(("tz", "change"), CHANGES)
def test_ticks_round_a_clock_change_are_the_same_from_any_start_in_either_direction(tz, change):
    change = utc(change)
    for cron, matches in MATCHES.items():
        times = Times(cron, None, tz)
        expected = list(watching_the_wall_clock(matches, tz, change - 4 * DAY, change + 4 * DAY))
        for at in range(change - 120 * MINUTE, change + 120 * MINUTE, 15 * MINUTE):
            for now in (at - 1, at, at + 1):
                assert times.upcoming(now, 3) == [tick for tick in expected if tick > now][:3], (
                    cron,
                    moment(now),
                )
                assert times.latest(0, now, 3) == [tick for tick in expected if tick <= now][:-4:-1], (
                    cron,
                    moment(now),
                )


def test_catching_up_is_bounded_and_stops_at_the_cursor():
    now = utc("2024-06-01T12:00")
    for times in (Times("* * * * *", None, "UTC"), Times(None, MINUTE, "UTC")):
        assert times.latest(0, now + SECOND, 2) == [now, now - MINUTE]
        assert times.latest(now - MINUTE, now, 5) == [now]
        assert times.latest(now, now + SECOND, 5) == []
        assert times.upcoming(now, 2) == [now + MINUTE, now + 2 * MINUTE]


@pytest.mark.parametrize("cron", ["0 0 * * 0", "0 0 * * 7", "0 0 * * sun", " @WEEKLY "])
def test_sunday_has_several_spellings(cron):
    assert upcoming(cron, "2024-06-01T12:00", 2) == ["2024-06-02T00:00", "2024-06-09T00:00"]


def test_a_leap_day_is_waited_for():
    assert upcoming("0 0 29 2 *", "2024-03-01T00:00", 1) == ["2028-02-29T00:00"]


@pytest.mark.parametrize(
    "cron", ["", "* * *", "61 * * * *", "0 0 30 2 *", "*/0 * * * *", "@often", "² * * * *"]
)
def test_a_bad_expression_is_refused(cron):
    with pytest.raises(InvalidTask, match=r"^cron: "):
        Times(cron, None, "UTC").check(utc("2024-06-01T12:00"))


def test_a_sixth_field_comes_first_and_is_the_second():
    start = utc("2024-06-01T12:00")
    assert Times("15 30 * * * *", None, "UTC").upcoming(start, 1) == [utc("2024-06-01T12:30:15")]


def test_a_seventh_field_is_refused_with_the_forms_that_are_taken():
    with pytest.raises(
        InvalidTask, match=r"7 fields are too many.*year.*five fields.*six with the second first"
    ):
        Times("0 0 12 * * * 2030", None, "UTC").check(utc("2024-06-01T12:00"))


@pytest.mark.parametrize("tz", ["Mars/Olympus", "Europe", "", "../x", "a\0"])
def test_an_unknown_zone_is_refused(tz):
    with pytest.raises(InvalidTask, match=r"^tz: "):
        Times("@daily", None, tz).check(utc("2024-06-01T12:00"))


def test_a_plus_before_the_weekday_makes_the_day_and_the_weekday_both_match():
    assert upcoming("0 9 13 * 5", "2026-01-01T00:00", 2) == ["2026-01-02T09:00", "2026-01-09T09:00"]
    assert upcoming("0 9 13 * +5", "2026-01-01T00:00", 2) == ["2026-02-13T09:00", "2026-03-13T09:00"]
    last = Times("0 9 13 * +FRI", None, "UTC").latest(0, utc("2026-10-01T00:00"), 1)
    assert last == [utc("2026-03-13T09:00")]
