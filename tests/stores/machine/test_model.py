import pytest
from hypothesis import HealthCheck, Phase, settings
from hypothesis.stateful import run_state_machine_as_test

from dibs.errors import InvalidTask, KeyConflict
from dibs.records import Kind, Place, Status, Verdict
from tests.stores.machine.machine import StoreMachine

LONG = pytest.param(1_000, 150, marks=[pytest.mark.long, pytest.mark.timeout(3_600)], id="long")


@pytest.mark.parametrize(("runs", "steps"), [pytest.param(50, 100, id="short"), LONG])
def test_a_store_does_what_the_model_does(store, clock, runs, steps, request):
    reached, began = set(), clock.now

    def machine():
        clock.now = began
        return StoreMachine(store, clock, reached)

    # Shrinking a failure takes minutes.
    phases = [Phase.generate, Phase.shrink] if request.config.getoption("--long") else [Phase.generate]
    run_state_machine_as_test(
        machine,
        settings=settings(
            max_examples=runs,
            stateful_step_count=steps,
            phases=phases,
            derandomize=True,
            database=None,
            deadline=None,
            report_multiple_bugs=False,
            suppress_health_check=list(HealthCheck),
        ),
    )
    assert {*Status, *Place, *Kind, *Verdict, InvalidTask, KeyConflict} - reached <= {Kind.NOT_REVIVED}
