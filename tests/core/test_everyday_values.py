"""Everyday values come back equal and keep their stored form; a refusal names the true cause."""

import dataclasses
import enum
import ipaddress
import json
from collections import Counter, OrderedDict, deque
from datetime import UTC, date, datetime, timedelta, timezone
from decimal import Decimal
from pathlib import Path
from typing import Annotated, Any, Literal, TypedDict
from uuid import UUID
from zoneinfo import ZoneInfo

import msgspec
import numpy
import pydantic
import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st
from pydantic import BaseModel, Field, SecretStr

from dibs import InvalidTask
from dibs.core.codec import MAX_SIZE, PLAIN, Shape

quick = settings(
    derandomize=True, deadline=None, database=None, max_examples=80, suppress_health_check=list(HealthCheck)
)


def stored(annotation, value):
    return Shape(annotation).encode(value, "value", MAX_SIZE)


def trip(annotation, value):
    return Shape(annotation).decode(stored(annotation, value))


class Colour(enum.StrEnum):
    RED = "red"


@dataclasses.dataclass(frozen=True)
class Cat:
    name: str


@dataclasses.dataclass(frozen=True)
class Dog:
    name: str
    tricks: int = 0


class Card(BaseModel):
    number: str


class Wallet(BaseModel):
    number: str


words = st.sampled_from(["", "red", "1", "2030-01-02", str(UUID(int=1)), "é"])
numbers = st.integers(-(2**70), 2**70)
# Each is an annotation, its values, and the JSON that a value is stored as.
LEAVES = [
    (int, numbers, lambda v: v),
    (str, words, lambda v: v),
    (bool, st.booleans(), lambda v: v),
    (float, st.integers(-999, 999).map(lambda n: n / 8), lambda v: v),
    (Decimal, st.decimals(-9, 9, places=2), str),
    (UUID, st.uuids(), str),
    (Path, words.map(Path), str),
    (date, st.dates(), date.isoformat),
    (
        datetime,
        st.datetimes().map(lambda v: v.replace(tzinfo=UTC, fold=0)),
        lambda v: v.isoformat().replace("+00:00", "Z"),
    ),
    (Colour, st.just(Colour.RED), str),
    (Cat, st.builds(Cat, words), vars),
    (Dog, st.builds(Dog, words), vars),
    (Card, st.builds(Card, number=words), dict),
    (Wallet, st.builds(Wallet, number=words), dict),
    (pydantic.PositiveInt, st.integers(1, 9), lambda v: v),
    (Annotated[str, Field(max_length=99), pydantic.PlainSerializer(len)], words, lambda v: v),
]


def containers(kind):
    annotation, values, form = kind
    record = dataclasses.make_dataclass("Record", [("item", annotation)])
    struct = msgspec.defstruct("Message", [("an_item", annotation)], rename="camel")
    some = st.lists(values, max_size=2)
    return st.sampled_from(
        [
            (list[annotation], some, lambda v: [*map(form, v)]),
            (tuple[annotation, ...], some.map(tuple), lambda v: [*map(form, v)]),
            (tuple[int, annotation], st.tuples(numbers, values), lambda v: [v[0], form(v[1])]),
            (dict[int, annotation], values.map(lambda v: {7: v}), lambda v: {"7": form(v[7])}),
            (annotation | None, st.none() | values, lambda v: None if v is None else form(v)),
            (record, values.map(record), lambda v: {"item": form(v.item)}),
            (struct, values.map(struct), lambda v: {"anItem": form(v.an_item)}),
            (
                TypedDict("Row", {"a": annotation}),
                values.map(lambda v: {"a": v}),
                lambda v: {"a": form(v["a"])},
            ),
        ]
    )


def union(pair):
    (left, lefts, _), (right, rights, _) = pair
    return left | right, lefts | rights, None


leaves = st.sampled_from(LEAVES)
nested = leaves.flatmap(containers)
known = leaves | nested | nested.flatmap(containers)
unions = st.tuples(leaves | nested, leaves).map(union)


