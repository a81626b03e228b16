"""A cycle that is too long for one store call to find is refused all the same."""

import pytest

import dibs
from dibs.stores.contract import SEARCH_ROWS


@pytest.mark.parametrize("is_cycle", [True, False])
def test_a_gather_of_a_task_far_down_a_graph(queue, app, client, is_cycle):
    part = app.task(name="part")(lambda: "part")
    client.pause(name="unhandled")

    @app.task
    def job() -> list[str]:
        ctx = dibs.context()
        try:
            ctx.gather("far", [far.id])
        except dibs.InvalidTask as error:
            # The refused wait has left no edge behind, which would hold this one up.
            return [str(error), *ctx.gather("near", [ctx.step("enqueue", lambda: part.enqueue().id)])]
        return []

    ref = job.enqueue()
    dependent = client.enqueue("unhandled", after=ref)
    # Each level waits for the whole of the level before it, so there are many edges between few tasks.
    level = [dependent if is_cycle else client.enqueue("unhandled")]
    for _ in range(3 + SEARCH_ROWS // 50**2):
        level = client.enqueue_many(dibs.NewTask("unhandled", after=level) for _ in range(50))
    far = client.enqueue("unhandled", after=level)
    queue.run_until_idle()
    if is_cycle:
        refusal, near = ref.result(0)
        assert (f"task {far.id} is this task or waits for it" in refusal, near) == (True, "part")
    else:
        assert client.get(ref).status == "waiting"
