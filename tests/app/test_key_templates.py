"""How `fair`, `order` and `debounce` are declared and filled, and what is refused."""

import enum
import uuid
from dataclasses import dataclass
from datetime import date, timedelta

import msgspec
import pydantic
import pytest

import dibs
from dibs import Debounce, InvalidTask, NewTask, Order
from dibs.app.introspection import HandlerDescription

DOC = Debounce("doc:{doc}", quiet=5)
ID = uuid.UUID(int=7)


class Plan(enum.Enum):
    FREE = "free"


@dataclass
class Account:
    tenant: int
    plan: Plan = Plan.FREE


class Model(pydantic.BaseModel):
    tenant: uuid.UUID = ID


class Event(msgspec.Struct):
    account: Account


def keys(task):
    return task.fair, task.order, task.debounce


def test_every_way_to_enqueue_fills_and_stores_the_keys(app):
    options = {"fair": "{tenant}", "order": "c:{doc}", "debounce": DOC}

    @app.task(**options)
    def job(doc: int, tenant: str = "acme"): ...

    client, template = app.client, HandlerDescription(job).template()
    with app.batch():
        refs = [job.enqueue(0)]
    refs += [job.enqueue(1), job.using(priority=1).enqueue(doc=2)]
    tasks = [
        client.enqueue("job", {"doc": 3, "tenant": "acme"}, **options),
        *client.enqueue_many([NewTask("job", {"doc": 4, "tenant": "acme"}, **options)]),
        *client.enqueue_many([job.new_task({"doc": 5}), template.new_task({"doc": 6})]),
    ]
    assert tasks == client.get_many(tasks)
    assert [keys(task) for task in client.get_many([*refs, *tasks])] == [
        ("acme", f"c:{doc}", f"doc:{doc}") for doc in range(7)
    ]
    assert template.check(client, {"doc": 7}) == b'{"doc":7}'


@pytest.mark.stores("memory")
@pytest.mark.parametrize(
    ("annotation", "value", "template", "key"),
    [
        (int, 0, "{x}", "0"),
        (uuid.UUID, ID, "{x}", str(ID)),
        (Plan, Plan.FREE, "{x}", "free"),
        (str | None, None, "{x}", "None"),
        (int | uuid.UUID, ID, "{x}", str(ID)),
        (date, date(2030, 1, 2), "{x}", "2030-01-02"),
        (Account, Account(3), "{x.tenant}/{x.plan}", "3/free"),
        (Account | None, Account(3), "{x.tenant}", "3"),
        (Model, Model(), "{x.tenant}", str(ID)),
        (Event, Event(Account(3)), "{x.account.tenant}", "3"),
        (dict[str, int], {"tenant": 3}, "{x.tenant}", "3"),
        (str, "{y}", "{{{x}}}", "{{y}}"),
    ],
)
def test_everyday_values_spell_a_key(app, annotation, value, template, key):
    def job(x): ...

    job.__annotations__["x"] = annotation
    handler = app.task(fair=template, order=template, debounce=Debounce(template, 1))(job)
    assert keys(handler.enqueue(value).get()) == (key,) * 3


@pytest.mark.stores("memory")
def test_none_takes_an_option_away(app):
    job = app.task(name="job", fair="{doc}", order="{doc}", debounce=DOC)(lambda doc: None)
    plain = job.using(fair=None, order=None, debounce=None, key="k")
    assert keys(plain.enqueue(1).get()) == (None, None, None)


@pytest.mark.parametrize(
    "options", [{"fair": "{tenat}"}, {"order": Order("{tenat.id}")}, {"debounce": Debounce("{tenat}", 1)}]
)
def test_a_template_that_names_no_argument_is_refused_where_it_is_written(options):
    app, message = dibs.App("memory://"), "'tenat', which is not an argument of 'job'; it takes tenant"

    def job(tenant: str): ...

    for declare in (app.task, app.declare):
        with pytest.raises(InvalidTask, match=message):
            declare(**options)(job)
    assert not app.handlers
    handler = app.task(job)
    with pytest.raises(InvalidTask, match=message):
        handler.using(**options)
    with pytest.raises(InvalidTask, match=message):
        handler.new_task({"tenant": "a"}, **options)


@pytest.mark.stores("memory")
def test_a_template_may_name_any_argument_of_a_handler_with_kwargs(app):
    assert app.task(name="job", fair="{tenant}")(lambda **kwargs: None).enqueue(tenant=1).get().fair == "1"


@pytest.mark.stores("memory")
@pytest.mark.parametrize(
    ("payload", "message"),
    [
        ({}, "needs the argument 'x'"),
        ({"x": ""}, "leave '{x}' blank"),
        ({"x": " "}, "leave '{x}' blank"),
        ({"x": [1]}, "a string or number"),
        ({"x": "a\0"}, "NUL"),
        ({"x": "a" * 1_001}, "over the limit"),
    ],
)
def test_a_key_that_cannot_be_filled_stores_nothing(client, payload, message):
    for options in ({"fair": "{x}"}, {"order": "{x}"}, {"debounce": Debounce("{x}", 1)}):
        with pytest.raises(InvalidTask, match=f"^{next(iter(options))}: .*{message}"):
            client.enqueue_many([NewTask("good"), NewTask("job", payload, **options)])
    assert client.count() == 0


@pytest.mark.stores("memory")
def test_a_missing_field_is_shown_beside_what_the_payload_has(app):
    class Renamed(msgspec.Struct, rename="camel"):
        tenant_id: int

    @app.task(fair="{event.tenant_id}")
    def job(event: Renamed): ...

    with pytest.raises(InvalidTask, match=r"in the payload, event is \{'tenantId': 1\}"):
        job.enqueue(Renamed(1))


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: Order("k", on_dead="skip"), "'block' or 'continue'"),
        (lambda: Order(7), "order key: expected a string"),
        (lambda: Debounce("{", 1), "literal brace"),
        (lambda: Debounce("k", -1), "debounce quiet: must not be negative"),
        (lambda: Debounce("k", None), "debounce quiet: expected seconds"),
        (lambda: Debounce("k", 5, max_wait=timedelta(seconds=4)), "at least quiet"),
    ],
)
def test_a_bad_order_or_debounce_is_refused(make, message):
    with pytest.raises(InvalidTask, match=message):
        make()


@pytest.mark.stores("memory")
def test_debounce_is_refused_beside_options_that_depend_on_the_first_arguments(app):
    def job(doc: int, text: str = ""): ...

    parent = app.task(name="parent")(lambda: "text").enqueue()
    handler = app.task(debounce=DOC)(job)
    for name, value in {"key": "k", "unique": "u", "after": parent}.items():
        for attempt in (
            lambda **given: app.task(debounce=DOC, **given),
            lambda **given: NewTask("job", debounce=DOC, **given),
            lambda **given: handler.using(debounce=None, **given).using(debounce=DOC),
            handler.using,
        ):
            with pytest.raises(InvalidTask, match=f"debounce: it cannot be combined with {name}"):
                attempt(**{name: value})
    with pytest.raises(InvalidTask, match="combined with key"):
        HandlerDescription(handler).template().new_task({"doc": 1}, key="k")
    with pytest.raises(InvalidTask, match=r"combined with another task's \.output"):
        handler.enqueue(1, parent.output)
    assert app.client.count() == 1
