"""An annotation is evaluated only when a value needs it, and then all that it says applies."""

import dataclasses
import subprocess
import sys
import textwrap
import uuid
from collections import Counter, deque
from datetime import UTC, datetime
from decimal import Decimal
from pathlib import Path
from typing import Annotated, Any, NamedTuple, NewType, NotRequired, TypedDict

import annotated_types
import msgspec
import numpy
import pydantic
import pytest
from pydantic import AfterValidator, Field, PositiveInt
from typing_extensions import TypeAliasType

import dibs
from dibs.testing import Harness

WHEN = datetime(2030, 1, 2, tzinfo=UTC)
Small = Annotated[int, Field(le=5)]


@pytest.fixture
def harness():
    with Harness() as harness:
        yield harness


def echo_of(harness, annotation):
    def echo(value):
        return value

    echo.__annotations__ = {"value": annotation, "return": annotation}
    return harness.app.task(echo)


def even(n):
    assert n % 2 == 0, "odd"
    return n


@dataclasses.dataclass
class Box:
    n: Small
    inner: "Box | None" = None


class Message(msgspec.Struct, rename="camel", tag=True):
    the_count: Small


class Pair(NamedTuple):
    n: Small
    name: str = ""


class Row(TypedDict):
    n: Small
    note: NotRequired[str]


@dataclasses.dataclass(init=False)
class Parsed:
    n: Small

    def __init__(self, text):
        self.n = int(text)


@pydantic.dataclasses.dataclass(config={"strict": True})
class Checked:
    n: int = Field(1, le=5, alias="N")


CONSTRAINED = [
    (Small, 5, 999),
    (PositiveInt, 1, 0),
    (pydantic.conint(multiple_of=5), 10, 7),
    (pydantic.constr(pattern="^a", max_length=3), "ab", "b"),
    (pydantic.conlist(int, min_length=1), [1], []),
    (pydantic.condecimal(decimal_places=1), Decimal("1.5"), "1.55"),
    (pydantic.UUID4, uuid.UUID(int=1, version=4), str(uuid.UUID(int=1))),
    (pydantic.AwareDatetime, WHEN, "2030-01-02T00:00:00"),
    (Annotated[datetime, annotated_types.Timezone(...)], WHEN, "2030-01-02T00:00:00"),
    (Annotated[float, annotated_types.Interval(gt=0, lt=1)], 0.5, 1.0),
    (Annotated[str, annotated_types.Predicate(str.islower)], "a", "A"),
    (Annotated[int, AfterValidator(even)], 2, 3),
    (Annotated[int, AfterValidator(lambda n: {2: 2}[n])], 2, 3),
    (Annotated[int, msgspec.Meta(gt=0), Field(le=5, strict=True)], 1, 0),
    (Annotated[int | None, Field(le=5)], None, 6),
    (Annotated[list[Box], Field(max_length=1)], [Box(1)], [{"n": 1}, {"n": 1}]),
    (Small | None, None, 6),
    (Small | str, "a", 6),
    (list[Small], [1], [1, 6]),
    (tuple[str, Small], ("a", 1), ["a", 6]),
    (dict[str, set[Small]], {"a": {1}}, {"a": [6]}),
    (dict[PositiveInt, str], {1: "a"}, {"0": "a"}),
    (NewType("Id", Small), 1, 6),
    (TypeAliasType("Smalls", list[Small]), [1], [6]),
    (Box, Box(1, Box(2)), {"n": 1, "inner": {"n": 6}}),
    (Parsed, Parsed("1"), {"n": 6}),
    (Message, Message(1), {"type": "Message", "theCount": 6}),
    (Pair, Pair(1), [6]),
    (Row, {"n": 1}, {"n": 6}),
    (Checked, Checked(N=2), {"n": 6}),
]


@pytest.mark.parametrize(("annotation", "good", "bad"), CONSTRAINED)
def test_a_constraint_applies_at_enqueue_and_in_the_worker(harness, annotation, good, bad):
    echo = echo_of(harness, annotation)
    back = harness.finish(echo.enqueue(good))
    assert (type(back), back) == (type(good), good)
    with pytest.raises(dibs.InvalidTask, match="'value' of 'echo' does not fit"):
        echo.enqueue(bad)
    with pytest.raises(dibs.TaskFailed, match="'value' of 'echo' does not fit"):
        harness.finish(echo.ref(harness.client.enqueue("echo", {"value": bad})))


