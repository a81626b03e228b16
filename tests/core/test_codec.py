import dataclasses
import enum
import pathlib
import tracemalloc
from collections.abc import Iterable
from datetime import UTC, date, datetime, timedelta
from decimal import Decimal
from typing import Any, Literal, NamedTuple, TypedDict
from uuid import UUID

import msgspec
import pydantic
import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

from dibs import InvalidTask, TaskError, TooLarge
from dibs.core import codec
from dibs.core.codec import MAX_DEPTH, MAX_SIZE, PLAIN, Output, Shape


class Colour(enum.Enum):
    RED = "red"


@dataclasses.dataclass
class Point:
    x: float
    tags: tuple[str, ...] = ()


@dataclasses.dataclass
class Point3(Point):
    z: float = 0


@dataclasses.dataclass(eq=False)
class Incomparable:
    n: int


class Order(msgspec.Struct, rename="camel"):
    placed_at: datetime
    at: Point


class Customer(pydantic.BaseModel):
    full_name: str = pydantic.Field(alias="fullName")
    balance: Decimal
    score: float = 0


class Pair(NamedTuple):
    a: int
    b: bytes


class Row(TypedDict):
    day: date


NOON = datetime(2030, 1, 2, 12, 0, 0, 123456, UTC)
TYPED = [
    (datetime, NOON),
    (datetime, NOON.replace(tzinfo=None)),
    (date, NOON.date()),
    (timedelta, timedelta(days=-1, microseconds=1)),
    (UUID, UUID(int=7)),
    (Decimal, Decimal("0.10000000000000000001")),
    (bytes, bytes(range(256))),
    (Colour, Colour.RED),
    (tuple[int, str], (1, "a")),
    (set[int], {1, 2}),
    (dict[int, str], {1: "a"}),
    (pathlib.Path, pathlib.Path("a/b")),
    (Point, Point(1.5, ("a",))),
    (Order, Order(NOON, Point(0.1))),
    (Customer, Customer(fullName="Ann", balance=Decimal("1.10"))),
    (Pair, Pair(1, b"\0")),
]


def trip(shape, value):
    return shape.decode(shape.encode(value, "value", MAX_SIZE))


def nested(depth):
    value = []
    for _ in range(depth - 1):
        value = [value]
    return value


json_values = st.recursive(
    st.none() | st.booleans() | st.integers() | st.floats(allow_nan=False, allow_infinity=False) | st.text(),
    lambda inner: st.lists(inner, max_size=4) | st.dictionaries(st.text(), inner, max_size=4),
    max_leaves=10,
)


@settings(derandomize=True, deadline=None, database=None, suppress_health_check=list(HealthCheck))
@given(json_values)
def test_plain_values_come_back_identical(value):
    assert repr(trip(PLAIN, value)) == repr(value)


@pytest.mark.parametrize(
    "value",
    [2**63, 2**64, -(2**63) - 1, 10**400, -0.0, 5e-324, 1e308, 1.0, "\0\u2028"],
    ids=lambda v: ascii(v)[:24],
)
def test_awkward_scalars_come_back_identical(value):
    assert repr(trip(PLAIN, value)) == repr(value)


@pytest.mark.parametrize(("annotation", "value"), TYPED, ids=lambda v: type(v).__name__)
def test_an_annotation_brings_its_type_back_and_without_one_it_is_refused(annotation, value):
    back = trip(Shape(annotation), value)
    assert (type(back), back) == (type(value), value)
    assert trip(Shape(dict[str, list[annotation | None]]), {"a": [value, None]}) == {"a": [value, None]}
    for loose in (Any, dict[str, Any], dict):
        with pytest.raises(InvalidTask, match=r"^value"):
            trip(Shape(loose), {"a": value})


def test_a_list_fits_an_iterable_and_its_items_are_checked():
    assert trip(Shape(Iterable[Point]), [Point(1.5, ("a",))]) == [Point(1.5, ("a",))]
    assert trip(Shape(Iterable), [1, "a"]) == [1, "a"]
    with pytest.raises(InvalidTask, match="Expected `int`, got `str`"):
        trip(Shape(Iterable[int]), ["a"])


def test_a_value_that_lacks_a_type_is_told_each_way_to_give_one():
    with pytest.raises(InvalidTask, match=r"is a tuple.*handler's annotation or a step's type="):
        trip(PLAIN, (1, 2))


def test_classes_need_no_equality_of_their_own():
    assert trip(Shape(list[Incomparable]), [Incomparable(3)])[0].n == 3
    assert trip(Shape(Row), {"day": NOON.date()}) == {"day": NOON.date()}


