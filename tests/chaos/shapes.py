"""The shapes of work that a batch is made of. `add` enqueues one task, and gives it a label."""

import dibs
from tests.chaos import durable_handlers, handlers, operating, option_handlers
from tests.chaos.history import LEASE, SIDE_QUEUE

# By shape, how often it is drawn.
SHAPES = {
    "plain": 600,
    "quick": 200,
    "nap": 40,
    "slow": 3,
    "once": 50,
    "flaky": 15,
    "flow": 8,
    "graph": 6,
    "doomed": 2,
    "narrow": 4,
    "paced": 1,
    "pay": 8,
    "large": 1,
    "line": 3,
    "valve": 2,
    "bundle": 6,
    "narrator": 8,
    "stubborn": 6,
    "callers": 3,
    "trunk": 4,
    "delayed": 6,
    "side": 4,
    "overdue": 3,
    "snoozer": 3,
    "draft": 3,
    "fleeting": 3,
    "signal": 4,
    "fork": 2,
}
_PACE = dibs.Limit("pace", rate=20, per=1, burst=3)


def enqueue_shape(shape, rng, add, line):
    def join(*parents):
        return add(handlers.join, [parent.output for parent in parents])

    match shape:
        case "plain":
            add(handlers.plain)
        case "quick":
            add(handlers.nap)
        case "nap":
            add(handlers.nap, rng.uniform(0.05, 0.3))
        case "slow":  # it ends only if its lease is renewed
            add(rng.choice([handlers.plain, handlers.nap]), 1.2 * LEASE)
        case "once":
            add(handlers.once, rng.uniform(0, 0.15))
        case "flaky":
            add(handlers.flaky)
        case "flow":
            add(handlers.flow)
        case "graph":  # one parent is slow, so an edge that settled twice would start the join too soon
            root = add(handlers.flaky)
            join(join(root), join(root), add(handlers.nap, 0.3))
        case "doomed":
            join(join(add(handlers.doomed), add(handlers.nap, 0.1)))
        case "narrow":
            limit = dibs.Limit(f"door-{rng.randrange(3)}", concurrency=2)
            for _ in range(6):
                add(handlers.nap.using(limit=limit), 0.05)
        case "paced":
            for _ in range(6):
                add(handlers.plain.using(limit=_PACE))
        case "pay":
            add(handlers.pay)
        case "large":
            join(*enqueue_large(add, each=2))
        case "line":
            enqueue_line(rng, add, line)
        case "bundle":  # enough for a full call and a partial one
            for _ in range(11):
                add(handlers.bundled)
        case "narrator" | "stubborn" | "trunk":
            add(getattr(durable_handlers, shape))
        case "callers":
            for _ in range(4):
                add(durable_handlers.caller)
        case "valve":
            for _ in range(6):
                add(handlers.nap.using(limit=operating.VALVE), 0.05)
        case "delayed" | "snoozer":
            add(getattr(option_handlers, shape))
        case "side":
            add(option_handlers.perishable)
            add(handlers.plain.using(queue=SIDE_QUEUE))
        case "overdue":  # No freeze lasts long enough for the sleep to end with the timeout.
            add(option_handlers.overdue, 30 * LEASE)
        case "draft":
            add(option_handlers.draft, 1)
        case "fleeting":
            add(option_handlers.fleeting)
            add(option_handlers.heir, add(option_handlers.ancestor).output)
        case "signal":  # It comes before the wait, or before the rival ends, or after.
            number = rng.randrange(1_000_000)
            listener = add(option_handlers.listener, number)
            add(option_handlers.signaller.using(delay=rng.choice([0, 0.1, 1])), listener.id, number)
        case "fork":
            essay = add(option_handlers.essay)
            add(option_handlers.forker, essay.id, essay.output)


def enqueue_line(rng, add, line):
    """Tasks with one order key, which leave its line in every way that there is."""
    names = ["nap", "flaky", "flow", "mended", "poisoned", "unwanted", "withdrawn", "doomed"]
    # The last cannot end until the operator has dealt with the others, so the run waits for that.
    for name in [*rng.sample(names, len(names)), "plain"]:
        order = dibs.Order(line, on_dead="continue") if name == "doomed" else line
        add(getattr(handlers, name).using(order=order, priority=rng.randrange(3), fair=rng.choice("xyz")))


def enqueue_large(add, each):
    """Large results, payloads and step values, and a fan-in over the results.

    Returns the tasks with large payloads.
    """
    results = [add(handlers.large_result) for _ in range(each)]
    payloads = [add(handlers.large_payload, handlers.large_text(f"payload-{n}")) for n in range(each)]
    add(handlers.large_step)
    add(handlers.large_join, [parent.output for parent in results[:4]])
    return payloads
