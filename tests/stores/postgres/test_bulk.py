"""A call on many tasks writes a row that they share a few times, not once for each of them."""

import psycopg
import pytest

from dibs.core.exchange import Exchange, Outcome
from dibs.core.records import DAY, Action, Change, Kind, Rule, Status
from dibs.stores.postgres import wire
from tests.stores.driver import claim_request, completion, ids, insert_params, token

pytestmark = pytest.mark.stores("postgres")

MANY = 200
FEW = 10
SHARED = (Rule("shared", MANY),)
WRITTEN = """
    SELECT split_part(relname, '__', 2), pg_stat_get_xact_tuples_updated(oid) FROM pg_class
    WHERE starts_with(relname, '@@') AND relkind = 'r'
"""
CALLED = "SELECT coalesce(sum(calls), 0) FROM pg_stat_xact_user_functions WHERE funcname = ANY (%s)"


@pytest.fixture
def cost(q, url, named, call):
    """Makes a call. Returns how many rows it updated in each table, and how many steps it took."""
    q.store.queue_counts()
    functions = "insert", "admit", "delete", "schedule", "finish", "update_edges", "write_heads"
    singly = [named(f"@@{name}_{{FUNCTION_SET}}") for name in functions]

    def cost(operation, args=None):
        with psycopg.connect(url, options="-c track_functions=pl") as connection:
            assert call(connection, operation, **args or {}).startswith("[null")
            found = dict(connection.execute(named(WRITTEN)))
            return found | {"steps": connection.execute(CALLED, [singly]).fetchone()[0]}

    return cost


def exchanging(**request):
    return "exchange", wire.exchange(Exchange(**request))


SHAPES = {
    "fan": lambda n: {"after": ("running",)},
    "fan from a completed task": lambda n: {"after": ("done",)},
    "fan from a failed task": lambda n: {"after": ("dead",), "runs_after_failure": n % 2 == 0},
    "chain from a failed task": lambda n: {"after": (f"t{n - 1}" if n else "dead",)},
    "chain": lambda n: {"after": (f"t{n - 1}" if n else "running",)},
    "one limit": lambda n: {"limits": SHARED},
    "one limit redefined": lambda n: {"limits": (Rule("old", 2),)},
    "tenants": lambda n: {"limits": (Rule(f"tenant{n}", 1), *SHARED)},
    "one line": lambda n: {"order": "o"},
    "many lines": lambda n: {"order": f"o{n}", "debounce": f"d{n}"},
    "unique": lambda n: {"unique": f"u{n}"},
}


@pytest.mark.parametrize("joined", [False, True], ids=["alone", "joined"])
@pytest.mark.parametrize("shape", SHAPES)
def test_new_tasks_are_admitted_together(q, cost, shape, joined):
    q.complete(q.start("done"))
    q.bury(q.start("dead"))
    q.start("running", limits=(Rule("old", 1),))
    inserts = {"inserts": wire.inserts([insert_params(f"t{n}", **SHAPES[shape](n)) for n in range(MANY)])}
    costs = [cost("join", inserts), cost("queue_counts")] if joined else [cost("enqueue", inserts)]
    assert max(found[what] for found in costs for what in ("limits", "lane_counts", "steps")) < FEW
    assert sum(q.counts().values()) == MANY + 3
    q.audit()


def test_a_shared_limit_is_written_once_for_many_claims_and_outcomes(q, cost):
    names = q.put_many(MANY, limits=SHARED)
    assert cost(*exchanging(claim_request=claim_request(MANY)))["limits"] == 1
    assert q.limit_states()["shared"].used == MANY
    q.put("last", limits=SHARED)
    assert cost(*exchanging(outcomes=[completion(task) for task in q.store.get(names)]))["limits"] == 1
    assert (q.limit_states()["shared"].used, q.limit_states()["shared"].users) == (0, 1)


def test_an_operators_bulk_actions_write_shared_rows_once(q, cost):
    names = q.put_many(MANY, limits=SHARED)
    q.claim(MANY)
    bundles, limit_states = q.store.dump(0, MANY), list(q.limit_states().values())
    for action in (Action.CANCEL, Action.REPLAY):
        found = cost("change", {"change": Change(token(), action, names)})
        assert (found["limits"], found["meta"]) == (1, action is Action.CANCEL)
    q.store.drop()
    q.store.queue_counts()
    assert cost("load", {"bundles": bundles, "limit_states": limit_states, "fence": 0})["limits"] == 2
    assert (q.limit_states()["shared"].used, q.counts()) == (MANY, {"running": MANY})


def test_more_limits_than_can_wait_to_be_written_keep_their_counts(q):
    rules = [(Rule(f'"\t\n\\{n}', 1, 0.1, 7, 1 / 3), *SHARED) for n in range(MANY)]
    q.store.enqueue([insert_params(f"t{n}", limits=limits) for n, limits in enumerate(rules)])
    assert len(q.claim(MANY)) == MANY
    expected = {own: 1 for own, _ in rules} | {SHARED[0]: MANY}
    assert {limit_state.rule: limit_state.used for limit_state in q.limit_states().values()} == expected


def test_a_fan_in_is_written_once_for_many_parents(q, cost):
    q.put("sum", after=tuple(q.put_many(MANY + 1)))
    jobs = q.claim(MANY)
    assert cost(*exchanging(outcomes=[completion(job) for job in jobs]))["tasks"] == MANY + 1
    assert (q.status("sum"), q.get("sum").open_edges) == (Status.WAITING, 1)


ENDINGS = {
    "completion": completion,
    "retry": lambda job: Outcome(job.id, job.token, Kind.FAILED, Status.RETRY_SCHEDULED, b"", 0),
    "dead letter": lambda job: Outcome(job.id, job.token, Kind.FAILED, Status.DEAD_LETTER, b""),
}


@pytest.mark.parametrize("ending", ENDINGS)
def test_outcomes_move_their_lines_dependents_and_limits_together(q, cost, ending):
    for stem in "ab":
        options = {"order_skips_dead": True, "limits": SHARED}
        q.store.enqueue([insert_params(f"{stem}{n}", order=f"o{n}", **options) for n in range(MANY)])
    q.store.enqueue([insert_params(f"c{n}", after=(f"a{n}",)) for n in range(MANY)])
    found = cost(*exchanging(outcomes=list(map(ENDINGS[ending], q.claim(MANY)))))
    assert max(found["steps"], found["limits"], found["lane_counts"]) < FEW
    assert len(q.claim(2 * MANY)) == (2 * MANY if ending == "completion" else MANY)


def test_timers_are_made_due_together_and_written_once(q, cost, clock):
    q.store.enqueue([insert_params(f"t{n}", order=f"o{n}", limits=SHARED, delay=1) for n in range(MANY)])
    clock.now += 1
    found = cost(*exchanging(maintenance=True))
    assert (found["tasks"], found["steps"] < FEW) == (MANY, True)


def test_a_burst_of_edits_writes_its_pending_task_once(q, cost):
    q.put("pending", debounce="d", quiet=DAY, max_wait=DAY)
    edits = [insert_params(f"t{n}", debounce="d", quiet=DAY, max_wait=DAY) for n in range(MANY)]
    assert cost("enqueue", {"inserts": wire.inserts(edits)})["tasks"] <= 2


def test_expired_tasks_are_deleted_together(q, cost, clock):
    q.put_many(MANY, keep=DAY)
    jobs = q.claim(MANY)
    q.exchange(outcomes=[completion(job) for job in jobs])
    clock.now += DAY
    assert cost(*exchanging(maintenance=True))["steps"] < FEW
    assert q.store.get(ids(jobs)) == [None] * MANY