def test_a_field_as_a_default_gives_the_constraint_and_the_default(harness):
    @harness.app.task(limit=dibs.Limit("k:{size}", concurrency=1))
    def page(n: int = Field(ge=1), size: int = Field(10, le=50), tags: list = Field(default_factory=list)):  # noqa: B008
        return [n, size, tags]

    assert harness.finish(page.enqueue(1)) == [1, 10, []]
    for args, says in [((), "is missing"), ((0,), "greater than or equal to 1"), ((1, 51), "50")]:
        with pytest.raises(dibs.InvalidTask, match=says):
            page.enqueue(*args)


@pytest.mark.parametrize(
    ("extra", "says"),
    [
        (pydantic.PlainSerializer(str.upper), "ignores the PlainSerializer"),
        (AfterValidator(str.upper), "ignored"),
    ],
)
def test_what_would_change_a_value_is_ignored_with_a_warning(harness, extra, says):
    echo = echo_of(harness, list[Annotated[str, extra]])
    with pytest.warns(UserWarning, match=says):
        ref = echo.enqueue(["a"])
        assert (ref.get().payload, harness.finish(ref)) == ({"value": ["a"]}, ["a"])


def test_only_the_annotations_that_a_task_needs_are_evaluated(harness):
    @harness.app.task(limit=dibs.Limit("k:{user}", concurrency=1))
    def greet(user: str = "ada", mailer: "SMTP | None" = None, **rest: "Unknown") -> "Report":  # noqa: F821
        def step() -> "Report":  # noqa: F821
            return user, mailer

        return dibs.context().step("one", step)

    refs = [greet.enqueue(), greet.enqueue("bo", None)]
    with pytest.warns(UserWarning, match="'Report' is not defined"):
        assert [harness.finish(ref) for ref in refs] == [["ada", None], ["bo", None]]
    with pytest.raises(dibs.InvalidTask, match=r"'mailer'.*cannot be evaluated.*SMTP"):
        greet.enqueue("ada", 1)


def test_a_name_that_is_defined_after_a_schedule_is_found(harness, monkeypatch):
    @harness.app.task
    def later(box: "Late | None" = None) -> "Late":  # noqa: F821
        return box

    harness.app.schedule(later, every=3600)
    monkeypatch.setitem(globals(), "Late", Box)
    assert harness.finish(later.enqueue(Box(1))) == Box(1)


