import functools
from datetime import datetime

import pytest

import dibs
from dibs import InvalidTask, NewTask

MB = 1 << 20
REFUSED = [
    ("priorty: unknown option; did you mean priority", "job", None, {"priorty": 1}),
    ("run_at: .* is naive", "job", None, {"run_at": datetime(2030, 1, 1)}),
    ("delay: must be a finite", "job", None, {"delay": float("nan")}),
    (r"payload of 'job'\['a'\]\[1\] is nan", "job", {"a": [0, float("nan")]}, {}),
    (r"payload of 'job'\['a'\] is inf", "job", {"a": float("inf")}, {}),
    (r"payload of 'job'\['a'\] is a bytes", "job", {"a": b"x"}, {}),
    ("payload of 'job' cannot be stored", "job", {"a": "\ud800"}, {}),
    ("name: must not be empty", "", None, {}),
    ("name: 201 characters is over the limit of 200", "x" * 201, None, {}),
    ("name: .* NUL", "a\0b", None, {}),
    ("name: expected a string", print, None, {}),
    ("after: .*'0{32}'.* no task has that id", "job", None, {"after": "0" * 32}),
    ("after: .*'not an id'.* no task has that id", "job", None, {"after": ["not an id"]}),
    ("payload of 'job' must be a dict", "job", [1], {}),
    ("payload of 'job' has keys that are not strings", "job", {1: 2}, {}),
    ("payload of 'job' is .*over the 1 MB limit.*max_payload", "job", {"a": "x" * MB}, {}),
    (
        "nested deeper than the limit of 100",
        "job",
        functools.reduce(lambda v, _: {"a": v}, range(5_000), {}),
        {},
    ),
    ("limit: .* needs the argument 'tenant'", "job", None, {"limit": dibs.Limit("{tenant}", 1)}),
    ("cost: 9 can never fit", "job", None, {"limit": dibs.Limit("l", rate=5), "cost": 9}),
]


def test_a_bad_task_is_refused_by_field_and_cause_and_nothing_is_stored(client):
    for says, name, payload, options in REFUSED:
        with pytest.raises(InvalidTask, match=says):
            client.enqueue(name, payload, **options)
        with pytest.raises(ValueError, match=says):
            client.enqueue_many([NewTask("good"), NewTask(name, payload, **options)])
    assert (client.count(), client.list().items, client.limits()) == (0, [], [])


def test_a_bad_argument_is_refused_by_name_and_changes_nothing(frozen):
    task = frozen.enqueue("job")
    token = frozen.claim().token
    frozen.enqueue("idle")
    before = frozen.inspect(task), frozen.stats()
    for field, method, args, kwargs in [
        ("tasks", "enqueue_many", [[{"name": "job"}]], {}),
        ("tasks", "enqueue_many", [NewTask("job")], {}),
        ("request_id", "enqueue", ["job"], {"request_id": ""}),
        ("lease", "claim", [], {"lease": 0}),
        ("lease", "claim", [], {"lease": "30"}),
        ("worker", "claim", [], {"worker": ""}),
        ("names", "claim", [], {"names": 5}),
        ("queues", "claim", [], {"queues": [None]}),
        ("count", "claim_many", [0], {}),
        ("lease", "renew", [task, token, -1], {}),
        ("result", "complete", [task, token, object()], {}),
        ("result", "complete", [task, token, float("inf")], {}),
        ("result", "complete", [task, token, "x" * MB], {}),
        ("error", "fail", [task, token, None], {}),
        ("delay", "release", [task, token, -1], {}),
        ("timeout", "result", [task, "soon"], {}),
        ("task_ids", "get_many", [task.id], {}),
        ("status", "list", ["done"], {}),
        ("limit", "list", [], {"limit": 0}),
        ("cursor", "list", [], {"cursor": "1; --"}),
        ("key", "list", [], {"key": 7}),
        ("level", "log", [task, "line", "loud"], {}),
        ("reason", "cancel", [task, 7], {}),
        ("status", "cancel_many", ["completed"], {}),
        ("queue", "cancel_many", [], {"queue": ""}),
        ("status", "replay_many", ["running"], {}),
        ("older_than", "purge", [], {"older_than": -1}),
        ("queue", "pause", [""], {}),
        ("name", "signal", [task, ""], {}),
        ("value", "signal", [task, "go", {1}], {}),
    ]:
        with pytest.raises(InvalidTask, match=f"^{field}"):
            getattr(frozen, method)(*args, **kwargs)
    assert (frozen.inspect(task), frozen.stats()) == before
    frozen.complete(task, token)


def test_the_size_limits_are_exact_and_adjustable(url, namespace):
    with dibs.Client(url, namespace=namespace, max_payload=2 * MB, max_result=10) as client:
        text = "x" * (2 * MB - len('{"a":""}'))
        task = client.enqueue("job", {"a": text})
        with pytest.raises(dibs.TooLarge, match="max_payload"):
            client.enqueue("job", {"a": text + "x"})
        claim = client.claim()
        assert claim.task.payload == {"a": text}
        with pytest.raises(dibs.TooLarge, match=r"11 bytes, over the 10 bytes limit.*max_result"):
            client.complete(task, claim.token, "x" * 9)
        client.complete(task, claim.token, "x" * 8)
        client._session.store.drop()


@pytest.mark.parametrize(
    ("field", "value"),
    [
        ("url", b"memory://"),
        ("namespace", ""),
        ("timeout", 0),
        ("timeout", 3_600),
        ("max_payload", 0),
        ("max_result", "1MB"),
    ],
)
def test_a_bad_setting_is_refused_at_once(field, value):
    with pytest.raises(InvalidTask, match=f"^{field}:"):
        dibs.Client(**{field: value})


def test_every_error_is_a_dibs_error():
    errors = [
        value for value in vars(dibs).values() if isinstance(value, type) and issubclass(value, Exception)
    ]
    from_errors = [error for error in errors if error.__module__ == "dibs.errors"]
    assert len(from_errors) >= 8
    assert all(issubclass(error, dibs.DibsError) for error in from_errors)