@pytest.mark.parametrize(
    ("annotation", "value", "says"),
    [
        (Any, {"a": [float("nan")]}, r"value\['a'\]\[0\] is nan"),
        (float | None, float("inf"), "value is inf"),
        (Point, Point(float("-inf")), r"value\['x'\] is -inf"),
        (Customer, Customer(fullName="", balance=0, score=float("nan")), r"value\['score'\] is nan"),
        (Decimal, Decimal("NaN"), "would come back"),
        (Decimal, Decimal("sNaN"), "cannot be stored"),
        (Any, "\ud800", "cannot be stored"),
        (Any, [10**5_000], "cannot be stored"),
        (Any, range(3), "is a range"),
        (int, "7", "does not fit its annotation"),
        (int, True, "does not fit its annotation"),
        (Literal["a"], "b", "does not fit its annotation"),
        (float, 2**53 + 1, "would come back"),
        (str, b"bytes", "would come back"),
        (Point, Point3(1, z=2), "would come back"),
        (Customer, {"fullName": 7}, "does not fit its annotation"),
        (Any, Output("a"), "only be an argument"),
    ],
    ids=lambda value: type(value).__name__,
)
def test_what_would_change_is_refused_with_its_place(annotation, value, says):
    with pytest.raises(InvalidTask, match=says):
        trip(Shape(annotation), value)


def test_a_subclass_of_str_is_stored_as_the_text_that_it_equals():
    class Masked(str):
        def __str__(self):
            return "***"

    assert trip(PLAIN, [Masked("text")]) == ["text"]


def test_the_depth_limit_is_exact_and_catches_cycles():
    assert trip(PLAIN, nested(MAX_DEPTH)) == nested(MAX_DEPTH)
    cycle = []
    cycle.append(cycle)
    for value in (nested(MAX_DEPTH + 1), cycle):
        with pytest.raises(InvalidTask, match="nested deeper than the limit of 100"):
            trip(PLAIN, value)


def test_the_size_limit_counts_bytes_and_never_reads_as_equal():
    with pytest.raises(TooLarge, match=r"is 1\.5 MB, over the 1 MB limit"):
        trip(PLAIN, "€" * (MAX_SIZE // 2))
    with pytest.raises(TooLarge, match="is 1,048,577 bytes, over the 1 MB limit"):
        trip(PLAIN, "x" * (MAX_SIZE - 1))


@pytest.mark.parametrize("item", ["x" * 10**5, {"x" * 10**5: 0}], ids=["text", "key"])
def test_a_huge_value_is_refused_before_it_is_written_out(item):
    tracemalloc.start()
    try:
        with pytest.raises(TooLarge):
            trip(PLAIN, [item] * 1_000)
        assert tracemalloc.get_traced_memory()[1] < 5 * MAX_SIZE
    finally:
        tracemalloc.stop()


@pytest.mark.parametrize(
    "use",
    [
        bool,
        str,
        len,
        list,
        hash,
        "{}".format,
        lambda o: o + 1,
        lambda o: o == 1,
        lambda o: o["a"],
        lambda o: o.title,
    ],
)
def test_an_output_can_only_be_passed_on(use):
    with pytest.raises(InvalidTask, match="placeholder"):
        use(Output("a"))


def test_outputs_are_filled_in_and_look_alikes_are_left():
    outputs = []
    value = {"a": [Output("a")], "b": {"$output": "mine", "inner": Output("b")}, "c": {"$output": "c"}}
    data = PLAIN.encode(value, "payload", MAX_SIZE, outputs)
    assert outputs == ["a", "b"]
    assert codec.decode(codec.fill_outputs(data, {"a": b'{"$output":"b"}', "b": None})) == {
        "a": [{"$output": "b"}],
        "b": {"$output": "mine", "inner": None},
        "c": {"$output": "c"},
    }


def test_any_exception_can_be_recorded():
    class Hostile(BaseException):
        def __str__(self):
            raise SystemExit

    assert codec.decode_error(codec.encode_error(codec.describe(Hostile()))).type == "Hostile"
    back = codec.decode_error(
        codec.encode_error(TaskError("E", "start\ud800" + "x" * 10**6 + "end", "t" * 10**6))
    )
    assert back.message.startswith("start\\ud800")
    assert back.message.endswith("end")
    assert len(back.message) + len(back.traceback) < 21_000


@pytest.mark.parametrize("data", [b"", b"\xff", b"[1]", b"upstream:\xff"])
def test_a_damaged_error_reads_as_unreadable(data):
    assert codec.decode_error(data).type == "Unreadable"
