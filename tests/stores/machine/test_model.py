import pytest
from hypothesis import HealthCheck, Phase, note, settings
from hypothesis.stateful import run_state_machine_as_test

from dibs.core.records import Kind, Place, Status, Verdict
from dibs.errors import InvalidTask, KeyConflict
from tests.stores.machine.claims import TOOK_ITS_TURN
from tests.stores.machine.machine import STEADY, StoreMachine
from tests.stores.machine.model import ABSORBED, BORN_CANCELLED, GRANTED_BY_A_CLAIM, KEPT_ITS_PLACE
from tests.stores.machine.operations import FIRED, POSTPONED_IN_ITS_LINE
from tests.stores.machine.runs import HOOKED, OUTLIVED_ITS_TASK, REFUSED_A_PERMIT, WOKEN_BY_A_MESSAGE
from tests.stores.machine.waiters import SAVED_UP, SHARED_ROOM

FIRST_SEED = 9  # From here, few runs reach everything.
SITUATIONS = {STEADY, TOOK_ITS_TURN, ABSORBED, KEPT_ITS_PLACE, SAVED_UP, SHARED_ROOM}
SITUATIONS |= {
    BORN_CANCELLED,
    FIRED,
    GRANTED_BY_A_CLAIM,
    HOOKED,
    OUTLIVED_ITS_TASK,
    POSTPONED_IN_ITS_LINE,
    REFUSED_A_PERMIT,
    WOKEN_BY_A_MESSAGE,
}


def lengths(runs):
    long = pytest.param(400, 150, marks=[pytest.mark.long, pytest.mark.timeout(3_600)], id="long")
    return pytest.mark.parametrize(("runs", "steps"), [pytest.param(runs, 100, id="short"), long])


@pytest.mark.usually("sqlite")
@lengths(2)
def test_a_store_does_what_the_model_does(store, clock, runs, steps, request):
    began = clock.now

    def machine():
        clock.now = began
        return StoreMachine(store, clock, set(), note)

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


@pytest.mark.shared  # The memory store is SQLite's code.
@lengths(10)
def test_it_does_so_in_every_state_and_with_every_verdict(store, clock, runs, steps):
    """On fixed seeds, because what Hypothesis draws changes with its version and with the modules loaded."""
    reached = {Kind.NOT_REVIVED}  # The model leaves this entry out of histories.
    everything = {*Status, *Place, *Kind, *Verdict, InvalidTask, KeyConflict, *SITUATIONS}
    # A store's lawful choices steer a run, so one store may need a few more runs than another.
    for run, seed in enumerate(range(FIRST_SEED, FIRST_SEED + 4 * runs)):
        if run >= runs and everything <= reached:
            break
        calls = []
        machine = StoreMachine(store, clock, reached, calls.append)
        try:
            machine.begin(seed=seed)
            for step in range(steps):
                machine.act(seed=step)
                machine.agrees_with_the_model()
        except Exception as error:
            error.add_note("\n".join([f"seed {seed}, after these calls:", *calls]))
            raise
    assert everything - reached == set()
