"""A user's program. Both the old and the new dibs run it, so it uses only what is public in both."""

import time
from pathlib import Path

import msgspec

import dibs

DAY = 86_400
# More tasks than two batches hold, so that a step over tasks has to store its position.
FILLERS = 1_100
ONE_AT_A_TIME = dibs.Limit("printer", concurrency=1)
TWO_A_YEAR = dibs.Limit("quota", rate=2, per=365 * DAY)
PARTNER = dibs.Limit("partner", concurrency=5)
# For `fill_limits`. Each tenant may run two tasks, and the shared limit has room for fewer than that in all.
SHARED = dibs.Limit("api", concurrency=5)
TENANTS, WAITERS = 4, 60
LANES = [("east", "sync"), ("east", "export"), ("west", "sync")]


def make_app(url, namespace, folder):
    """Each handler notes what it does in the file `effects` of the folder."""
    app = dibs.App(url, namespace=namespace, timeout=60)

    def note(effect):
        with Path(folder, "effects").open("a") as file:
            file.write(f"{effect}\n")
        return effect

    @app.task
    def work(label: str):
        return note(label)

    @app.task
    def slow(label: str):
        note(label)
        while not Path(folder, "go").exists():
            time.sleep(0.02)

    @app.task(queue="flows")
    def order():
        ctx = dibs.context()
        ctx.log("charging", amount=5)
        ctx.progress(1, 2)
        charged = ctx.step("charge", lambda: note(f"charge {ctx.idempotency_key}"))
        return [charged, ctx.receive("early"), ctx.receive("approval", timeout=DAY)]

    @app.task(queue="flows")
    def fan_out():
        ctx = dibs.context()
        parts = ctx.step("split", lambda: [work.enqueue(f"part {n}").id for n in range(2)])
        return ctx.gather("parts", parts)

    @app.task(queue="flows")
    def trip():
        ctx = dibs.context()

        def book(place):
            return ctx.step(place, note, f"book {place}")

        # The steps' names are not in the order that they run.
        plan = [book("zoo"), book("aquarium"), ctx.receive("early")]
        plan.append(ctx.gather("tickets", ctx.step("buy", lambda: [work.enqueue("ticket").id])))
        plan += [book("museum"), ctx.receive("approval")]
        book("home")
        return plan

    @app.task(queue="flows")
    def nap():
        dibs.context().sleep("nap", DAY)

    @app.task(queue="throttled", limit=PARTNER)
    def throttled():
        raise dibs.Snooze(DAY, hold="partner")

    @app.task(queue="ticks")
    def tick():
        return dibs.context().tick.timestamp()

    app.schedule(tick, every=DAY, catch_up=10)
    return app


def effects(folder):
    path = Path(folder, "effects")
    return path.read_text().splitlines() if path.exists() else []