def run(tmp_path, program):
    (tmp_path / "program.py").write_text(textwrap.dedent(program))
    done = subprocess.run([sys.executable, "program.py"], cwd=tmp_path, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr


@pytest.mark.skipif(sys.version_info < (3, 12), reason="the syntax is new in 3.12")
@pytest.mark.parametrize("future", ["", "from __future__ import annotations"])
def test_type_statements_and_type_parameters(tmp_path, future):
    program = f"""
        {future}
        import dataclasses, pathlib, dibs, pydantic, pytest
        from dibs.testing import Harness

        type Many[T] = list[T]
        type Tree = pathlib.Path | str | list[Tree]
        type Json = int | str | list[Json] | dict[str, Json]
        app = dibs.App()

        @dataclasses.dataclass
        class Box[T]:
            item: T

        @app.task
        def first[T: pydantic.PositiveInt](items: Many[T], box: Box[str | pathlib.Path]) -> T:
            assert box == Box(pathlib.Path("a"))
            return items[0]

        @app.task
        def echo(tree: Tree, data: Json) -> tuple[Tree, Json]:
            return tree, data

        with Harness(app) as harness:
            assert harness.finish(first.enqueue([1], Box(pathlib.Path("a")))) == 1
            sent = ["a", [pathlib.Path("b")]], dict(a=[1, "b"])
            assert harness.finish(echo.enqueue(*sent)) == sent
            with pytest.raises(dibs.InvalidTask, match="greater than 0"):
                first.enqueue([0], Box("a"))
    """
    run(tmp_path, program)


@pytest.mark.skipif(sys.version_info < (3, 14), reason="annotations are deferred from 3.14")
def test_deferred_annotations_may_name_later_and_missing_classes(tmp_path):
    program = """
        import dataclasses, functools, dibs
        from dibs.testing import Harness

        app = dibs.App()

        def logged(f):
            return functools.wraps(f)(lambda *args, **kwargs: f(*args, **kwargs))

        @app.task(retry_on=OSError)
        @logged
        def ship(orders: list[Order], mailer: SMTP | None = None) -> Order:
            def pick(mailer: smtplib.SMTP) -> Order:
                return orders[0]

            return dibs.context().step("pick", pick, None)

        @dataclasses.dataclass
        class Order:
            n: int

        def local():
            @app.task
            def inner(line: Line | None) -> Line:
                return line

            @dataclasses.dataclass
            class Line:
                n: int

            return inner, Line(2)

        with Harness(app) as harness:
            assert harness.finish(ship.enqueue([Order(1)])) == Order(1)
            inner, line = local()
            assert harness.finish(inner.enqueue(line)) == line
    """
    run(tmp_path, program)


def test_dibs_does_not_import_pydantic_or_numpy(tmp_path):
    program = """
        import pathlib, sys, dibs

        @dibs.App("memory://").task
        def load(path: str | pathlib.Path): ...

        load.enqueue(pathlib.Path("a"))
        assert not {"pydantic", "numpy"} & sys.modules.keys()
    """
    run(tmp_path, program)


@dataclasses.dataclass
class Point:
    x: Any


JSON_FORMS = [
    ((3, {"shop.Order": 3}), [3, {"shop.Order": 3}]),
    (uuid.UUID(int=1), str(uuid.UUID(int=1))),
    ({"at": WHEN}, {"at": "2030-01-02T00:00:00Z"}),
    (Decimal("1.10"), "1.10"),
    ({1}, [1]),
    (Path("a"), "a"),
    (Counter([1, None, True, 2.5]), {"1": 2, "null": 1, "2.5": 1}),
    ([range(2), deque([1]), {"a": 1}.keys(), {"a": 1}.values()], [[0, 1], [1], ["a"], [1]]),
    ({numpy.int64(1): numpy.arange(2), "mean": numpy.float32(0.5)}, {"1": [0, 1], "mean": 0.5}),
]


@pytest.mark.parametrize(("value", "stored"), JSON_FORMS)
def test_with_no_annotation_a_result_and_a_step_are_kept_in_their_json_form(harness, value, stored):
    seen = []

    @harness.app.task
    def work():
        seen.append(dibs.context().step("one", lambda: value))
        dibs.context().sleep("nap", 1)
        return value

    assert harness.finish(work.enqueue()) == stored
    assert seen == [stored, stored]


@pytest.mark.parametrize(
    ("value", "stored"), [(Point({2: (1,)}), {"x": {"2": [1]}}), (pydantic.RootModel[list[int]]([1]), [1])]
)
def test_so_is_a_result_that_has_fields(harness, value, stored):
    assert harness.finish(harness.app.task(name="work")(lambda: value).enqueue()) == stored


@pytest.mark.parametrize(
    ("value", "says"),
    [(object(), "cannot be written"), ((float("nan"),), "is nan"), ({1: 1, "1": 2}, "two keys")],
)
def test_a_result_with_no_json_form_is_a_dead_letter_that_says_why(harness, value, says):
    with pytest.raises(dibs.TaskFailed, match=says):
        harness.finish(harness.app.task(name="work")(lambda: value).enqueue())


def test_a_union_member_keeps_its_type_through_a_pipeline_and_is_plain_to_other_readers(app):
    @app.task(limit=dibs.Limit("file:{path}", concurrency=1))
    def find(path: str | Path) -> str | Path:
        assert [limit.key for limit in app.client.limits()] == ["file:a"]
        return path

    @app.task
    def kinds(same: Path | str, exact: Path, untyped):
        return [isinstance(one, Path) for one in (same, exact, untyped)], untyped

    found = find.enqueue(Path("a"))
    after = kinds.enqueue(found.output, found.output, found.output)
    dibs.Worker(app).run(until_idle=True)
    assert (found.result(0), after.result(0)) == (Path("a"), [[True, True, False], "a"])
    assert (found.get().payload, found.get().result) == ({"path": "a"}, "a")
    assert app.client.result(found, 0) == "a"