@quick
@given(known, st.data())
def test_the_stored_form_of_a_value_never_changes(kind, data):
    """Idempotency keys compare a digest of these bytes."""
    annotation, values, form = kind
    value = data.draw(values)
    assert (
        stored(annotation, value)
        == json.dumps(form(value), separators=(",", ":"), ensure_ascii=False).encode()
    )
    assert trip(annotation, value) == value


@quick
@given(unions | unions.flatmap(containers), st.data())
def test_any_member_of_any_union_comes_back_as_itself(kind, data):
    annotation, values, _ = kind
    value = data.draw(values)
    assert repr(trip(annotation, value)) == repr(value)
    msgspec.json.schema(Shape(annotation).annotation, schema_hook=lambda kind: {"title": kind.__name__})


@pytest.mark.parametrize(
    ("annotation", "value", "data"),
    [
        (Path | str, "a", b'"a"'),
        (str | Path, Path("a"), b'{"$union":"Path","$value":"a"}'),
        (UUID | str, str(UUID(int=1)), b'"00000000-0000-0000-0000-000000000001"'),
        (int | Decimal | Path, Decimal(1), b'"1"'),
        (date | datetime, datetime(2030, 1, 2), b'"2030-01-02T00:00:00"'),
        (list[int] | tuple, (1,), b'{"$union":"tuple","$value":[1]}'),
        (Literal["all"] | Path, "all", b'"all"'),
        (Cat | Dog, Dog("a"), b'{"name":"a","tricks":0}'),
        (Card | Wallet, Wallet(number="1"), b'{"$union":"Wallet","$value":{"number":"1"}}'),
        (
            dict | Cat,
            {"$union": "Cat", "$value": 1},
            b'{"$union":"dict","$value":{"$union":"Cat","$value":1}}',
        ),
    ],
)
def test_a_member_is_tagged_only_if_it_would_be_misread(annotation, value, data):
    assert (stored(annotation, value), trip(annotation, value)) == (data, value)


@dataclasses.dataclass(frozen=True)
class Visit:
    at: datetime


class Booking(BaseModel):
    at: datetime


@pytest.mark.parametrize("fold", [0, 1])
@pytest.mark.parametrize("day", [(10, 25), (3, 29)], ids=["repeated", "skipped"])
def test_a_zoned_time_arrives_as_an_offset_even_when_the_clocks_change(day, fold):
    zoned = datetime(2026, *day, 2, 30, fold=fold, tzinfo=ZoneInfo("Europe/Berlin"))
    for annotation, wrap in [
        (datetime, lambda at: at),
        (date | datetime, lambda at: at),
        (list[tuple[datetime, int]], lambda at: [(at, 1)]),
        (set[Visit], lambda at: {Visit(at)}),
        (dict[datetime, datetime], lambda at: {at: at}),
        (Booking, lambda at: Booking(at=at)),
    ]:
        assert trip(annotation, wrap(zoned)) == wrap(
            zoned.astimezone(timezone(zoned.utcoffset())).replace(hour=2)
        )


@pytest.mark.parametrize(
    ("annotation", "value"),
    [
        (int, numpy.uint64(2**63)),
        (float, numpy.float32(0.1)),
        (float, numpy.int8(3)),
        (bool, numpy.True_),
        (int | str | Path, numpy.int64(3)),
        (dict[int, float], {numpy.int64(1): numpy.float16(0.5)}),
        (Dog, Dog("a", numpy.int32(2))),
        (numpy.float32, numpy.float32(0.1)),
        (Any, {"a": [numpy.int64(1), numpy.False_, numpy.str_("a")]}),
        (pydantic.HttpUrl, pydantic.HttpUrl("https://example.com/a")),
        (list[pydantic.AnyUrl] | None, [pydantic.AnyUrl("s3://a/b")]),
        (pydantic.ByteSize, 1024),
        (pydantic.IPvAnyAddress, ipaddress.ip_address("192.0.2.1")),
        (ipaddress.IPv6Network, ipaddress.ip_network("2001:db8::/32")),
        (deque[date], deque([date(2030, 1, 2)])),
        (OrderedDict[int, date], OrderedDict({1: date(2030, 1, 2)})),
        (Counter[str], Counter("aab")),
    ],
)
def test_other_everyday_values_come_back_equal(annotation, value):
    assert trip(annotation, value) == value