def fill(app):
    """Put a task in every state. Returns the tasks' ids and the claims that are still held, by label."""
    client, ids, claims = app.client, {}, {}

    def add(label, **options):
        ids[label] = client.enqueue("work", {"label": label}, **options).id
        return ids[label]

    def start(label, lease=DAY, **options):
        add(label, queue="by hand", **options)
        claim = client.claim("by hand", lease, queues=["by hand"])
        claims[label] = {"token": claim.token, "fence": claim.fence}
        return claim.task.id, claim.token

    for name in ("order", "fan_out", "nap", "throttled"):
        ids[name] = app.handlers[name].enqueue().id
    client.signal(ids["order"], "early", "sent early")
    with dibs.Worker(app, queues=["flows", "throttled"]):
        while client.stats().totals.started < 4 or client.count("running"):
            time.sleep(0.02)
    add("held", limit=PARTNER)

    client.complete(*start("completed", key="invoice 1"), {"total": "12 €"})
    client.fail(*start("dead letter"), "declined", retry=False)
    client.fail(*start("retrying", backoff=DAY), "try later")
    client.fail(*start("replayed"), "declined", retry=False)
    client.replay(ids["replayed"])
    client.complete(ids["replayed"], client.claim(queues=["by hand"]).token)
    client.cancel(add("cancelled"), "not wanted")
    client.complete(*start("spent the rate", limit=TWO_A_YEAR, cost=2))
    add("over the rate", limit=TWO_A_YEAR)
    start("running")
    client.log(ids["running"], "half way", percent=50)
    client.cancel(start("cancelled while running", limit=ONE_AT_A_TIME, unique="report")[0])
    add("behind the cancelled slot", limit=ONE_AT_A_TIME)
    add("behind the cancelled unique", unique="report")

    add("open edge", after=[ids["running"], ids["completed"]])
    add("failed edge", after=ids["dead letter"])
    add("failed edge, twice removed", after=ids["failed edge"])
    add("runs anyway", after=[ids["dead letter"], ids["running"]], on_upstream_failure="run")
    add("delayed", delay=DAY)
    add("urgent", priority=9, expires=DAY, keep=DAY, max_attempts=7, timeout=60)
    add("keyed", key="invoice 2")
    add("unique", unique="sync")
    client.pause(queue="paused")
    client.pause(name="unheard of")
    add("paused", queue="paused")

    options = [{}, {}, {"priority": 1}, {"limit": dibs.Limit("wide", concurrency=500)}, {"expires": DAY}]
    client.enqueue_many(
        dibs.NewTask("work", {"label": f"filler {n}"}, **options[n % len(options)]) for n in range(FILLERS)
    )
    start("abandoned", lease=0.001)
    # SQLite keeps the latest single enqueues in a table of their own.
    add("last")
    return {"ids": ids, "claims": claims}


def suspend_trip(app):
    """Run a task through steps, a signal and a gather, until it waits for another signal. Returns its id."""
    trip = app.handlers["trip"].enqueue().id
    app.client.signal(trip, "early", "sent early")
    with dibs.Worker(app, queues=["flows", "default"]):
        while app.client.explain(trip).reason != "signal":
            time.sleep(0.02)
    return trip


def fill_limits(app):
    """Put tasks of several lanes behind full limits. Returns the id and token of each one that runs."""
    client, limits = app.client, [dibs.Limit("tenant:{tenant}", concurrency=2), SHARED]
    for n in range(WAITERS):
        queue, name = LANES[n % len(LANES)]
        client.enqueue(name, {"n": n, "tenant": n % TENANTS}, queue=queue, limit=limits)
    # These are last in line, and are enough to make the migration take several steps.
    client.enqueue_many(
        dibs.NewTask("sync", {"tenant": n % TENANTS}, queue="bulk", priority=-1, limit=limits)
        for n in range(FILLERS)
    )
    return [(claim.task.id, claim.token) for claim in client.claim_many(100, lease=DAY)]


def report(client, ids):
    """All that the client says of the store, as plain values, less what changes with the time of asking."""
    found = {
        "tasks": client.list(limit=10_000).items,
        "by status": {s.value: [task.id for task in client.list(s, limit=10_000)] for s in dibs.Status},
        "by key": client.list(key="invoice 1").items,
        "inspections": {label: client.inspect(task_id) for label, task_id in ids.items()},
        "stats": client.stats(),
        "limits": client.limits(),
    }
    found = msgspec.json.decode(msgspec.json.encode(found))
    stats = found["stats"]
    del stats["at"]
    stats["lanes"] = {f"{lane['queue']}/{lane['name']}": lane for lane in stats["lanes"]}
    stats["pauses"].sort(key=str)
    for figures in (stats, *stats["queues"].values(), *stats["lanes"].values()):
        figures["oldest_age"] = figures["oldest_age"] is not None
    limits = list(found["limits"])
    for inspection in found["inspections"].values():
        del inspection["explanation"]["message"]
        limits += inspection["limits"]
    for limit in limits:
        limit["available"] = limit["available"] and round(limit["available"], 2)
    return found