def model(**fields):
    return pydantic.create_model("Model", **fields)


class Tags(pydantic.RootModel[list[str]]):
    def __iter__(self):
        return iter(self.root)


class Priced(BaseModel, extra="forbid"):
    cents: int
    _cache: int = 0

    @pydantic.computed_field
    def euros(self) -> float:
        return self.cents / 100


@pytest.mark.parametrize(
    "value",
    [
        model(a=(int, Field(validation_alias="A")))(A=1),
        model(a=(int, Field(0, validation_alias=pydantic.AliasPath("x", 0))))(x=[1]),
        model(a=(int, Field(0, serialization_alias="A")), b=(int, Field(alias="B")))(a=1, B=2),
        model(a=(int, Field(0, exclude=True)))(),
        model(url=(pydantic.HttpUrl, ...), data=(bytes, ...))(url="https://example.com", data=b"text"),
        Tags(["a"]),
        Priced(cents=5),
    ],
)
def test_a_models_less_common_fields_come_back_equal(value):
    assert trip(list[type(value)], [value]) == [value]


def test_a_private_attribute_is_not_lost_in_silence():
    value = Priced(cents=5)
    value._cache = 1
    with pytest.warns(UserWarning, match="private attributes of Priced"):
        assert stored(Priced, value) == b'{"cents":5}'


WORD = "made-up-password"
Login = model(word=(SecretStr, ...))


@pytest.mark.parametrize(
    ("annotation", "value", "says"),
    [
        (None, Login(word=WORD), r"\['word'\] is a secret"),
        (None, model(word=(SecretStr, Field(min_length=12)))(word=WORD), r"\['word'\] is a secret"),
        (None, model(word=(pydantic.SecretBytes, ...))(word=WORD.encode()), "is a secret"),
        (None, SecretStr(WORD), "is a secret"),
        (Login | Card, Login(word=WORD), "is a secret"),
        (str, SecretStr(WORD), "is a secret"),
        (SecretStr, WORD, "is a str, but would come back as a SecretStr"),
        (Login, {"word": WORD}, "is a dict, but would come back as a Model"),
        (Card, {"word": WORD}, "number: Field required"),
        (None, model(word=(str, Field(exclude=True)))(word=WORD), r"\['word'\] is marked exclude"),
        (None, model(word=(str, Field("", exclude=True)))(word=WORD), r"\['word'\] is marked exclude"),
        (None, model(data=(bytes, ...))(data=b"\xff"), r"\['data'\] holds bytes.*base64"),
        (
            None,
            model(word=(Annotated[str, pydantic.AfterValidator(lambda w: w + "!")], ...))(word=WORD),
            "a validator",
        ),
        (None, datetime(1890, 1, 1, tzinfo=timezone(timedelta(seconds=3208))), "offset only to the minute"),
        (float, numpy.float32("nan"), "is nan"),
        (Any, [numpy.float32("inf")], "is inf"),
        (int, numpy.timedelta64(1, "D"), "timedelta64 cannot be written"),
        (list[int], numpy.arange(2), "tolist"),
        (Cat | Dog, 1, "as Cat: .*as Dog: "),
    ],
)
def test_a_refusal_names_the_true_cause_and_never_prints_a_secret(annotation, value, says):
    with pytest.raises(InvalidTask, match=says) as refusal:
        stored(annotation or type(value), value)
    assert WORD not in str(refusal.value)


def test_an_argument_with_no_annotation_is_still_equal_or_refused():
    with pytest.raises(InvalidTask, match="keys that are not strings"):
        PLAIN.encode({numpy.int64(1): 1}, "value", MAX_SIZE)
